//! PDUs that are encoded, parsed and damaged.

use super::encode::{self, C2hData, H2cData};
use super::*;
use crate::nvme::{Command, Completion, Status};

const MAX_DATA: usize = 512;

fn all_digests() -> impl Iterator<Item = Digests> {
    (0..4).map(Digests::from_bits)
}

fn encoded(write: impl FnOnce(&mut [u8]) -> usize) -> Vec<u8> {
    let mut out = vec![0xee; encode::MAX_LEN + MAX_DATA + 1];
    let len = write(&mut out);
    out.truncate(len);
    out
}

fn capsule(digests: Digests, data: &[u8]) -> Vec<u8> {
    encoded(|out| encode::command(out, digests, 0, &Command::read(1, 2, 3), data))
}

fn c2h(digests: Digests, hpda: u8) -> Vec<u8> {
    let data = C2hData {
        cid: 0x102,
        offset: 0x2000,
        len: 0x1000,
        last: true,
        success: true,
    };
    encoded(|out| encode::c2h_data(out, digests, hpda, data))
}

#[test]
fn digests_are_crc32c() {
    // RFC 3720, B.4.
    assert_eq!(digest(&[0; 32]), [0xaa, 0x36, 0x91, 0x8a]);
}

#[test]
fn c2h_data_has_the_layout_of_the_specification() {
    assert_eq!(
        c2h(Digests::NONE, 0),
        [
            7, 12, 24, 24, 24, 16, 0, 0, 2, 1, 0, 0, 0, 32, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0
        ]
    );
    let padded = c2h(Digests::BOTH, 4);
    assert_eq!(padded[..8], [7, 15, 24, 40, 44, 16, 0, 0]);
    assert_eq!(padded[24..28], digest(&padded[..24]));
    assert_eq!(padded[28..], [0; 12]);
}

#[test]
fn host_pdus_parse_only_once_whole() {
    let (command, data) = (&Command::read(1, 2, 3), &[9; MAX_DATA][..]);
    for digests in all_digests() {
        let part = H2cData {
            cid: 1,
            tag: 2,
            offset: 4,
            last: true,
            data,
        };
        for (bytes, pdu) in [
            (
                encoded(|out| encode::ic_req(out, digests)),
                HostPdu::IcReq { digests, hpda: 0 },
            ),
            (
                capsule(digests, &[]),
                HostPdu::Command {
                    command,
                    data: &[],
                    data_ok: true,
                },
            ),
            (
                capsule(digests, data),
                HostPdu::Command {
                    command,
                    data,
                    data_ok: true,
                },
            ),
            (
                encoded(|out| encode::h2c_data(out, digests, 31, part)),
                HostPdu::Data {
                    cid: 1,
                    tag: 2,
                    offset: 4,
                    last: true,
                    data,
                    data_ok: true,
                },
            ),
        ] {
            let len = bytes.len();
            for cut in 0..len {
                let need = Parsed::Need(if cut < 8 { 8 } else { len });
                assert_eq!(parse_host_pdu(&bytes[..cut], digests, MAX_DATA), Ok(need));
            }
            let stream = [bytes, vec![0xff; 9]].concat();
            assert_eq!(
                parse_host_pdu(&stream, digests, MAX_DATA),
                Ok(Parsed::Pdu { pdu, len })
            );
        }
    }
}

#[test]
fn controller_headers_parse_only_once_whole() {
    let completion = Completion::new(5, Status::WRITE_PROTECTED, 6);
    for digests in all_digests() {
        for (bytes, pdu) in [
            (
                encoded(|out| encode::ic_resp(out, digests, 4096)),
                ControllerPdu::IcResp {
                    digests,
                    cpda: 0,
                    max_data: 4096,
                },
            ),
            (
                encoded(|out| encode::response(out, digests, &completion)),
                ControllerPdu::Response(completion),
            ),
            (
                c2h(digests, 31),
                ControllerPdu::Data {
                    cid: 0x102,
                    offset: 0x2000,
                    len: 0x1000,
                    last: true,
                    success: true,
                },
            ),
            (
                encoded(|out| encode::r2t(out, digests, 1, 2, 4, 8)),
                ControllerPdu::R2t {
                    cid: 1,
                    tag: 2,
                    offset: 4,
                    len: 8,
                },
            ),
            (
                encoded(|out| encode::c2h_term_req(out, Fault::Length(0), &[0xff; 300])),
                ControllerPdu::Terminate {
                    status: 1,
                    information: 4,
                },
            ),
        ] {
            let len = bytes.len();
            for cut in 8..len {
                assert_eq!(
                    parse_controller_header(&bytes[..cut], digests),
                    Ok(Parsed::Need(len))
                );
            }
            assert_eq!(
                parse_controller_header(&bytes, digests),
                Ok(Parsed::Pdu { pdu, len })
            );
        }
    }
}

#[test]
fn bad_headers_are_refused_from_their_first_eight_bytes() {
    for (header, fault) in [
        (*b"GET / HT", Fault::Type(b'G')),
        ([5, 0, 24, 0, 24, 0, 0, 0], Fault::Type(5)),
        ([4, 0, 71, 0, 72, 0, 0, 0], Fault::HeaderLength(71)),
        ([4, 1, 72, 0, 76, 0, 0, 0], Fault::Flags(1)),
        ([4, 0, 72, 0, 71, 0, 0, 0], Fault::Length(71)),
        ([4, 0, 72, 0, 80, 0, 0, 0], Fault::DataOffset(0)),
        ([4, 0, 72, 74, 80, 0, 0, 0], Fault::DataOffset(74)),
        ([4, 0, 72, 200, 80, 0, 0, 0], Fault::Length(80)),
        (
            [4, 0, 72, 72, 73, 2, 0, 0],
            Fault::TooLarge {
                len: 513,
                limit: MAX_DATA,
            },
        ),
        ([0, 0, 128, 0, 255, 255, 255, 255], Fault::Length(u32::MAX)),
        ([2, 0, 24, 0, 153, 0, 0, 0], Fault::Length(153)),
    ] {
        assert_eq!(parse_host_pdu(&header, Digests::NONE, MAX_DATA), Err(fault));
    }
}

#[test]
fn a_wrong_header_digest_is_fatal_and_a_wrong_data_digest_is_not() {
    let mut bytes = capsule(Digests::BOTH, &[1; 16]);
    bytes[80] ^= 1;
    assert!(matches!(
        parse_host_pdu(&bytes, Digests::BOTH, MAX_DATA),
        Ok(Parsed::Pdu {
            pdu: HostPdu::Command { data_ok: false, .. },
            ..
        })
    ));
    bytes[20] ^= 1;
    let early = parse_host_pdu(&bytes[..76], Digests::BOTH, MAX_DATA);
    assert!(matches!(early, Err(Fault::HeaderDigest(_))));
}

#[test]
fn garbage_never_panics_or_asks_for_unbounded_input() {
    fn check<P>(parsed: Result<Parsed<P>, Fault>, input: &[u8], seen: &mut [u32; 3]) {
        match parsed {
            Ok(Parsed::Need(len)) => {
                assert!(len > input.len() && len <= MAX_DATA + MAX_OVERHEAD);
                seen[0] += 1;
            }
            Ok(Parsed::Pdu { len, .. }) => {
                assert!((24..=input.len()).contains(&len));
                seen[1] += 1;
            }
            Err(fault) => {
                encode::c2h_term_req(&mut [0; encode::MAX_LEN], fault, input);
                seen[2] += 1;
            }
        }
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let mut seen = [0; 3];
    for _ in 0..50_000 {
        let digests = Digests::from_bits(rng.u8(..4));
        let data = &[0; 64][..rng.usize(1..64)];
        let part = H2cData {
            cid: 1,
            tag: 2,
            offset: 0,
            last: true,
            data,
        };
        let mut bytes = match rng.u8(..5) {
            0 => capsule(digests, &data[1..]),
            1 => encoded(|out| encode::h2c_data(out, digests, 0, part)),
            2 => encoded(|out| encode::ic_req(out, digests)),
            3 => encoded(|out| encode::r2t(out, digests, 1, 2, 3, 4)),
            _ => c2h(digests, rng.u8(..32)),
        };
        for _ in 0..rng.u8(..4) {
            let bound = if rng.bool() { 10 } else { 255 };
            bytes[rng.usize(..20)] = rng.u8(..=bound);
        }
        bytes.resize(rng.usize(..bytes.len() * 2), 0);
        check(parse_host_pdu(&bytes, digests, MAX_DATA), &bytes, &mut seen);
        check(parse_controller_header(&bytes, digests), &bytes, &mut seen);
    }
    assert!(seen.iter().all(|&count| count > 1000), "{seen:?}");
}
