//! Admin commands (Base 5), features and asynchronous events.

use super::Command;
use super::identify::NVM_COMMAND_SET;

pub const GET_LOG_PAGE: u8 = 0x02;
pub const IDENTIFY: u8 = 0x06;
pub const ABORT: u8 = 0x08;
pub const SET_FEATURES: u8 = 0x09;
pub const GET_FEATURES: u8 = 0x0a;
pub const ASYNC_EVENT_REQUEST: u8 = 0x0c;
pub const KEEP_ALIVE: u8 = 0x18;
pub const FORMAT_NVM: u8 = 0x80;
pub const SANITIZE: u8 = 0x84;

/// An admin command, parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admin {
    GetLogPage(LogRequest),
    /// Base 5.17.
    Identify {
        cns: u8,
        controller: u16,
        command_set: u8,
    },
    /// Base 5.1.
    Abort {
        queue: u16,
        cid: u16,
    },
    /// Base 5.27.
    SetFeatures {
        feature: u8,
        save: bool,
        value: u32,
    },
    /// Base 5.15. `select` is one of [`select`].
    GetFeatures {
        feature: u8,
        select: u8,
    },
    /// Base 5.2.
    AsyncEventRequest,
    /// Base 5.18.
    KeepAlive,
    Other {
        opcode: u8,
    },
}

/// The fields of Get Log Page (Base 5.16).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogRequest {
    pub log: u8,
    /// The log-specific field, LSP.
    pub specific: u8,
    pub retain_event: bool,
    /// In bytes, like `len`.
    pub offset: u64,
    pub len: u64,
}

impl Admin {
    /// Identify, for the NVM command set.
    pub fn identify(cns: u8) -> Self {
        Self::Identify {
            cns,
            controller: 0,
            command_set: NVM_COMMAND_SET,
        }
    }

    /// Set Features, until the next reset.
    pub fn set_feature(feature: u8, value: u32) -> Self {
        Self::SetFeatures {
            feature,
            save: false,
            value,
        }
    }

    pub fn parse(command: &Command) -> Self {
        let [d10, d11, d12, d13, ..] = command.dwords();
        match command.opcode() {
            GET_LOG_PAGE => Self::GetLogPage(LogRequest {
                log: d10 as u8,
                specific: (d10 >> 8) as u8 & 0x7f,
                retain_event: d10 & 1 << 15 != 0,
                offset: u64::from(d13) << 32 | u64::from(d12),
                len: (u64::from(d11 << 16 | d10 >> 16) + 1) * 4,
            }),
            IDENTIFY => Self::Identify {
                cns: d10 as u8,
                controller: (d10 >> 16) as u16,
                command_set: (d11 >> 24) as u8,
            },
            ABORT => Self::Abort {
                queue: d10 as u16,
                cid: (d10 >> 16) as u16,
            },
            SET_FEATURES => Self::SetFeatures {
                feature: d10 as u8,
                save: d10 >> 31 != 0,
                value: d11,
            },
            GET_FEATURES => Self::GetFeatures {
                feature: d10 as u8,
                select: (d10 >> 8) as u8 & 7,
            },
            ASYNC_EVENT_REQUEST => Self::AsyncEventRequest,
            KEEP_ALIVE => Self::KeepAlive,
            opcode => Self::Other { opcode },
        }
    }

    pub fn command(self, nsid: u32) -> Command {
        let (opcode, [d10, d11, d12, d13]) = match self {
            Self::GetLogPage(LogRequest {
                log,
                specific,
                retain_event,
                offset,
                len,
            }) => {
                let dwords = (len / 4).saturating_sub(1) as u32;
                let page =
                    u32::from(retain_event) << 15 | u32::from(specific) << 8 | u32::from(log);
                (
                    GET_LOG_PAGE,
                    [
                        dwords << 16 | page,
                        dwords >> 16,
                        offset as u32,
                        (offset >> 32) as u32,
                    ],
                )
            }
            Self::Identify {
                cns,
                controller,
                command_set,
            } => (
                IDENTIFY,
                [
                    u32::from(controller) << 16 | u32::from(cns),
                    u32::from(command_set) << 24,
                    0,
                    0,
                ],
            ),
            Self::Abort { queue, cid } => {
                (ABORT, [u32::from(cid) << 16 | u32::from(queue), 0, 0, 0])
            }
            Self::SetFeatures {
                feature,
                save,
                value,
            } => (
                SET_FEATURES,
                [u32::from(save) << 31 | u32::from(feature), value, 0, 0],
            ),
            Self::GetFeatures { feature, select } => (
                GET_FEATURES,
                [u32::from(select) << 8 | u32::from(feature), 0, 0, 0],
            ),
            Self::AsyncEventRequest => (ASYNC_EVENT_REQUEST, [0; 4]),
            Self::KeepAlive => (KEEP_ALIVE, [0; 4]),
            Self::Other { opcode } => (opcode, [0; 4]),
        };
        Command::new(opcode, nsid, [d10, d11, d12, d13, 0, 0])
    }
}

/// Feature identifiers (Base 5.27.1).
pub mod feature {
    pub const VOLATILE_WRITE_CACHE: u8 = 0x06;
    pub const NUMBER_OF_QUEUES: u8 = 0x07;
    pub const ASYNC_EVENTS: u8 = 0x0b;
    pub const KEEP_ALIVE_TIMER: u8 = 0x0f;
    pub const HOST_BEHAVIOR: u8 = 0x16;
    pub const WRITE_PROTECTION: u8 = 0x84;

    /// Bits of the answer to [`select::CAPABILITIES`](super::select::CAPABILITIES).
    pub const PER_NAMESPACE: u32 = 1 << 1;
    pub const CHANGEABLE: u32 = 1 << 2;

    /// The value of [`WRITE_PROTECTION`] that nothing can undo.
    pub const PERMANENTLY_PROTECTED: u32 = 3;

    /// The value of [`NUMBER_OF_QUEUES`] for this many queue pairs, at least one.
    pub fn queues_value(pairs: u16) -> u32 {
        u32::from(pairs - 1) * 0x1_0001
    }

    /// The queue pairs in a value of [`NUMBER_OF_QUEUES`], unless it is the forbidden 65,536.
    pub fn queue_pairs(value: u32) -> Option<u16> {
        Some(
            (value as u16)
                .checked_add(1)?
                .min(((value >> 16) as u16).checked_add(1)?),
        )
    }
}

/// Which value Get Features returns (Base 5.15.1).
pub mod select {
    pub const CURRENT: u8 = 0;
    pub const DEFAULT: u8 = 1;
    pub const SAVED: u8 = 2;
    pub const CAPABILITIES: u8 = 3;
}

/// Asynchronous events (Base 5.2.1, 5.27.1.8).
pub mod event {
    /// Bits of OAES and of the feature that enables events.
    pub const NAMESPACE_NOTICES: u32 = 1 << 8;
    pub const ANA_NOTICES: u32 = 1 << 11;
    pub const DISCOVERY_NOTICES: u32 = 1 << 31;

    /// The result that reports a change: log 70h, notice F0h.
    pub const DISCOVERY_CHANGED: u32 = 0x70_f0_02;
    /// Log 04h, notice 00h.
    pub const NAMESPACES_CHANGED: u32 = 0x04_00_02;
    /// Log 0Ch, notice 03h.
    pub const ANA_CHANGED: u32 = 0x0c_03_02;
}

/// Bit 0 of an Abort's result: the command was not aborted.
pub const NOT_ABORTED: u64 = 1;

wire! {
    /// The data of the Host Behavior Support feature (Base 5.27.1.18).
    pub struct HostBehavior: 512 {
        /// ACRE: 1 if the host honours retry delays.
        pub advanced_retry: u8,
        pub reserved: [u8; 511],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_survive_encoding() {
        for admin in [
            Admin::GetLogPage(LogRequest {
                log: 0x70,
                specific: 1,
                retain_event: true,
                offset: 5 << 32 | 8,
                len: 1 << 34,
            }),
            Admin::Identify {
                cns: 0x13,
                controller: 0xffee,
                command_set: 2,
            },
            Admin::Abort {
                queue: 3,
                cid: 0x8001,
            },
            Admin::SetFeatures {
                feature: 0x84,
                save: true,
                value: 9,
            },
            Admin::GetFeatures {
                feature: 7,
                select: 3,
            },
            Admin::AsyncEventRequest,
            Admin::KeepAlive,
        ] {
            assert_eq!(Admin::parse(&admin.command(1)), admin);
        }
    }
}
