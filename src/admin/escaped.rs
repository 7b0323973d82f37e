//! Streams a dataset's escaped names, of which there may be millions.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};

use super::Failure;
use crate::dataset::Dataset;
use crate::node::Node;

/// Each list occupies a blocking thread, and fetches need those too.
static LISTS: Semaphore = Semaphore::const_new(4);
/// A client that takes nothing for this long gives its thread back.
const STALL: Duration = Duration::from_secs(60);
const CHUNK: usize = 64 << 10;

/// One line for each key: the key, a tab and its path.
pub(super) async fn list(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
) -> Result<impl IntoResponse, Failure> {
    let Some(dataset) = node.dataset(&name) else {
        let text = format!("no dataset {name:?} is served; `forebay status` lists them\n");
        return Err((StatusCode::NOT_FOUND, text));
    };
    let Ok(permit) = LISTS.try_acquire() else {
        let text = "too many lists are being sent; try again later\n";
        return Err((StatusCode::SERVICE_UNAVAILABLE, text.into()));
    };
    let (sender, mut receiver) = mpsc::channel(1);
    let task = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        send(&dataset, &sender)
    });
    // An error here breaks the connection, so that part of a list never passes for all of it.
    let outcome = stream::once(async { task.await?.map(|()| String::new()) });
    let chunks = stream::poll_fn(move |context| receiver.poll_recv(context));
    let body = Body::from_stream(chunks.map(Ok).chain(outcome));
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], body))
}

fn send(dataset: &Dataset, sender: &mpsc::Sender<String>) -> anyhow::Result<()> {
    let deliver = |chunk| Handle::current().block_on(sender.send_timeout(chunk, STALL));
    let mut chunk = String::new();
    for pair in dataset.escaped() {
        let (key, path) = pair.inspect_err(|error| tracing::error!("{error}"))?;
        writeln!(chunk, "{}\t{}", field(&key), field(&path))?;
        if chunk.len() >= CHUNK {
            deliver(std::mem::take(&mut chunk))?;
        }
    }
    Ok(deliver(chunk)?)
}

/// Writes backslashes, control characters and stray bytes in the way that `printf %b` reads.
fn field(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() || c == '\\' {
                text += &c.to_string().as_bytes().escape_ascii().to_string();
            } else {
                text.push(c);
            }
        }
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_stays_one_field_and_loses_nothing() {
        let name = b"\xc3\xa9'\t\n\\\x1b\xc2\x9b\xff";
        assert_eq!(super::field(name), r"é'\t\n\\\x1b\xc2\x9b\xff");
    }
}
