//! Amazon S3 and compatible stores.

mod address;
mod credentials;
mod draft;
mod get;
mod list;
mod put;
mod refusal;
mod registers;
mod tree;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::ACCEPT_ENCODING;
use http::request::Builder;
use http::{HeaderValue, Request, Response};
use reqsign_aws_v4::{RequestSigner, SharedConfig};
use reqsign_core::SignRequest;

use self::address::Address;
use self::credentials::Aws;
use super::credentials::Credentials;
use super::http::{Client, head, unsendable};
use super::identity::Identity;
use super::refusal::{Failure, Refusal};
use super::resume::{self, Meter};
use super::{
    Body, Environment, Error, Listing, Object, ObjectId, Origin, Traffic, endpoint, listing,
    platform,
};
use crate::config::BucketSource;
use crate::mutex::lock;

/// One prefix of one bucket.
pub struct Bucket {
    address: Address,
    prefix: String,
    location: String,
    /// Starts as configured, and follows what the store says.
    region: Mutex<String>,
    version_ids: bool,
    credentials: Arc<Credentials<Aws>>,
    client: Client,
    meter: Meter,
}

impl Bucket {
    pub fn new(source: &BucketSource, environment: &Environment) -> Result<Self, Error> {
        let client = Client::new(environment)?;
        let context = platform::context(environment, &client);
        // This only reads files, which the context does without yielding.
        let profile = SharedConfig::new()
            .load(&context)
            .now_or_never()
            .transpose();
        let profile = profile.map_err(|error| {
            Error::Permanent(format!(
                "{error}; correct ~/.aws/config and ~/.aws/credentials"
            ))
        })?;
        let endpoint = (source.endpoint.as_deref())
            .or(environment.first(&["AWS_ENDPOINT_URL_S3"]))
            .or(profile.as_ref().and_then(|profile| profile.endpoint_url()));
        let region = (source.region.as_deref())
            .or(profile.as_ref().and_then(|profile| profile.region()))
            .unwrap_or("us-east-1");
        if !address::is_region(region) {
            return Err(Error::Permanent(format!(
                "{region:?} is not a region; set `region` or AWS_REGION to a name like us-east-1"
            )));
        }
        let address = Address::new(&source.bucket, endpoint)?;
        Ok(Self {
            location: endpoint::location(
                "s3",
                &source.bucket,
                &source.prefix,
                address.endpoint.as_deref(),
                source.version_ids,
            ),
            address,
            prefix: source.prefix.clone(),
            region: Mutex::new(region.to_owned()),
            version_ids: source.version_ids,
            credentials: Credentials::new((!source.anonymous).then_some(Aws), context),
            client,
            meter: Meter::default(),
        })
    }

    fn full_key(&self, key: &[u8]) -> Vec<u8> {
        [self.prefix.as_bytes(), key].concat()
    }

    fn region(&self) -> MutexGuard<'_, String> {
        lock(&self.region)
    }

    /// Makes one request for `target`, a path and query within the bucket.
    ///
    /// A refusal that taught it a new region or new credentials comes back as transient.
    async fn send(
        &self,
        request: Builder,
        target: &str,
        body: Bytes,
    ) -> Result<Response<Body>, Failure> {
        let region = self.region().clone();
        let credential = self.credentials.current().await?;
        let mut head = head(request, &self.address.url(&region, target), &body)?;
        let writing = !head.method.is_safe();
        // A read's headers stay unsigned, because proxies rewrite them.
        let unsigned = (!writing).then(|| std::mem::take(&mut head.headers));
        let (signer, context) = (
            RequestSigner::new("s3", &region),
            self.credentials.context(),
        );
        let signing = signer.sign_request(context, &mut head, credential.as_ref(), None);
        signing.await.map_err(unsendable)?;
        head.headers.extend(unsigned.unwrap_or_default());
        head.headers
            .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));

        let response = self.client.send(Request::from_parts(head, body)).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let refusal = Refusal::read(response).await;
        if let Some(right) = refusal::region(&refusal).filter(|right| *right != region) {
            *self.region() = right.to_owned();
            let cause =
                format!("the bucket is in region {right}, not {region}; set `region` to that");
            return Err(Error::Transient(cause).into());
        }
        let renewed = refusal::blames_credentials(&refusal)
            && self.credentials.replace(credential.as_ref()).await;
        let signature = self.credentials.signature(credential.as_ref());
        let error = refusal::explain(&refusal, &signature, writing, self.version_ids);
        Err(refusal.into_failure(error, renewed))
    }
}

impl Origin for Bucket {
    fn location(&self) -> &str {
        &self.location
    }

    fn id(&self, object: &Object) -> ObjectId {
        ObjectId::derive(&[
            b"s3",
            self.address
                .endpoint
                .as_deref()
                .unwrap_or_default()
                .as_bytes(),
            self.address.bucket.as_bytes(),
            &self.full_key(&object.key),
            // Without the version ID, so that what is cached serves with `version_ids` on or off.
            &Identity::of(object).validator.encode(),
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
