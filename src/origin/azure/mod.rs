//! Azure Blob Storage, with or without a hierarchical namespace.

mod account;
mod credentials;
mod list;
mod put;
mod refusal;
mod registers;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::header::ACCEPT_ENCODING;
use http::request::Builder;
use http::{Request, Response, StatusCode};
use reqsign_azure_storage::RequestSigner;
use reqsign_core::SignRequest;

use self::account::Account;
use self::credentials::Azure;
use super::credentials::Credentials;
use super::http::{Client, head, unsendable};
use super::identity::Identity;
use super::refusal::{Failure, Refusal};
use super::resume::{self, Fetch, Meter, Reply};
use super::{
    Body, Environment, Error, Listing, Object, ObjectId, Origin, Traffic, endpoint, listing,
    platform, text,
};
use crate::config::BucketSource;

/// Late enough to list any name, version IDs and directories.
const API_VERSION: &str = "2021-12-02";

/// One prefix of one container.
pub struct Container {
    /// Of the container, with no final `/`.
    url: String,
    prefix: String,
    location: String,
    version_ids: bool,
    credentials: Arc<Credentials<Azure>>,
    client: Client,
    meter: Meter,
}

impl Container {
    pub fn new(source: &BucketSource, environment: &Environment) -> Result<Self, Error> {
        let account = Account::find(source.endpoint.as_deref(), environment)?;
        let client = Client::new(environment)?;
        Ok(Self {
            url: format!("{}/{}", account.endpoint, text::in_query(&source.bucket)),
            prefix: source.prefix.clone(),
            location: endpoint::location(
                "az",
                &source.bucket,
                &source.prefix,
                Some(&account.endpoint),
                source.version_ids,
            ),
            version_ids: source.version_ids,
            credentials: Credentials::new(
                (!source.anonymous).then(|| Azure::new(account, environment)),
                platform::context(environment, &client),
            ),
            client,
            meter: Meter::default(),
        })
    }

    fn full_key(&self, key: &[u8]) -> Vec<u8> {
        [self.prefix.as_bytes(), key].concat()
    }

    /// Makes one request for `target`, a path and query within the container.
    async fn send(
        &self,
        request: Builder,
        target: &str,
        body: Bytes,
    ) -> Result<Response<Body>, Failure> {
        let credential = self.credentials.current().await?;
        let request = request
            .header("x-ms-version", API_VERSION)
            .header(ACCEPT_ENCODING, "identity");
        let mut head = head(request, &format!("{}{target}", self.url), &body)?;
        let writing = !head.method.is_safe();
        let (signer, context) = (RequestSigner::new(), self.credentials.context());
        let signing = signer.sign_request(context, &mut head, credential.as_ref(), None);
        signing.await.map_err(unsendable)?;

        let response = self.client.send(Request::from_parts(head, body)).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let refusal = Refusal::read(response).await;
        let renewed = refusal.status == StatusCode::UNAUTHORIZED
            && self.credentials.replace(credential.as_ref()).await;
        let signature = self.credentials.signature(credential.as_ref());
        let error = refusal::explain(&refusal, &signature, writing);
        Err(refusal.into_failure(error, renewed))
    }
}

impl Fetch for Container {
    async fn fetch(&self, object: &Object, range: Range<u64>) -> Result<Reply, Error> {
        let identity = Identity::of(object);
        let target = identity.target(&self.full_key(&object.key), "versionid");
        match self
            .send(identity.request(&range)?, &target, Bytes::new())
            .await
        {
            Ok(response) => identity.accept(response, &range, object.size),
            Err(failure)
                if failure.refusal.code == "BlobNotFound" && identity.version_id.is_some() =>
            {
                Err(Error::version_gone())
            }
            Err(failure) => Err(failure.error),
        }
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }
}

impl Origin for Container {
    fn location(&self) -> &str {
        &self.location
    }

    fn id(&self, object: &Object) -> ObjectId {
        ObjectId::derive(&[
            b"az",
            self.url.as_bytes(),
            &self.full_key(&object.key),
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
