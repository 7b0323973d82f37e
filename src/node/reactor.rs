//! One serving core: a pinned glommio executor.
//!
//! One of its tasks runs the loops of the target and of NFS, and spins while there are reads
//! and otherwise sleeps. The others accept connections and deal them out to all the cores.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use crossbeam_queue::SegQueue;
use glommio::io::{PollState, PollableFd};
use glommio::{Latency, LocalExecutorBuilder, Placement, Shares};

use super::doorbell::Doorbell;
use super::metrics::Meters;
use crate::cache::{Cache, Reader};
use crate::nfs;
use crate::target::{RdmaListener, Seat, Seats, Server, Target};

/// How long a core keeps polling after its last read. Sleeping adds tens of microseconds to the
/// next one, and a drive answers well within this.
const SPIN: Duration = Duration::from_micros(500);
/// The pause after accepting fails, as it does while the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// glommio's rings carry only timers and readiness, and count against the memlock limit.
const GLOMMIO_RING_DEPTH: usize = 32;

/// What all the reactors share.
pub struct Shared {
    pub cache: Arc<Cache>,
    pub target: Arc<Target>,
    pub seats: Arc<Seats>,
    pub meters: Meters,
    pub inboxes: Vec<Inbox>,
    pub rdma: Option<RdmaListener>,
    pub nfs: Option<Arc<nfs::Service>>,
    pub backlog_bytes_per_core: usize,
    pub stopping: AtomicBool,
}

#[derive(Clone, Copy)]
pub enum Protocol {
    Nvme,
    Nfs,
}

/// Connections on their way to a core. Their seats bound it.
pub struct Inbox {
    streams: SegQueue<(TcpStream, Seat, Protocol)>,
    pub doorbell: Arc<Doorbell>,
    /// The reactor clears it, to show that its loop still turns.
    pub is_called: AtomicBool,
}

impl Inbox {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            streams: SegQueue::new(),
            doorbell: Arc::new(Doorbell::new()?),
            is_called: AtomicBool::new(false),
        })
    }
}

/// Starts reactor number `core` on `cpu`, and returns once it is serving.
pub fn spawn(
    shared: Arc<Shared>,
    core: usize,
    cpu: usize,
    listeners: Vec<(TcpListener, Protocol)>,
) -> anyhow::Result<JoinHandle<()>> {
    let (report, started) = mpsc::channel();
    let run = move || {
        let builder = LocalExecutorBuilder::new(Placement::Fixed(cpu))
            .ring_depth(GLOMMIO_RING_DEPTH)
            .io_memory(0);
        let outcome = builder
            .make()
            .map_err(|error| anyhow!("{error}"))
            .and_then(|executor| {
                executor.run(async {
                    let mut reactor = Reactor::new(&shared, core)?;
                    let _accepting = start_accepting(&shared, listeners)?;
                    let _ = report.send(Ok(()));
                    reactor.run().await;
                    Ok(())
                })
            });
        let _ = report.send(outcome);
    };
    let thread = std::thread::Builder::new()
        .name(format!("reactor-{cpu}"))
        .spawn(run)?;
    started
        .recv()?
        .with_context(|| format!("cannot start the reactor on CPU {cpu}"))?;
    Ok(thread)
}

struct Reactor<'a> {
    shared: &'a Shared,
    inbox: &'a Inbox,
    server: Server,
    nfs: Option<nfs::Connections>,
    /// The doorbell first. A wait that has not ended stays armed from one sleep to the next.
    wakers: Vec<(PollableFd<OwnedFd>, PollState)>,
}

impl<'a> Reactor<'a> {
    fn new(shared: &'a Shared, core: usize) -> anyhow::Result<Self> {
        let inbox = &shared.inboxes[core];
        let reader = Reader::new(
            &shared.cache,
            core,
            Waker::from(Arc::clone(&inbox.doorbell)),
        )?;
        let mut server = Server::new(
            Arc::clone(&shared.target),
            reader,
            Arc::clone(&shared.meters.cores[core]),
            shared.backlog_bytes_per_core,
        )?;
        if let Some(listener) = &shared.rdma {
            server.serve_rdma(listener, core)?;
        }
        let serve_nfs =
            |service| nfs::Connections::new(service, Arc::clone(&inbox.doorbell).into());
        let nfs = shared.nfs.clone().map(serve_nfs).transpose()?;
        let mut wakers = Vec::new();
        let others = server
            .wake_fds()
            .chain(nfs.iter().map(nfs::Connections::wake_fd));
        for fd in std::iter::once(inbox.doorbell.as_fd()).chain(others) {
            let fd = PollableFd::new(fd.try_clone_to_owned()?).map_err(io::Error::from)?;
            wakers.push((fd, PollState::default()));
        }
        Ok(Self {
            shared,
            inbox,
            server,
            nfs,
            wakers,
        })
    }

    async fn run(&mut self) {
        let (mut reads, mut spin_until) = (0, Instant::now());
        while !self.shared.stopping.load(Relaxed) {
            if self.inbox.is_called.load(Relaxed) {
                self.inbox.is_called.store(false, Relaxed);
            }
            while let Some((stream, seat, protocol)) = self.inbox.streams.pop() {
                let adopted = match (protocol, &mut self.nfs) {
                    (Protocol::Nfs, Some(nfs)) => nfs.adopt(stream, seat),
                    _ => self.server.adopt(stream, seat),
                };
                if let Err(error) = adopted {
                    tracing::debug!("a connection ended as it began: {error}");
                }
            }
            let now = Instant::now();
            let progress = self.poll(now);
            if std::mem::replace(&mut reads, self.server.reads_started()) != reads
                || progress && now < spin_until
            {
                spin_until = now + SPIN;
            }
            if progress || now < spin_until || !self.server.may_sleep() {
                glommio::yield_if_needed().await;
            } else {
                self.sleep().await;
            }
        }
    }

    #[inline]
    fn poll(&mut self, now: Instant) -> bool {
        let Some(nfs) = &mut self.nfs else {
            return self.server.poll(now, |_, _, _| false);
        };
        nfs.receive(self.server.reader(), now)
            | self
                .server
                .poll(now, |tag, news, reader| nfs.hear(tag, news, reader, now))
            | nfs.send(self.server.reader(), now)
    }

    async fn sleep(&mut self) {
        let doorbell = &self.inbox.doorbell;
        if doorbell.go_to_sleep() {
            let ticks = self.nfs.iter().filter_map(nfs::Connections::next_tick);
            let tick = ticks.chain(self.server.next_tick()).min();
            let tick = tick.map(|at| at.saturating_duration_since(Instant::now()));
            let mut tick = pin!(tick.map(glommio::timer::Timer::new));
            poll_fn(|context| {
                let mut woken = tick
                    .as_mut()
                    .as_pin_mut()
                    .is_some_and(|tick| tick.poll(context).is_ready());
                for (at, (fd, state)) in self.wakers.iter_mut().enumerate() {
                    if fd.poll_readable(context, state).is_ready() {
                        woken = true;
                        if at == 0 {
                            doorbell.silence();
                        }
                    }
                }
                if woken {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            })
            .await;
        }
        doorbell.get_up();
    }
}

/// The tasks end when they are dropped.
fn start_accepting(
    shared: &Arc<Shared>,
    listeners: Vec<(TcpListener, Protocol)>,
) -> io::Result<Vec<glommio::Task<()>>> {
    // What such a queue waits for interrupts the spinning task, so a busy core accepts at once.
    let latency = Latency::Matters(Duration::from_millis(100));
    let queue = glommio::executor().create_task_queue(Shares::default(), latency, "accept");
    let start = |(listener, protocol)| {
        Ok(glommio::spawn_local_into(
            accept(Arc::clone(shared), PollableFd::new(listener)?, protocol),
            queue,
        )?)
    };
    listeners.into_iter().map(start).collect()
}

/// A node that has just filled up waits for sockets that never connect to lose their seats. One
/// that has been full since longer ago refuses at once.
async fn take_seat(
    seats: &Arc<Seats>,
    stream: &TcpStream,
    full_since: &mut Option<Instant>,
) -> Option<Seat> {
    let local = stream.local_addr().ok();
    let node = local.and_then(|local| seats.node_of(local.ip()));
    loop {
        if let Some(seat) = seats.take(node) {
            *full_since = None;
            return Some(seat);
        }
        if full_since.get_or_insert_with(Instant::now).elapsed() > 2 * Seat::LOITERING {
            return None;
        }
        glommio::timer::sleep(ACCEPT_PAUSE).await;
    }
}

async fn accept(shared: Arc<Shared>, listener: PollableFd<TcpListener>, protocol: Protocol) {
    let mut full_since = None;
    loop {
        match listener.get_ref().accept() {
            Ok((stream, peer)) => match take_seat(&shared.seats, &stream, &mut full_since).await {
                Some(seat) => {
                    let inbox = &shared.inboxes[seat.core()];
                    inbox.streams.push((stream, seat, protocol));
                    inbox.doorbell.ring();
                }
                None => {
                    if shared.seats.refuse().is_power_of_two() {
                        let limit = shared.seats.limit();
                        tracing::warn!(
                            "refused {peer}: all {limit} connections are in use. Raise `memory`"
                        );
                    }
                }
            },
            Err(error) if error.kind() == ErrorKind::WouldBlock => drop(listener.readable().await),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                glommio::timer::sleep(ACCEPT_PAUSE).await;
            }
        }
        glommio::yield_if_needed().await;
    }
}
