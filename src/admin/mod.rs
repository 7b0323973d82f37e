//! The HTTP API of a running node, and a client for it. Runs on the housekeeping threads.
//!
//! `server` accepts connections, and `guard` checks each request against the `token`. `client` makes
//! requests. Each of the others has the routes of one topic.

mod client;
mod dashboard;
mod datasets;
mod doctor;
mod drain;
mod escaped;
mod guard;
mod metrics;
pub mod overview;
mod server;
mod shares;
mod token;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router, middleware};
use tokio::net::TcpListener;
use tokio::task::JoinError;

pub use client::{Client, Rejected};
#[cfg(feature = "internals")]
pub use metrics::Scrape;
pub use token::Token;

use crate::node::{Node, Status};

const STATUS: &str = "/api/v1/status";
/// Room for the most globs that a request may have.
const LARGEST_REQUEST: usize = 512 << 10;

/// A response that is not a success, with a line of text that says why.
type Failure = (StatusCode, String);

/// For a task of the node's that did not finish, as when the runtime ends.
fn stopping(_: JoinError) -> Failure {
    (StatusCode::SERVICE_UNAVAILABLE, "stopping\n".into())
}

/// Answers requests until the runtime ends.
pub async fn serve(listener: TcpListener, node: Arc<Node>, token: Token) {
    let address = listener.local_addr();
    let guard = guard::Guard {
        token,
        is_on_loopback: address.is_ok_and(|it| it.ip().to_canonical().is_loopback()),
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route(STATUS, get(status))
        .merge(datasets::routes())
        .merge(doctor::routes())
        .merge(drain::routes())
        .merge(metrics::routes())
        .merge(shares::routes())
        .merge(overview::routes(&node))
        .merge(dashboard::routes())
        .fallback(async || (StatusCode::NOT_FOUND, format!("not found; try {STATUS}\n")))
        .layer(DefaultBodyLimit::max(LARGEST_REQUEST))
        .layer(middleware::from_fn_with_state(guard, guard::guard));
    server::accept(listener, routes.with_state(node)).await;
}

async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, &'static str) {
    if node.is_drained() {
        (StatusCode::SERVICE_UNAVAILABLE, "drained\n")
    } else if node.is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}

async fn status(State(node): State<Arc<Node>>) -> Result<Json<Status>, Failure> {
    node.status().await.map(Json).map_err(stopping)
}
