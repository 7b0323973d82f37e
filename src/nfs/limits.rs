//! The NFS server's limits, each with its reason.

use std::time::Duration;

/// The longest READ or WRITE, which is also the most that Linux sends.
pub const MAX_TRANSFER: u32 = 1 << 20;
/// The longest request or reply: one transfer, and the operations around it.
pub const MAX_RECORD: u32 = MAX_TRANSFER + 4096;
/// The longest reply to READDIR. It holds a few hundred entries with their attributes.
pub const MAX_LISTING: u32 = 64 << 10;
/// The same while memory is short, when it must fit in [`CALL_BYTES`].
pub const SHORT_LISTING: u32 = 4096;
/// Operations in one compound. Linux needs eight.
pub const MAX_OPS: u32 = 32;
/// A compound's tag is sent back, so it counts towards every reply. Linux sends none.
pub const MAX_TAG: u32 = 256;
/// An owner of a client ID, an open or a lock (`NFS4_OPAQUE_LIMIT`).
pub const MAX_OWNER: u32 = 1024;

/// Requests that a session may have in flight, which is what Linux asks for.
pub const SLOTS: u32 = 64;
/// The reply that a slot keeps for a retry. An OPEN's, the longest that Linux wants kept, is a
/// quarter of this.
pub const CACHED_REPLY: u32 = 2048;
/// Sessions for one client ID. Linux has one.
pub const SESSIONS: usize = 16;
/// The ranges that one owner may lock in one file. Each LOCK looks at all of them.
pub const LOCKED_RANGES: usize = 4096;
/// How many leases a silent client keeps its state for, if nobody else needs it.
pub const COURTESY_LEASES: u32 = 10;

/// What each kind of state is reckoned to take, hash tables included.
pub const CLIENT_BYTES: u32 = 512;
pub const OPEN_BYTES: u32 = 512;
pub const LOCK_BYTES: u32 = 64;
pub const CONNECTION_BYTES: u32 = 28 << 10;
/// A compound while it runs: its task, a request that fits [`INBOX_BYTES`], and a reply with no
/// data or listing.
pub const CALL_BYTES: u32 = 16 << 10;

/// A connection's own buffer. It holds some twenty READs, and any request but a WRITE.
pub const INBOX_BYTES: usize = 4096;
/// Requests that one connection may have unanswered.
pub const CONNECTION_CALLS: usize = SLOTS as usize;
/// The bytes that one connection may have on their way from the cache. Misses do not count.
pub const WINDOW_BYTES: u32 = 4 << 20;
/// The bytes in one send, unless one reply is larger.
pub const BATCH_BYTES: usize = 2 << 20;
/// How often connections' timers are looked at.
pub const TICK: Duration = Duration::from_millis(50);
/// How long a miss may hold one of a session's last slots. The client is then told to try again,
/// so that its other requests get a turn while an origin hangs.
pub const CROWDED_PATIENCE: Duration = Duration::from_millis(500);
/// How long a READ that copies waits for memory, which misses may hold, before the client is told
/// to try again.
pub const COPY_PATIENCE: Duration = Duration::from_secs(2);
/// How long a connection whose socket is full keeps the cache's buffers.
pub const HOLD_WHILE_BLOCKED: Duration = Duration::from_millis(100);
/// How long a client may take to send the rest of a long request, or to read any of its replies.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The same while it holds memory that others wait for.
pub const STALL_TIMEOUT_WHILE_NEEDED: Duration = Duration::from_secs(5);
/// How long a connection may go without a compound. Linux renews its lease on one
/// connection at a time, and opens the others again when it needs them.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(6 * 60);
/// The same before its first request.
pub const SETUP_TIMEOUT: Duration = Duration::from_secs(10);
