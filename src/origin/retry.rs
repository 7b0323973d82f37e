//! Retries for every kind of origin: backoff with jitter, stall detection, and reads that resume
//! at the byte that they reached.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::refusal::Failure;
use super::{Body, Error, Object, Traffic, text};

/// Most failures are one bad connection, so the first retry comes quickly.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Short enough that a waiting host sees the end of an outage soon.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Silence that counts as a stall. It doubles with each one, so that a slow origin still answers.
const FIRST_PATIENCE: Duration = Duration::from_secs(5);

/// Pauses that double, each drawn from the upper half of its span so that readers drift apart.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self::new()
    }
}

impl Backoff {
    pub fn new() -> Self {
        Self(FIRST_PAUSE)
    }

    /// Pauses before another try. Returns false, at once, if it would come after `deadline`.
    pub async fn pause(&mut self, deadline: Instant) -> bool {
        let pause = self.draw();
        let in_time = Instant::now() + pause < deadline;
        if in_time {
            sleep(pause).await;
        }
        in_time
    }

    fn draw(&mut self) -> Duration {
        let span = self.0;
        self.0 = (span * 2).min(LONGEST_PAUSE);
        span.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

/// Makes one attempt, which fails as transient if it takes longer than `limit`.
pub async fn within<T>(
    limit: Duration,
    attempt: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    timeout(limit, attempt).await.unwrap_or_else(|_| {
        let cause = format!("no answer came within {limit:?}; check the store and the network");
        Err(Error::Transient(cause).into())
    })
}

/// Repeats a request until it succeeds, fails for good, or has been failing for `span`. Each
/// attempt may take `limit`.
pub async fn persist<T, F>(
    what: &str,
    limit: Duration,
    span: Duration,
    attempt: impl Fn() -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let (mut backoff, mut deadline) = (Backoff::new(), None);
    loop {
        let outcome = within(limit, attempt()).await;
        let Err(Failure {
            error: Error::Transient(cause),
            ..
        }) = &outcome
        else {
            return outcome;
        };
        let deadline = *deadline.get_or_insert_with(|| {
            tracing::info!("retrying {what}: {cause}");
            Instant::now() + span
        });
        if !backoff.pause(deadline).await {
            return outcome;
        }
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_differ_between_readers() {
        let draw = || {
            let mut backoff = Backoff::new();
            Vec::from_iter((0..10).map(|_| backoff.draw()))
        };
        let pauses = draw();
        for (index, pause) in pauses.iter().enumerate() {
            let span = (FIRST_PAUSE * (1 << index)).min(LONGEST_PAUSE);
            assert!((span / 2..=span).contains(pause), "{pauses:?}");
        }
        assert_ne!(pauses, draw());
    }
}
