//! `/metrics` for Prometheus, and the same counts as JSON.
//!
//! `page` writes the text format, and the other modules list the metrics. Users' rules and boards
//! depend on their names and labels: add, never rename.

mod cache;
mod cluster;
mod datasets;
mod node;
mod page;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::extract::State;
use axum::http::{Method, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use tokio::sync::Mutex;

use self::page::Page;
use super::{Client, Failure, stopping};
use crate::node::{Metrics, Node, Preload};

const PATH: &str = "/api/v1/metrics";
/// A survey of the index takes tens of milliseconds, so scrapes that come close together share one.
const WARMTH_LASTS: Duration = Duration::from_secs(10);

/// When the last survey was made, and the cached bytes that it found for each dataset.
type Warmth = Option<(Instant, HashMap<String, u64>)>;

/// All that one page shows.
#[derive(Default)]
pub struct Scrape {
    pub metrics: Metrics,
    pub ready: bool,
    /// In seconds since the Unix epoch.
    pub start_time: u64,
    /// By dataset.
    pub cached_bytes: HashMap<String, u64>,
    pub preloads: Vec<Preload>,
}

impl Scrape {
    pub fn render(&self) -> String {
        let (mut page, metrics) = (Page::default(), &self.metrics);
        node::process(&mut page, self);
        node::reads(&mut page, metrics);
        datasets::totals(&mut page, self);
        datasets::preloads(&mut page, self);
        cluster::render(&mut page, metrics);
        datasets::shares(&mut page, &metrics.shares);
        datasets::hosts(&mut page, &metrics.hosts);
        cache::tiers(&mut page, &metrics.cache);
        cache::drives(&mut page, &metrics.cache.drives);
        node::reactors(&mut page, &metrics.cores);
        page.0
    }
}

pub(super) fn routes() -> Router<Arc<Node>> {
    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let warmth = Arc::<Mutex<Warmth>>::default();
    let text = move |State(node)| text(node, started, Arc::clone(&warmth));
    Router::new()
        .route(PATH, get(json))
        .route("/metrics", get(text))
}

async fn json(State(node): State<Arc<Node>>) -> Json<Metrics> {
    Json(node.metrics())
}

async fn text(
    node: Arc<Node>,
    started: Duration,
    warmth: Arc<Mutex<Warmth>>,
) -> Result<impl IntoResponse, Failure> {
    // Held to the end, so that many scrapes at once occupy one thread.
    let warmth = &mut *warmth.lock().await;
    let (ready, metrics) = (node.is_ready(), node.metrics());
    let served = || metrics.datasets.iter().filter(|dataset| dataset.served);
    warmth.take_if(|(at, known)| {
        at.elapsed() > WARMTH_LASTS || served().any(|it| !known.contains_key(&it.name))
    });
    let (_, cached_bytes) = match warmth {
        Some(warmth) => warmth,
        None => {
            let datasets = node.status().await.map_err(stopping)?.datasets;
            let found = datasets.into_iter().map(|it| (it.name, it.cached_bytes));
            warmth.insert((Instant::now(), found.collect()))
        }
    };
    let preloads = metrics.datasets.iter().map(|it| node.preloads(&it.name));
    let scrape = Scrape {
        ready,
        start_time: started.as_secs(),
        cached_bytes: cached_bytes.clone(),
        preloads: preloads.flatten().flatten().collect(),
        metrics,
    };
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, kind)], scrape.render()))
}

impl Client {
    pub async fn metrics(&self) -> anyhow::Result<Metrics> {
        self.call(Method::GET, PATH, None).await
    }
}
