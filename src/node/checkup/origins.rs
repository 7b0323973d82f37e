//! Whether each origin can be reached, listed and read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout_at;

use super::{Finding, Level};
use crate::config::DatasetConfig;
use crate::origin::{self, Environment, Error, Object, Origin, quoted};

/// For each origin. A listing's own retries end sooner, so that its error names the cause.
pub(super) const PATIENCE: Duration = Duration::from_secs(15);
/// Each holds a page of its listing.
const AT_ONCE: usize = 8;
/// Origins are started for this many times the patience, so that an answer comes within a minute.
const ROUNDS: u32 = 2;
/// One object may be archived, or deleted since it was listed.
const OBJECTS: usize = 3;
const BYTES: u64 = 4096;
/// A read that gives up at the deadline has this long to say why.
const MARGIN: Duration = Duration::from_millis(100);

/// Opens each afresh, so that the datasets' own counts of traffic stay those of hosts.
pub async fn check_origins(
    datasets: Vec<DatasetConfig>,
    environment: &Environment,
    patience: Duration,
) -> Vec<Finding> {
    let last_start = Instant::now() + patience * ROUNDS;
    let check = |dataset: DatasetConfig| async move {
        let (level, text) = match Instant::now() < last_start {
            true => check(&dataset, environment, patience).await,
            false => (Level::Note, "not tried, as others took the time".into()),
        };
        level.of("origin", format!("{}: {text}", dataset.name))
    };
    let checks = stream::iter(datasets).map(check);
    checks.buffered(AT_ONCE).collect().await
}

async fn check(
    dataset: &DatasetConfig,
    environment: &Environment,
    patience: Duration,
) -> (Level, String) {
    let deadline = Instant::now() + patience;
    let attempt = async { probe(origin::open_dataset(dataset, environment)?, deadline).await };
    match timeout_at((deadline + MARGIN).into(), attempt).await {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(error)) => (Level::Fault, error.to_string()),
        Err(_) => {
            let (source, fix) = (&dataset.source, "check it, and the network towards it");
            let text = format!("{source} did not answer within {patience:?}; {fix}");
            (Level::Fault, text)
        }
    }
}

async fn probe(origin: Arc<dyn Origin>, deadline: Instant) -> Result<(Level, String), Error> {
    let started = Instant::now();
    let objects = some_objects(&origin).await?;
    let (location, took) = (origin.location(), started.elapsed());
    let listed = format!("listed {location} in {took:.0?}");
    let mut failure = None;
    for object in objects {
        // A raw dataset's one object is its location, and has no key below that.
        let key = (!object.key.is_empty()).then(|| quoted(&object.key));
        let (key, range) = (key.unwrap_or("it".into()), 0..object.size.min(BYTES));
        let started = Instant::now();
        let body = origin.clone().read(object, range, deadline);
        match body.try_for_each(async |_| Ok(())).await {
            Ok(()) => {
                let took = started.elapsed();
                return Ok((Level::Ok, format!("{listed}, and read {key} in {took:.0?}")));
            }
            Err(error @ Error::Transient(_)) => return Err(error),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    let empty = format!("{listed}, and it holds nothing to read; check the source's prefix");
    failure.map_or(Ok((Level::Warning, empty)), Err)
}

/// A few that are not empty, from the first page that has any.
async fn some_objects(origin: &Arc<dyn Origin>) -> Result<Vec<Object>, Error> {
    let mut pages = origin.clone().list();
    while let Some(mut page) = pages.try_next().await? {
        page.retain(|object| object.size > 0);
        page.truncate(OBJECTS);
        if !page.is_empty() {
            return Ok(page);
        }
    }
    Ok(Vec::new())
}
