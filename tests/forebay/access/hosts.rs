//! A dataset's `hosts`.

use super::*;
use crate::process::Signal;

const UNLISTED: &str = "does not let in host";

#[test]
fn only_listed_hosts_discover_a_dataset_or_connect_to_any_version() {
    let site = Site::new();
    let mut server = Server::start(&site.settings(""));
    assert_eq!(site.discovers(&server, "b"), "open private");
    assert_eq!(site.discovers(&server, "c"), "open");
    site.reads(&server, "b", "private");
    site.reads(&server, "c", "open");

    let old = version(&server, "private");
    fs::write(site.path("data/more"), "").unwrap();
    site.manage(&server, "dataset refresh private", 0);
    let new = version(&server, "private");
    assert_ne!(old, new);
    site.is_refused(&server, "c", &old, UNLISTED);
    site.is_refused(&server, "c", &new, UNLISTED);
    let logged = server
        .process
        .logged(&format!("refused host {:?}", nqn("c")));
    assert_has(&logged, &["not among the hosts of private"]);

    // A new list holds for the versions that were made under the old one.
    server.settings = server.settings.replace(&nqn("b"), &nqn("c"));
    server.restart(Signal::TERM);
    site.is_refused(&server, "b", &old, UNLISTED);
    site.reads(&server, "c", &old);
}

#[test]
fn a_dataset_that_is_added_keeps_its_list_and_never_opens_by_mistake() {
    let site = Site::new();
    let named = format!("[host.c]\nnqn = '{}'\n", nqn("c"));
    let mut server = Server::start(&(site.settings("") + &named));
    let unknown = site.manage(&server, "dataset add live data --hosts d", 2);
    assert_has(&unknown.stderr(), &["no [host.d]"]);
    site.manage(&server, "dataset add live data --hosts c", 0);
    let live = version(&server, "live");
    for _ in 0..2 {
        assert_eq!(site.discovers(&server, "b"), "open private");
        site.is_refused(&server, "b", &live, UNLISTED);
        site.reads(&server, "c", "live");
        server.restart(Signal::TERM);
    }

    server.settings = site.settings("");
    server.restart(Signal::TERM);
    assert_has(
        &server.process.logged("live is not served"),
        &["no [host.c]"],
    );
    site.is_refused(&server, "c", &live, "has no version");
}
