//! The admin port's guard and limits.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::*;
use crate::process::write_config;

const STATUS: &str = "GET /api/v1/status";
const REFRESH: &str = "POST /api/v1/datasets/open/refresh";

/// The status code, and all of the answer.
pub fn ask(admin: SocketAddr, request: &str, headers: &[&str]) -> (u16, String) {
    let headers: String = headers.iter().map(|it| format!("{it}\r\n")).collect();
    exchange(admin, &format!("{request} HTTP/1.0\r\n{headers}\r\n"))
}

fn exchange(admin: SocketAddr, request: &str) -> (u16, String) {
    let (mut stream, mut answer) = (TcpStream::connect(admin).unwrap(), Vec::new());
    // A node that refuses a request need not read all of it.
    let _ = stream.write_all(request.as_bytes());
    let _ = stream.read_to_end(&mut answer);
    let answer = String::from_utf8_lossy(&answer);
    (answer[9..12].parse().unwrap(), answer.into())
}

fn bearer(home: &Path) -> String {
    let token = fs::read_to_string(home.join("state/admin-token")).unwrap();
    format!("Authorization: Bearer {}", token.trim())
}

#[test]
fn on_loopback_other_sites_and_rebound_names_are_refused() {
    let site = Site::new();
    let server = Server::start(&site.settings(""));
    let (token, here) = (&*bearer(server.home()), "Host: localhost:9420");
    let named = "Host: rebound.example:9420";
    let cases: [(&str, &[&str], u16); 15] = [
        (STATUS, &[here], 200),
        (STATUS, &["Host: [::1]:9420"], 200),
        (STATUS, &[here, "Origin: http://localhost:9420"], 200),
        (STATUS, &[here, "Sec-Fetch-Site: same-origin"], 200),
        (STATUS, &[named, "Sec-Fetch-Site: same-origin"], 403),
        (STATUS, &["Host: 127.0.0.1.rebound.example"], 403),
        (STATUS, &[named, token], 200),
        (STATUS, &[here, "Sec-Fetch-Site: cross-site"], 403),
        (STATUS, &[here, "Sec-Fetch-Site: same-site"], 403),
        (STATUS, &[here, "Origin: null"], 403),
        ("GET /healthz", &[named], 200),
        (
            "OPTIONS /api/v1/status",
            &[here, "Origin: http://other.example"],
            403,
        ),
        (
            REFRESH,
            &[here, token, "Origin: http://localhost:8000"],
            403,
        ),
        (REFRESH, &[here], 401),
        (REFRESH, &[here, token], 200),
    ];
    for (request, headers, expected) in cases {
        let (code, answer) = ask(server.admin, request, headers);
        assert_eq!(code, expected, "{request} {headers:?}");
        assert_has(&answer, &["x-content-type-options: nosniff"]);
        assert!(!answer.contains("access-control-allow"));
    }

    let long = format!("X-Long: {}", "x".repeat(64 << 10));
    assert_eq!(ask(server.admin, STATUS, &[&long]).0, 431);
    let (len, kind) = ((512 << 10) + 1, "Content-Type: application/json");
    let head = format!("POST /api/v1/datasets/x HTTP/1.0\r\n{token}\r\n{kind}");
    let large = format!("{head}\r\nContent-Length: {len}\r\n\r\n{}", " ".repeat(len));
    assert_eq!(exchange(server.admin, &large).0, 413);
}

#[test]
fn off_loopback_reads_need_the_token_and_commands_send_it() {
    let site = Site::new();
    let [tcp, every] = ["127.0.0.1:0", "0.0.0.0:0"].map(|it| it.parse().unwrap());
    write_config(site.0.path(), &site.settings(""), tcp, every);
    let mut node = Process::spawn(&mut site.command("serve --config forebay.toml"));
    let bound = node.logged("listening for the admin API address=");
    let admin = bound.replace("0.0.0.0", "127.0.0.1").parse().unwrap();
    node.logged("INFO ready");

    let token = bearer(site.0.path());
    for path in [
        "/api/v1/status",
        "/api/v1/metrics",
        "/api/v1/datasets",
        "/metrics",
    ] {
        let code = |headers: &[&str]| ask(admin, &format!("GET {path}"), headers).0;
        let wrong = &token[..token.len() - 1];
        assert_eq!(
            [code(&[]), code(&[wrong]), code(&[&token])],
            [401, 401, 200]
        );
    }
    for path in ["/", "/healthz", "/readyz", "/assets/../api/v1/status"] {
        let (code, answer) = ask(admin, &format!("GET {path}"), &[]);
        assert!(code != 401 && !answer.contains("forebay:private"), "{path}");
    }
    assert_eq!(ask(admin, "GET /unknown", &[]).0, 401);

    for words in [
        "status",
        "dataset list",
        "dataset versions open",
        "preload open --list",
    ] {
        let words = format!("{words} --admin {admin}");
        assert_has(&site.run(&words, 1).stderr(), &["--token-file"]);
        site.run(&format!("{words} --config forebay.toml"), 0);
    }
    site.run(
        &format!("status --admin {admin} --token-file state/admin-token"),
        0,
    );
    // Its status depends on the machine.
    let doctor = format!("doctor --seconds 0 --admin {admin} --config forebay.toml");
    let mut doctor = Process::spawn(&mut site.command(&doctor));
    doctor.wait();
    assert_has(&doctor.stdout(), &["private"]);
}
