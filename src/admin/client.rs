//! The other end of the API. It goes straight to the node, whatever proxy the environment names.
//!
//! The calls for each topic stand beside its routes.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail};
use axum::body::{Body, to_bytes};
use http::{Method, Request, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{STATUS, Token};
use crate::config::ADMIN_PORT;
use crate::node::Status;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For a question. A change may wait for a listing, and has no limit.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// Room for tens of thousands of hosts.
const LARGEST_ANSWER: usize = 64 << 20;
const LARGEST_REFUSAL: usize = 16 << 10;
/// Finds a node that has vanished while a change is waited for.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(5));

#[derive(Clone, Debug)]
pub struct Client {
    /// A host and a port.
    authority: String,
    token: Option<Token>,
}

/// The node understood a request, and says why it did not carry it out.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Rejected {
    pub code: StatusCode,
    reason: String,
}

impl FromStr for Client {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let plain = |uri: &Uri| {
            matches!(uri.scheme_str(), None | Some("http"))
                && matches!(uri.path(), "" | "/")
                && !text.contains('@')
        };
        let authority = text.parse().ok().filter(plain).and_then(|uri| {
            let (authority, host) = (uri.authority()?, uri.host().filter(|h| !h.is_empty())?);
            let port = authority
                .port_u16()
                .or((authority == host).then_some(ADMIN_PORT))?;
            Some(format!("{host}:{port}"))
        });
        let authority = authority.ok_or("write it like http://127.0.0.1:9420")?;
        Ok(Self {
            authority,
            token: None,
        })
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "http://{}", self.authority)
    }
}

impl Client {
    pub fn with_token(self, token: Token) -> Self {
        let token = Some(token);
        Self { token, ..self }
    }

    /// Whether it names this machine's loopback, which is where a token on this machine belongs.
    pub fn is_loopback(&self) -> bool {
        let address = crate::config::parse_address(&self.authority, ADMIN_PORT);
        address.is_ok_and(|address| address.ip().is_loopback())
    }

    pub async fn status(&self) -> anyhow::Result<Status> {
        self.call(Method::GET, STATUS, None).await
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        json: Option<String>,
    ) -> anyhow::Result<T> {
        let body = to_bytes(self.send(method, path, json).await?, LARGEST_ANSWER);
        let json = timeout(ANSWER_TIMEOUT, body)
            .await
            .with_context(|| self.silent())??;
        serde_json::from_slice(&json)
            .with_context(|| format!("{self} did not answer as a node of this version does"))
    }

    pub(super) async fn send(
        &self,
        method: Method,
        path: &str,
        json: Option<String>,
    ) -> anyhow::Result<Body> {
        let stream = match timeout(CONNECT_TIMEOUT, TcpStream::connect(&self.authority)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => bail!(
                "cannot reach a node at {self}: {error}; start one with `forebay serve`, \
                 or name another with --admin or --config"
            ),
            Err(_) => bail!(self.silent()),
        };
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let (patience, cut_off) = match method {
            Method::GET => (ANSWER_TIMEOUT, "is not an admin port"),
            _ => (
                Duration::MAX,
                "did not answer; `forebay dataset list` shows if it made the change",
            ),
        };
        let mut request = Request::builder().uri(path);
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, token.header()?);
        }
        if json.is_some() {
            request = request.header(header::CONTENT_TYPE, "application/json");
        }
        let request = request.method(method).header(header::HOST, &self.authority);
        let request = request.body(json.map(Body::from).unwrap_or_default())?;
        let exchange = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let response = sender.send_request(request).await;
            let response = response.with_context(|| format!("{self} {cut_off}"))?;
            let (code, body) = (response.status(), Body::new(response.into_body()));
            if !code.is_success() {
                let reason = to_bytes(body, LARGEST_REFUSAL).await.unwrap_or_default();
                let reason = match String::from_utf8_lossy(&reason).trim() {
                    "" => format!("{self} answered {code}"),
                    reason => reason.into(),
                };
                bail!(Rejected { code, reason });
            }
            Ok(body)
        };
        timeout(patience, exchange)
            .await
            .with_context(|| self.silent())?
    }

    fn silent(&self) -> String {
        format!("{self} does not answer")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_may_leave_out_its_scheme_and_port() {
        let parse = |text: &str| text.parse::<Client>().map(|client| client.to_string());
        assert_eq!(parse("node").unwrap(), "http://node:9420");
        assert_eq!(parse("http://[::1]:80/").unwrap(), "http://[::1]:80");
        for text in [
            "",
            ":1",
            "https://node",
            "http://node/x",
            "node:70000",
            "a@node",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
