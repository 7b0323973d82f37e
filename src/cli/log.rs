//! Standard error: the log, and the error with which a command ends, as text or as JSON.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use clap::ValueEnum;
use tracing_subscriber::EnvFilter;

use super::Usage;
use super::output::printable;

/// Whether the log is JSON.
static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Sets the form of the log, errors and panics: by default, the one that `FOREBAY_LOG_FORMAT` names.
pub fn choose_format(format: Option<Format>) -> anyhow::Result<()> {
    let variable = env::var_os("FOREBAY_LOG_FORMAT").filter(|text| !text.is_empty());
    let format = match (format, variable) {
        (None, Some(text)) => Format::from_str(&text.to_string_lossy(), true)
            .map_err(|_| Usage(format!("FOREBAY_LOG_FORMAT is {text:?}; use text or json")))?,
        _ => format.unwrap_or(Format::Text),
    };
    if format == Format::Json {
        IS_JSON.store(true, Relaxed);
        std::panic::set_hook(Box::new(|panic| report_failure(&panic.to_string())));
    }
    Ok(())
}

/// Sends the log to standard error, filtered by `FOREBAY_LOG` or else from `level` up.
pub fn start(level: &str) -> anyhow::Result<()> {
    let filter = env::var("FOREBAY_LOG").ok().filter(|text| !text.is_empty());
    let filter = EnvFilter::try_new(filter.unwrap_or(format!("error,forebay={level}")))
        .map_err(|error| Usage(format!("FOREBAY_LOG: {error}; try FOREBAY_LOG=debug")))?;
    let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|v| v.is_empty());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false)
        // It would report a closed standard error on standard error, and panic.
        .log_internal_errors(false);
    if IS_JSON.load(Relaxed) {
        let log = log.json().flatten_event(true).with_span_list(false);
        log.with_current_span(false).init();
    } else {
        log.with_ansi(colour).init();
    }
    Ok(())
}

/// Says why the command ends, whatever the log's filter is.
pub fn report_failure(message: &str) {
    let line = if IS_JSON.load(Relaxed) {
        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        serde_json::json!({ "timestamp": now, "level": "ERROR", "message": message }).to_string()
    } else {
        format!("error: {}", printable(message))
    };
    // With standard error gone too, the exit status is all that is left to tell.
    let _ = io::stderr().write_all((line + "\n").as_bytes());
}
