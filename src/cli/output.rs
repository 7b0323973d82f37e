//! Standard output, and the ways that every command writes values.

use std::io::{self, ErrorKind, Write};

use anyhow::Context;

/// The template of a progress bar that counts bytes.
pub const BYTES_BAR: &str = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

/// The reader of standard output has gone, as `head` does. The command ends quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct Closed;

/// Writes to standard output, where `print!` would panic on a closed pipe or a full disk.
pub fn print(bytes: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(bytes.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Escapes control characters other than newlines, so that text cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars() {
        if c.is_control() && c != '\n' {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// "1 file" or "2 files", for a noun whose plural ends in "s".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lays rows out in columns, two spaces apart.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let cell = |text: &String| printable(text).replace('\n', "\\n");
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(cell)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let mut text = String::new();
    for row in &rows {
        for (cell, width) in row.iter().zip(widths) {
            text += cell;
            text += &" ".repeat(width + 2 - cell.chars().count());
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}

/// A table under a heading, or nothing if it has no rows.
pub fn headed<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter(std::iter::once(heading.map(String::from)).chain(rows));
    match rows.len() {
        1 => String::new(),
        _ => table(&rows),
    }
}

/// As [`headed`], after a blank line.
pub fn section<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    match headed(heading, rows) {
        text if text.is_empty() => text,
        text => format!("\n{text}"),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)? + "\n")
}

/// Prints a result as JSON, or else as this text for people.
pub fn report(json: bool, value: &impl serde::Serialize, text: String) -> anyhow::Result<()> {
    if json {
        print_json(value)
    } else {
        print(printable(&text))
    }
}
