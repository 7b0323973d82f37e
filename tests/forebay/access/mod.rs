//! Who may read a dataset or ask the admin API, and that secrets stay secret.

mod admin;
mod hosts;
mod keys;
mod model;
mod wireguard;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::process::{Process, Server, assert_has, forebay, scratch};

const TEXT: &str = "for the few";

fn nqn(host: &str) -> String {
    format!("nqn.2026-12.org.example:{host}")
}

/// A directory with a dataset's files in `data`, and the keys `a`, `node` and `wrong`.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(scratch());
        fs::create_dir(site.path("data")).unwrap();
        fs::write(site.path("data/file"), TEXT).unwrap();
        for name in ["a", "node", "wrong"] {
            site.run(&format!("key {name}"), 0);
        }
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A node's settings: host `a` has both keys, and the dataset `private` is for `a` and `b`.
    fn settings(&self, auth: &str) -> String {
        let ([key, node_key, data], [a, b]) = (
            ["a", "node", "data"].map(|it| self.path(it)),
            ["a", "b"].map(nqn),
        );
        format!(
            "memory = '160MiB'\n[auth]\n{auth}\n\
             [host.a]\nnqn = '{a}'\nkey_file = {key:?}\nnode_key_file = {node_key:?}\n\
             [dataset.open]\nsource = {data:?}\n\
             [dataset.private]\nsource = {data:?}\nhosts = ['a', '{b}']\n"
        )
    }

    fn command(&self, words: &str) -> Command {
        let mut command = forebay();
        command.current_dir(&self.0).args(words.split_whitespace());
        command
    }

    #[track_caller]
    fn run(&self, words: &str, code: i32) -> Process {
        Process::run(&mut self.command(words), code)
    }

    /// Runs a command on a path of a node. `host` is a name, and perhaps more flags.
    #[track_caller]
    fn as_host(
        &self,
        server: &Server,
        host: &str,
        (verb, path): (&str, &str),
        code: i32,
    ) -> Process {
        let (address, host) = (server.tcp, nqn(host));
        self.run(&format!("{verb} {address}/{path} --host-nqn {host}"), code)
    }

    #[track_caller]
    fn reads(&self, server: &Server, host: &str, dataset: &str) {
        let cat = self.as_host(server, host, ("cat", &format!("{dataset}/file")), 0);
        assert_eq!(cat.stdout(), TEXT);
    }

    #[track_caller]
    fn is_refused(&self, server: &Server, host: &str, dataset: &str, why: &str) {
        let cat = self.as_host(server, host, ("cat", &format!("{dataset}/file")), 1);
        assert_has(&cat.stderr(), &[why]);
        assert_eq!(cat.stdout(), "");
    }

    #[track_caller]
    fn discovers(&self, server: &Server, host: &str) -> String {
        let names = self.as_host(server, host, ("ls", ""), 0).stdout();
        names.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Runs a command that talks to the admin port.
    #[track_caller]
    fn manage(&self, server: &Server, words: &str, code: i32) -> Process {
        let mut command = self.command(&format!("{words} --admin {} --config", server.admin));
        Process::run(command.arg(server.home().join("forebay.toml")), code)
    }
}

/// `NAME@VERSION` for the current version, which is connected to without discovery.
fn version(server: &Server, name: &str) -> String {
    let nqn = server.dataset(name).nqn;
    format!("{name}@{}", nqn.rsplit(':').next().unwrap())
}

fn mode(path: &Path) -> u32 {
    std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777
}
