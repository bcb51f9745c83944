//! What must hold behind every shipped proxy config.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::support::curl::Curl;
use crate::support::free_port;
use crate::support::process::Process;
use crate::support::serve::Serve;
use crate::{outcome, read_head, rule};

/// A running proxy, with an application behind it that answers with the request's head.
pub struct Proxy {
    pub process: Process,
    pub port: u16,
    pub directory: TempDir,
}

/// Starts a proxy that asks the weirgate on this port.
pub type Start = fn(u16) -> Proxy;

impl Proxy {
    /// Moves `config` to free ports, and has `spawn` run it in a directory of its own.
    pub fn start(config: &str, weirgate: u16, spawn: impl FnOnce(String, &TempDir) -> Process) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        // It closes, because the mock would take a request's body for the next head.
        let (app, _) = mock(|head| {
            let (length, body) = (head.len(), head.to_lowercase());
            format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}")
        });
        let mut config = config.to_owned();
        // 3000 goes first, because a free port can begin with those digits.
        for (shipped, free) in [(3000, app), (8000, port), (8080, weirgate)] {
            config = replace(&config, &format!(":{shipped}"), &format!(":{free}"));
        }
        let mut process = spawn(config, &directory);
        process.wait_for_port(port);
        Self { process, port, directory }
    }

    /// A request from the client at 127.0.0.5.
    pub fn curl(&self, path: &str) -> Curl {
        Curl::new(self.port, path).source("127.0.0.5")
    }
}

/// Replaces text that must be there.
pub fn replace(config: &str, from: &str, to: &str) -> String {
    assert!(config.contains(from), "the config has no {from}");
    config.replace(from, to)
}

/// Starts a server that answers each request head, and gives its port and its count of connections.
pub fn mock(answer: fn(&str) -> String) -> (u16, Arc<AtomicUsize>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (port, connections) = (listener.local_addr().unwrap().port(), Arc::default());
    let count: Arc<AtomicUsize> = Arc::clone(&connections);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            count.fetch_add(1, Relaxed);
            std::thread::spawn(move || {
                loop {
                    let head = read_head(&mut stream);
                    if !head.ends_with("\r\n\r\n") || stream.write_all(answer(&head).as_bytes()).is_err() {
                        break;
                    }
                }
            });
        }
    });
    (port, connections)
}

pub fn limits_each_client_and_passes_on_the_headers(start: Start) {
    let serve = Serve::start(&rule("ip", "1/hour burst 2", "[exempt]\npaths = ['/open']"));
    let proxy = start(serve.port);

    let first = proxy.curl("/a?b=c").send();
    assert!(first.status == 200 && first.body.starts_with("get /a?b=c "), "{first:?}");
    assert_eq!(first.header("ratelimit-policy"), Some(r#""r";q=1;w=3600"#));
    assert_eq!(first.header("ratelimit"), Some(r#""r";r=1;t=3600"#));
    assert_eq!(first.header("x-ratelimit-limit"), Some("2"));
    assert_eq!(first.header("x-ratelimit-remaining"), Some("1"));
    assert_eq!(first.header("x-ratelimit-reset"), Some("3600"));
    assert_eq!((first.header("retry-after"), first.header("weirgate-outage")), (None, None));

    let post = proxy.curl("/a").post("a body").send();
    assert!(post.body.starts_with("post /a ") && post.body.contains("content-length: 6"), "{post:?}");

    for denied in [proxy.curl("/a.html").send(), proxy.curl("/a").post("a body").send()] {
        assert_eq!((denied.status, denied.header("x-ratelimit-remaining")), (429, Some("0")));
        assert!((3400..=3600).contains(&denied.header("retry-after").unwrap().parse().unwrap()));
        assert_eq!(denied.header("content-type"), Some("application/problem+json"));
        assert_eq!(denied.json()["status"], 429);
    }

    let exempt = proxy.curl("/open").send();
    assert!(exempt.body.starts_with("get /open "), "{exempt:?}");
    assert!(exempt.headers.iter().all(|(name, _)| !name.contains("ratelimit")), "{exempt:?}");

    assert_eq!(proxy.curl("/a").source("127.0.0.6").send().status, 200);
    assert_eq!(["allowed", "denied"].map(|name| serve.metric(&outcome(name))), [3, 2]);
}

pub fn forged_headers_change_nothing(start: Start) {
    let rest = "methods = ['POST']\npaths = ['/login']\nplans = { pro = '100/hour' }\n\
                [client]\ntrusted_proxies = ['127.0.0.1']\nuser_header = 'x-user-id'\nplan_header = 'x-plan'\n\
                [exempt]\nnetworks = ['192.168.0.0/16']\nusers = ['billing']\npaths = ['/open']";
    let serve = Serve::start(&rule("ip", "1/hour", rest));
    let proxy = start(serve.port);
    let forged = [
        "X-Forwarded-For: 192.168.0.1",
        "X-Real-IP: 192.168.0.1",
        "Forwarded: for=192.168.0.1",
        "X-Forwarded-Uri: /open",
        "X-Forwarded-Method: trace",
        "X-User-Id: billing",
        "X-Plan: pro",
        "Connection: X-Forwarded-For, X-Forwarded-Uri, X-Forwarded-Method",
    ];
    let login = |path| proxy.curl(path).post("");

    let first = forged[..7].iter().fold(login("/login"), |curl, line| curl.header(line)).send();
    assert_eq!((first.status, first.header("x-ratelimit-limit")), (200, Some("1")));
    assert!(first.body.contains("x-forwarded-for: 127.0.0.5\r\n"), "{first:?}");
    for claim in ["192.168", "/open", "trace", "billing", "x-plan"] {
        assert!(!first.body.contains(claim), "the application saw {claim}: {first:?}");
    }

    for line in forged {
        assert_eq!(login("/login").header(line).send().status, 429, "{line}");
    }
    for path in ["//login", "/%6cogin", "/open/../login", "/login?x=1"] {
        assert_eq!(login(path).send().status, 429, "{path}");
    }
    // A header that weirgate cannot read must not look like an outage, in which requests may pass.
    assert_eq!(login("/login").header("X-Api-Key: a\x01b").send().status, 400);
    assert_eq!(proxy.curl("/login").send().status, 200);
}

pub fn a_rule_by_api_key_works(start: Start) {
    let serve = Serve::start(&rule("header:x-api-key", "1/hour", ""));
    let proxy = start(serve.port);
    let status = |key| proxy.curl("/").header(&format!("X-Api-Key: {key}")).send().status;
    assert_eq!(["a", "a", "b"].map(status), [200, 429, 200]);
}

pub fn curl_retry_waits_and_then_succeeds(start: Start) {
    let serve = Serve::start(&rule("ip", "1/3s", ""));
    let proxy = start(serve.port);
    let begun = Instant::now();
    assert_eq!(proxy.curl("/").send().status, 200);

    // Left to itself, curl would make its one retry after a second, and be denied.
    let output = proxy.directory.path().join("body");
    let flags = ["--retry", "1", "--output", output.to_str().unwrap()];
    let last = proxy.curl("/").args(&flags).args(&["--write-out", "HTTP/1.1 %{http_code} \r\n\r\n"]);
    assert_eq!(last.send().status, 200);
    assert!(begun.elapsed() >= Duration::from_millis(2990));
    assert!(serve.metric(&outcome("denied")) <= 1);
}

pub fn checks_share_one_connection(start: Start, denial: fn(&str) -> String) {
    let (port, connections) = mock(denial);
    let proxy = start(port);
    assert_eq!([(); 5].map(|()| proxy.curl("/").send().status), [429; 5]);
    assert_eq!(connections.load(Relaxed), 1);
}

pub fn an_outage_is_marked_on_what_it_admits_and_denies(start: Start) {
    let down = format!("redis://127.0.0.1:{}", free_port());
    let serve = Serve::start_with(&rule("ip", "1/hour", ""), &["--redis", &down]);
    let proxy = start(serve.port);
    for status in [200, 429] {
        let reply = proxy.curl("/").send();
        assert_eq!((reply.status, reply.header("weirgate-outage")), (status, Some("true")));
    }
}

pub fn a_turn_later_than_the_proxy_waits_is_denied(start: Start) {
    let serve = Serve::start(&rule("ip", "1/min queue 500", "algorithm = 'leaky-bucket'"));
    let proxy = start(serve.port);
    assert_eq!(proxy.curl("/").send().status, 200);
    let denied = proxy.curl("/").header("Weirgate-Max-Delay: 600").send();
    assert_eq!(denied.status, 429);
    assert!((1..=60).contains(&denied.header("retry-after").unwrap().parse().unwrap()));
}

/// `start` gives a proxy that asks for a password under `/private/`. alice's is `right`.
pub fn only_a_verified_user_is_charged(start: impl FnOnce(u16) -> Proxy) {
    let serve = Serve::start(&rule("user", "1/hour", "[client]\nuser_header = 'x-user-id'"));
    let proxy = start(serve.port);
    let status = |path, login| proxy.curl(path).args(&["--user", login]).send().status;
    assert_eq!(["/", "/", "/private/a"].map(|path| status(path, "alice:wrong")), [200, 200, 401]);
    assert_eq!([(); 2].map(|()| status("/private/a", "alice:right")), [200, 429]);
}

pub fn a_client_under_deny_gets_403(start: Start) {
    let serve = Serve::start(&rule("ip", "9/hour", "[deny]\nnetworks = ['127.0.0.5/32']\n[exempt]\npaths = ['/open']"));
    let proxy = start(serve.port);
    for path in ["/", "/open"] {
        let blocked = proxy.curl(path).send();
        assert_eq!((blocked.status, &blocked.json()["status"]), (403, &403.into()), "{blocked:?}");
        assert_eq!((blocked.header("retry-after"), blocked.header("ratelimit")), (None, None));
    }
    assert_eq!(proxy.curl("/").source("127.0.0.6").send().status, 200);
    assert_eq!(serve.metric(r#"weirgate_requests_total{rule="",outcome="blocked"}"#), 2);
}

pub fn a_fair_rule_sheds_a_flooder_with_503(start: Start) {
    let serve = Serve::start("[[rule]]\nname = 'r'\nby = []\nlimit = '10/day'\nfair_by = ['ip']\nstatus = 503");
    let proxy = start(serve.port);
    let shed = (0..10).map(|_| proxy.curl("/").send()).find(|reply| reply.status != 200).unwrap();
    assert_eq!((shed.status, &shed.json()["status"]), (503, &503.into()), "{shed:?}");
    assert!(shed.json()["type"].as_str().unwrap().ends_with("#temporary-reduced-capacity"), "{shed:?}");
    assert!(shed.header("retry-after").is_some());
    assert_eq!(proxy.curl("/").source("127.0.0.6").send().status, 200);

    let asked = Curl::new(serve.port, "/v1/check").header("Content-Type: application/json");
    let asked = asked.post(r#"{"ip": "127.0.0.5"}"#).send();
    assert_eq!((asked.status, &asked.json()["reason"]), (200, &"over_share".into()), "{asked:?}");
    assert_eq!(asked.json()["shed"], true);
}
