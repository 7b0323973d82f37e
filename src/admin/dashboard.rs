//! The page at `/`. Its files hold no data: it asks `overview` for that.

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use http::header::{self, HeaderName};

use crate::node::Node;

/// Nothing inline, nothing from elsewhere, and no way for a script to turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'; \
                      trusted-types 'none'";

/// Beside those that `guard` gives every answer.
const HEADERS: [(HeaderName, &str); 2] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::REFERRER_POLICY, "no-referrer"),
];

macro_rules! assets {
    ($($kind:literal: $($name:literal),+;)+) => {
        &[$($((
            concat!("/assets/", $name),
            concat!($kind, "; charset=utf-8"),
            include_str!(concat!("dashboard/", $name)),
        )),+),+]
    };
}

/// A path, a media type and the text.
type File = (&'static str, &'static str, &'static str);

const PAGE: File = (
    "/",
    "text/html; charset=utf-8",
    include_str!("dashboard/index.html"),
);
const ASSETS: &[File] = assets! {
    "image/svg+xml": "icon.svg";
    "text/css": "charts.css", "page.css", "tables.css";
    "text/javascript": "chart.js", "charts.js", "cluster.js", "datasets.js", "dom.js", "feed.js",
        "format.js", "machines.js", "main.js", "mount.js", "shapes.js", "shares.js", "summary.js",
        "table.js", "theme.js";
};

pub(super) fn routes() -> Router<Arc<Node>> {
    let files = ASSETS.iter().chain([&PAGE]);
    files.fold(Router::new(), |routes, &(path, kind, text)| {
        let answer = move || async move { (HEADERS, [(header::CONTENT_TYPE, kind)], text) };
        routes.route(path, get(answer))
    })
}
