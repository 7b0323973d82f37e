//! The target's limits, each with its reason.

use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::nvme::{fabrics, tcp};

/// The largest transfer (MDTS). Larger reads gain nothing, and each holds buffers until it is sent.
pub const MAX_TRANSFER: usize = 1 << 20;
/// The in-capsule data that any queue accepts: what admin queues must, so one buffer size serves.
pub const CAPSULE_DATA: usize = tcp::ADMIN_CAPSULE_DATA;
/// The same over RDMA, where every receive buffer must hold it: Connect's data, as nothing is written.
pub const RDMA_CAPSULE_DATA: usize = size_of::<fabrics::ConnectData>();
/// The entries of an I/O queue, which is also the most that Linux asks for.
pub const IO_QUEUE_ENTRIES: u16 = 1024;
/// The entries of an admin queue. Hosts use 32, and each command may hold a log page in memory.
pub const ADMIN_QUEUE_ENTRIES: u16 = 64;
/// Commands in flight before Connect: that command, and one more to be told that it is early.
pub const UNCONNECTED_DEPTH: u16 = 2;
/// Asynchronous event requests held for a controller. Linux sends one; the spec recommends four.
pub const HELD_EVENTS: usize = 4;
/// The zeros that a host may read past the end of a log, so that it cannot make us allocate more.
pub const LOG_PADDING: usize = 64 << 10;

/// The threads that check keys. A crowd that connects at once takes no more CPUs than this.
pub const KEY_CHECK_THREADS: usize = 2;
/// The steps of authentication that may wait for them, each with about 2 KiB. A host connects its
/// queues one by one, so this covers as many controllers that reconnect at once.
pub const KEY_CHECKS: usize = 4096;
/// How often a core looks whether such a step is done, while it has any. Each queue waits for two.
pub const KEY_CHECK_POLL: Duration = Duration::from_millis(1);
/// How long a connection outlives a failed authentication, so that its host hears the reason.
pub const FAILURE_GRACE: Duration = Duration::from_secs(1);
/// The refused hosts that are logged in a minute.
pub const LOGGED_REFUSALS: u32 = 60;

/// The time to connect a queue, for each step of authentication, and to enable a controller. Hosts
/// need milliseconds.
pub const SETUP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a controller outlives a reset or shutdown, and a discovery controller its last
/// command if it has no keep-alive timer. The spec asks for two minutes in both cases.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// Added to a host's keep-alive timeout. Expiring late delays a clean-up; expiring early stalls
/// every reader on that host.
pub const KEEP_ALIVE_GRACE: Duration = Duration::from_secs(2);
/// How long a controller outlives its subsystem, so that its host can drop the disk. A host that
/// only lost the connection would hold its readers, and try to reconnect for as long as it may.
pub const WITHDRAWAL_GRACE: Duration = Duration::from_secs(3);
/// How long a host that connects to a drained node has to show up on another, before it is served
/// here. It covers a mount of many nodes, and their next reports.
pub const NEWCOMER_GRACE: Duration = Duration::from_secs(10);
/// The waits that retry delays 1 to 3 ask for. Linux without NVMe multipath retries five times,
/// so the last rides out an origin outage of ten minutes. `docs/cache.md` has the sum.
pub const RETRY_DELAYS: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(10),
    Duration::from_secs(180),
];

/// The blocks that one queue may have on their way from the cache to its host: 4 MiB, which covers
/// a drive's latency at 100 Gb/s. Reads that wait for an origin do not count.
pub const WINDOW_BLOCKS: u32 = 1024;
/// The blocks that a core's busy connections share in one round of sends: 8 MiB, or a few
/// milliseconds, which is how long a small read may wait behind large ones.
pub const ROUND_BLOCKS: u32 = 2048;
/// The least and most of that for one connection, unless one read is larger. Large sends are
/// markedly faster up to 2 MiB.
pub const BATCH_BLOCKS: RangeInclusive<u32> = 64..=512;
/// The reads in one send: a full queue of Linux's. Each halving costs small reads 3 to 12%.
pub const BATCH_READS: usize = 128;
/// What a connection is reckoned to take when `memory` is turned into a number of connections.
/// An I/O queue of 128 entries, which is what Linux asks for, takes about 20 KiB, and a deeper one
/// more once it is filled. An admin queue takes far less, and on a node that is full, rationing has
/// made two connections in five admin queues.
pub const CONNECTION_BYTES: usize = 14 << 10;
/// Replies that a host may leave unread while it sends more commands.
pub const UNREAD_REPLIES: usize = 4 << 20;
/// So much of that is within [`CONNECTION_BYTES`], and is allowed whatever other hosts leave unread.
/// It covers an Identify, or a log that is read a page at a time.
pub const ORDINARY_REPLIES: usize = 8 << 10;
/// How often connections' timers are looked at.
pub const TICK: Duration = Duration::from_millis(50);
/// How long a connection whose socket is full keeps the cache's buffers. It then copies what it
/// has begun to send, and reads the rest again when its host has caught up.
pub const HOLD_WHILE_BLOCKED: Duration = Duration::from_millis(100);
/// How long a host may read nothing. By then Linux has given up on the commands itself.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long it may lag when so many do that there is no memory for such a copy.
pub const STALL_TIMEOUT_WHILE_HOLDING: Duration = Duration::from_secs(2);

/// The limits that differ from node to node.
#[derive(Clone, Debug)]
pub struct Limits {
    /// I/O queues for each controller. Linux asks for one per CPU for every subsystem, and each
    /// is a connection.
    pub io_queues: NonZeroU16,
    /// Controllers for each subsystem: one per host and path.
    pub controllers: usize,
    /// Those of discovery controllers, and of the others until a cluster gives the node its own.
    pub controller_ids: RangeInclusive<u16>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            io_queues: const { NonZeroU16::new(16).expect("not zero") },
            controllers: 16_384,
            controller_ids: 1..=fabrics::MAX_CONTROLLER_ID,
        }
    }
}
