//! The routes that show and change a node's datasets, and the client's calls to them.

use std::sync::Arc;

use axum::body::BodyDataStream;
use axum::extract::{Path, Query, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::{Client, escaped};
use crate::node::{
    Addition, DatasetInfo, Node, Preload, Refreshed, Refusal, Removed, VersionInfo, Wish,
};

const DATASETS: &str = "/api/v1/datasets";

type Answer<T> = Result<Json<T>, Refusal>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Removal {
    #[serde(default)]
    force: bool,
}

pub(super) fn routes() -> Router<Arc<Node>> {
    let dataset = |rest| format!("{DATASETS}/{{name}}{rest}");
    Router::new()
        .route(DATASETS, get(list))
        .route(&dataset(""), post(add).delete(remove))
        .route(&dataset("/refresh"), post(refresh))
        .route(&dataset("/versions"), get(versions))
        .route(&dataset("/preloads"), get(preloads).post(preload))
        .route(&dataset("/preloads/cancel"), post(cancel_preload))
        .route(&dataset("/escaped"), get(escaped::list))
}

async fn list(State(node): State<Arc<Node>>) -> Json<Vec<DatasetInfo>> {
    Json(node.datasets())
}

async fn versions(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
) -> Answer<Vec<VersionInfo>> {
    node.versions(&name).map(Json)
}

async fn add(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Json(addition): Json<Addition>,
) -> Answer<Option<Refreshed>> {
    to_the_end(async move { node.add(&name, addition).await }).await
}

async fn refresh(State(node): State<Arc<Node>>, Path(name): Path<String>) -> Answer<Refreshed> {
    // The listing runs in the dataset's own task, and this only waits for it.
    node.refresh(&name).await.map(Json)
}

async fn remove(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Query(Removal { force }): Query<Removal>,
) -> Answer<Removed> {
    to_the_end(async move { node.remove(&name, force).await }).await
}

async fn preloads(State(node): State<Arc<Node>>, Path(name): Path<String>) -> Answer<Vec<Preload>> {
    node.preloads(&name).map(Json)
}

async fn preload(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Json(wish): Json<Wish>,
) -> Answer<Preload> {
    to_the_end(async move { node.preload(&name, wish).await }).await
}

async fn cancel_preload(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
    Json(wish): Json<Wish>,
) -> Answer<Vec<String>> {
    to_the_end(async move { node.cancel_preload(&name, wish).await }).await
}

/// A handler is dropped when its client goes, and half a change would be worse than all of it.
async fn to_the_end<T: Send + 'static>(
    change: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Answer<T> {
    let outcome = tokio::spawn(change).await;
    outcome.unwrap_or(Err(Refusal::NotOpen)).map(Json)
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let code = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::Failed(_) => StatusCode::INTERNAL_SERVER_ERROR,
            Self::NotOpen => StatusCode::SERVICE_UNAVAILABLE,
        };
        (code, format!("{self}\n")).into_response()
    }
}

impl Client {
    pub async fn datasets(&self) -> anyhow::Result<Vec<DatasetInfo>> {
        self.call(Method::GET, DATASETS, None).await
    }

    pub async fn versions(&self, name: &str) -> anyhow::Result<Vec<VersionInfo>> {
        self.call(Method::GET, &path(name, "/versions"), None).await
    }

    pub async fn add(&self, name: &str, addition: &Addition) -> anyhow::Result<Option<Refreshed>> {
        let json = serde_json::to_string(addition)?;
        self.call(Method::POST, &path(name, ""), Some(json)).await
    }

    pub async fn refresh(&self, name: &str) -> anyhow::Result<Refreshed> {
        self.call(Method::POST, &path(name, "/refresh"), None).await
    }

    pub async fn remove(&self, name: &str, force: bool) -> anyhow::Result<Removed> {
        let path = path(name, &format!("?force={force}"));
        self.call(Method::DELETE, &path, None).await
    }

    pub async fn preloads(&self, name: &str) -> anyhow::Result<Vec<Preload>> {
        self.call(Method::GET, &path(name, "/preloads"), None).await
    }

    pub async fn preload(&self, name: &str, wish: &Wish) -> anyhow::Result<Preload> {
        let json = Some(serde_json::to_string(wish)?);
        self.call(Method::POST, &path(name, "/preloads"), json)
            .await
    }

    pub async fn cancel_preload(&self, name: &str, wish: &Wish) -> anyhow::Result<Vec<String>> {
        let json = Some(serde_json::to_string(wish)?);
        self.call(Method::POST, &path(name, "/preloads/cancel"), json)
            .await
    }

    /// The lines that list a dataset's escaped names.
    pub async fn escaped(&self, name: &str) -> anyhow::Result<BodyDataStream> {
        let body = self.send(Method::GET, &path(name, "/escaped"), None).await;
        Ok(body?.into_data_stream())
    }
}

fn path(dataset: &str, rest: &str) -> String {
    let name = utf8_percent_encode(dataset, NON_ALPHANUMERIC);
    format!("{DATASETS}/{name}{rest}")
}
