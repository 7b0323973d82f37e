//! Google Cloud Storage, through its JSON API. An object's identity is its generation.

mod credentials;
mod get;
mod list;
mod put;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::request::Builder;
use http::{Request, Response, StatusCode};

use self::credentials::Google;
use super::credentials::Credentials;
use super::http::{Client, head};
use super::refusal::{Advice, Failure, Refusal};
use super::resume::{self, Meter};
use super::{
    Body, Environment, Error, Listing, Object, ObjectId, Origin, Traffic, endpoint, listing,
    platform, text,
};
use crate::config::BucketSource;

const GOOGLE: &str = "https://storage.googleapis.com";
const EMULATOR: &str = "STORAGE_EMULATOR_HOST";

/// One prefix of one bucket.
pub struct Bucket {
    endpoint: String,
    bucket: String,
    prefix: String,
    location: String,
    credentials: Arc<Credentials<Google>>,
    client: Client,
    meter: Meter,
}

impl Bucket {
    pub fn new(source: &BucketSource, environment: &Environment) -> Result<Self, Error> {
        let emulator = environment.first(&[EMULATOR]).map(|host| {
            let scheme = if host.contains("://") { "" } else { "http://" };
            format!("{scheme}{host}")
        });
        let url = source.endpoint.as_deref().or(emulator.as_deref());
        let endpoint = endpoint::parse(url.unwrap_or(GOOGLE), EMULATOR)?;
        let unusual = (endpoint != GOOGLE).then_some(endpoint.as_str());
        let client = Client::new(environment)?;
        let chain = (!source.anonymous).then(|| Google::new(environment, &endpoint));
        Ok(Self {
            // Every read names a generation, so `version_ids` makes no difference.
            location: endpoint::location("gs", &source.bucket, &source.prefix, unusual, false),
            endpoint,
            bucket: source.bucket.clone(),
            prefix: source.prefix.clone(),
            credentials: Credentials::new(chain, platform::context(environment, &client)),
            client,
            meter: Meter::default(),
        })
    }

    /// The whole key, as one segment of a path or one value in a query.
    fn name(&self, key: impl AsRef<[u8]>) -> String {
        text::in_query(&[self.prefix.as_bytes(), key.as_ref()].concat())
    }

    /// The URL of the bucket's objects. `service` is empty, `/download` or `/upload`.
    fn objects(&self, service: &str) -> String {
        let bucket = text::in_query(&self.bucket);
        format!("{}{service}/storage/v1/b/{bucket}/o", self.endpoint)
    }

    async fn send(
        &self,
        mut request: Builder,
        url: &str,
        body: Bytes,
    ) -> Result<Response<Body>, Failure> {
        let token = self.credentials.current().await?;
        if let Some(token) = &token {
            request = request.header(AUTHORIZATION, format!("Bearer {}", token.access_token));
        }
        let head = head(request, url, &body)?;
        let advice = Advice {
            credentials: "set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default \
                          login`, or attach a service account",
            permissions: match head.method.is_safe() {
                true => "the role roles/storage.objectViewer",
                false => "the role roles/storage.objectUser",
            },
            api: "the Cloud Storage JSON API",
        };
        let response = self.client.send(Request::from_parts(head, body)).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let refusal = Refusal::read(response).await;
        let renewed = refusal.status == StatusCode::UNAUTHORIZED
            && self.credentials.replace(token.as_ref()).await;
        let signature = self.credentials.signature(token.as_ref());
        let error = match refusal.status {
            StatusCode::NOT_FOUND => Error::Permanent(
                refusal.with_fix(&signature, "check the bucket's name and the endpoint"),
            ),
            _ => refusal.explain(&signature, &advice),
        };
        Err(refusal.into_failure(error, renewed))
    }
}

impl Origin for Bucket {
    fn location(&self) -> &str {
        &self.location
    }

    fn id(&self, object: &Object) -> ObjectId {
        ObjectId::derive(&[
            b"gs",
            self.endpoint.as_bytes(),
            self.bucket.as_bytes(),
            &[self.prefix.as_bytes(), &object.key].concat(),
            &object.identity,
            &object.size.to_le_bytes(),
        ])
    }

    fn list(self: Arc<Self>) -> Listing {
        listing::list(self, "")
    }

    fn read(self: Arc<Self>, object: Object, range: Range<u64>, deadline: Instant) -> Body {
        resume::read(self, object, range, deadline)
    }

    fn traffic(&self) -> Traffic {
        self.meter.traffic()
    }
}
