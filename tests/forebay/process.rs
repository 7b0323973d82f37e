//! Runs the `forebay` binary, and above all `forebay serve`, as a child process.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use forebay::internals::node::{DatasetStatus, Status};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

/// Reached only by a test that fails, so it allows for a very busy machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// Loopback, with a port that the kernel chooses.
pub const ANY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

pub const ACCESS_KEY: &str = "forebay-test";
pub const SECRET_KEY: &str = "forebay-test-secret";

/// The binary, in an environment that holds static credentials and nothing of the user's.
pub fn forebay() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_forebay"));
    command.env_clear().stdin(Stdio::null()).envs([
        ("HOME", "/nonexistent"),
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
        ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("NO_GCE_CHECK", "true"),
        ("AZURE_TOKEN_CREDENTIALS", "dev"),
    ]);
    command
}

/// A directory on the disk that holds the build, since `/tmp` may not allow direct I/O.
pub fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Polls until `attempt` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// A child with its output in files. Dropping it kills it, and shows its log if the test failed.
pub struct Process {
    child: Child,
    output: TempDir,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = scratch();
        let file = |name| File::create(output.path().join(name)).unwrap();
        let child = command
            .stdout(file("out"))
            .stderr(file("err"))
            .spawn()
            .unwrap();
        Self { child, output }
    }

    /// Runs a command to its end, which must come with the exit status `code`.
    #[track_caller]
    pub fn run(command: &mut Command, code: i32) -> Self {
        let mut process = Self::spawn(command);
        assert_eq!(process.wait().code(), Some(code), "{command:?}");
        process
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        self.captured("out")
    }

    pub fn stderr(&self) -> String {
        self.captured("err")
    }

    fn captured(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join(name)).unwrap()).into()
    }

    /// Waits for a whole line of the log that holds `text`, and returns the rest of that line.
    #[track_caller]
    pub fn logged(&mut self, text: &str) -> String {
        wait_for(text, || {
            let ended = self.child.try_wait().unwrap();
            let log = self.stderr();
            let rest = log
                .split_once(text)
                .and_then(|(_, rest)| rest.split_once('\n'));
            assert!(
                rest.is_some() || ended.is_none(),
                "{ended:?} before {text:?}"
            );
            rest.map(|(line, _)| line.into())
        })
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process to end", || self.child.try_wait().unwrap())
    }

    /// Sends a signal and waits for the end.
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        assert_eq!(self.child.try_wait().unwrap(), None, "it had already ended");
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!(
                "standard error of process {}:\n{}",
                self.pid(),
                self.stderr()
            );
        }
    }
}

/// `forebay serve` on a config file in a directory of its own, with ports that the kernel chose.
pub struct Server {
    pub process: Process,
    pub admin: SocketAddr,
    /// Where NVMe/TCP listens. A restart keeps it, so that hosts can reconnect.
    pub tcp: SocketAddr,
    /// What the next start puts in the config.
    pub settings: String,
    home: TempDir,
    /// Bound to that port and not listening, so that nothing else is given it during a restart.
    _port: Socket,
}

impl Server {
    /// Serves `settings`, and waits until it is ready.
    ///
    /// They are TOML without `state_dir` or `[listen]`. Relative paths start at [`Self::home`].
    /// An `[nfs]` table turns NFS on.
    pub fn start(settings: &str) -> Self {
        let mut server = Self::spawn(settings);
        server.wait_until_ready();
        server
    }

    /// As [`Self::start`], but waits only until the ports are open.
    pub fn spawn(settings: &str) -> Self {
        let home = scratch();
        let port = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        port.set_reuse_address(true).unwrap();
        port.bind(&ANY.into()).unwrap();
        let tcp = port.local_addr().unwrap().as_socket().unwrap();
        let (process, admin, tcp) = launch(home.path(), settings, tcp, &[]);
        Self {
            process,
            admin,
            tcp,
            settings: settings.into(),
            home,
            _port: port,
        }
    }

    /// Ends the process with `signal` and starts another on the same state, drives and NVMe port.
    pub fn restart(&mut self, signal: Signal) {
        let status = self.process.stop(signal);
        assert!(signal == Signal::KILL || status.success(), "{status}");
        self.start_again(&[]);
    }

    /// Starts a stopped server with more arguments, and waits until it is ready.
    pub fn start_again(&mut self, args: &[&str]) {
        (self.process, self.admin, self.tcp) = launch(self.home(), &self.settings, self.tcp, args);
        self.wait_until_ready();
    }

    pub fn wait_until_ready(&mut self) {
        self.process.logged("INFO ready");
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// The status code and body of the admin API's answer.
    pub fn get(&self, path: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(self.admin).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
            .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
            .unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (
            head.split(' ').nth(1).unwrap().parse().unwrap(),
            body.into(),
        )
    }

    pub fn status(&self) -> Status {
        serde_json::from_str(&self.get("/api/v1/status").1).unwrap()
    }

    pub fn dataset(&self, name: &str) -> DatasetStatus {
        let mut datasets = self.status().datasets.into_iter();
        datasets.find(|dataset| dataset.name == name).unwrap()
    }
}

/// Writes a config with the settings for a node in `home`, and returns its path.
pub fn write_config(home: &Path, settings: &str, tcp: SocketAddr, admin: SocketAddr) -> PathBuf {
    let path = home.join("forebay.toml");
    let mut listen = format!("[listen]\ntcp = ['{tcp}']\nadmin = '{admin}'");
    if settings.contains("[nfs]") {
        listen += "\nnfs = ['127.0.0.1:0']";
    }
    fs::write(
        &path,
        format!("state_dir = 'state'\n{settings}\n{listen}\n"),
    )
    .unwrap();
    path
}

/// Returns the process, its admin address and its NVMe address.
fn launch(
    home: &Path,
    settings: &str,
    tcp: SocketAddr,
    args: &[&str],
) -> (Process, SocketAddr, SocketAddr) {
    let config = write_config(home, settings, tcp, SocketAddr::new(tcp.ip(), 0));
    let mut process = Process::spawn(forebay().args(["serve", "--config"]).arg(config).args(args));
    let admin = process.logged("listening for the admin API address=");
    let tcp = process.logged("listening for NVMe/TCP address=");
    (process, admin.parse().unwrap(), tcp.parse().unwrap())
}
