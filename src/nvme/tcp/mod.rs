//! NVMe/TCP framing, with no I/O and no allocation: bytes in, PDUs out, and the reverse.

pub mod encode;
mod fault;
mod parse;
pub mod pdu;
#[cfg(test)]
mod tests;

pub use fault::Fault;
pub use parse::{ControllerPdu, HostPdu, Parsed, parse_controller_header, parse_host_pdu};

/// The port that IANA assigns to NVMe over Fabrics.
pub const DEFAULT_PORT: u16 = 4420;
/// The size of a header or data digest.
pub const DIGEST_LEN: usize = 4;
/// The in-capsule data that every admin queue accepts (TCP 3.3.2).
pub const ADMIN_CAPSULE_DATA: usize = 8192;
/// The most that a PDU adds to its data: a padded header and a data digest.
pub const MAX_OVERHEAD: usize = u8::MAX as usize + DIGEST_LEN;

/// The digests that a connection has agreed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    pub header: bool,
    pub data: bool,
}

impl Digests {
    pub const NONE: Self = Self {
        header: false,
        data: false,
    };
    pub const BOTH: Self = Self {
        header: true,
        data: true,
    };

    /// The DGST field of ICReq and ICResp, whose bits match the PDU flags.
    #[inline]
    fn bits(self) -> u8 {
        u8::from(self.header) * pdu::HEADER_DIGEST + u8::from(self.data) * pdu::DATA_DIGEST
    }

    fn from_bits(bits: u8) -> Self {
        Self {
            header: bits & pdu::HEADER_DIGEST != 0,
            data: bits & pdu::DATA_DIGEST != 0,
        }
    }

    #[inline]
    fn header_len(self) -> usize {
        usize::from(self.header) * DIGEST_LEN
    }

    /// The bytes that follow a PDU's data.
    #[inline]
    pub fn data_len(self) -> usize {
        usize::from(self.data) * DIGEST_LEN
    }
}

/// The digest of a header or of data, as it goes on the wire: CRC-32C (TCP 3.3.1.1).
#[inline]
pub fn digest(bytes: &[u8]) -> [u8; DIGEST_LEN] {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}
