//! `forebay key`: makes a key for in-band authentication.

use std::path::PathBuf;

use anyhow::bail;

use super::{output, secret};
use crate::auth::Key;

#[derive(clap::Args)]
pub struct Args {
    /// Save it in this file, which only its owner can read [default: print it]
    file: Option<PathBuf>,
    /// Replace the key in FILE. A running node uses the new one at once
    #[arg(long, requires = "file")]
    force: bool,
}

pub fn run(Args { file, force }: Args) -> anyhow::Result<()> {
    let line = format!("{}\n", *Key::generate().text());
    match file {
        None => output::print(line),
        Some(file) if file.exists() && !force => {
            bail!("{file:?} exists; --force replaces it, and shuts out the hosts with the old key")
        }
        Some(file) => secret::write(&file, &line, force),
    }
}
