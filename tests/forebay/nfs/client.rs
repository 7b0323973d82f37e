//! A small NFSv4.1 client, which sends exactly what it is told to and never retries.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use crate::process::Server;

// Statuses (RFC 8881, 15.1).
pub const PERM: u32 = 1;
pub const NOENT: u32 = 2;
pub const IO: u32 = 5;
pub const ACCESS: u32 = 13;
pub const NOTDIR: u32 = 20;
pub const ISDIR: u32 = 21;
pub const ROFS: u32 = 30;
pub const STALE: u32 = 70;
pub const BADHANDLE: u32 = 10001;
pub const DELAY: u32 = 10008;
pub const DENIED: u32 = 10010;
pub const GRACE: u32 = 10013;
pub const SHARE_DENIED: u32 = 10015;
pub const BAD_STATEID: u32 = 10025;
pub const NO_GRACE: u32 = 10033;
pub const BADXDR: u32 = 10036;
pub const OPENMODE: u32 = 10038;
pub const BADSESSION: u32 = 10052;
pub const SEQ_MISORDERED: u32 = 10063;
pub const SEQ_FALSE_RETRY: u32 = 10076;
/// No status of NFS: the connection ended before the reply.
pub const HUNG_UP: u32 = u32::MAX;

// Operations (RFC 8881, 16.2.1). The operation READ is `read`.
pub const CLOSE: u32 = 4;
pub const COMMIT: u32 = 5;
pub const CREATE: u32 = 6;
pub const GETATTR: u32 = 9;
pub const GETFH: u32 = 10;
pub const LOCK: u32 = 12;
pub const LOCKU: u32 = 14;
pub const LOOKUP: u32 = 15;
pub const LOOKUPP: u32 = 16;
pub const OPEN: u32 = 18;
pub const OPEN_DOWNGRADE: u32 = 21;
pub const PUTFH: u32 = 22;
pub const PUTROOTFH: u32 = 24;
pub const READDIR: u32 = 26;
pub const REMOVE: u32 = 28;
pub const RENAME: u32 = 29;
pub const SAVEFH: u32 = 32;
pub const SETATTR: u32 = 34;
pub const WRITE: u32 = 38;
pub const EXCHANGE_ID: u32 = 42;
pub const CREATE_SESSION: u32 = 43;
pub const SEQUENCE: u32 = 53;
pub const RECLAIM_COMPLETE: u32 = 58;

// The access of an open.
pub const READ: u32 = 1;
pub const BOTH: u32 = 3;

pub const SLOTS: usize = 64;

pub type Handle = Vec<u8>;
pub type StateId = [u8; 16];
pub const ANONYMOUS: StateId = [0; 16];

/// XDR that is being written.
#[derive(Clone, Default)]
pub struct Xdr(pub Vec<u8>);

pub fn op(code: u32) -> Xdr {
    Xdr::default().words(&[code])
}

impl Xdr {
    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn words(self, words: &[u32]) -> Self {
        (words.iter()).fold(self, |xdr, word| xdr.raw(&word.to_be_bytes()))
    }

    pub fn long(self, value: u64) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        let mut xdr = self.words(&[bytes.len() as u32]).raw(bytes);
        xdr.0.resize(xdr.0.len().next_multiple_of(4), 0);
        xdr
    }

    /// With a mark in front.
    pub fn record(&self) -> Vec<u8> {
        op(1 << 31 | self.0.len() as u32).raw(&self.0).0
    }
}

/// XDR that is being read.
#[derive(Debug, PartialEq)]
pub struct Reply {
    bytes: Vec<u8>,
    at: usize,
}

impl Reply {
    pub fn take(&mut self, count: usize) -> &[u8] {
        self.at += count;
        &self.bytes[self.at - count..self.at]
    }

    pub fn word(&mut self) -> u32 {
        u32::from_be_bytes(self.take(4).try_into().unwrap())
    }

    pub fn long(&mut self) -> u64 {
        u64::from_be_bytes(self.take(8).try_into().unwrap())
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        let length = self.word() as usize;
        self.take(length.next_multiple_of(4))[..length].to_vec()
    }

    pub fn id(&mut self) -> [u8; 16] {
        self.take(16).try_into().unwrap()
    }

    pub fn rest(&mut self) -> Vec<u32> {
        let words = (self.bytes.len() - self.at) / 4;
        (0..words).map(|_| self.word()).collect()
    }

    /// The data of a READ's result, and whether the file ends with it.
    pub fn data(mut self) -> (Vec<u8>, bool) {
        let is_end = self.word() == 1;
        let data = self.bytes();
        assert_eq!(self.at, self.bytes.len());
        (data, is_end)
    }

    /// Goes past the headers, a SEQUENCE if there is one, and `skipped` results that are empty.
    pub fn result(mut self, skipped: usize) -> Result<Self, u32> {
        assert_eq!(self.take(20)[4..], [0; 16], "the call was not accepted");
        let status = self.word();
        if status != 0 {
            return Err(status);
        }
        let _tag_and_count = (self.bytes(), self.word());
        if self.long() == u64::from(SEQUENCE) << 32 {
            self.take(36 + 8 * skipped + 8);
        }
        Ok(self)
    }
}

pub fn read(state: StateId, offset: u64, count: usize) -> Xdr {
    op(25).raw(&state).long(offset).words(&[count as u32])
}

/// An OPEN up to whether it creates.
pub fn open(access: u32, deny: u32) -> Xdr {
    op(OPEN).words(&[0, access, deny]).long(0).bytes("opener")
}

/// A write lock by a new owner.
pub fn lock(open: StateId, owner: &str, (offset, length): (u64, u64), is_reclaim: bool) -> Xdr {
    let range = op(LOCK)
        .words(&[2, is_reclaim.into()])
        .long(offset)
        .long(length);
    let locker = range.words(&[1, 0]).raw(&open).words(&[0]);
    locker.long(0).bytes(owner)
}

pub struct Client {
    pub stream: TcpStream,
    pub uid: u32,
    session: [u8; 16],
    numbers: [u32; SLOTS],
    xid: u32,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        let patience = Some(Duration::from_secs(120));
        stream.set_read_timeout(patience).unwrap();
        Self {
            stream,
            uid: 0,
            session: [0; 16],
            numbers: [0; SLOTS],
            xid: 0,
        }
    }

    /// A client with a session, and nothing to reclaim.
    pub fn mount(server: &Server, name: &str) -> Self {
        let mut client = Self::join(server.status().nfs[0], name);
        client.complete_reclaim();
        client
    }

    /// A client with a session, which has yet to say that it has nothing more to reclaim.
    pub fn join(address: SocketAddr, name: &str) -> Self {
        let mut client = Self::connect(address);
        let mut identity = client.alone(op(EXCHANGE_ID).long(1).bytes(name).words(&[0, 0, 0]));
        let create = op(CREATE_SESSION)
            .long(identity.long())
            .words(&[identity.word(), 0]);
        let channel = [0, 2 << 20, 2 << 20, 4096, 16, SLOTS as u32, 0];
        let create = create.words(&channel).words(&channel).words(&[0, 0]);
        client.session = client.alone(create).id();
        client
    }

    pub fn complete_reclaim(&mut self) {
        self.run(&[op(RECLAIM_COMPLETE).words(&[0])]).unwrap();
    }

    /// The same session on another connection.
    pub fn reconnect(&self) -> Self {
        let stream = Self::connect(self.stream.peer_addr().unwrap()).stream;
        Self { stream, ..*self }
    }

    pub fn call(&mut self, ops: &[Xdr]) -> Xdr {
        self.xid += 1;
        let credential = op(0).bytes("test").words(&[self.uid, self.uid, 0]);
        let header = op(self.xid).words(&[0, 2, 100_003, 4, 1, 1]);
        let preamble = [0, 0, 0, 1, ops.len() as u32];
        let call = header.bytes(credential.0).words(&preamble);
        ops.iter().fold(call, |call, op| call.raw(&op.0))
    }

    /// The next call on a slot.
    pub fn sequenced(&mut self, slot: usize, ops: &[Xdr]) -> Xdr {
        self.numbers[slot] += 1;
        let words = [self.numbers[slot], slot as u32, slot as u32, 0];
        self.call(&[&[op(SEQUENCE).raw(&self.session).words(&words)], ops].concat())
    }

    pub fn send(&mut self, call: &Xdr) {
        self.stream.write_all(&call.record()).unwrap();
    }

    /// The next reply and its XID, or None if the server has closed the connection.
    pub fn receive(&mut self) -> Option<(u32, Reply)> {
        let mut mark = [0; 4];
        if let Err(error) = self.stream.read_exact(&mut mark) {
            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "no reply");
            return None;
        }
        let mut bytes = vec![0; (u32::from_be_bytes(mark) ^ 1 << 31) as usize];
        self.stream.read_exact(&mut bytes).ok()?;
        let mut reply = Reply { bytes, at: 0 };
        Some((reply.word(), reply))
    }

    pub fn exchange(&mut self, call: &Xdr) -> Reply {
        self.try_exchange(call).expect("the server hung up")
    }

    fn try_exchange(&mut self, call: &Xdr) -> Option<Reply> {
        self.stream.write_all(&call.record()).ok()?;
        let (xid, reply) = self.receive()?;
        assert_eq!(xid.to_be_bytes(), call.0[..4], "another reply came first");
        Some(reply)
    }

    fn alone(&mut self, op: Xdr) -> Reply {
        let call = self.call(&[op]);
        self.exchange(&call).result(0).unwrap()
    }

    /// The result of the last operation. Those before it must have empty ones.
    pub fn run(&mut self, ops: &[Xdr]) -> Result<Reply, u32> {
        let call = self.sequenced(0, ops);
        (self.try_exchange(&call).ok_or(HUNG_UP)?).result(ops.len() - 1)
    }

    pub fn on(&mut self, file: &Handle, last: Xdr) -> Result<Reply, u32> {
        self.run(&[op(PUTFH).bytes(file), last])
    }

    /// Sends a READ and returns its XID.
    pub fn start_read(&mut self, slot: usize, file: &Handle, offset: u64, count: usize) -> u32 {
        let call = self.sequenced(
            slot,
            &[op(PUTFH).bytes(file), read(ANONYMOUS, offset, count)],
        );
        self.send(&call);
        self.xid
    }

    pub fn find(&mut self, path: &str) -> Result<Handle, u32> {
        let lookups = path.split('/').map(|name| op(LOOKUP).bytes(name));
        let ops = [op(PUTROOTFH)]
            .into_iter()
            .chain(lookups)
            .chain([op(GETFH)]);
        Ok(self.run(&Vec::from_iter(ops))?.bytes())
    }

    pub fn handles<const N: usize>(&mut self, paths: [&str; N]) -> [Handle; N] {
        paths.map(|path| self.find(path).unwrap())
    }

    pub fn open(&mut self, file: &Handle, access: u32, deny: u32) -> Result<StateId, u32> {
        Ok(self.on(file, open(access, deny).words(&[0, 4]))?.id())
    }

    pub fn reclaim(&mut self, file: &Handle, access: u32) -> Result<StateId, u32> {
        Ok(self.on(file, open(access, 0).words(&[0, 1, 0]))?.id())
    }

    /// Makes a file that must not exist, and leaves it open.
    pub fn create(&mut self, path: &str, mode: u32) -> Result<(Handle, StateId), u32> {
        let (directory, name) = path.rsplit_once('/').unwrap();
        let create = open(BOTH, 0)
            .words(&[1, 1, 2, 0, 2, 4, mode, 0])
            .bytes(name);
        let directory = self.find(directory)?;
        let state = self.on(&directory, create)?.id();
        Ok((self.find(path)?, state))
    }

    pub fn write(&mut self, file: &Handle, state: StateId, bytes: &[u8]) -> Result<(), u32> {
        let write = op(WRITE).raw(&state).long(0).words(&[2]).bytes(bytes);
        assert_eq!(self.on(file, write)?.word() as usize, bytes.len());
        Ok(())
    }

    pub fn close(&mut self, file: &Handle, state: StateId) {
        self.on(file, op(CLOSE).words(&[0]).raw(&state)).unwrap();
    }

    /// The names and cookies of one READDIR, and whether they are the last.
    pub fn list(&mut self, directory: &Handle, cookie: u64) -> (Vec<(String, u64)>, bool) {
        let list = op(READDIR).long(cookie).long(0).words(&[0, 3000, 0]);
        let (mut reply, mut entries) = (self.on(directory, list).unwrap(), Vec::new());
        let _verifier = reply.long();
        while reply.word() == 1 {
            let cookie = reply.long();
            entries.push((String::from_utf8(reply.bytes()).unwrap(), cookie));
            assert_eq!(reply.long(), 0, "attributes that were not asked for");
        }
        (entries, reply.word() == 1)
    }
}
