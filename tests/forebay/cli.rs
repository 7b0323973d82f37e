//! `serve`, `check`, `status` and `catalog`, as a user and a supervisor see them.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::process::{
    ANY, Process, Server, Signal, assert_has, forebay, scratch, wait_for, write_config,
};

/// A directory with two files, and the settings that serve it as `pets`.
fn pets() -> (TempDir, String) {
    let source = scratch();
    fs::write(source.path().join("cat"), [1; 5000]).unwrap();
    fs::write(source.path().join("dog"), "woof").unwrap();
    let settings = format!(
        "memory = '128MiB'\n[dataset.pets]\nsource = {:?}",
        source.path()
    );
    (source, settings)
}

/// A store that takes connections and never answers, and the settings that serve it as `slow`.
fn silent_store() -> (TcpListener, String) {
    let store = TcpListener::bind(ANY).unwrap();
    let endpoint = store.local_addr().unwrap();
    let dataset = format!("[dataset.slow]\nsource = 's3://b'\nendpoint = 'http://{endpoint}'");
    (store, dataset)
}

/// The settings of a cluster of one node, with a new catalog in `home`. Nothing dials its address.
fn lone_cluster(home: &Path) -> String {
    let catalog = home.join("catalog");
    fs::create_dir(&catalog).unwrap();
    let catalog = catalog.display();
    format!("[cluster]\ncatalog = 'file://{catalog}'\nnode = 'a'\nnodes.a = '127.0.0.1:1'")
}

fn with_config(command: &str, config: &Path) -> Command {
    let mut forebay = forebay();
    forebay.args([command, "--config"]).arg(config);
    forebay
}

fn status(admin: SocketAddr) -> Command {
    let mut command = forebay();
    command.args(["status", "--admin", &format!("http://{admin}")]);
    command
}

#[test]
fn check_shows_the_settings_and_creates_nothing() {
    let home = scratch();
    let settings = "cache.drives = [{ path = 'd', size = '1G' }]\n\
                    dataset.a = { source = 's3://b/x', refresh = '90m', pin = ['*.idx'] }";
    let config = write_config(home.path(), settings, ANY, ANY);
    let check = Process::run(&mut with_config("check", &config), 0);
    assert_has(&check.stdout(), &["s3://b/x/", "/d, 1.00 GiB"]);
    assert_has(&check.stdout(), &["refresh 1h 30m", r#"pin ["*.idx"]"#]);
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
}

#[test]
fn check_shows_who_may_read_and_which_dataset_is_raw() {
    let home = scratch();
    let settings = "dataset.a = { source = 's3://b/disk', format = 'raw' }\n\
                    [nfs]\nclients = ['192.0.2.0/24']";
    let config = write_config(home.path(), settings, ANY, ANY);
    let shown = Process::run(&mut with_config("check", &config), 0).stdout();
    let shown = Vec::from_iter(shown.split_whitespace()).join(" ");
    assert_has(&shown, &["auth.required false", "nfs.clients 192.0.2.0/24"]);
    assert_has(&shown, &["s3://b/disk, raw"]);
}

#[test]
fn a_bad_or_missing_config_exits_with_2_from_every_command() {
    let home = scratch();
    let config = write_config(home.path(), "memroy = 1", ANY, ANY);
    for command in ["check", "serve", "status"] {
        let bad = Process::run(&mut with_config(command, &config), 2);
        assert_has(&bad.stderr(), &["forebay.toml:2: memroy", "`memory`"]);
        assert_eq!(bad.stdout(), "");
        let missing = Process::run(&mut with_config(command, &home.path().join("no.toml")), 2);
        assert_has(&missing.stderr(), &["no.toml"]);
    }
}

#[test]
fn a_bad_flag_exits_with_2_and_is_named() {
    let home = scratch();
    fs::write(home.path().join("node.toml"), "").unwrap();
    for (args, expected) in [
        ("", "--config"),
        ("node.toml", "put --config before"),
        (". --config f", "cannot be used with"),
        ("--config f --memory 1G", "cannot be used with"),
        ("--config f --anonymous", "cannot be used with"),
        ("ftp://bucket", "SOURCE: \"ftp\" is not a known scheme"),
        (". --version-ids", "--version-ids: "),
        ("bucket/prefix", "s3://bucket/prefix"),
        (". --name a/b", "--name: "),
        (". --region x", "--region: "),
        (". --memory 1M", "--memory: "),
        (". --memory 1G --ram 1G", "--ram: "),
        (". --cores 99999", "--cores: "),
        (". --drive new", "--drive: "),
        (". --drive new:lots", "is not a size"),
        (". --listen localhost:1 --listen localhost:1", "--listen: "),
    ] {
        let mut serve = forebay();
        serve
            .current_dir(&home)
            .args(["serve"])
            .args(args.split_whitespace());
        serve.env("XDG_STATE_HOME", home.path());
        assert_has(&Process::run(&mut serve, 2).stderr(), &[expected]);
    }
}

#[test]
fn serve_needs_only_a_source_and_prints_a_script_for_clients() {
    let home = scratch();
    fs::create_dir(home.path().join("my $(data)")).unwrap();
    fs::write(home.path().join("my $(data)/file"), "text").unwrap();
    let mut command = forebay();
    command
        .current_dir(&home)
        .args(["serve", "my $(data)", "--state-dir", "state"]);
    command.args([
        "--listen",
        "localhost:0",
        "--admin",
        "localhost:0",
        "--drive",
        "cache:32M",
    ]);
    let mut serve = Process::spawn(&mut command);
    let port = serve.logged("NVMe/TCP address=127.0.0.1:");
    let nqn = serve.logged(" nqn=");
    let script = wait_for("the script", || {
        Some(serve.stdout()).filter(|s| s.contains("mount "))
    });
    let connect = format!("-a 127.0.0.1 -s {port} ");
    assert_has(
        &script,
        &[&connect, &nqn, "/mnt/my---data\n", "--listen 0.0.0.0"],
    );
    let syntax = Command::new("sh").args(["-nc", &script]).status().unwrap();
    assert!(syntax.success());
    assert_eq!(
        home.path().join("cache").metadata().unwrap().len(),
        32 << 20
    );
    assert!(!serve.stderr().contains('\x1b'), "the log has colour");
    assert!(serve.stop(Signal::INT).success());
}

#[test]
fn status_reports_datasets_and_drives() {
    let (_source, settings) = pets();
    let server = Server::start(&(settings + "\n[[cache.drives]]\npath = 'd'\nsize = '32M'"));
    assert_eq!(server.get("/readyz").0, 200);

    // A node on this machine is not behind the proxy that its origins are.
    let proxy = TcpListener::bind(ANY).unwrap();
    let elsewhere = scratch();
    let config = write_config(elsewhere.path(), "", ANY, server.admin);
    let mut command = with_config("status", &config);
    command.env(
        "http_proxy",
        format!("http://{}", proxy.local_addr().unwrap()),
    );
    let json: Value =
        serde_json::from_str(&Process::run(command.arg("--json"), 0).stdout()).unwrap();
    let (dataset, drive) = (&json["datasets"][0], &json["drives"][0]);
    assert_eq!(dataset["name"], "pets");
    assert_eq!(
        [
            &dataset["files"],
            &dataset["bytes"],
            &dataset["cached_bytes"]
        ],
        [2, 5004, 0]
    );
    assert_eq!(drive["state"], "online");
    assert!(drive["used_bytes"].is_u64() && json["cache"]["pending_bytes"].is_u64());

    let text = Process::run(&mut status(server.admin), 0).stdout();
    assert_has(
        &text,
        &[
            dataset["nqn"].as_str().unwrap(),
            "online",
            "0 B of 4.89 KiB",
        ],
    );
    let unknown = Process::run(status(server.admin).args(["--escaped", "no/such"]), 1);
    assert_has(&unknown.stderr(), &["no dataset \"no/such\""]);
}

#[test]
fn status_names_a_catalog_that_is_away_once() {
    let (home, (_source, pets)) = (scratch(), pets());
    let mut server = Server::start(&format!("{pets}\n{}", lone_cluster(home.path())));
    server.process.stop(Signal::KILL);
    fs::rename(home.path().join("catalog"), home.path().join("away")).unwrap();
    server.start_again(&[]);
    wait_for("the error", || server.status().catalog?.error);

    let text = Process::run(&mut status(server.admin), 0).stdout();
    let of_the_node = text.lines().filter(|line| !line.contains("pets: "));
    let named = of_the_node.filter(|line| line.contains("cannot reach the catalog"));
    assert_eq!(named.count(), 1, "{text}");
}

#[test]
fn catalog_announces_no_wait_for_a_claim_that_is_not_there() {
    let home = scratch();
    let config = write_config(home.path(), &lone_cluster(home.path()), ANY, ANY);
    for verb in ["forget", "release"] {
        let mut command = forebay();
        command.args(["catalog", verb, "z", "--config"]);
        let said = Process::run(command.arg(&config), 1).stderr();
        assert!(
            said.contains("no claim") && !said.contains("waiting"),
            "{said}"
        );
    }
}

#[test]
fn status_says_when_no_node_is_there() {
    // Bound but not listening, so that no other test can take the port.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&ANY.into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let refused = Process::run(&mut status(address), 1);
    assert_has(&refused.stderr(), &[&address.to_string(), "forebay serve"]);
}

#[test]
fn a_node_that_is_listing_is_healthy_not_ready_and_stops_cleanly() {
    let (_store, slow) = silent_store();
    let (_source, pets) = pets();
    for signal in [Signal::TERM, Signal::INT] {
        let mut server = Server::spawn(&format!("{pets}\n{slow}"));
        server.process.logged("still listing slow");
        assert_eq!(
            (server.get("/healthz").0, server.get("/readyz").0),
            (200, 503)
        );
        let status = server.status();
        assert_eq!(
            (&*status.datasets[0].name, &*status.opening[0].name),
            ("pets", "slow")
        );
        assert_eq!(server.process.stop(signal).code(), Some(0));
    }
}

#[test]
fn a_busy_port_or_a_foreign_drive_fails_before_any_listing() {
    let (store, slow) = silent_store();
    let home = scratch();
    let other = TcpListener::bind(ANY).unwrap();
    let busy = other.local_addr().unwrap();
    let precious = vec![7; 20 << 20];
    fs::write(home.path().join("precious"), &precious).unwrap();
    let foreign = format!("cache.drives = [{{ path = 'precious' }}]\n{slow}");
    for (settings, tcp, admin, expected) in [
        (&slow, busy, ANY, busy.to_string()),
        (&slow, ANY, busy, busy.to_string()),
        (&foreign, ANY, ANY, "precious".into()),
    ] {
        let config = write_config(home.path(), settings, tcp, admin);
        let log = Process::run(&mut with_config("serve", &config), 1).stderr();
        assert_has(log.split_once("error: ").unwrap().1, &[&expected]);
    }
    assert!(fs::read(home.path().join("precious")).unwrap() == precious);
    store.set_nonblocking(true).unwrap();
    assert!(store.accept().is_err(), "the origin was asked");
}

#[test]
fn the_admin_port_may_be_busy_for_a_moment() {
    let (_source, settings) = pets();
    let home = scratch();
    let dying = TcpListener::bind(ANY).unwrap();
    let config = write_config(home.path(), &settings, ANY, dying.local_addr().unwrap());
    let mut serve = Process::spawn(&mut with_config("serve", &config));
    serve.logged("starting forebay");
    std::thread::sleep(std::time::Duration::from_millis(50));
    drop(dying);
    serve.logged("INFO ready");
}

#[test]
fn a_restart_keeps_the_listing_until_it_is_refreshed() {
    let (source, settings) = pets();
    let mut server = Server::start(&settings);
    assert!(!server.process.stderr().contains("saved manifest"));
    let first = server.dataset("pets");
    fs::write(source.path().join("fish"), "blub").unwrap();

    server.restart(Signal::KILL);
    assert_has(&server.process.stderr(), &["saved manifest", "--refresh"]);
    assert_eq!(server.dataset("pets").nqn, first.nqn);

    assert!(server.process.stop(Signal::TERM).success());
    server.start_again(&["--refresh"]);
    let second = server.dataset("pets");
    assert_eq!((first.files, second.files), (2, 3));
    assert_ne!(second.nqn, first.nqn);
}

#[test]
fn idle_clients_cannot_keep_a_probe_out() {
    let (_source, settings) = pets();
    let server = Server::start(&settings);
    let stall = |_| {
        let mut stream = TcpStream::connect(server.admin).unwrap();
        stream.write_all(b"GET /hea").unwrap();
        stream
    };
    let idle: Vec<_> = (0..300).map(stall).collect();
    assert_eq!(server.get("/healthz").0, 200);
    let open = fs::read_dir(format!("/proc/{}/fd", server.process.pid())).unwrap();
    assert!(open.count() < idle.len(), "every connection was kept");
}

#[test]
fn closed_output_is_no_failure() {
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    let home = scratch();
    // With no dataset, it writes a warning as well as its result.
    let mut check = with_config("check", &write_config(home.path(), "", ANY, ANY));
    let status = check.stdout(closed()).stderr(closed()).status().unwrap();
    assert_eq!(status.code(), Some(0));
}
