//! Costs, limits and settling on a local policy.

mod scenarios;

use std::io::{Read, Write};
use std::net::TcpStream;

use axum::Router;
use axum::body::Body;
use axum::routing::any;
use http::StatusCode;
use tokio_stream::StreamExt;
use weirgate::Quota;
use weirgate::http::{Gate, Identity, RateLimitLayer, Usage};
use weirgate::policy::Request;

use crate::harness::{Log, Server, call, get, hello, layer, letter, policy, rule};
use crate::support::eventually;

async fn fleet(text: &str) -> ((), [RateLimitLayer; 2]) {
    let policy = policy(text).0;
    ((), [policy.clone(), policy].map(RateLimitLayer::new))
}

scenarios::tests!(fleet);

fn tokens(limit: &str) -> String {
    rule("tokens", "ip", limit) + "unit = 'tokens'\n"
}

#[test]
fn a_client_that_closes_its_socket_frees_its_place() {
    let endless =
        async || Body::from_stream(tokio_stream::once(Ok::<_, String>("first")).chain(tokio_stream::pending()));
    let app = hello().route("/body", any(endless)).route("/handler", any(std::future::pending::<()>));
    let policy = policy("rule = [{ name = 'r', by = [], concurrent = 1 }]").0;
    let server = Server::axum(app.layer(RateLimitLayer::new(policy.clone())));
    let is_free = || policy.peek(&Request::new()).unwrap().verdict().is_allowed();
    for path in ["/body", "/handler"] {
        let mut client = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
        write!(client, "GET {path} HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
        if path == "/body" {
            client.read_exact(&mut [0]).unwrap();
        }
        eventually("the place is taken", || !is_free());
        assert_eq!(server.curl("/").send().status, 429);
        drop(client);
        eventually("the place is free", is_free);
        assert_eq!([(); 3].map(|()| letter(server.curl("/").send())), ['A'; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_a_leaky_buckets_queue_frees_its_place() {
    let paced = rule("paced", "ip", "1/hour queue 5") + "algorithm = 'leaky-bucket'\npaths = ['/paced']\n";
    let layer = layer(&(paced + "[[rule]]\nname = 'places'\nby = []\nconcurrent = 1"));
    call(&layer, &hello(), get("/paced")).await;
    tokio::time::timeout(std::time::Duration::from_secs(1), call(&layer, &hello(), get("/paced"))).await.unwrap_err();
    assert_eq!(call(&layer, &hello(), get("/")).await.status, 200);
}

#[tokio::test]
async fn two_layers_both_hear_the_handler() {
    let [outer, inner] = ["1000/hour", "2000/hour"].map(|limit| layer(&tokens(limit)));
    let app = Router::new().fallback(any(async |usage: Usage| usage.add("tokens", 300))).layer(inner.clone());
    call(&outer, &app, get("/")).await;
    for (layer, remaining) in [(outer, "700"), (inner, "1700")] {
        assert_eq!(call(&layer, &hello(), get("/")).await.header("x-ratelimit-remaining"), Some(remaining));
    }
}

#[tokio::test]
async fn a_misspelt_unit_is_logged_and_the_place_still_comes_back() {
    let log = Log::start();
    let layer =
        layer(&format!("exempt.paths = ['/open']\n{}[[rule]]\nname = 'p'\nby = []\nconcurrent = 1", tokens("9/s")));
    let app = Router::new().fallback(any(async |usage: Usage| usage.add("tokns", 300)));
    for path in ["/", "/", "/open"] {
        assert_eq!(call(&layer, &app, get(path)).await.status, 200);
    }
    assert_eq!(log.count("no rule has that `unit`"), 1);
}

#[tokio::test]
async fn an_identity_that_does_not_fit_is_a_500_and_charges_nothing() {
    let layer = layer(&rule("r", "ip", "1/min"));
    for (identity, named) in [
        (Identity::new().unit_cost("tokns", 1), "tokns"),
        (Identity::new().limit("r", Quota::per_minute(5)), "adjustable"),
        (Identity::new().rules(["missing"]), "missing"),
    ] {
        let reply = call(&layer, &hello(), get("/").extension(identity)).await;
        assert_eq!((reply.status, reply.body.contains(named)), (500, true), "{reply:?}");
    }
    assert_eq!(call(&layer, &hello(), get("/")).await.status, 200);
}

#[tokio::test]
async fn only_the_chosen_rules_apply() {
    let layer = layer(&(rule("proxy", "ip", "1/min") + &rule("own", "ip", "2/min")));
    for expected in ['A', 'A', 'D'] {
        assert_eq!(letter(call(&layer, &hello(), get("/").extension(Identity::new().rules(["own"]))).await), expected);
    }
}

#[test]
fn a_late_report_changes_nothing_where_the_status_did_not_count() {
    let policy = policy(&(tokens("10000/month") + "count_status = [200]")).0;
    let (gate, (request, ())) = (Gate::new(policy.clone()), http::Request::new(()).into_parts());
    for (status, used) in [(200, 4000), (500, 100), (500, 3000)] {
        let estimate = Identity::new().unit_cost("tokens", 1500);
        let mut admission = gate.admit(&request, Some([10, 0, 0, 1].into()), &estimate).unwrap();
        let usage = admission.usage();
        admission.respond(StatusCode::from_u16(status).unwrap(), &mut http::HeaderMap::new());
        drop(admission);
        usage.set("tokens", used);
    }
    assert_eq!(policy.peek(&Request::new().ip([10, 0, 0, 1])).unwrap().rules()[0].remaining(), Some(6000));
}

#[test]
fn a_gate_needs_no_runtime() {
    let login = rule("login", "ip", "1/min") + "count_status = [401]\n";
    let gate = Gate::new(policy(&format!("client.trusted_proxies = ['10.0.0.1']\n{login}{}", tokens("100/min"))).0);
    let admit = |client| {
        let (request, ()) = http::Request::get("/").header("x-forwarded-for", client).body(()).unwrap().into_parts();
        gate.admit(&request, Some([10, 0, 0, 1].into()), &Identity::new()).map_err(|refusal| refusal.status().as_u16())
    };
    for status in [StatusCode::OK, StatusCode::UNAUTHORIZED] {
        let mut headers = http::HeaderMap::new();
        admit("192.0.2.1").unwrap().respond(status, &mut headers);
        assert_eq!(headers["ratelimit"], r#""login";r=0;t=60"#);
    }
    let mut admission = admit("192.0.2.2").unwrap();
    admission.usage().set("tokens", 500);
    admission.respond(StatusCode::OK, &mut http::HeaderMap::new());
    drop(admission);
    assert_eq!(["192.0.2.1", "192.0.2.2", "unknown"].map(|client| admit(client).err()), [429, 429, 400].map(Some));
}
