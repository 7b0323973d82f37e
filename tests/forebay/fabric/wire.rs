//! A host that can send anything. Its framing is written out from the NVMe/TCP specification, and
//! shares no code with the target's.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use forebay::internals::nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, Fabrics};
use forebay::internals::nvme::register::Configuration;
use forebay::internals::nvme::{Command, Completion, Sgl, Text};
use zerocopy::{FromBytes, IntoBytes};

use crate::served::{BLOCK, Served};

pub const IC_REQ: u8 = 0;
pub const IC_RESP: u8 = 1;
pub const C2H_TERM_REQ: u8 = 3;
pub const CAPSULE_CMD: u8 = 4;
pub const CAPSULE_RESP: u8 = 5;
pub const H2C_DATA: u8 = 6;
pub const C2H_DATA: u8 = 7;

/// The entries of each queue.
pub const ENTRIES: u16 = 32;

pub struct Wire {
    pub socket: TcpStream,
    /// Whether it has asked for both digests.
    digests: bool,
}

pub struct Pdu {
    pub kind: u8,
    /// All of the header, the common part included.
    pub header: Vec<u8>,
    pub data: Vec<u8>,
}

/// CRC-32C, a bit at a time.
fn digest(bytes: &[u8]) -> [u8; 4] {
    let step = |crc: u32, _| crc >> 1 ^ ((crc & 1) * 0x82f6_3b78);
    let byte = |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step);
    (!bytes.iter().fold(!0, byte)).to_le_bytes()
}

pub fn ic_req(digests: bool) -> Vec<u8> {
    let mut pdu = vec![0; 128];
    (pdu[0], pdu[2], pdu[4], pdu[11]) = (IC_REQ, 128, 128, 3 * u8::from(digests));
    pdu
}

pub fn read(cid: u16, block: u64, blocks: u32) -> Command {
    let room = Sgl::new(Sgl::TRANSPORT, blocks * BLOCK as u32);
    Command::read(1, block, blocks).with_cid(cid).with_sgl(room)
}

impl Wire {
    /// A socket that has sent nothing.
    pub fn dial(served: &Served) -> Self {
        let socket = TcpStream::connect(served.server.tcp).unwrap();
        socket.set_nodelay(true).unwrap();
        let patience = Some(Duration::from_secs(120));
        socket.set_read_timeout(patience).unwrap();
        socket.set_write_timeout(patience).unwrap();
        let digests = false;
        Self { socket, digests }
    }

    /// A connection that is ready for Connect.
    pub fn open(served: &Served, digests: bool) -> Self {
        let mut wire = Self::dial(served);
        wire.send(&ic_req(digests));
        let reply = wire.receive().unwrap();
        let agreed = 3 * u8::from(digests);
        assert_eq!((reply.kind, reply.header[11]), (IC_RESP, agreed));
        wire.digests = digests;
        wire
    }

    /// The admin queue of an enabled controller, and an I/O queue.
    pub fn queues(served: &Served, digests: bool) -> (Self, Self) {
        let [mut admin, mut io] = [(); 2].map(|()| Self::open(served, digests));
        let controller = admin.run(&admin.connect(served, 0, ANY_CONTROLLER));
        let enable = Fabrics::configure(Configuration::ENABLED);
        let enable = enable.command().with_sgl(Sgl::new(Sgl::TRANSPORT, 0));
        admin.run(&admin.capsule(enable, &[]));
        io.run(&io.connect(served, 1, controller as u16));
        (admin, io)
    }

    /// A Connect with its data in the capsule.
    pub fn connect(&self, served: &Served, queue: u16, controller: u16) -> Vec<u8> {
        let connect = Fabrics::Connect(Connect {
            queue: queue.into(),
            sq_size: (ENTRIES - 1).into(),
            ..Connect::default()
        });
        let data = ConnectData {
            host_id: [7; 16],
            controller: controller.into(),
            subsystem_nqn: Text::nqn(&served.image.nqn),
            host_nqn: Text::nqn("nqn.2026-12.dev.forebay:test-host"),
            ..ConnectData::default()
        };
        let sgl = Sgl::new(Sgl::IN_CAPSULE, size_of_val(&data) as u32);
        self.capsule(connect.command().with_sgl(sgl), data.as_bytes())
    }

    pub fn capsule(&self, command: Command, data: &[u8]) -> Vec<u8> {
        self.frame(CAPSULE_CMD, command.as_bytes(), data)
    }

    /// A PDU whose header goes on with `rest` after the common part.
    pub fn frame(&self, kind: u8, rest: &[u8], data: &[u8]) -> Vec<u8> {
        let (header_digest, data_digest) = (self.digests, self.digests && !data.is_empty());
        let flags = u8::from(header_digest) | u8::from(data_digest) << 1;
        let hlen = 8 + rest.len();
        let start = hlen + 4 * usize::from(header_digest);
        let plen = start + data.len() + 4 * usize::from(data_digest);
        let pdo = if data.is_empty() { 0 } else { start };
        let common = [kind, flags, hlen as u8, pdo as u8];
        let mut pdu = [&common, &(plen as u32).to_le_bytes(), rest].concat();
        pdu.extend(header_digest.then(|| digest(&pdu)).into_iter().flatten());
        pdu.extend(data);
        pdu.extend(data_digest.then(|| digest(data)).into_iter().flatten());
        pdu
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    /// Sends a command that must succeed with no data, and returns its result.
    #[track_caller]
    pub fn run(&mut self, capsule: &[u8]) -> u64 {
        self.send(capsule);
        let completion = self.completion();
        assert!(completion.status().is_success(), "{}", completion.status());
        completion.result.get()
    }

    #[track_caller]
    pub fn completion(&mut self) -> Completion {
        let pdu = self.receive().unwrap();
        assert_eq!(pdu.kind, CAPSULE_RESP);
        Completion::read_from_bytes(&pdu.header[8..]).unwrap()
    }

    /// The next PDU, with its digests checked, or none once the target has closed the connection.
    pub fn receive(&mut self) -> Option<Pdu> {
        let mut pdu = self.take(8)?;
        let plen = u32::from_le_bytes(pdu[4..8].try_into().unwrap());
        pdu.extend(self.take(plen as usize - 8)?);
        let (kind, hlen) = (pdu[0], usize::from(pdu[2]));
        let is_digested = self.digests && kind != C2H_TERM_REQ;
        if is_digested {
            assert_eq!(
                (pdu[1] & 1, &pdu[hlen..][..4]),
                (1, &digest(&pdu[..hlen])[..])
            );
        }
        let mut data = Vec::new();
        if kind == C2H_DATA {
            data = pdu.split_off(pdu[3].into());
            if is_digested {
                let trailer = data.split_off(data.len() - 4);
                assert_eq!((pdu[1] & 2, &trailer[..]), (2, &digest(&data)[..]));
            }
        }
        pdu.truncate(hlen);
        let header = pdu;
        Some(Pdu { kind, header, data })
    }

    fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        match self.socket.read_exact(&mut bytes).map_err(|it| it.kind()) {
            Ok(()) => Some(bytes),
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => None,
            Err(error) => panic!("the target neither answered nor closed: {error}"),
        }
    }

    /// Reads to the end, and returns the fatal error status if a termination request came last.
    pub fn end(&mut self) -> Option<u8> {
        let last = std::iter::from_fn(|| self.receive()).last()?;
        (last.kind == C2H_TERM_REQ).then(|| last.header[8])
    }
}
