//! Checksums: what every hit on a drive pays to verify its blocks, beside a plain copy of them.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use forebay::internals::buffer::BLOCK;
use forebay::internals::buffer::crc::of_blocks;
use forebay::internals::cache::{ContentId, Owner};

fn checksum(criterion: &mut Criterion) {
    let owner = Owner {
        drive_id: 1,
        content: ContentId(1024),
    };
    let mut group = criterion.benchmark_group("checksum");
    for (name, blocks) in [("4KiB", 1), ("128KiB", 32), ("1MiB", 256)] {
        let mut data = vec![0; blocks * BLOCK];
        fastrand::Rng::with_seed(1).fill(&mut data);
        let stored: Vec<_> = owner.checksums(0, of_blocks(&data)).collect();
        group.throughput(Throughput::Bytes(data.len() as u64));
        group.bench_function(format!("{name}/verify"), |bencher| {
            bencher.iter(|| {
                let actual = black_box(owner).checksums(0, of_blocks(black_box(&data)));
                assert!(actual.eq(stored.iter().copied()));
            });
        });
        let mut copy = data.clone();
        group.bench_function(format!("{name}/copy"), |bencher| {
            bencher.iter(|| black_box(&mut copy).copy_from_slice(black_box(&data)));
        });
    }
}

criterion_group!(benches, checksum);
criterion_main!(benches);
