//! A plain parallel download, which cold reads and fills are measured against.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use forebay::internals::buffer::{BLOCK, Pool};

use crate::mock_s3::{BUCKET, MockS3};

pub const PARALLEL_GETS: usize = 32;

/// Gets an object in parts of this size. `keep` has each one's number, and its bytes, aligned.
pub fn in_parallel(
    origin: &MockS3,
    key: &str,
    size: usize,
    part: usize,
    keep: impl Fn(usize, &[u8]) + Sync,
) {
    let (next, endpoint) = (AtomicUsize::new(0), origin.endpoint());
    let work = || {
        let stream = TcpStream::connect(endpoint.trim_start_matches("http://")).unwrap();
        stream.set_nodelay(true).unwrap();
        let mut stream = BufReader::new(stream);
        let mut body = Pool::new(part).unwrap().take(part / BLOCK).unwrap();
        while let first = next.fetch_add(part, Relaxed)
            && first < size
        {
            let last = first + part - 1;
            let request =
                format!("GET /{BUCKET}/{key} HTTP/1.1\r\nrange: bytes={first}-{last}\r\n\r\n");
            stream.get_mut().write_all(request.as_bytes()).unwrap();
            let lines = stream.by_ref().lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            assert!(head[0].contains(" 206 "), "{head:?}");
            stream.read_exact(&mut body).unwrap();
            keep(first / part, &body);
        }
    };
    thread::scope(|scope| {
        for _ in 0..PARALLEL_GETS {
            scope.spawn(work);
        }
    });
}
