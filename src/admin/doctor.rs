//! The routes that give a node's checks, for `forebay doctor`, and what limits its reads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::{Method, StatusCode};
use axum::routing::get;
use axum::{Extension, Json, Router};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::{Client, Failure, stopping};
use crate::diagnosis::{self, NodeWatch, Observed, Verdict};
use crate::node::Node;
use crate::node::checkup::Finding;

const CHECKS: &str = "/api/v1/checks";
const DIAGNOSIS: &str = "/api/v1/diagnosis";
const USUAL_SECONDS: u64 = 3;
/// Clients and proxies give up on an answer that takes much longer.
const MOST_SECONDS: u64 = 30;

/// The latest findings, and when they were complete.
type Latest = Arc<Mutex<Option<(Instant, Vec<Finding>)>>>;

#[derive(Deserialize)]
struct Watch {
    seconds: Option<u64>,
}

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new()
        .route(CHECKS, get(checks).layer(Extension(Latest::default())))
        .route(DIAGNOSIS, get(diagnose))
}

/// Requests that overlap share one run, so that many cost the origins no more than one.
async fn checks(
    State(node): State<Arc<Node>>,
    Extension(latest): Extension<Latest>,
) -> Result<Json<Vec<Finding>>, Failure> {
    let asked = Instant::now();
    let mut latest = latest.lock().await;
    if let Some((_, findings)) = latest.as_ref().filter(|(ended, _)| *ended >= asked) {
        return Ok(Json(findings.clone()));
    }
    let findings = node.checkup().await.map_err(stopping)?;
    *latest = Some((Instant::now(), findings.clone()));
    Ok(Json(findings))
}

/// Answers when it has watched for `seconds`.
async fn diagnose(
    State(node): State<Arc<Node>>,
    Query(Watch { seconds }): Query<Watch>,
) -> Result<Json<Verdict>, Failure> {
    let seconds = seconds.unwrap_or(USUAL_SECONDS);
    if !(1..=MOST_SECONDS).contains(&seconds) {
        let reason = format!("seconds must be from 1 to {MOST_SECONDS}\n");
        return Err((StatusCode::BAD_REQUEST, reason));
    }
    let length = Duration::from_secs(seconds);
    let (mut watch, end) = (NodeWatch::new(node.metrics()), Instant::now() + length);
    while Instant::now() < end {
        sleep(diagnosis::pause(length)).await;
        watch.add(node.metrics());
    }
    Ok(Json(diagnosis::diagnose(&Observed {
        node: watch.load(|_| true),
        ..Observed::default()
    })))
}

impl Client {
    pub async fn checks(&self) -> anyhow::Result<Vec<Finding>> {
        self.call(Method::GET, CHECKS, None).await
    }
}
