//! Whose bucket a request draws on, over real sockets: `1/min`, with only 127.0.0.2 trusted.

use crate::harness::{self, Log, Server, call, get, hello, layer, letter, rule};
use crate::support::curl::Reply;

const PROXY: &str = "127.0.0.2";
const STRANGER: &str = "127.0.0.3";

fn server(settings: &str) -> Server {
    let limit = rule("per-ip", "ip", "1/min");
    let text = format!("[client]\ntrusted_proxies = [{PROXY:?}]\n{settings}\n{limit}");
    Server::axum(hello().layer(layer(&text)))
}

fn send(server: &Server, source: &str, lines: &[&str]) -> Reply {
    lines.iter().fold(server.curl("/").source(source), |curl, line| curl.header(line)).send()
}

fn through_proxy(server: &Server, header: &str, values: &[&str]) -> String {
    let one = |value| letter(send(server, PROXY, &[&format!("{header}: {value}")]));
    values.iter().map(one).collect()
}

fn forwarded_for(values: &[&str]) -> String {
    through_proxy(&server(""), "X-Forwarded-For", values)
}

#[test]
fn each_peer_has_its_own_bucket() {
    let server = server("");
    let sources = ["127.0.0.1", STRANGER, "127.0.0.1", STRANGER];
    assert_eq!(sources.map(|source| letter(send(&server, source, &[]))), ['A', 'A', 'D', 'D']);
}

#[test]
fn a_forged_left_part_buys_nothing() {
    let values = ["192.0.2.1, 203.0.113.7", "192.0.2.2, 203.0.113.7", "192.0.2.2, 203.0.113.8"];
    assert_eq!(forwarded_for(&values), "ADA");
}

#[test]
fn a_forged_first_line_buys_nothing() {
    let server = server("");
    let verdicts = ["192.0.2.1", "192.0.2.2"].map(|forged| {
        let forged = format!("X-Forwarded-For: {forged}");
        letter(send(&server, PROXY, &[&forged, "X-Forwarded-For: 203.0.113.7"]))
    });
    assert_eq!(verdicts, ['A', 'D']);
}

#[test]
fn trusted_hops_are_passed_over() {
    let values = ["203.0.113.7, 127.0.0.2", "203.0.113.8, 127.0.0.2", "203.0.113.7"];
    assert_eq!(forwarded_for(&values), "AAD");
}

#[test]
fn a_stranger_cannot_claim_to_be_exempt() {
    let server = server("user_header = 'x-user-id'\n[exempt]\nnetworks = ['192.168.0.0/16']\nusers = ['billing']");
    assert_eq!(letter(send(&server, STRANGER, &[])), 'A');
    assert_eq!(letter(send(&server, PROXY, &[])), 'A');
    for claim in ["X-Forwarded-For: 192.168.0.1", "X-User-Id: billing"] {
        assert_eq!(letter(send(&server, STRANGER, &[claim])), 'D', "{claim}");
        let exempt = send(&server, PROXY, &[claim]);
        assert_eq!((exempt.status, exempt.header("ratelimit")), (200, None), "{claim}");
    }
}

#[test]
fn no_peer_is_trusted_by_default() {
    let server = Server::axum(hello().layer(layer(&rule("per-ip", "ip", "1/min"))));
    let verdicts = ["X-Forwarded-For: 192.0.2.1", "X-Forwarded-For: 192.0.2.2"]
        .map(|line| letter(send(&server, "127.0.0.1", &[line])));
    assert_eq!(verdicts, ['A', 'D']);
}

#[test]
fn an_ipv6_client_is_its_whole_prefix() {
    assert_eq!(forwarded_for(&["2001:db8:1:2::1", "2001:db8:1:2::ffff", "2001:db8:1:3::1"]), "ADA");
}

#[test]
fn a_mapped_address_is_its_ipv4_address() {
    assert_eq!(forwarded_for(&["::ffff:192.0.2.1", "192.0.2.1", "::ffff:192.0.2.2"]), "ADA");
}

#[test]
fn only_the_chosen_header_counts() {
    for (header, values) in [
        ("Forwarded", ["for=192.0.2.1", "for=192.0.2.9, For=\"192.0.2.1:80\"", "for=192.0.2.2"]),
        ("CF-Connecting-IP", ["192.0.2.1", "192.0.2.1", "192.0.2.2"]),
    ] {
        let server = server(&format!("address_header = {header:?}"));
        assert_eq!(through_proxy(&server, header, &values), "ADA");
        // With none of the chosen header, both are the proxy's own requests.
        assert_eq!(through_proxy(&server, "X-Forwarded-For", &["192.0.2.3", "192.0.2.4"]), "AD");
    }
}

#[test]
fn an_unreadable_address_is_refused_and_charges_nobody() {
    let server = server("");
    let reply = send(&server, PROXY, &["X-Forwarded-For: 192.0.2.1, unknown"]);
    assert_eq!(reply.status, 400);
    assert!(reply.json()["detail"].as_str().unwrap().contains("x-forwarded-for"), "{reply:?}");
    assert_eq!(letter(send(&server, PROXY, &[])), 'A');
    assert_eq!(through_proxy(&server, "X-Forwarded-For", &["192.0.2.1"]), "A");
}

#[test]
fn retry_after_rounds_up() {
    let (policy, clock) = harness::policy(&rule("per-ip", "ip", "1/min"));
    let server = Server::axum(hello().layer(weirgate::http::RateLimitLayer::new(policy)));
    assert_eq!(server.curl("/").send().status, 200);
    // Waits of 2.001 s, 2 s and 0.2 s.
    for (millis, expected) in [(57_999, "3"), (1, "2"), (1_800, "1")] {
        clock.advance(std::time::Duration::from_millis(millis));
        assert_eq!(server.curl("/").send().header("retry-after"), Some(expected));
    }
}

#[tokio::test]
async fn a_trusted_peer_of_a_dual_stack_socket_is_still_trusted() {
    let text = format!("client.trusted_proxies = [{PROXY:?}]\n{}", rule("r", "ip", "1/min"));
    let layer = layer(&text);
    for client in ["192.0.2.1", "192.0.2.2"] {
        let request = get("/").extension(harness::peer("::ffff:127.0.0.2"));
        let reply = call(&layer, &hello(), request.header("x-forwarded-for", client)).await;
        assert_eq!(reply.status, 200);
    }
}

#[tokio::test]
async fn a_proxy_that_makes_one_shared_bucket_is_logged_once() {
    let log = Log::start();
    let limit = rule("r", "ip", "1/min");
    let untrusted = layer(&limit);
    let silent = layer(&format!("client.trusted_proxies = ['192.0.2.1']\n{limit}"));
    for _ in 0..3 {
        call(&untrusted, &hello(), get("/").header("x-forwarded-for", "203.0.113.7")).await;
        call(&silent, &hello(), get("/")).await;
    }
    assert_eq!(log.count("add it to `trusted_proxies`"), 1);
    assert_eq!(log.count("sent no x-forwarded-for header"), 1);
}
