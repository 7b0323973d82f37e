//! PutObject, multipart uploads and DeleteObject.

use bytes::Bytes;
use http::header::IF_NONE_MATCH;
use http::request::Builder;
use http::{Method, Request, Response};
use quick_xml::escape::partial_escape;
use ring::digest::{Context, SHA256};

use super::Bucket;
use crate::origin::http::{collect, header};
use crate::origin::refusal::{Failure, Refusal, Signature};
use crate::origin::upload::{Part, Target, Upload};
use crate::origin::{Body, Error, IfExists, text, xml};

/// These replies take a few hundred bytes, and white space that keeps the connection alive.
const MAX_REPLY: usize = 1 << 20;
/// A whole part would keep its thread for many milliseconds, with NFS writes waiting behind it.
const HASHED_AT_ONCE: usize = 256 << 10;

impl Upload for Bucket {
    const PARALLEL_PARTS: usize = 3;

    async fn put(&self, target: &Target, bytes: Bytes) -> Result<(), Failure> {
        self.change(Method::PUT, &target.key, "", target.if_exists, bytes)
            .await
            .map(drop)
    }

    async fn begin(&self, target: &Target) -> Result<String, Failure> {
        self.initiate(Request::post("/"), &target.key).await
    }

    async fn part(&self, target: &Target, upload: &str, part: &Part) -> Result<String, Failure> {
        let query = format!("{upload}&partNumber={}", part.index + 1);
        let response = self
            .change(
                Method::PUT,
                &target.key,
                &query,
                IfExists::Replace,
                part.bytes.clone(),
            )
            .await?;
        reply_etag(&response)
    }

    async fn complete(
        &self,
        target: &Target,
        upload: &str,
        parts: &[String],
    ) -> Result<(), Failure> {
        let request = self.change(
            Method::POST,
            &target.key,
            upload,
            target.if_exists,
            completion(parts),
        );
        field(request.await?, "CompleteMultipartUploadResult", "ETag")
            .await
            .map(drop)
    }

    async fn abort(&self, target: &Target, upload: &str) -> Result<(), Failure> {
        self.abandon(&target.key, upload).await
    }

    async fn remove(&self, key: &str) -> Result<(), Failure> {
        self.change(Method::DELETE, key, "", IfExists::Replace, Bytes::new())
            .await
            .map(drop)
    }
}

impl Bucket {
    async fn change(
        &self,
        method: Method,
        key: &str,
        query: &str,
        if_exists: IfExists,
        body: Bytes,
    ) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method);
        if if_exists == IfExists::Fail {
            request = request.header(IF_NONE_MATCH, "*");
        }
        let target = self.path(key.as_bytes()) + query;
        self.send_hashed(request, &target, body).await
    }

    /// The store checks the body against the hash.
    pub(super) async fn send_hashed(
        &self,
        request: Builder,
        target: &str,
        body: Bytes,
    ) -> Result<Response<Body>, Failure> {
        let mut hash = Context::new(&SHA256);
        for (index, chunk) in body.chunks(HASHED_AT_ONCE).enumerate() {
            if index > 0 {
                tokio::task::yield_now().await;
            }
            hash.update(chunk);
        }
        let hash = text::hex(hash.finish().as_ref());
        let request = request.header("x-amz-content-sha256", hash);
        self.send(request, target, body).await
    }

    pub(super) fn path(&self, key: &[u8]) -> String {
        format!("/{}", text::in_path(&self.full_key(key)))
    }

    /// Begins a multipart upload with this POST, and returns its [`upload_query`].
    pub(super) async fn initiate(&self, request: Builder, key: &str) -> Result<String, Failure> {
        let target = self.path(key.as_bytes()) + "?uploads=";
        let response = self.send_hashed(request, &target, Bytes::new()).await?;
        let id = field(response, "InitiateMultipartUploadResult", "UploadId").await?;
        Ok(upload_query(&id))
    }

    pub(super) async fn abandon(&self, key: &str, upload: &str) -> Result<(), Failure> {
        let request = self.change(Method::DELETE, key, upload, IfExists::Replace, Bytes::new());
        request.await.map(drop)
    }
}

/// What names a multipart upload in its later requests.
pub(super) fn upload_query(id: &str) -> String {
    format!("?uploadId={}", text::in_query(id))
}

pub(super) fn reply_etag(response: &Response<Body>) -> Result<String, Failure> {
    let missing =
        || Error::Permanent("the reply has no ETag; check the store and any proxy".into());
    Ok(header(response.headers(), "etag")
        .ok_or_else(missing)?
        .into())
}

/// The document that lists an upload's parts, given their ETags in order.
pub(super) fn completion(parts: &[String]) -> Bytes {
    let parts = String::from_iter(parts.iter().zip(1..).map(|(etag, number)| {
        let etag = partial_escape(etag.as_str());
        format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>")
    }));
    format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>").into()
}

/// One element of a reply. S3 may send status 200 and then an error document.
pub(super) async fn field(
    response: Response<Body>,
    root: &str,
    name: &str,
) -> Result<String, Failure> {
    let document = collect(response.into_body(), MAX_REPLY).await?;
    let mut found = None;
    let whole = xml::visit(&document, root, |path, value| {
        if path == name {
            found = Some(value);
        }
        Ok(())
    });
    found.filter(|_| whole.is_ok()).ok_or_else(|| {
        let mut refusal = Refusal::default();
        refusal.parse(&document);
        let fix = format!("that is not a {root}; check the store's health");
        let error = Error::Transient(refusal.with_fix(&Signature::NoneFound, &fix));
        refusal.into_failure(error, false)
    })
}
