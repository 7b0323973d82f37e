//! A store's error reply, and the causes and fixes that all stores have in common.

use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderMap, Response, StatusCode};
use jiff::Timestamp;

use super::http::{collect, header};
use super::{Body, Error, text, xml};

/// Error documents take a few kilobytes.
const MAX_DOCUMENT: usize = 64 << 10;
/// A shorter "secret" is a placeholder, and blanking it would garble the message.
const SHORTEST_SECRET: usize = 8;
/// S3 and Azure refuse a signature whose time is this far off.
const MAX_SKEW: Duration = Duration::from_secs(15 * 60);

/// Why a request got no useful reply.
pub struct Failure {
    pub error: Error,
    /// For callers to whom some refusals mean something else. Blank if the store sent none.
    pub refusal: Box<Refusal>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            error,
            refusal: Box::default(),
        }
    }
}

/// How a request was signed.
pub enum Signature<'a> {
    Anonymous,
    NoneFound,
    /// With credentials that hold these secrets.
    With(Vec<&'a str>),
}

/// One store's fixes for a denial.
pub struct Advice {
    /// How to supply credentials.
    pub credentials: &'static str,
    /// What they must be allowed.
    pub permissions: &'static str,
    /// What the endpoint should be.
    pub api: &'static str,
}

#[derive(Default)]
pub struct Refusal {
    pub status: StatusCode,
    pub code: String,
    pub headers: HeaderMap,
    message: String,
    /// The document's other elements.
    details: HashMap<String, String>,
    /// The document broke off, so its code may be missing.
    cut_short: bool,
}

impl Refusal {
    pub async fn read(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let document = collect(body, MAX_DOCUMENT).await;
        let mut refusal = Self {
            status: head.status,
            headers: head.headers,
            cut_short: matches!(document, Err(Error::Transient(_))),
            ..Self::default()
        };
        refusal.parse(&document.unwrap_or_default());
        refusal
    }

    /// Takes what it can from XML (S3, Azure) or JSON (Google). A proxy's error page is neither,
    /// and the status then has to do.
    pub fn parse(&mut self, document: &[u8]) {
        if let Ok(json) = serde_json::from_slice::<serde_json::Value>(document) {
            let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
            self.code = text(&json["error"]["errors"][0]["reason"]);
            self.message = text(&json["error"]["message"]);
            return;
        }
        let _ = xml::visit(document, "Error", |path, value| {
            match path {
                "Code" => self.code = value,
                "Message" => self.message = value,
                _ => _ = self.details.insert(path.to_owned(), value),
            }
            Ok(())
        });
    }

    /// A fact that may come in a header or as an element of the document.
    pub fn detail(&self, element: &str, name: &str) -> Option<&str> {
        header(&self.headers, name).or(self.details.get(element).map(String::as_str))
    }

    /// Credentials that have been `renewed` since are worth another try. The message stays,
    /// because a source that mints new ones each time would otherwise hide a lasting denial.
    pub fn into_failure(self, error: Error, renewed: bool) -> Failure {
        let error = match error {
            Error::Permanent(cause) if renewed => Error::Transient(cause),
            error => error,
        };
        Failure {
            error,
            refusal: Box::new(self),
        }
    }

    /// The cause and the fix, as far as the status tells them.
    pub fn explain(&self, signature: &Signature, advice: &Advice) -> Error {
        use Error::{Permanent, Transient};
        let fix = |fix: &str| self.with_fix(signature, fix);
        match self.status.as_u16() {
            412 | 416 => Error::stale("changed"),
            429 => Transient(fix("the store is limiting requests; try later")),
            408 | 500 | 502.. => Transient(fix("check the store's health")),
            _ if self.cut_short => Transient(fix("the reply broke off; check the network")),
            401 | 403 => self.denial(signature, advice),
            407 => Permanent(fix("put the proxy's user and password in HTTP_PROXY")),
            _ => Permanent(fix(&format!(
                "check the source, and that the endpoint is {}",
                advice.api
            ))),
        }
    }

    pub fn denial(&self, signature: &Signature, advice: &Advice) -> Error {
        let fix = match signature {
            Signature::Anonymous => {
                "the request was unsigned; remove `anonymous` and supply credentials".into()
            }
            Signature::NoneFound => format!(
                "no credentials were found, so the request was unsigned; {}",
                advice.credentials
            ),
            Signature::With(_) if self.status == StatusCode::UNAUTHORIZED => {
                format!(
                    "the credentials are wrong or have expired; {}",
                    advice.credentials
                )
            }
            Signature::With(_) => format!("give these credentials {}", advice.permissions),
        };
        Error::Permanent(self.with_fix(signature, &fix))
    }

    /// Whether the reply's date shows that a clock is to blame.
    pub fn is_skewed(&self) -> bool {
        let date = header(&self.headers, "date").and_then(text::http_date);
        date.is_some_and(|date| date.abs_diff(Timestamp::now().as_second()) >= MAX_SKEW.as_secs())
    }

    pub fn skew(&self, signature: &Signature) -> Error {
        let fix = format!(
            "this machine's clock says {:.0} and the store's says {}; set the clock (NTP)",
            Timestamp::now(),
            text::excerpt(header(&self.headers, "date").unwrap_or("otherwise"))
        );
        Error::Permanent(self.with_fix(signature, &fix))
    }

    /// What the store said, less any credentials that it repeated, and then `fix`.
    pub fn with_fix(&self, signature: &Signature, fix: &str) -> String {
        let mut words = format!("{}: {}", self.code, self.message);
        if let Signature::With(secrets) = signature {
            for secret in secrets
                .iter()
                .filter(|secret| secret.len() >= SHORTEST_SECRET)
            {
                words = words.replace(secret, "[hidden]");
            }
        }
        match text::excerpt(words.trim_matches([':', ' ', '.'])).as_str() {
            "" => format!("the store answered {}; {fix}", self.status),
            words => format!("the store answered {} ({words}); {fix}", self.status),
        }
    }
}
