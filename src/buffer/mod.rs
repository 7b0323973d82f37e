//! Memory that drives and networks read and write directly. Uses no other module.
//!
//! A [`Pool`] belongs to one thread. The [`Arena`] is shared by all of them. A serving node
//! carves both from its [`Memory`].

#![allow(unsafe_code)]

mod ahead;
mod arena;
pub mod crc;
mod mapped;
mod memory;
mod pool;
mod region;

pub use ahead::{NEAR_BYTES, load_ahead};
pub use arena::{Appender, Arena, Pinned, Pins, Reservation, SLOT_BLOCKS, Shared, Span};
pub use mapped::MappedFile;
pub use memory::{CoreMemory, Memory, Zeros};
pub use pool::{Buffer, Pool, Summed};
pub use region::{Region, Table, dense_vec};

/// The unit of every disk that Forebay serves, of its checksums and of its drive I/O.
pub const BLOCK: usize = 4096;

/// A NUMA node, by the kernel's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NumaNode(pub u32);
