//! An NFSv4.1 server (RFC 8881) for datasets and shares.
//!
//! Each reactor has its own connections (`tcp`). A plain READ of bytes that the cache can find stays
//! there (`hit`). Any other request runs as a `compound` on a housekeeping thread, against the
//! clients' `state` and the `exports`. Uses `dataset`, `share` and the modules below them.

mod attributes;
mod compound;
mod exports;
mod handle;
mod hit;
mod ledger;
mod limits;
mod memory;
mod op;
mod permission;
mod rpc;
mod service;
mod session;
mod state;
mod status;
mod tcp;
mod xdr;

pub use exports::Exports;
pub use service::Service;
pub use tcp::Connections;
#[cfg(feature = "internals")]
pub use {op::Op, op::Preamble, rpc::Message, tcp::Inbox, tcp::Need};

use self::status::Status;
use crate::mutex::lock;
