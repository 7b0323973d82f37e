//! Reads from every kind of origin: they notice a stall, and resume at the byte that they reached.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::retry::Backoff;
use super::{Body, Error, Object, Traffic, text};

/// Silence that counts as a stall. It doubles with each one, so that a slow origin still answers.
const FIRST_PATIENCE: Duration = Duration::from_secs(5);

/// The counts behind [`Traffic`], which many threads add to.
#[derive(Default)]
pub struct Meter {
    requests: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
}

impl Meter {
    pub fn traffic(&self) -> Traffic {
        Traffic {
            requests: self.requests.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            errors: self.errors.load(Relaxed),
        }
    }
}

/// Bytes of the listed version of an object. They may start before the range that was asked for
/// and end after it.
pub struct Reply {
    /// Where in the object the next byte of `body` lies.
    pub offset: u64,
    pub body: Body,
}

/// An origin that can make one attempt at a range.
pub trait Fetch: Send + Sync + 'static {
    fn fetch(
        &self,
        object: &Object,
        range: Range<u64>,
    ) -> impl Future<Output = Result<Reply, Error>> + Send;

    fn meter(&self) -> &Meter;
}

/// Implements [`super::Origin::read`] with as many attempts as it takes.
pub fn read<F>(origin: Arc<F>, object: Object, range: Range<u64>, deadline: Instant) -> Body
where
    F: Fetch + super::Origin,
{
    let read = Read {
        origin,
        object,
        rest: range,
        deadline,
        reply: None,
        backoff: Backoff::new(),
        patience: FIRST_PATIENCE,
    };
    let chunks = stream::try_unfold(read, |mut read| async move {
        if read.rest.is_empty() {
            return Ok(None);
        }
        match read.next().await {
            Ok(chunk) => Ok(Some((chunk, read))),
            Err(error) => {
                let key = text::quoted(&read.object.key);
                Err(error.during(&format!(
                    "cannot read {key} from {}",
                    read.origin.location()
                )))
            }
        }
    });
    chunks.fuse().boxed()
}

struct Read<F> {
    origin: Arc<F>,
    object: Object,
    /// What has not been yielded yet.
    rest: Range<u64>,
    deadline: Instant,
    reply: Option<Reply>,
    backoff: Backoff,
    patience: Duration,
}

impl<F: Fetch> Read<F> {
    async fn next(&mut self) -> Result<Bytes, Error> {
        if self.rest.end > self.object.size {
            let (rest, size) = (&self.rest, self.object.size);
            return Err(Error::Permanent(format!(
                "bytes {rest:?} lie outside its {size} bytes"
            )));
        }
        let mut last_error = None;
        loop {
            let wait = self
                .patience
                .min(self.deadline.saturating_duration_since(Instant::now()));
            let error = match timeout(wait, self.advance()).await {
                Ok(Ok(chunk)) if chunk.is_empty() => continue,
                Ok(Ok(chunk)) => {
                    self.backoff = Backoff::new();
                    return Ok(chunk);
                }
                Ok(Err(error)) => error,
                // A try that the deadline cut short says less than the failure before it.
                Err(_) => last_error
                    .filter(|_| wait < self.patience)
                    .unwrap_or_else(|| {
                        self.patience *= 2;
                        Error::Transient(format!(
                            "the origin sent nothing for {wait:.1?}; check it and the network"
                        ))
                    }),
            };
            self.reply = None;
            self.origin.meter().errors.fetch_add(1, Relaxed);
            if matches!(error, Error::Permanent(_)) || !self.backoff.pause(self.deadline).await {
                return Err(error);
            }
            tracing::debug!(key = %text::quoted(&self.object.key), "retrying: {error}");
            last_error = Some(error);
        }
    }

    /// Takes one step: a request, or a chunk of its reply. Returns the wanted bytes that it got.
    async fn advance(&mut self) -> Result<Bytes, Error> {
        let meter = self.origin.meter();
        let Some(reply) = &mut self.reply else {
            meter.requests.fetch_add(1, Relaxed);
            self.reply = Some(self.origin.fetch(&self.object, self.rest.clone()).await?);
            return Ok(Bytes::new());
        };
        let ended =
            || Error::Transient("the reply ended early; check the origin and the network".into());
        let chunk = reply.body.next().await.ok_or_else(ended)??;
        let length = chunk.len() as u64;
        meter.bytes.fetch_add(length, Relaxed);
        let from = (self.rest.start - reply.offset).min(length);
        let to = (self.rest.end - reply.offset).min(length);
        reply.offset += to;
        self.rest.start += to - from;
        Ok(chunk.slice(from as usize..to as usize))
    }
}
