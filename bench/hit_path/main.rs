//! The path of a hit with no socket: from a command's bytes to the slices that a send would take.
//!
//! An argument picks a case: `scaling`, `instructions` or `lines`. The last two run this program
//! again under Valgrind, and fail if the path has become worse. Without `--bench`, only a short
//! `scaling` runs, as a test.

#![allow(clippy::unwrap_used)]

mod lines;
mod rig;

use std::process::Command;
use std::sync::{Barrier, mpsc};
use std::time::Instant;
use std::{env, fs, thread};

use forebay::internals::cache::run_on;
use forebay::internals::config::Machine;
use rig::{BATCH, Bench, CORES};

/// For each command, in a release build on x86-64. Lower it when the path gets shorter.
const INSTRUCTIONS: f64 = 2050.0;
const ALLOWED_RISE: f64 = 1.1;
const COUNTED_BATCHES: usize = 200;

fn main() {
    let arguments = Vec::from_iter(env::args().skip(1));
    let filter = arguments.iter().find(|arg| !arg.starts_with('-'));
    let is_full = arguments.iter().any(|arg| arg == "--bench");
    match filter.map(String::as_str) {
        Some("counted") => Bench::new(64, false).core(0).serve_batches(COUNTED_BATCHES),
        Some("traced-ram") => lines::traced(false),
        Some("traced-drive") => lines::traced(true),
        Some("instructions") => instructions(),
        Some("lines") => lines::check(),
        Some("scaling") | None if is_full => scaling(4096, 100_000, 9),
        None => scaling(8, 10, 1),
        Some(other) => panic!("{other} is no case; choose scaling, instructions or lines"),
    }
}

/// Turns of one core and of both, one after the other.
fn scaling(files: u64, batches: usize, rounds: usize) {
    let (bench, cpus) = (Bench::new(files, false), Machine::detect().cpus);
    let (gate, (report, times)) = (Barrier::new(CORES), mpsc::channel());
    thread::scope(|scope| {
        for number in 0..CORES {
            let (bench, gate, report) = (&bench, &gate, report.clone());
            let cpu = cpus[number % cpus.len()];
            scope.spawn(move || {
                run_on(&[cpu]);
                let mut core = bench.core(number);
                for (round, cores) in (0..rounds).flat_map(|round| [(round, 1), (round, CORES)]) {
                    gate.wait();
                    if cores == CORES || round % CORES == number {
                        let start = Instant::now();
                        core.serve_batches(batches);
                        let rate = (batches * BATCH) as f64 / start.elapsed().as_secs_f64();
                        report.send((round, cores, rate)).unwrap();
                    }
                }
                gate.wait();
            });
        }
    });
    let mut rates = vec![[0.0; CORES]; rounds];
    for (round, cores, rate) in times.try_iter() {
        rates[round][cores - 1] += rate;
    }
    let median = |figure: fn(&[f64; CORES]) -> f64| {
        let mut all = Vec::from_iter(rates.iter().map(figure));
        *all.select_nth_unstable_by(rounds / 2, f64::total_cmp).1
    };
    println!(
        "million hits a second, of {files} files: {:.2} on one core, {:.2} on two; ratio {:.2}",
        median(|it| it[0]) / 1e6,
        median(|it| it[1]) / 1e6,
        median(|it| it[1] / it[0])
    );
}

fn instructions() {
    let profile = tempfile::NamedTempFile::new().unwrap();
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["-q", "--tool=callgrind", "--toggle-collect=*serve_batches*"]);
    valgrind.arg(format!("--callgrind-out-file={}", profile.path().display()));
    let status = valgrind.arg(env::current_exe().unwrap()).arg("counted");
    assert!(status.status().expect("install valgrind").success());
    let profile = fs::read_to_string(profile).unwrap();
    let total = profile.lines().find_map(|it| it.strip_prefix("totals: "));
    let each = total.unwrap().parse::<f64>().unwrap() / (COUNTED_BATCHES * BATCH) as f64;
    println!("{each:.0} instructions for each hit of 4 KiB in RAM, against {INSTRUCTIONS}");
    assert!(each <= INSTRUCTIONS * ALLOWED_RISE, "the path has grown");
    assert!(each > INSTRUCTIONS / 2.0, "lower INSTRUCTIONS, if it is so");
}
