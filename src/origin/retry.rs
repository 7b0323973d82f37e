//! Retries for every kind of origin, with backoff and jitter.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::Error;
use super::refusal::Failure;

/// Most failures are one bad connection, so the first retry comes quickly.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Short enough that a waiting host sees the end of an outage soon.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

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
