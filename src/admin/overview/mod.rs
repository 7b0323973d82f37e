//! What the dashboard and `forebay top` show, worked out once for both.
//!
//! The node samples its own metrics each second, so a view opens with a history and a verdict.

mod addresses;
mod banner;
mod history;
mod rates;
mod rows;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::Method;
use axum::routing::get;
use axum::{Json, Router};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

pub use self::addresses::reachable;
use self::banner::Banner;
pub use self::banner::Tone;
use self::history::History;
pub use self::history::{KEPT_POINTS, Point};
use self::rates::Latencies;
pub use self::rates::Rates;
use self::rows::{CoreRow, DatasetRow, DriveRow, HostRow};
use super::{Client, Failure, stopping};
use crate::node::{ClusterStatus, Node, Preload, Status};

const PATH: &str = "/api/v1/overview";
const PERIOD: Duration = Duration::from_secs(1);
/// A status searches the cache's index, so all viewers share one for this long.
const STATUS_LIFE: Duration = Duration::from_secs(3);

/// It serves this version's two views, and may change with them. Rates are for a second.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// Changes when the node restarts.
    pub run: u32,
    pub version: String,
    pub ready: bool,
    pub uptime_seconds: f64,
    pub verdict: Banner,
    /// Faults, a sentence each.
    pub alerts: Vec<String>,
    /// These, like the rates in the rows, are over the last ten seconds.
    pub now: Rates,
    pub latency: Latencies,
    /// The samples that the viewer does not have yet.
    pub history: Vec<Point>,
    /// What a client can give to `forebay mount`, best first.
    pub addresses: Vec<String>,
    /// A port that answers at any of the node's IPv4 addresses.
    pub wildcard_port: Option<u16>,
    pub cluster: Option<ClusterStatus>,
    pub datasets: Vec<DatasetRow>,
    pub preloads: Vec<Preload>,
    pub shares: Vec<crate::share::Status>,
    /// The busiest of those that were asked for.
    pub hosts: Vec<HostRow>,
    pub host_count: usize,
    pub drives: Vec<DriveRow>,
    pub cores: Vec<CoreRow>,
    pub ram_bytes: u64,
    pub ram_used_bytes: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Viewer {
    /// The last sample that it has, and the run that gave it.
    pub after: u64,
    pub run: u32,
    /// Text in the address, NQN or dataset of the hosts that it wants.
    pub hosts: String,
}

struct Watch {
    node: Arc<Node>,
    run: u32,
    history: Mutex<History>,
    status: Mutex<Option<(Instant, Arc<Status>)>>,
}

/// Also starts the sampling, which lasts as long as the runtime.
pub(super) fn routes(node: &Arc<Node>) -> Router<Arc<Node>> {
    let watch = Arc::new(Watch {
        node: node.clone(),
        run: fastrand::u32(1..),
        history: Mutex::new(History::new(node.metrics())),
        status: Mutex::default(),
    });
    tokio::spawn(watch.clone().sample());
    Router::new().route(PATH, get(answer)).with_state(watch)
}

impl Watch {
    async fn sample(self: Arc<Self>) {
        let mut ticks = interval_at(Instant::now() + PERIOD, PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let metrics = self.node.metrics();
            self.history.lock().await.add(metrics);
        }
    }

    async fn status(&self) -> Result<Arc<Status>, Failure> {
        let mut kept = self.status.lock().await;
        let fresh = (kept.as_ref()).filter(|(taken, it)| it.ready && taken.elapsed() < STATUS_LIFE);
        if let Some((_, status)) = fresh {
            return Ok(status.clone());
        }
        let status = Arc::new(self.node.status().await.map_err(stopping)?);
        *kept = Some((Instant::now(), status.clone()));
        Ok(status)
    }
}

async fn answer(
    State(watch): State<Arc<Watch>>,
    Query(viewer): Query<Viewer>,
) -> Result<Json<Overview>, Failure> {
    let status = watch.status().await?;
    let addresses = addresses::for_mount(&status);
    let history = watch.history.lock().await;
    let span = history.recent();
    let hosts = rows::hosts(&span, &status);
    let (now, cache) = (span.rates(), &span.last.cache);
    let after = if viewer.run == watch.run {
        viewer.after
    } else {
        0
    };
    Ok(Json(Overview {
        run: watch.run,
        version: status.version.clone(),
        ready: status.ready,
        uptime_seconds: span.last.uptime_seconds,
        verdict: Banner::new(history.verdict(), status.ready, &now),
        alerts: banner::alerts(&span, &status),
        now,
        latency: span.latencies(),
        history: history.after(after),
        addresses,
        wildcard_port: addresses::wildcard_port(&status),
        cluster: status.cluster.clone(),
        datasets: rows::datasets(&span, &status, &hosts),
        preloads: status.preloads.clone(),
        shares: span.last.shares.clone(),
        host_count: hosts.len(),
        hosts: rows::search(hosts, &viewer.hosts),
        drives: rows::drives(&span),
        cores: rows::cores(&span),
        ram_bytes: cache.ram_bytes,
        ram_used_bytes: cache.ram_used_bytes,
    }))
}

impl Client {
    pub async fn overview(&self, viewer: &Viewer) -> anyhow::Result<Overview> {
        let Viewer { after, run, hosts } = viewer;
        let hosts = utf8_percent_encode(hosts, NON_ALPHANUMERIC);
        let path = format!("{PATH}?after={after}&run={run}&hosts={hosts}");
        self.call(Method::GET, &path, None).await
    }
}
