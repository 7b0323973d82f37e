//! Who may ask what. It stands before every route, so that no new one can forget it.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, StatusCode, header};

use super::Token;

const NO_TOKEN: &str = "this needs the token in the file admin-token in the node's state_dir; send \
                        it as a Bearer token, or give a command --config, --token-file or \
                        FOREBAY_TOKEN\n";
const CROSS_SITE: &str = "a page from another site may not ask this\n";
const BY_NAME: &str = "ask for localhost or an IP address, or send the admin token\n";

/// For every answer. After an upgrade, a cached script would not fit the new dashboard.
const HEADERS: [(&str, &str); 4] = [
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

#[derive(Clone)]
pub(super) struct Guard {
    pub token: Token,
    /// Whether the port is bound to a loopback address. Where a request comes from does not count.
    pub is_on_loopback: bool,
}

pub(super) async fn guard(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    let mut response = match guard.refusal(&request) {
        Some(refusal) => refusal,
        None => next.run(request).await,
    };
    for (name, value) in HEADERS {
        (response.headers_mut()).insert(name, HeaderValue::from_static(value));
    }
    response
}

impl Guard {
    fn refusal(&self, request: &Request) -> Option<Response> {
        let (headers, is_read) = (request.headers(), request.method().is_safe());
        let offered = headers.get(header::AUTHORIZATION);
        if is_read && is_public(request.uri().path()) {
            None
        } else if is_cross_site(headers) {
            Some((StatusCode::FORBIDDEN, CROSS_SITE).into_response())
        } else if offered.is_some_and(|offered| self.token.is_in(offered)) {
            None
        } else if !is_read || !self.is_on_loopback {
            let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
            Some((StatusCode::UNAUTHORIZED, challenge, NO_TOKEN).into_response())
        } else {
            let may_be_rebound = headers.get(header::HOST).is_some_and(is_dns_name);
            may_be_rebound.then(|| (StatusCode::FORBIDDEN, BY_NAME).into_response())
        }
    }
}

/// The probes, and the dashboard's own files, which hold nothing of the node's.
fn is_public(path: &str) -> bool {
    matches!(path, "/" | "/healthz" | "/readyz") || path.starts_with("/assets/")
}

/// Browsers set these headers, and a page cannot.
fn is_cross_site(headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).map(HeaderValue::as_bytes);
    match (headers.get("sec-fetch-site"), headers.get(header::ORIGIN)) {
        (Some(site), _) => site != "same-origin" && site != "none",
        (None, Some(origin)) => {
            let parts = origin.to_str().ok().and_then(|it| it.split_once("://"));
            parts.is_none_or(|(_, origin)| Some(origin.as_bytes()) != host)
        }
        (None, None) => false,
    }
}

/// Whoever owns a name can point it at loopback, and a browser then takes the node for their site.
fn is_dns_name(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).ok().is_none_or(|it| {
        let host = it.host().trim_matches(['[', ']']);
        !host.eq_ignore_ascii_case("localhost") && host.parse::<IpAddr>().is_err()
    })
}
