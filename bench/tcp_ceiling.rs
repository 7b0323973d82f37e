//! The most that loopback TCP gives a storage protocol: requests and replies of NVMe/TCP's sizes,
//! with no parsing, lookup or checksum. Both ends poll. `bench/compare` builds and runs this.
//!
//! ```text
//! tcp_ceiling serve PORT SOURCE_BYTES
//! tcp_ceiling read PORT SIZE DEPTH read|randread WARM_UP_SECONDS SECONDS
//! ```

use std::collections::VecDeque;
use std::error::Error;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// A command capsule. Ours starts with the size and the index of the block that it wants.
const REQUEST: usize = 72;
/// The header before a reply's data.
const HEADER: [u8; 24] = [0; 24];
/// The most requests answered by one system call, at two of Linux's 1024 vectors each.
const BATCH: usize = 128;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", port, bytes] => serve(port.parse()?, bytes.parse()?)?,
        ["read", port, size, depth, pattern, warm_up, seconds] => {
            let mut client = Client::connect(port.parse()?, size.parse()?, depth.parse()?)?;
            client.random = pattern == "randread";
            client.run(Duration::from_secs(warm_up.parse()?))?;
            let mut latencies = client.run(Duration::from_secs(seconds.parse()?))?;
            latencies.sort_unstable();
            let count = latencies.len();
            let at = |percent| latencies.get(count * percent / 100).ok_or("no replies");
            println!("{count} {} {}", at(50)?, at(99)?);
        }
        _ => return Err("the top of tcp_ceiling.rs gives the usage".into()),
    }
    Ok(())
}

/// Polls until the socket has moved some bytes.
fn spin(mut transfer: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match transfer() {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

fn send(stream: &mut TcpStream, mut parts: &mut [IoSlice]) -> io::Result<()> {
    while !parts.is_empty() {
        let sent = spin(|| stream.write_vectored(parts))?;
        IoSlice::advance_slices(&mut parts, sent);
    }
    Ok(())
}

fn polled(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    Ok(stream)
}

fn serve(port: u16, bytes: usize) -> io::Result<()> {
    // Not zeros: untouched pages are all the same page, which would stay in the CPU's cache.
    let source = vec![0xa5; bytes];
    for stream in TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.incoming() {
        // A client ends its run by closing the connection.
        let _ = answer(polled(stream?)?, &source);
    }
    Ok(())
}

fn answer(mut stream: TcpStream, source: &[u8]) -> io::Result<()> {
    let mut inbox = [0; BATCH * REQUEST];
    let mut filled = 0;
    let mut parts = Vec::new();
    loop {
        filled += spin(|| stream.read(&mut inbox[filled..]))?;
        let (requests, rest) = inbox[..filled].as_chunks::<REQUEST>();
        parts.clear();
        for request in requests {
            let [size, index] = [0, 1].map(|n| usize::from_le_bytes(request.as_chunks().0[n]));
            let start = index % (source.len() / size) * size;
            parts.extend([&HEADER, &source[start..][..size]].map(IoSlice::new));
        }
        send(&mut stream, &mut parts)?;
        let rest = rest.len();
        inbox.copy_within(filled - rest..filled, 0);
        filled = rest;
    }
}

struct Client {
    stream: TcpStream,
    size: usize,
    depth: usize,
    random: bool,
    requested: usize,
    /// When each request in flight was sent.
    sent: VecDeque<Instant>,
    /// A buffer for each request in flight, end to end, and how far replies have filled them.
    buffers: Vec<u8>,
    filled: usize,
}

impl Client {
    fn connect(port: u16, size: usize, depth: usize) -> io::Result<Self> {
        Ok(Self {
            stream: polled(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?)?,
            size,
            depth,
            random: false,
            requested: 0,
            sent: VecDeque::new(),
            buffers: vec![0; depth * (HEADER.len() + size)],
            filled: 0,
        })
    }

    /// Returns the latency of each reply, in nanoseconds.
    fn run(&mut self, time: Duration) -> io::Result<Vec<u64>> {
        let reply = HEADER.len() + self.size;
        let mut latencies = Vec::new();
        let mut outbox = Vec::new();
        let mut now = Instant::now();
        let end = now + time;
        while now < end {
            outbox.clear();
            while self.sent.len() < self.depth {
                outbox.extend(self.next_request());
                self.sent.push_back(now);
            }
            if !outbox.is_empty() {
                send(&mut self.stream, &mut [IoSlice::new(&outbox)])?;
            }
            let received = spin(|| self.stream.read(&mut self.buffers[self.filled..]))?;
            now = Instant::now();
            let done = self.sent.drain(..(self.filled % reply + received) / reply);
            latencies.extend(done.map(|sent| (now - sent).as_nanos() as u64));
            self.filled = (self.filled + received) % self.buffers.len();
        }
        Ok(latencies)
    }

    fn next_request(&mut self) -> [u8; REQUEST] {
        self.requested += 1;
        // Fibonacci hashing scatters consecutive numbers.
        let scattered = self.requested.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24;
        let index = if self.random {
            scattered
        } else {
            self.requested
        };
        let mut request = [0; REQUEST];
        request[..8].copy_from_slice(&self.size.to_le_bytes());
        request[8..16].copy_from_slice(&index.to_le_bytes());
        request
    }
}
