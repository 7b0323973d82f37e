//! Fabrics commands (Base 6).

use std::mem::offset_of;

use zerocopy::little_endian::{U16, U32};
use zerocopy::transmute;

use super::register::{CC, Configuration};
use super::{Command, Text};

/// The opcode of all fabrics commands. Their type stands where others have a namespace ID.
pub const OPCODE: u8 = 0x7f;
const PROPERTY_SET: u8 = 0x00;
const CONNECT: u8 = 0x01;
const PROPERTY_GET: u8 = 0x04;
const AUTH_SEND: u8 = 0x05;
const AUTH_RECEIVE: u8 = 0x06;
/// Dword 10 of those two: the security protocol of NVMe, and within it DH-HMAC-CHAP.
const AUTH_PROTOCOL: u32 = 0xe901_0100;

/// The well-known name of the discovery subsystem.
pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
/// The longest NQN, in bytes (Base 4.5).
pub const MAX_NQN_LEN: usize = 223;
/// The controller ID with which a host asks for a new controller.
pub const ANY_CONTROLLER: u16 = 0xffff;
/// The highest controller ID that is not reserved.
pub const MAX_CONTROLLER_ID: u16 = 0xffef;
/// The SQHD of a Connect response that agrees to disable submission queue flow control.
pub const NO_SQ_HEAD: u16 = 0xffff;
/// ATR, in the result of a Connect: the queue must authenticate before it does anything else.
pub const MUST_AUTHENTICATE: u32 = 1 << 17;

/// A fabrics command, parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabrics {
    Connect(Connect),
    /// Base 6.5. `wide` asks for 8 bytes in place of 4.
    PropertyGet {
        offset: u32,
        wide: bool,
    },
    /// Base 6.6.
    PropertySet {
        offset: u32,
        wide: bool,
        value: u64,
    },
    /// Base 6.2, with the length of the host's message.
    AuthSend(u32),
    /// Base 6.1, with the length of the host's buffer.
    AuthReceive(u32),
}

impl Fabrics {
    /// The Property Set that enables, resets or shuts down a controller.
    pub fn configure(configuration: Configuration) -> Self {
        Self::PropertySet {
            offset: CC,
            wide: false,
            value: configuration.0.into(),
        }
    }

    /// Parses a command whose opcode is [`OPCODE`], unless it is of some other type.
    pub fn parse(command: &Command) -> Option<Self> {
        let [size, offset, low, high, ..] = command.dwords();
        let wide = size & 7 != 0;
        match command.nsid() as u8 {
            CONNECT => Some(Self::Connect(transmute!(command.dwords().map(U32::new)))),
            PROPERTY_GET => Some(Self::PropertyGet { offset, wide }),
            PROPERTY_SET => Some(Self::PropertySet {
                offset,
                wide,
                value: u64::from(high) << 32 | u64::from(low),
            }),
            AUTH_SEND if size & !0xff == AUTH_PROTOCOL => Some(Self::AuthSend(offset)),
            AUTH_RECEIVE if size & !0xff == AUTH_PROTOCOL => Some(Self::AuthReceive(offset)),
            _ => None,
        }
    }

    pub fn command(self) -> Command {
        let (kind, dwords) = match self {
            Self::Connect(connect) => {
                let dwords: [U32; 6] = transmute!(connect);
                (CONNECT, dwords.map(U32::get))
            }
            Self::PropertyGet { offset, wide } => (PROPERTY_GET, [wide.into(), offset, 0, 0, 0, 0]),
            Self::PropertySet {
                offset,
                wide,
                value,
            } => (
                PROPERTY_SET,
                [
                    wide.into(),
                    offset,
                    value as u32,
                    (value >> 32) as u32,
                    0,
                    0,
                ],
            ),
            Self::AuthSend(len) => (AUTH_SEND, [AUTH_PROTOCOL, len, 0, 0, 0, 0]),
            Self::AuthReceive(len) => (AUTH_RECEIVE, [AUTH_PROTOCOL, len, 0, 0, 0, 0]),
        };
        Command::new(OPCODE, kind.into(), dwords)
    }
}

wire! {
    /// Dwords 10 to 15 of Connect (Base 6.3).
    pub struct Connect: 24 {
        pub format: U16,
        pub queue: U16,
        /// The number of entries, less one.
        pub sq_size: U16,
        pub attributes: u8,
        pub reserved: u8,
        pub keep_alive_ms: U32,
        pub reserved2: [u8; 12],
    }
}

impl Connect {
    /// A bit of `attributes`.
    pub const DISABLE_FLOW_CONTROL: u8 = 1 << 2;
}

wire! {
    /// The data of Connect (Base 6.3).
    pub struct ConnectData: 1024 {
        pub host_id: [u8; 16],
        pub controller: U16,
        pub reserved: [u8; 238],
        pub subsystem_nqn: Text<256>,
        pub host_nqn: Text<256>,
        pub reserved2: [u8; 256],
    }
}

/// The parameter that a Connect was refused for. Its value is the completion's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Parameter {
    Queue = (IN_COMMAND + offset_of!(Connect, queue)) as u32,
    SqSize = (IN_COMMAND + offset_of!(Connect, sq_size)) as u32,
    HostId = (IN_DATA + offset_of!(ConnectData, host_id)) as u32,
    Controller = (IN_DATA + offset_of!(ConnectData, controller)) as u32,
    SubsystemNqn = (IN_DATA + offset_of!(ConnectData, subsystem_nqn)) as u32,
    HostNqn = (IN_DATA + offset_of!(ConnectData, host_nqn)) as u32,
}

const IN_COMMAND: usize = size_of::<Command>() - size_of::<Connect>();
const IN_DATA: usize = 1 << 16;

/// The kind of fabric, with its value in the discovery log (Base 5.16.1.23).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Transport {
    Rdma = 1,
    Tcp = 3,
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn connect_has_the_layout_of_the_specification() {
        let connect = Fabrics::Connect(Connect {
            queue: 2.into(),
            sq_size: 127.into(),
            attributes: Connect::DISABLE_FLOW_CONTROL,
            keep_alive_ms: 0x1388.into(),
            ..Connect::default()
        });
        let command = connect.command();
        assert_eq!(command.as_bytes()[..5], [0x7f, 0x40, 0, 0, 1]);
        assert_eq!(
            command.as_bytes()[40..52],
            [0, 0, 2, 0, 127, 0, 4, 0, 0x88, 0x13, 0, 0]
        );
        assert_eq!(Fabrics::parse(&command), Some(connect));
        assert_eq!(Parameter::SqSize as u32, 44);
        assert_eq!(Parameter::HostNqn as u32, 0x1_0200);
    }
}
