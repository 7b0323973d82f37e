//! What a node tells systemd, and what the package is made from. `hw-tests/delivery/` boots both.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use crate::mock_s3::{BUCKET, Fault, MockS3};
use crate::process::{ANY, Process, Signal, forebay, scratch, wait_for, write_config};

const WATCHDOG: Duration = Duration::from_millis(400);
const FED: &str = "WATCHDOG=1";

/// A node, with the test in the place of systemd.
struct Service {
    process: Process,
    lines: Receiver<String>,
    socket: UnixDatagram,
    home: TempDir,
}

impl Service {
    fn start(settings: &str) -> Self {
        // A socket's path must be short.
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("notify");
        let config = write_config(home.path(), settings, ANY, ANY);
        let socket = UnixDatagram::bind(&path).unwrap();
        let (listener, (send, lines)) = (socket.try_clone().unwrap(), mpsc::channel());
        thread::spawn(move || {
            let mut message = [0; 4096];
            while let Ok(len @ 1..) = listener.recv(&mut message) {
                for line in String::from_utf8_lossy(&message[..len]).lines() {
                    let _ = send.send(line.to_owned());
                }
            }
        });
        let mut command = forebay();
        command.args(["serve", "--config"]).arg(config);
        command.env("NOTIFY_SOCKET", path);
        command.env("WATCHDOG_USEC", WATCHDOG.as_micros().to_string());
        Self {
            process: Process::spawn(&mut command),
            lines,
            socket,
            home,
        }
    }

    fn on_bucket(s3: &MockS3) -> Self {
        let endpoint = s3.endpoint();
        Self::start(&format!(
            "[dataset.d]\nsource = 's3://{BUCKET}'\nendpoint = '{endpoint}'\nregion = 'r'"
        ))
    }

    /// Waits for a line that holds `text`, and returns the lines before it.
    #[track_caller]
    fn until(&self, text: &str) -> Vec<String> {
        let mut before = Vec::new();
        wait_for(text, || {
            self.lines.try_iter().find(|line| {
                before.push(line.clone());
                line.contains(text)
            })
        });
        before.pop();
        before
    }

    /// Everything that the node has sent so far and that has not been looked at.
    fn drain(&self) -> Vec<String> {
        let path = self.home.path().join("notify");
        let sender = UnixDatagram::unbound().unwrap();
        sender.send_to(b"MARK", path).unwrap();
        self.until("MARK")
    }

    /// Holds the node's threads whose names start so, while `meanwhile` runs.
    fn hold(&self, name: &str, meanwhile: impl FnOnce()) {
        let mut held = Vec::new();
        let tasks = format!("/proc/{}/task", self.process.pid());
        // A thread that is not held yet may start another.
        loop {
            let threads = fs::read_dir(&tasks).unwrap().flatten().filter(|task| {
                fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.starts_with(name))
            });
            let mut ids = threads.map(|task| task.file_name().to_str().unwrap().parse().unwrap());
            let Some(id) = ids.find(|id| !held.contains(id)) else {
                break;
            };
            trace(libc::PTRACE_SEIZE, id);
            trace(libc::PTRACE_INTERRUPT, id);
            held.push(id);
        }
        assert!(!held.is_empty());
        held.retain(|id| {
            wait_for("a thread to stop", || {
                match fs::read_to_string(format!("{tasks}/{id}/status")) {
                    Ok(status) if status.contains("(tracing stop)") => Some(true),
                    Ok(status) if !status.contains("(zombie)") => None,
                    _ => Some(false),
                }
            })
        });
        // The node cannot be reaped while this thread traces it.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
        held.iter().for_each(|&id| trace(libc::PTRACE_DETACH, id));
        outcome.unwrap();
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Read);
    }
}

#[allow(unsafe_code)]
fn trace(request: libc::c_uint, thread: libc::pid_t) {
    // SAFETY: these requests touch no memory.
    let result = unsafe { libc::ptrace(request, thread, 0_usize, 0_usize) };
    let error = std::io::Error::last_os_error();
    assert!(
        result == 0 || error.raw_os_error() == Some(libc::ESRCH),
        "{error}"
    );
}

#[test]
fn a_node_whose_origin_hangs_is_ready_and_feeds_the_watchdog() {
    let s3 = MockS3::start();
    s3.put("a", "1");
    s3.hang(true);
    let mut service = Service::on_bucket(&s3);
    let before = service.until("READY=1");
    assert!(before.iter().any(|line| line.contains("0 served, 1 ")));
    service.process.logged("listening for NVMe/TCP");
    for _ in 0..10 {
        service.until(FED);
    }
    s3.hang(false);
    service.until("STATUS=Datasets: 1 served");
    assert!(service.process.stop(Signal::TERM).success());
    service.until("STOPPING=1");
}

#[test]
fn a_node_that_cannot_start_never_says_that_it_is_ready() {
    let taken = scratch();
    let drive = taken.path().join("drive");
    fs::write(&drive, vec![1; 16 << 20]).unwrap();
    let mut service = Service::start(&format!("[cache]\ndrives = [{{ path = {drive:?} }}]"));
    assert_eq!(service.process.wait().code(), Some(1));
    assert!(!service.drain().contains(&"READY=1".into()));
}

#[test]
fn a_refused_listing_ends_the_service() {
    let s3 = MockS3::start();
    s3.inject(|_| Some(Fault::Error(404, "NoSuchBucket")));
    let mut service = Service::on_bucket(&s3);
    assert_eq!(service.process.wait().code(), Some(1));
    service.until("STOPPING=1");
}

#[test]
fn the_watchdog_starves_while_a_reactor_or_housekeeping_is_stuck() {
    let service = Service::start("");
    service.until("READY=1");
    for threads in ["reactor", "housekeeping"] {
        service.until(FED);
        service.hold(threads, || {
            if threads == "reactor" {
                service.drain();
                service.until("is stuck");
            }
            // One answer may have been given before the reactor was held.
            service.drain();
            thread::sleep(4 * WATCHDOG);
            let meals = service.drain().iter().filter(|line| *line == FED).count();
            assert!(meals <= 1, "fed {meals} times with {threads} held");
        });
    }
    service.until(FED);
}

#[test]
fn every_command_has_a_man_page_and_completions() {
    let share = scratch();
    Process::run(forebay().arg("manual").arg(share.path()), 0);
    let read = |path: &str| fs::read_to_string(share.path().join(path)).unwrap();
    let help = Process::run(forebay().arg("--help"), 0).stdout();
    let commands = help.split("Commands:").nth(1).unwrap().split("\n\n").next();
    let names = commands.unwrap().lines().filter_map(|line| {
        let name = line.strip_prefix("  ")?.split(' ').next()?;
        (!name.is_empty() && name != "help").then_some(name)
    });
    let names: Vec<_> = names.collect();
    assert!(names.contains(&"serve"));
    for name in names {
        assert!(read(&format!("man/man1/forebay-{name}.1")).contains(".SH SYNOPSIS"));
    }
    assert!(read("man/man1/forebay-drives-bind.1").contains(r"\-\-force"));
    assert!(read("zsh/site-functions/_forebay").starts_with("#compdef forebay"));
    assert!(read("fish/vendor_completions.d/forebay.fish").contains("-l state-dir"));

    let script = "source bash-completion/completions/forebay; \
        COMP_WORDS=(forebay drives unb) COMP_CWORD=2; _forebay forebay unb drives; echo $COMPREPLY";
    let mut bash = std::process::Command::new("bash");
    let bash = Process::run(bash.args(["-c", script]).current_dir(share.path()), 0);
    assert_eq!(bash.stdout(), "unbind\n");

    let file = share.path().join("man/man1/forebay.1");
    let refused = Process::run(forebay().arg("manual").arg(file), 1);
    assert!(refused.stderr().contains("cannot write"));
}

#[test]
fn the_packaged_config_is_valid_and_stays_on_loopback() {
    let config = Path::new(env!("CARGO_MANIFEST_DIR")).join("packaging/deb/forebay.toml");
    let shown = Process::run(forebay().args(["check", "--config"]).arg(config), 0).stdout();
    assert!(shown.contains("127.0.0.1:4420") && !shown.contains("dataset."));
}

#[test]
fn prepare_names_an_unknown_user_and_leaves_files_alone() {
    let home = scratch();
    let settings = "[cache]\ndrives = [{ path = 'drive', size = '16MiB' }]";
    let config = write_config(home.path(), settings, ANY, ANY);
    let prepare = |user, code| {
        let mut command = forebay();
        command.args(["drives", "prepare", "--user", user, "--config"]);
        Process::run(command.arg(&config), code).stderr()
    };
    assert!(prepare("no-such-user", 2).contains("there is no user"));
    prepare("root", 0);
    assert!(!home.path().join("drive").exists());
}
