//! Bad requests get errors, and harm no other client.

use std::io::Write;

use super::client::*;
use super::datasets::serve;
use crate::served::content;

#[test]
fn bad_rpc_gets_its_error_or_ends_its_own_connection() {
    let (_served, mut client) = serve([("a", 10)]);
    let header = |words: [u32; 4]| op(7).words(&[0]).words(&words).words(&[0; 4]);
    let accepted = |rest: &[u32]| [&[1, 0, 0, 0], rest].concat();
    for (call, answer) in [
        (header([2, 100_003, 4, 0]), accepted(&[0])),
        (header([2, 100_005, 3, 0]), accepted(&[1])),
        (header([2, 100_003, 3, 0]), accepted(&[2, 4, 4])),
        (header([2, 100_003, 4, 2]), accepted(&[3])),
        (
            header([2, 100_003, 4, 1]).words(&[u32::MAX]),
            accepted(&[4]),
        ),
        (header([3, 100_003, 4, 1]), vec![1, 1, 0, 2, 2]),
        (
            op(7).words(&[0, 2, 100_003, 4, 1, 1, u32::MAX]),
            vec![1, 1, 1, 1],
        ),
        (
            header([2, 100_003, 4, 1]).words(&[0, 2, 9]),
            accepted(&[0, 10021, 0, 0]),
        ),
        (
            header([2, 100_003, 4, 1]).words(&[0, 1, u32::MAX]),
            accepted(&[0, 10036, 0, 0]),
        ),
    ] {
        assert_eq!(client.exchange(&call).rest(), answer);
    }
    let too_long = op(1 << 20).raw(&vec![0; 1 << 20]).words(&[1 << 20]);
    for bytes in [
        op(u32::MAX).0,
        op(1 << 31).0,
        b"GET / HTTP/1.0\r\n\r\n".to_vec(),
        too_long.0,
    ] {
        let mut other = client.reconnect();
        other.stream.write_all(&bytes).unwrap();
        assert!(other.receive().is_none());
    }
    // One that stops in the middle of a long request holds nobody up.
    let mut stalled = client.reconnect();
    stalled.stream.write_all(&op(1 << 31 | 1 << 20).0).unwrap();

    let call = client.sequenced(0, &[op(PUTROOTFH), op(GETFH)]);
    for (at, fragment) in call.0.chunks(7).enumerate() {
        let mark = u32::from(7 * at + 7 >= call.0.len()) << 31 | fragment.len() as u32;
        client.stream.write_all(&op(mark).raw(fragment).0).unwrap();
    }
    client.receive().unwrap().1.result(1).unwrap();
}

#[test]
fn bad_names_and_handles_get_errors() {
    let (_served, mut client) = serve([("d/a", 10), ("secret", 10)]);
    let [directory, file] = client.handles(["datasets/data/d", "datasets/data/d/a"]);
    let (invalid, too_long, bad_character, bad_name) = (22, 63, 10040, 10041);
    for (name, status) in [
        ("", invalid),
        (".", bad_name),
        ("..", bad_name),
        ("../secret", bad_character),
        ("a\0", bad_character),
        (&"n".repeat(256), too_long),
        (&"n".repeat(500_000), too_long),
    ] {
        assert_eq!(client.on(&directory, op(LOOKUP).bytes(name)), Err(status));
    }
    assert_eq!(
        client.on(&directory, op(LOOKUP).words(&[u32::MAX])),
        Err(BADXDR)
    );
    assert_eq!(client.on(&directory, read(ANONYMOUS, 0, 1)), Err(ISDIR));
    assert_eq!(client.on(&file, op(LOOKUP).bytes("a")), Err(NOTDIR));
    assert_eq!(client.on(&file[1..].to_vec(), op(GETFH)), Err(BADHANDLE));
    assert_eq!(client.on(&file, read([7; 16], 0, 1)), Err(BAD_STATEID));
    let past_the_end = client.on(&file, read(ANONYMOUS, u64::MAX, 9)).unwrap();
    assert_eq!(past_the_end.data(), (Vec::new(), true));
}

/// Sends each of these operations on `target` many times, with words changed at random.
pub fn send_mutations(client: &mut Client, target: &Handle, ops: &[Xdr]) {
    const EDGES: [u32; 8] = [0, 1, 2, 3, 4096, 1 << 31, u32::MAX - 1, u32::MAX];
    let (mut random, mut succeeded) = (fastrand::Rng::with_seed(1), 0);
    for last in ops.iter().cycle().take(2000) {
        let mut both = [op(PUTFH).bytes(target), last.clone()];
        for _ in 0..random.u32(1..4) {
            let words = &mut both[usize::from(random.u8(..4) > 0)].0;
            let at = 4 * random.usize(..words.len() / 4);
            let word = [random.u32(..64), random.choice(EDGES).unwrap()][random.usize(..2)];
            words[at..at + 4].copy_from_slice(&word.to_be_bytes());
        }
        let call = client.sequenced(0, &both);
        succeeded += usize::from(client.exchange(&call).rest()[5] == 0);
    }
    assert!((20..1980).contains(&succeeded), "{succeeded} succeeded");
}

#[test]
fn mutated_requests_for_a_dataset_are_all_answered() {
    let (_served, mut client) = serve([("d/a", 5000)]);
    let [directory, file] = client.handles(["datasets/data/d", "datasets/data/d/a"]);
    let all = [2, !0, 0x00be_ffff];
    let list = op(READDIR).long(0).long(0).words(&[0, 4096]).words(&all);
    send_mutations(
        &mut client,
        &directory,
        &[list, op(LOOKUP).bytes("a"), op(LOOKUPP)],
    );
    send_mutations(
        &mut client,
        &file,
        &[read(ANONYMOUS, 1, 4500), op(GETATTR).words(&all)],
    );
    let data = client.on(&file, read(ANONYMOUS, 0, 5000)).unwrap().data();
    assert_eq!(data.0, content("d/a", 5000));
}
