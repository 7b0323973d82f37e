//! A synchronous NVMe-oF host in user space, for any target. It trusts nothing that a target sends.
//!
//! From the top: a [`Disk`] reads with retries, a [`Multipath`] chooses among a subsystem's nodes,
//! a [`Controller`] is an association with one, and a [`Queue`] carries raw commands. Only `link`
//! knows the transport. Uses `auth`, `nvme` and `rdma`.

mod address;
mod ana;
mod authenticate;
mod controller;
pub mod crowd;
mod discovery;
mod disk;
mod error;
mod link;
pub mod load;
mod multipath;
mod options;
mod queue;
#[cfg(feature = "rdma")]
mod rdma;
mod slots;
mod tcp;
#[cfg(test)]
mod tests;

pub use address::{Address, Addresses};
pub use ana::{Access, AccessLog};
#[cfg(feature = "internals")]
pub use authenticate::authenticate;
pub use controller::{Controller, Namespace};
pub use discovery::Found;
pub use disk::{Disk, Extent};
pub use error::Error;
pub use multipath::Multipath;
pub use options::Options;
pub use queue::{Data, Queue};
pub use slots::Done;
