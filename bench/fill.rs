//! How fast a cold node fills its drives, against a plain parallel download from the same server
//! to files beside them.
//!
//! Each round has a new node and new files. Without `--bench` the sizes are small, as a test.

#![allow(clippy::unwrap_used, dead_code)]

mod download;
#[path = "../tests/forebay/mock_s3.rs"]
mod mock_s3;
#[path = "../tests/forebay/process.rs"]
mod process;
#[path = "../tests/forebay/served.rs"]
mod served;

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::thread;
use std::time::{Duration, Instant};

use forebay::internals::cache::run_on;
use forebay::internals::config::Machine;
use mock_s3::{Fault, MockS3};
use process::{Process, Server, forebay, scratch, wait_for};
use rustix::fs::{FallocateFlags, fallocate};
use served::{DATASET, MIB, content, dataset_table};

const DRIVES: usize = 4;
const KEY: &str = "object";
/// The size of a download's GETs, and whether it has only one CPU, as the node's fetches do.
const DOWNLOADS: [(usize, bool); 4] = [(4, true), (8, true), (4, false), (8, false)];

fn main() {
    let (size, rounds) = match std::env::args().any(|arg| arg == "--bench") {
        true => (2048 * MIB, 5),
        false => (32 * MIB, 1),
    };
    let origin = MockS3::start();
    origin.put(KEY, content(KEY, size));
    for latency in [0, 30].map(Duration::from_millis) {
        origin.inject(move |_| Some(Fault::Delay(latency)));
        let round = |_| {
            let downloads = DOWNLOADS.map(|(mib, is_confined)| {
                let work = || {
                    if is_confined {
                        run_on(&Machine::detect().cpus[..1]);
                    }
                    download(&origin, size, mib * MIB)
                };
                thread::scope(|scope| scope.spawn(work).join().unwrap())
            });
            (preload(&origin, size), downloads)
        };
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..rounds).map(round).unzip();
        let rates = |times: Vec<Duration>| {
            let rate = |time: &Duration| (size / MIB) as f64 / time.as_secs_f64();
            let mut rates = Vec::from_iter(times.iter().map(rate));
            rates.sort_by(f64::total_cmp);
            [rates[rounds / 2], rates[0], rates[rounds - 1]]
        };
        let ours = rates(ours);
        println!("{latency:?} a request; MiB/s as the median, least and most of {rounds}:");
        println!("  preload: {ours:.0?}");
        for (at, (mib, is_confined)) in DOWNLOADS.into_iter().enumerate() {
            let theirs = rates(theirs.iter().map(|times| times[at]).collect());
            let ratio = ours[0] / theirs[0];
            let cpus = if is_confined { "one CPU" } else { "all CPUs" };
            println!("  GETs of {mib} MiB on {cpus}: {theirs:.0?}; ratio {ratio:.2}");
        }
    }
}

/// From the command until the drives have every byte.
fn preload(origin: &MockS3, size: usize) -> Duration {
    let each = size / DRIVES * 9 / 8 + 32 * MIB;
    let drive = |number| format!("{{ path = 'drive{number}', size = {each} }}");
    let drives = Vec::from_iter((0..DRIVES).map(drive)).join(", ");
    let table = dataset_table(origin, "");
    // Fetches run on the CPUs that do not serve.
    let cpus = Machine::detect().cpus;
    let cores = &cpus[usize::from(cpus.len() > 1)..];
    let server = Server::start(&format!(
        "cores = {cores:?}\nmemory = '4GiB'\n[cache]\nram = '0'\ndrives = [{drives}]\n{table}"
    ));
    let mut command = forebay();
    command.args(["preload", DATASET, "--config"]);
    command.arg(server.home().join("forebay.toml"));
    command.args(["--admin", &server.admin.to_string()]);
    let (before, start) = (origin.bytes(), Instant::now());
    Process::run(&mut command, 0);
    wait_for("the drives to be written", || {
        let drives = || server.status().cache.drives.into_iter();
        let is_done = origin.bytes() - before >= size as u64
            && drives().map(|it| it.written_bytes).sum::<u64>() >= size as u64;
        is_done.then(|| start.elapsed())
    })
}

/// Direct writes to files that have their space, as a node's are, with no checksum or record.
fn download(origin: &MockS3, size: usize, part: usize) -> Duration {
    let home = scratch();
    let create = |number: usize| {
        let mut options = File::options();
        options
            .write(true)
            .create(true)
            .custom_flags(libc::O_DIRECT);
        let file = options.open(home.path().join(number.to_string())).unwrap();
        fallocate(&file, FallocateFlags::empty(), 0, (size / DRIVES) as u64).unwrap();
        file
    };
    let (files, start) = (Vec::from_iter((0..DRIVES).map(create)), Instant::now());
    download::in_parallel(origin, KEY, size, part, |number, bytes| {
        let offset = (number / DRIVES * part) as u64;
        files[number % DRIVES].write_all_at(bytes, offset).unwrap();
    });
    start.elapsed()
}
