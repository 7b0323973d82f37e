//! `forebay wireguard`. The guest suite `access` brings its tunnels up.

use super::*;

const WRITE: &str = "wireguard --endpoint node1";

#[test]
fn clients_come_and_go_and_the_others_keep_their_keys() {
    let site = Site::new();
    let path = |name: &str| site.path(&format!("wireguard/{name}.conf"));
    let read = |name: &str| fs::read_to_string(path(name)).unwrap();
    let said = site.run(&format!("{WRITE} a b --network 10.9.0.0/29"), 0);
    assert_has(&said.stdout(), &["tcp = [\"10.9.0.1:4420\"]"]);
    assert!(["node", "a", "b"].iter().all(|it| mode(&path(it)) == 0o600));
    let (node, b) = (
        read("node").replace("ListenPort", "MTU = 8920\nListenPort"),
        read("b"),
    );
    assert_has(&b, &["Address = 10.9.0.3/32"]);
    assert_has(&b, &["Endpoint = node1:51820\nAllowedIPs = 10.9.0.1/32"]);
    let mut keys = node
        .lines()
        .chain(b.lines())
        .filter(|line| line.contains("Key = "));
    assert!(keys.all(|line| !said.stdout().contains(&line[line.len() - 44..])));

    fs::write(path("node"), &node).unwrap();
    site.run(&format!("{WRITE} b c"), 0);
    assert!(read("node").starts_with(&node) && read("b") == b);
    site.run("wireguard --remove a", 0);
    assert!(!path("a").exists() && !read("node").contains("10.9.0.2/32"));
    site.run(&format!("{WRITE} d"), 0);
    assert_has(&read("d"), &["Address = 10.9.0.2/32"]);

    fs::write(path("other"), "not ours").unwrap();
    let before = read("node");
    for (words, code, why) in [
        (format!("{WRITE} e f g"), 2, "no address left for g"),
        (
            format!("{WRITE} e --network 10.8.0.0/24"),
            2,
            "is for 10.9.0.0/29",
        ),
        (format!("{WRITE} e other"), 1, "is in the way"),
        (format!("{WRITE} node"), 2, "the node's own file"),
        (format!("{WRITE} ../e"), 2, "letters, digits"),
        (format!("{WRITE};x e"), 2, "write it like"),
        ("wireguard --remove b z".into(), 1, "no client z"),
    ] {
        assert_has(&site.run(&words, code).stderr(), &[why]);
        assert!(read("node") == before && !path("e").exists(), "{words}");
    }
}

#[test]
fn a_later_client_gets_the_port_that_the_node_listens_on() {
    let site = Site::new();
    site.run(&format!("{WRITE}:5000 a"), 0);
    site.run(&format!("{WRITE} b"), 0);
    let written = fs::read_to_string(site.path("wireguard/b.conf")).unwrap();
    assert_has(&written, &["Endpoint = node1:5000\n"]);
}
