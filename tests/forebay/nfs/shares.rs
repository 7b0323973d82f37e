//! Who may do what in a share.

use std::fs;
use std::path::PathBuf;

use super::client::*;
use super::malformed::send_mutations;
use crate::process::{Server, Signal, scratch};
use crate::served::{MIB, content};

/// A node with the share `/out` on a directory.
pub struct Shared {
    pub server: Server,
    source: tempfile::TempDir,
}

impl Shared {
    /// `nfs` and `share` are more lines for those tables.
    pub fn start(nfs: &str, share: &str) -> Self {
        let source = scratch();
        let drives = "[cache]\nram = '0'\ndrives = [{ path = 'drive', size = '128MiB' }]";
        let table = format!("[share.out]\nsource = 'file://{}'", source.path().display());
        let server = Server::start(&format!(
            "memory = '512MiB'\n{drives}\n[nfs]\n{nfs}\n{table}\n{share}\n"
        ));
        Self { server, source }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.source.path().join(name)
    }
}

#[test]
fn a_file_is_published_by_its_last_close_and_then_read_from_the_cache() {
    let shared = Shared::start("", "");
    let [mut first, mut second] = ["a", "b"].map(|name| Client::mount(&shared.server, name));
    let (bytes, (file, state)) = (content("f", MIB), first.create("out/f", 0o666).unwrap());
    first.write(&file, state, &bytes).unwrap();
    let other = second.open(&file, BOTH, 0).unwrap();
    assert!(second.on(&file, read(other, 0, MIB)).unwrap().data().0 == bytes);
    first.close(&file, state);
    assert!(!shared.path("f").exists());

    // Linux does this when a user's last writer closes and a reader stays.
    let downgrade = op(OPEN_DOWNGRADE).raw(&other).words(&[0, READ, 0]);
    let other = second.on(&file, downgrade).unwrap().id();
    assert!(fs::read(shared.path("f")).unwrap() == bytes);
    assert_eq!(second.write(&file, other, b"x"), Err(OPENMODE));
    assert!(second.on(&file, read(other, 5, MIB)).unwrap().data().0 == bytes[5..]);

    let state = first.open(&file, BOTH, 0).unwrap();
    first.write(&file, state, b"changed").unwrap();
    assert_eq!(
        second.on(&file, read(other, 0, 7)).unwrap().data().0,
        b"changed"
    );
}

#[test]
fn modes_hold_against_other_users_and_against_a_squashed_root() {
    let shared = Shared::start("", "root_squash = true");
    let mut client = Client::mount(&shared.server, "a");
    let top = client.find("out").unwrap();
    client.uid = 1000;
    let (file, state) = client.create("out/private", 0o600).unwrap();
    client.write(&file, state, b"secret").unwrap();
    client.close(&file, state);
    let set = |bit: u32, value: Xdr| {
        op(SETATTR)
            .raw(&ANONYMOUS)
            .words(&[2, 0, 1 << bit])
            .bytes(value.0)
    };
    let (chmod, chown) = (set(1, op(0o777)), set(4, Xdr::default().bytes("7")));
    assert_eq!(client.on(&file, chown.clone()), Err(PERM));
    let make_private = op(CREATE)
        .words(&[2])
        .bytes("mine")
        .words(&[2, 0, 2, 4, 0o700]);
    client.on(&top, make_private).unwrap();
    let (_, another_file) = client.create("out/mine/a", 0o666).unwrap();
    let state = client.open(&file, READ, 0).unwrap();
    client.on(&file, read(state, 0, 6)).unwrap();

    for uid in [1001, 0] {
        client.uid = uid;
        assert_eq!(client.open(&file, READ, 0), Err(ACCESS));
        assert_eq!(client.on(&file, read(ANONYMOUS, 0, 6)), Err(ACCESS));
        assert_eq!(client.on(&file, read(another_file, 0, 6)), Err(BAD_STATEID));
        assert_eq!(client.write(&file, ANONYMOUS, b"x"), Err(ACCESS));
        assert_eq!(client.on(&file, chmod.clone()), Err(PERM));
        assert_eq!(client.on(&file, chown.clone()), Err(PERM));
        assert_eq!(client.find("out/mine/a"), Err(ACCESS));
    }
}

#[test]
fn a_share_is_not_reached_by_name_or_by_handle_from_outside_its_list() {
    let mut shared = Shared::start("", "");
    let mut client = Client::mount(&shared.server, "a");
    let (file, state) = client.create("out/f", 0o644).unwrap();
    client.write(&file, state, b"x").unwrap();
    client.close(&file, state);
    shared.server.settings += "clients = ['192.0.2.0/24']\n";
    shared.server.restart(Signal::TERM);
    let mut client = Client::mount(&shared.server, "a");
    assert_eq!(client.find("out"), Err(NOENT));
    assert_eq!(client.on(&file, read(ANONYMOUS, 0, 1)), Err(ACCESS));
}

#[test]
fn mutated_requests_for_a_share_are_all_answered() {
    let shared = Shared::start("", "write = 'back'");
    let mut client = Client::mount(&shared.server, "a");
    let (top, (file, state)) = (
        client.find("out").unwrap(),
        client.create("out/f", 0o644).unwrap(),
    );
    let time = op(1).long(9).words(&[9]);
    let on_file = [
        op(WRITE).raw(&state).long(3).words(&[0]).bytes("data"),
        read(state, 1, 99),
        lock(state, "owner", (5, 5), false),
        op(SETATTR)
            .raw(&state)
            .words(&[2, 1 << 4, 1 << 22])
            .bytes(Xdr::default().long(9).raw(&time.0).0),
    ];
    send_mutations(&mut client, &file, &on_file);
    let create = open(READ, 0)
        .words(&[1, 0, 2, 0, 2, 4, 0o644, 0])
        .bytes("g");
    send_mutations(
        &mut client,
        &top,
        &[create, op(READDIR).long(0).long(0).words(&[0, 999, 1, 30])],
    );
}
