//! Stores a draft on a condition: in one request, or in parts that are sent or copied.
//!
//! It never uses CopyObject, which ends at 5 GB and which many stores make without the condition.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{IF_MATCH, IF_NONE_MATCH};
use http::request::Builder;
use http::{Request, StatusCode};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::put::{completion, field, reply_etag};
use super::{Bucket, tree};
use crate::origin::identity::Identity;
use crate::origin::refusal::Failure;
use crate::origin::retry::{Backoff, within};
use crate::origin::tree::Draft;
use crate::origin::upload::{ABORT_TIMEOUT, PART, REQUEST_TIMEOUT, RETRIES, part_length};
use crate::origin::{Error, Object, range, text};

/// Parts in flight, if memory allows.
const PARALLEL_PARTS: usize = 32;
/// The parts of an object that is only copied take no memory, so they can be fewer.
const COPIED_PART: u64 = 256 << 20;

pub async fn store(bucket: Arc<Bucket>, draft: Draft) -> Result<Option<Object>, Error> {
    let (path, size) = (bucket.path(draft.key.as_bytes()), draft.content.size());
    let job = Arc::new(Job {
        bucket,
        draft,
        path,
    });
    let outcome = match size <= PART {
        true => job.whole().await,
        false => job.in_parts().await,
    };
    match outcome {
        Ok(etag) => {
            let modified = jiff::Timestamp::now().as_second();
            Ok(Some(Object {
                key: job.draft.key.clone().into(),
                size,
                identity: Identity::listed(&etag, modified, None).encode(),
                modified,
            }))
        }
        // S3 answers 404 to If-Match for a key that has gone, and to a repeated completion.
        Err(Failure { refusal, .. })
            if refusal.status == StatusCode::PRECONDITION_FAILED
                || ["PreconditionFailed", "NoSuchKey", "NoSuchUpload"]
                    .contains(&&*refusal.code) =>
        {
            Ok(None)
        }
        Err(failure) => Err(failure.error),
    }
}

struct Job {
    bucket: Arc<Bucket>,
    draft: Draft,
    path: String,
}

impl Job {
    fn labelled(&self, request: Builder) -> Builder {
        tree::headers(&self.draft).fold(request, |it, (name, value)| it.header(name, value))
    }

    fn conditional(&self, request: Builder, replaces: &Option<Object>) -> Builder {
        match replaces.as_ref().map(tree::etag) {
            _ if self.draft.key.ends_with('/') => request,
            None => request.header(IF_NONE_MATCH, "*"),
            Some(Some(etag)) => request.header(IF_MATCH, etag),
            Some(None) => request,
        }
    }

    async fn whole(&self) -> Result<String, Failure> {
        let content = &self.draft.content;
        let replaces = content.turn().await;
        let _memory = self.draft.memory_for(content.size()).await;
        let bytes = content.read(0..content.size()).await?;
        self.persist(|| async {
            let request = self.conditional(self.labelled(Request::put("/")), &replaces);
            let sent = self.bucket.send_hashed(request, &self.path, bytes.clone());
            reply_etag(&sent.await?)
        })
        .await
    }

    async fn in_parts(self: &Arc<Self>) -> Result<String, Failure> {
        // Not retried here: a lost reply leaves an upload, which the caller tidies up first.
        let request = self.labelled(Request::post("/"));
        let upload = within(
            REQUEST_TIMEOUT,
            self.bucket.initiate(request, &self.draft.key),
        )
        .await?;
        let outcome = self.finish(&upload).await;
        if outcome.is_err() {
            // The caller tidies up what this leaves.
            let _ = timeout(ABORT_TIMEOUT, self.bucket.abandon(&self.draft.key, &upload)).await;
        }
        outcome
    }

    async fn finish(self: &Arc<Self>, upload: &str) -> Result<String, Failure> {
        let (content, target) = (&self.draft.content, format!("{}{upload}", self.path));
        let size = content.size();
        let least = content.copy_of(&(0..size)).map_or(0, |_| COPIED_PART);
        let length = part_length(size).max(least);
        let parts = (0..size.div_ceil(length)).map(|index| {
            let (job, target) = (
                Arc::clone(self),
                format!("{target}&partNumber={}", index + 1),
            );
            let range = index * length..size.min((index + 1) * length);
            async move {
                // A task of its own, for another CPU to hash on. The set ends it when dropped.
                let mut task = JoinSet::new();
                task.spawn(async move { job.part(&target, range).await });
                match task.join_next().await {
                    Some(Ok(etag)) => etag.map(|etag| (index, etag)),
                    _ => Err(Error::Transient("the upload was interrupted".into()).into()),
                }
            }
        });
        let parts = stream::iter(parts).buffer_unordered(PARALLEL_PARTS);
        let mut parts: Vec<_> = parts.try_collect().await?;
        parts.sort_unstable();
        let body = completion(&Vec::from_iter(parts.into_iter().map(|(_, etag)| etag)));
        let replaces = content.turn().await;
        self.persist(|| async {
            let request = self.conditional(Request::post("/"), &replaces);
            let response = self.bucket.send_hashed(request, &target, body.clone());
            field(response.await?, "CompleteMultipartUploadResult", "ETag").await
        })
        .await
    }

    async fn part(&self, target: &str, range: Range<u64>) -> Result<String, Failure> {
        let Self { bucket, draft, .. } = self;
        let Some(source) = draft.content.copy_of(&range) else {
            let _memory = draft.memory_for(range.end - range.start).await;
            let bytes = draft.content.read(range).await?;
            let send = || async {
                let sent = bucket.send_hashed(Request::put("/"), target, bytes.clone());
                reply_etag(&sent.await?)
            };
            return self.persist(send).await;
        };
        let name = text::in_query(&bucket.address.bucket);
        let from = format!("/{name}{}", bucket.path(&source.key));
        self.persist(|| async {
            let mut request = Request::put("/")
                .header("x-amz-copy-source", &from)
                .header("x-amz-copy-source-range", range::header_for(&range));
            if let Some(etag) = tree::etag(&source) {
                request = request.header("x-amz-copy-source-if-match", etag);
            }
            let response = bucket.send_hashed(request, target, Bytes::new());
            field(response.await?, "CopyPartResult", "ETag").await
        })
        .await
    }

    /// Repeats a request while it may yet work, so that an outage does not lose the parts so far.
    async fn persist<F>(&self, attempt: impl Fn() -> F) -> Result<String, Failure>
    where
        F: Future<Output = Result<String, Failure>>,
    {
        let (mut backoff, mut deadline) = (Backoff::new(), None);
        loop {
            let outcome = within(REQUEST_TIMEOUT, attempt()).await;
            let error = outcome.as_ref().err().map(|failure| &failure.error);
            let Some(Error::Transient(_)) = error else {
                if outcome.is_ok() {
                    self.draft.content.report(None);
                }
                return outcome;
            };
            self.draft.content.report(error);
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + RETRIES);
            if !backoff.pause(deadline).await {
                return outcome;
            }
        }
    }
}
