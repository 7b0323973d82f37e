//! Datasets that change while a node serves, through the commands that a user runs.

mod changes;
mod memory;
mod preloads;
mod sources;
mod token;
mod versions;

use std::process::Command;

use serde_json::Value;

use crate::mock_s3::{BUCKET, MockS3};
use crate::process::{Process, Server, assert_has, forebay};

pub const SMALL: &str = "memory = '160MiB'\n";

/// The binary with these words, aimed at `server` and able to find its token.
pub fn command(server: &Server, words: &str) -> Command {
    let mut command = forebay();
    command.current_dir(server.home());
    command.args(words.split_whitespace());
    command.args(["--config", "forebay.toml", "--admin"]);
    command.arg(server.admin.to_string());
    command
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn run(server: &Server, words: &str) -> String {
    Process::run(&mut command(server, words), 0).stdout()
}

#[track_caller]
fn json(server: &Server, words: &str) -> Value {
    serde_json::from_str(&run(server, &format!("{words} --json"))).unwrap()
}

/// Runs a command that must exit with `code` and say all of `parts`.
#[track_caller]
pub fn refused(server: &Server, words: &str, code: i32, parts: &[&str]) {
    let process = Process::run(&mut command(server, words), code);
    assert_has(&process.stderr(), parts);
}

/// Runs `ls`, `cat` or `bench` on a path of `server`.
#[track_caller]
fn over_fabric(server: &Server, words: &str, path: &str, code: i32) -> Process {
    let mut command = forebay();
    command.args(words.split_whitespace());
    Process::run(command.arg(format!("{}/{path}", server.tcp)), code)
}

#[track_caller]
fn cat(server: &Server, path: &str) -> String {
    over_fabric(server, "cat", path, 0).stdout()
}

/// The datasets in the discovery log.
#[track_caller]
fn discovered(server: &Server) -> Vec<String> {
    let names = over_fabric(server, "ls", "", 0).stdout();
    names.lines().map(String::from).collect()
}

/// The words that name a prefix of `origin` to `dataset add`.
fn source(origin: &MockS3, prefix: &str) -> String {
    format!("s3://{BUCKET}/{prefix} --endpoint {}", origin.endpoint())
}

fn table(name: &str, origin: &MockS3, prefix: &str) -> String {
    let endpoint = origin.endpoint();
    format!("[dataset.{name}]\nsource = 's3://{BUCKET}/{prefix}'\nendpoint = '{endpoint}'\n")
}

/// The API's answer to a question, without the cost of a process.
fn api(server: &Server, path: &str) -> Value {
    serde_json::from_str(&server.get(&format!("/api/v1/datasets{path}")).1).unwrap()
}

/// The current version first.
pub fn versions(server: &Server, name: &str) -> Vec<String> {
    let rows = api(server, &format!("/{name}/versions"));
    let version = |row: &Value| row["version"].as_str().unwrap().to_owned();
    rows.as_array().unwrap().iter().map(version).collect()
}

pub fn listings(origin: &MockS3) -> usize {
    let requests = origin.requests().into_iter();
    requests.filter(|request| request.key.is_none()).count()
}

/// The manifests of a dataset that are on disk.
fn manifests(server: &Server, name: &str) -> Vec<std::path::PathBuf> {
    let entries = |path| std::fs::read_dir(path).into_iter().flatten().flatten();
    let sources = entries(server.home().join("state/manifests").join(name));
    let files = sources
        .flat_map(|it| entries(it.path()))
        .map(|it| it.path());
    files
        .filter(|path| path.extension().is_some_and(|it| it == "manifest"))
        .collect()
}
