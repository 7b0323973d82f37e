//! What a reader gets from a cold node, with an origin that adds 30 ms to each request.
//!
//! Each figure is a ratio within one run. Without `--bench` the sizes are small, as a test.
//! An argument picks a case: `sequential`, `hang`, `scattered` or `epochs`.

#![allow(clippy::unwrap_used, dead_code)]

mod download;
#[path = "../tests/forebay/mock_s3.rs"]
mod mock_s3;
#[path = "../tests/forebay/process.rs"]
mod process;
#[path = "../tests/forebay/served.rs"]
mod served;

use std::ops::Range;
use std::time::{Duration, Instant};

use download::PARALLEL_GETS;
use mock_s3::Fault;
use process::wait_for;
use served::{Host, LONGEST, MIB, Served, cache, pieces};

const LATENCY: Duration = Duration::from_millis(30);

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (mib, rounds, hits) = match arguments.iter().any(|arg| arg == "--bench") {
        true => (1024, 3, 50_000),
        false => (16, 1, 200),
    };
    let filter = arguments.iter().find(|arg| !arg.starts_with('-'));
    let wants = |case: &str| filter.is_none_or(|part| case.contains(part.as_str()));
    if wants("sequential") {
        for has_drive in [false, true] {
            sequential(mib * MIB, has_drive, rounds.min(2));
        }
    }
    if wants("hang") {
        (0..rounds).for_each(|_| hits_while_misses_hang(hits));
    }
    if wants("scattered") {
        scattered(mib * MIB);
    }
    if wants("epochs") {
        for file_size in [4 * MIB, MIB / 4] {
            for eviction in ["keep", "lru"] {
                shuffled_epochs((mib / 2).max(32), file_size, eviction);
            }
        }
    }
}

fn settings(drive_bytes: Option<usize>) -> String {
    let drive = |bytes| format!("{{ path = 'drive', size = {} }}", bytes + 32 * MIB);
    let drive = drive_bytes.map(drive).unwrap_or_default();
    format!("memory = '2GiB'\n[cache]\nram = '512MiB'\ndrives = [{drive}]\n")
}

/// One reader at depth 1 with reads of 128 KiB, against parallel GETs that drop their bytes.
/// Round 0 also pays for the node's first touch of its memory.
fn sequential(size: usize, has_drive: bool, rounds: usize) {
    let drive = has_drive.then_some((size + size / 16) * (rounds + 1));
    // Backwards, so that prefetch never runs on into the file of the next round.
    let name = |round: usize| (rounds - round).to_string();
    let served = Served::start(&settings(drive), (0..=rounds).map(|it| (name(it), size)));
    served.origin.inject(|_| Some(Fault::Delay(LATENCY)));
    let rate = |start: Instant| (size / MIB) as f64 / start.elapsed().as_secs_f64();
    for round in 0..=rounds {
        let direct = [1, 4, 8].map(|mib| {
            let start = Instant::now();
            download::in_parallel(&served.origin, &name(round), size, mib * MIB, |_, _| ());
            rate(start)
        });
        let (mut host, before, start) = (served.host(), served.origin.bytes(), Instant::now());
        for blocks in pieces(served.image.blocks_of(&name(round)), 32) {
            assert!(host.read(blocks).is_success());
        }
        let cold = rate(start);
        served.settle();
        let fetched = (served.origin.bytes() - before) as f64 / size as f64;
        let place = if has_drive { "a drive" } else { "RAM" };
        println!(
            "cold sequential into {place}, round {round}: {cold:.0} MiB/s, fetching {fetched:.2} \
             times the file; {PARALLEL_GETS} GETs of 1, 4 and 8 MiB: {direct:.0?} MiB/s; ratios {:.2?}",
            direct.map(|direct| cold / direct)
        );
    }
}

/// Reads of 4 KiB anywhere in eight large files, too few to meet often in one extent.
fn scattered(size: usize) {
    let served = Served::start(&settings(Some(size)), (0..8).map(|file| (file, size / 8)));
    served.origin.inject(|_| Some(Fault::Delay(LATENCY)));
    let (mut random, reads) = (fastrand::Rng::with_seed(1), size / MIB / 8);
    served.host().check_each((0..reads).map(|_| {
        let file = served.image.blocks_of(&random.u8(..8).to_string());
        let block = random.u64(file);
        block..block + 1
    }));
    served.settle();
    let fetched = served.origin.bytes() as f64 / (reads * MIB) as f64;
    println!("cold scattered reads: {fetched:.2} MiB fetched for each of {reads}");
}

/// Whole files in a new order each epoch, with a drive of half their size. What the origin did not
/// send counts as a hit, so prefetch can only lower the ratio.
fn shuffled_epochs(mib: usize, file_size: usize, eviction: &str) {
    let mut files = Vec::from_iter((0..mib * MIB / file_size).map(|file| format!("{file:05}")));
    let served = Served::start_with(
        &cache(0, &[mib / 2]),
        &format!("eviction = '{eviction}'"),
        files.iter().map(|file| (file, file_size)),
    );
    served.origin.inject(|_| Some(Fault::Delay(LATENCY)));
    let (mut host, mut random) = (served.host(), fastrand::Rng::with_seed(1));
    let ratios = [(); 4].map(|()| {
        let before = served.origin.bytes();
        random.shuffle(&mut files);
        let reads = |file: &String| pieces(served.image.blocks_of(file), LONGEST);
        host.check_each(files.iter().flat_map(reads));
        served.settle();
        1.0 - (served.origin.bytes() - before) as f64 / (mib * MIB) as f64
    });
    let (count, kib) = (files.len(), file_size >> 10);
    println!("{count} files of {kib} KiB, {eviction}: hit ratio by epoch {ratios:.2?}");
}

/// Reads of 4 KiB at depth 1, before and while 128 misses wait, some of them on the same queue.
fn hits_while_misses_hang(hits: usize) {
    let served = Served::start(&settings(Some(0)), [("cold", 128 * MIB), ("warm", 8 * MIB)]);
    let (mut host, warm) = (served.host(), served.image.blocks_of("warm"));
    host.check(warm.clone());
    served.settle();
    let normal = p99(&mut host, &warm, hits);

    served.origin.hang(true);
    let (cold, before) = (served.image.blocks_of("cold"), served.origin.gets());
    let mut misses = cold.step_by(256).map(|block| block + 1..block + 2);
    let mut others: Vec<_> = (0..15).map(|_| served.host()).collect();
    for host in others.iter_mut().chain([&mut host]) {
        host.start(misses.by_ref().take(8));
    }
    let are_hanging = || (served.origin.gets() >= before + 32).then_some(());
    wait_for("misses to hang", are_hanging);
    let hanging = p99(&mut host, &warm, hits);
    println!(
        "hits while misses hang: p99 {hanging:.1?} against {normal:.1?}; ratio {:.2}",
        hanging.div_duration_f64(normal)
    );
}

fn p99(host: &mut Host, blocks: &Range<u64>, count: usize) -> Duration {
    let mut random = fastrand::Rng::with_seed(1);
    let time = |_| {
        let (block, start) = (random.u64(blocks.clone()), Instant::now());
        assert!(host.read(block..block + 1).is_success());
        start.elapsed()
    };
    let mut times: Vec<_> = (0..count).map(time).collect();
    *times.select_nth_unstable(count * 99 / 100).1
}
