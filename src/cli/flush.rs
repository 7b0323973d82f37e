//! `forebay flush`: waits until what was written to a share is in its bucket.
//!
//! `drain` waits in the same way, and `status` and `top` show the same backlog.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use super::output::{print, printable, section, size};
use super::remote::{self, Remote};
use crate::admin::Client;
use crate::share::{Backlog, Status};

const POLL: Duration = Duration::from_millis(100);
const LOG_PERIOD: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// A file or directory as NFS names it, such as /checkpoints/run-7 [default: every share]
    #[arg(value_name = "SHARE[/PATH]")]
    path: Option<String>,
    /// Fail if it takes longer than this, as in 10m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// In the whole share, go on without removed files that the bucket refuses, even if older
    /// objects are then deleted before newer files are uploaded
    #[arg(long)]
    skip_removed: bool,
    #[command(flatten)]
    node: Remote,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    remote::run(talk(args))
}

async fn talk(args: Args) -> anyhow::Result<()> {
    let (client, started) = (args.node.client()?, Instant::now());
    let deadline = args.timeout.and_then(|it| started.checked_add(it));
    let wanted = args.path.as_deref().unwrap_or_default().trim_matches('/');
    let (name, path) = wanted.split_once('/').unwrap_or((wanted, ""));
    let names = match name {
        "" => Vec::from_iter(client.status().await?.shares.into_iter().map(|it| it.name)),
        name => vec![name.into()],
    };
    if names.is_empty() {
        bail!("the node has no shares, or has yet to open its drives");
    }
    for name in names.iter().filter(|_| args.skip_removed) {
        client.skip_removed(name).await?;
    }
    flush(&client, &names, path, deadline).await
}

/// Waits for what was closed at or beneath `path` in each of these shares.
pub(super) async fn flush(
    client: &Client,
    names: &[String],
    path: &str,
    deadline: Option<Instant>,
) -> anyhow::Result<()> {
    // What is closed from now on is not waited for, or a busy share would never be done.
    let mut lasts = Vec::new();
    for name in names {
        lasts.push((client.backlog(name, path, u64::MAX, false).await?).last_pending);
    }
    let mut problems = Vec::new();
    for (name, last) in names.iter().zip(lasts) {
        let shown = format!("/{name}/{path}");
        wait(client, name, path, last, deadline).await?;
        let found = problems_in(name, &client.backlog(name, path, last, true).await?);
        if found.is_empty() {
            print(printable(&format!("{shown} is in its bucket\n")))?;
        }
        problems.extend(found);
    }
    match problems.is_empty() {
        true => Ok(()),
        false => bail!(problems.join("\n")),
    }
}

async fn wait(
    client: &Client,
    name: &str,
    path: &str,
    last: u64,
    deadline: Option<Instant>,
) -> anyhow::Result<()> {
    let mut logged = Instant::now();
    loop {
        let backlog = client.backlog(name, path, last, false).await;
        let backlog = backlog.context("lost sight of the uploads, which a restart resumes")?;
        if backlog.pending == 0 {
            return Ok(());
        }
        let (count, bytes) = (backlog.pending, size(backlog.pending_bytes));
        let why = backlog.error.map(|error| format!(": {error}"));
        let left = format!(
            "{name} has {count} changes to upload, {bytes}{}",
            why.unwrap_or_default()
        );
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            bail!("the time is up, and {left}");
        } else if logged.elapsed() >= LOG_PERIOD {
            tracing::info!("{left}");
            logged = Instant::now();
        }
        tokio::time::sleep(POLL).await;
    }
}

fn problems_in(name: &str, backlog: &Backlog) -> Vec<String> {
    let open = (backlog.open_paths.iter())
        .map(|path| format!("{name}: {path:?} is still open, and is uploaded when it is closed"));
    open.chain(conflicts(name, backlog)).collect()
}

fn conflicts(name: &str, backlog: &Backlog) -> impl Iterator<Item = String> {
    backlog.conflicts.iter().map(move |it| {
        format!(
            "{name}: somebody else wrote {:?} too; this node's version is {:?}: rename or remove it",
            it.path, it.copy
        )
    })
}

pub(super) fn row(it: &Status) -> [String; 7] {
    let backlog = &it.backlog;
    [
        it.name.clone(),
        it.write.to_string(),
        format!("{}, {}", backlog.pending, size(backlog.pending_bytes)),
        format!("{} s", backlog.oldest_seconds),
        format!("{}, {}", backlog.open_files, size(backlog.open_bytes)),
        size(it.uploaded_bytes),
        size(it.free_bytes),
    ]
}

/// The shares, after a blank line and with their troubles below.
pub(super) fn table(shares: &[Status]) -> String {
    let rows = shares.iter().map(row);
    let troubles = shares.iter().flat_map(|Status { name, backlog, .. }| {
        let error = backlog.error.iter().map(move |it| format!("{name}: {it}"));
        error.chain(conflicts(name, backlog))
    });
    let heading = [
        "SHARE", "WRITE", "WAITING", "OLDEST", "OPEN", "UPLOADED", "ROOM",
    ];
    section(heading, rows) + &String::from_iter(troubles.map(|line| format!("\n{line}\n")))
}
