//! In-band authentication, and `forebay key`.

use std::os::unix::fs::PermissionsExt;

use forebay::internals::auth::{Key, Keys, Names};
use forebay::internals::initiator::{Controller, Data, Error, Options, authenticate};
use forebay::internals::nvme::Command as Nvme;
use forebay::internals::nvme::tcp::Digests;

use super::*;
use crate::mock_s3::MockS3;
use crate::process::{ANY, SECRET_KEY, wait_for, write_config};
use crate::served::{DATASET, dataset_table, patient};

const A: &str = "a --key-file a";
const MUTUAL: &str = "a --key-file a --node-key-file node";
const SESSION_TOKEN: &str = "forebay-test-session";
const REFUSED: &str = "a key differs or is missing";
const IMPOSTOR: &str = "did not prove that it has the node's key";

#[test]
fn a_host_that_has_a_key_must_prove_it_and_may_ask_the_same_of_the_node() {
    let site = Site::new();
    let mut server = Server::start(&site.settings(""));
    site.reads(&server, A, "private");
    site.reads(&server, MUTUAL, "private");
    site.as_host(&server, MUTUAL, ("bench -d 10ms -c 2", "private"), 0);
    site.as_host(&server, A, ("bench model -r 1", "private"), 0);

    site.is_refused(&server, "a", "private", "give --key-file");
    site.is_refused(&server, "a", "open", "give --key-file");
    site.is_refused(&server, "a --key-file wrong", "private", REFUSED);
    let logged = server.process.logged("refused host \"a\"");
    assert_has(&logged, &["its key is not the one"]);
    site.is_refused(
        &server,
        &format!("{A} --node-key-file wrong"),
        "open",
        IMPOSTOR,
    );
    // The node has no table for b, and so asks for nothing and proves nothing.
    site.is_refused(
        &server,
        "b --key-file a --node-key-file node",
        "open",
        IMPOSTOR,
    );
}

#[test]
fn a_node_can_require_keys_of_all_hosts_and_for_discovery() {
    let site = Site::new();
    let server = Server::start(&site.settings("required = true\ndh_group = 'none'"));
    assert_eq!(site.discovers(&server, "a"), "open private");
    assert_eq!(site.discovers(&server, "b"), "");
    site.is_refused(&server, "b", &version(&server, "open"), "does not let in");

    let auth = "required = true\ndiscovery = true\nhash = 'sha512'\ndh_group = 'ffdhe3072'";
    let server = Server::start(&site.settings(auth));
    assert_eq!(site.discovers(&server, MUTUAL), "open private");
    for (host, why) in [
        ("a", "--key-file"),
        ("a --key-file wrong", REFUSED),
        ("b", "let in"),
    ] {
        assert_has(&site.as_host(&server, host, ("ls", ""), 1).stderr(), &[why]);
    }
}

#[test]
fn a_key_changes_under_connected_hosts_and_a_stale_one_ends_the_connection() {
    let site = Site::new();
    let mut server = Server::start(&site.settings(""));
    let keys = || Keys {
        host: Key::read(&site.path("a")).unwrap(),
        node: Key::read(&site.path("node")).ok(),
    };
    let (old, subsystem) = (keys(), server.dataset("private").nqn);
    let options = Options {
        host_nqn: Some(nqn("a")),
        keys: Some(old.clone()),
        digests: Digests::BOTH,
        in_capsule: false,
        flow_control: true,
        ..patient()
    };
    let controller = Controller::connect(&server.tcp.into(), &subsystem, &options).unwrap();
    let mut queue = controller.queue(1, 4096).unwrap();
    assert!(server.status().hosts[0].authenticated);

    site.run("key a --force", 0);
    let host = nqn("a");
    let names = Names { host, subsystem };
    authenticate(&mut controller.admin(), &names, &keys()).unwrap();
    authenticate(&mut queue, &names, &keys()).unwrap();
    let read = queue.execute(Nvme::read(1, 0, 1), Data::In(4096));
    assert!(read.unwrap().status().is_success());

    let stale = authenticate(&mut queue, &names, &old);
    assert!(matches!(stale, Err(Error::KeyRefused(_))), "{stale:?}");
    wait_for("the queue to be closed", || queue.exchange().err());

    fs::rename(site.path("a"), site.path("moved")).unwrap();
    site.is_refused(&server, "a --key-file moved", "open", "internal error");
    server.process.logged("cannot read the key in");
}

#[test]
fn no_secret_reaches_the_log_or_the_admin_port() {
    let site = Site::new();
    let origin = MockS3::start();
    origin.put("file", TEXT);
    let settings = site.settings("") + &dataset_table(&origin, "");
    let config = write_config(site.0.path(), &settings, ANY, ANY);
    let mut node = site.command("serve --config");
    node.env("AWS_SESSION_TOKEN", SESSION_TOKEN);
    let mut node = Process::spawn(node.arg(&config).env("FOREBAY_LOG", "trace"));
    let admin = node.logged("listening for the admin API address=");
    let tcp = node.logged("listening for NVMe/TCP address=");
    wait_for("the script", || node.stdout().find("--dhchap-secret=$key"));

    let mut shown = String::new();
    let secrets = ["a", "node", "wrong", "state/admin-token"];
    let secrets = secrets.map(|name| fs::read_to_string(site.path(name)).unwrap());
    let cat = format!("cat {tcp}/private/file --host-nqn {}", nqn("a"));
    let node_flags = format!("--config forebay.toml --admin {admin}");
    for (words, code) in [
        (format!("{cat} --key-file a --node-key-file node"), 0),
        (format!("cat {tcp}/{DATASET}/file"), 0),
        (format!("{cat} --key-file wrong"), 1),
        (format!("{cat} --key-file a --node-key-file wrong"), 1),
        (format!("{cat} --key-file {}", secrets[0]), 2),
        (format!("{cat} --key-file state/admin-token"), 2),
        (format!("dataset refresh private {node_flags}"), 0),
        (format!("status --json {node_flags}"), 0),
        ("check --config forebay.toml".into(), 0),
        ("check --config a".into(), 2),
    ] {
        let process = Process::run(site.command(&words).env("FOREBAY_LOG", "trace"), code);
        shown += &(process.stdout() + &process.stderr());
    }
    for path in [
        "/metrics",
        "/api/v1/metrics",
        "/api/v1/datasets",
        "/api/v1/checks",
    ] {
        let (code, text) = admin::ask(admin.parse().unwrap(), &format!("GET {path}"), &[]);
        assert_eq!(code, 200, "{path}");
        shown += &text;
    }
    assert_has(&node.stderr(), &["refused host"]);
    shown += &(node.stdout() + &node.stderr());
    let parts = secrets.iter().map(|secret| &secret[12..28]);
    for secret in parts.chain([SECRET_KEY, SESSION_TOKEN]) {
        assert!(!shown.contains(secret), "{secret} is in:\n{shown}");
    }
}

#[test]
fn a_key_file_is_private_and_is_replaced_only_on_request() {
    let site = Site::new();
    let (path, read) = (site.path("a"), || fs::read(site.path("a")).unwrap());
    let first = read();
    assert_eq!(mode(&path), 0o600);
    assert_has(&site.run("key a", 1).stderr(), &["--force"]);
    assert_eq!(read(), first);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    site.run("key a --force", 0);
    assert!(read() != first && mode(&path) == 0o640);
    site.run("key", 0).stdout().parse::<Key>().unwrap();
}

#[test]
fn a_bad_key_file_is_a_fault_in_the_config() {
    let site = Site::new();
    write_config(site.0.path(), &site.settings(""), ANY, ANY);
    let good = fs::read_to_string(site.path("a")).unwrap();
    let flipped = if &good[20..21] == "A" { "B" } else { "A" };
    for (text, why) in [
        (String::new(), "`forebay key` makes one"),
        (good[..40].into(), "damaged or cut short"),
        ([&good[..20], flipped, &good[21..]].concat(), "damaged"),
        (format!("\u{feff}{}\r\n", good.trim()), "the host's own key"),
    ] {
        fs::write(site.path("node"), text).unwrap();
        let said = site.run("serve --config forebay.toml", 2).stderr();
        assert_has(&said, &["forebay.toml:8: host.a.node_key_file: "]);
        assert_has(&said, &[why]);
    }
}
