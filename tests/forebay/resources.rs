//! What a node needs from its machine, and what it takes.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use forebay::internals::config::Machine;

use crate::mock_s3::{ENVIRONMENT, MockS3};
use crate::process::{ANY, Process, Signal, forebay, scratch, wait_for, write_config};
use crate::served::{DATASET, Host, Image, MIB, Served, cache, dataset_table, generate, patient};

/// The unit of CPU time in `/proc` (USER_HZ).
const TICK: Duration = Duration::from_millis(10);

/// The user and system time of a process or thread, by its directory in `/proc`.
fn cpu_time(directory: &Path) -> Duration {
    let stat = fs::read_to_string(directory.join("stat")).unwrap();
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11);
    let ticks = times.take(2).map(|time| time.parse::<u32>().unwrap());
    TICK * ticks.sum()
}

fn in_proc(process: &Process) -> PathBuf {
    format!("/proc/{}", process.pid()).into()
}

fn config(home: &Path, origin: &MockS3) -> PathBuf {
    let settings = cache(0, &[16, 16]) + &dataset_table(origin, "");
    write_config(home, &settings, ANY, ANY)
}

#[test]
fn an_idle_node_uses_under_2_percent_of_a_core() {
    let served = Served::start(&cache(8, &[16, 16]), [("a", 4 * MIB)]);
    let mut hosts: Vec<_> = (0..16).map(|_| served.host()).collect();
    for host in &mut hosts {
        host.check(served.image.blocks_of("a"));
    }
    served.settle();
    let node = in_proc(&served.server.process);
    let mut shares = Vec::new();
    // A busy machine can spoil one window, but a node that spins spoils them all.
    let is_idle = (0..3).any(|_| {
        let (used, since) = (cpu_time(&node), Instant::now());
        thread::sleep(Duration::from_secs(8));
        let share = (cpu_time(&node) - used).div_duration_f64(since.elapsed());
        shares.push(share);
        share < 0.02
    });
    assert!(is_idle, "{shares:?}");
    hosts[0].check(served.image.blocks_of("a"));
}

#[test]
fn connections_are_spread_over_the_cores() {
    let cpus = Machine::detect().cpus;
    let Some(cpus) = cpus.get(..2) else {
        assert!(env::var_os("CI").is_none(), "this needs two CPUs");
        return eprintln!("SKIPPED: spreading connections needs two CPUs");
    };
    let settings = format!("cores = {cpus:?}\n{}", cache(8, &[]));
    let mut served = Served::start(&settings, [("a", 2 * MIB)]);
    served.server.restart(Signal::TERM);
    let threads = fs::read_dir(in_proc(&served.server.process).join("task")).unwrap();
    let threads = threads.map(|thread| thread.unwrap().path());
    let name = |thread: &Path| fs::read_to_string(thread.join("comm")).unwrap_or_default();
    let reactors: Vec<_> = threads.filter(|it| name(it).contains("reactor")).collect();

    // One host's queues, used one at a time.
    let mut host = served.host();
    let (mut earlier, mut busy) = (Vec::new(), BTreeSet::new());
    for _ in cpus {
        let before: Vec<_> = reactors.iter().map(|it| (it, cpu_time(it))).collect();
        busy.insert(wait_for("a reactor to work", || {
            host.check_each(served.image.random_reads(1).take(100));
            let has_worked = |(it, before): &&(&PathBuf, _)| cpu_time(it) > *before + 5 * TICK;
            before.iter().find(has_worked).map(|(it, _)| name(it))
        }));
        let next = host.controller.queue(host.queue.depth(), MIB).unwrap();
        earlier.push(std::mem::replace(&mut host.queue, next));
    }
    assert_eq!(busy.len(), cpus.len(), "{busy:?}");
}

/// Makes a system call fail, for the calling thread and its children only.
#[allow(unsafe_code)]
fn block_system_call(call: libc::c_long, errno: i32) {
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program and its steps outlive the call, which copies them.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
    assert_eq!(result, 0);
}

#[test]
fn a_blocked_io_uring_is_reported_with_the_fix() {
    for (call, errno) in [
        (libc::SYS_io_uring_setup, libc::EPERM),
        (libc::SYS_io_uring_setup, libc::ENOSYS),
        (libc::SYS_io_uring_enter, libc::EPERM),
        (libc::SYS_io_uring_register, libc::EPERM),
    ] {
        let (home, origin) = (scratch(), MockS3::start());
        let mut serve = forebay();
        serve.args(["serve", "--config"]);
        serve.arg(config(home.path(), &origin));
        let run = thread::spawn(move || {
            block_system_call(call, errno);
            Process::run(&mut serve, 1).stderr()
        });
        let log = run.join().unwrap();
        assert!(log.contains("cannot use io_uring"), "{log}");
        assert!(log.contains("--security-opt seccomp"), "{log}");
        assert!(!home.path().join("drive0").exists());
    }
}

#[test]
fn an_ordinary_user_can_serve_with_8_mib_of_locked_memory() {
    const NOBODY: u32 = 65_534;
    let (origin, files) = (MockS3::start(), generate([("a", 4 * MIB)]));
    origin.put("a", &files["a"]);
    // That user may be unable to enter the build directory, so the binary goes as a descriptor.
    let home = tempfile::tempdir().unwrap();
    let config = config(home.path(), &origin);
    for path in [home.path(), &config] {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    let script = r#"ulimit -l 8192 && exec /proc/self/fd/0 serve --config "$0""#;
    let mut serve = Command::new("/bin/sh");
    serve.args(["-c", script]).arg(config);
    serve.env_clear().envs(ENVIRONMENT).current_dir(&home);
    serve.stdin(File::open(env!("CARGO_BIN_EXE_forebay")).unwrap());
    if rustix::process::geteuid().is_root() {
        serve.uid(NOBODY).gid(NOBODY);
    }
    let mut node = Process::spawn(&mut serve);
    let tcp = node.logged("listening for NVMe/TCP address=");
    let opened = node.logged(&format!("opened {DATASET} "));
    let status = fs::read_to_string(in_proc(&node).join("status")).unwrap();
    assert!(status.contains("CapEff:\t0000000000000000"), "{status}");

    let (tcp, nqn) = (tcp.parse().unwrap(), opened.split_once("nqn=").unwrap().1);
    let image = Image::survey(tcp, nqn.split(' ').next().unwrap(), &files);
    let mut host = Host::connect(tcp, &image, &patient());
    host.check(image.all());
    host.check_each(image.random_reads(1).take(200));
    assert!(node.stop(Signal::TERM).success());
}
