//! User, plan, cost and address, from the application and from proxies.

use http::Request;
use weirgate::http::Identity;

use crate::harness::{Log, call, get, hello, layer, letter, rule};

fn per_user(client: &str) -> String {
    format!("[client]\n{client}\n{}plans.pro = '30/min'", rule("r", "user", "10/min"))
}

#[tokio::test]
async fn an_extension_gives_user_plan_and_cost() {
    let layer = layer(&per_user(""));
    for (identity, remaining) in [
        (Identity::new().user("alice"), Some("9")),
        (Identity::new().user(String::from("alice")).cost(4), Some("5")),
        (Identity::new().user("alice").cost(0), Some("5")),
        (Identity::new().user("bob").plan("pro"), Some("29")),
        (Identity::new().user("carol").plan("unheard of"), Some("9")),
        (Identity::new().user(""), None),
    ] {
        let reply = call(&layer, &hello(), get("/").extension(identity.clone())).await;
        assert_eq!(reply.header("x-ratelimit-remaining"), remaining, "{identity:?}");
    }
}

#[tokio::test]
async fn a_closure_may_borrow_from_the_request() {
    let layer = layer(&rule("r", "user", "1/min"))
        .identify(|request| Identity::new().user(request.uri.query().unwrap_or_default()));
    for (path, expected) in [("/?alice", 'A'), ("/?bob", 'A'), ("/?alice", 'D')] {
        assert_eq!(letter(call(&layer, &hello(), get(path)).await), expected);
    }
}

#[tokio::test]
async fn the_application_comes_before_a_proxy() {
    let layer = layer(&per_user("trusted_proxies = ['192.0.2.1']\nuser_header = 'x-user'\nplan_header = 'x-plan'"));
    for (identity, remaining) in [
        (Identity::new(), "29"),
        (Identity::new().cost(2), "27"),
        (Identity::new().user("bob"), "29"),
        (Identity::new().plan("free"), "9"),
    ] {
        let request = get("/").header("x-user", "alice").header("x-plan", "pro");
        let reply = call(&layer, &hello(), request.extension(identity.clone())).await;
        assert_eq!(reply.header("x-ratelimit-remaining"), Some(remaining), "{identity:?}");
    }
}

#[tokio::test]
async fn a_stranger_cannot_choose_a_plan() {
    let layer = layer(&per_user("trusted_proxies = ['127.0.0.2']\nplan_header = 'x-plan'"));
    let request = get("/").header("x-plan", "pro").extension(Identity::new().user("alice"));
    assert_eq!(call(&layer, &hello(), request).await.header("x-ratelimit-limit"), Some("10"));
}

#[tokio::test]
async fn a_rule_by_header_reads_the_line_that_the_application_reads() {
    let layer = layer(&rule("r", "header:X-Api-Key", "1/min"));
    for (first, second, expected) in [("a", "x", 'A'), ("a", "y", 'D'), ("b", "y", 'A')] {
        let request = get("/").header("x-api-key", first).header("x-api-key", second);
        assert_eq!(letter(call(&layer, &hello(), request).await), expected);
    }
}

#[tokio::test]
async fn the_application_may_give_the_address() {
    let layer = layer(&rule("r", "ip", "1/min"));
    for (address, expected) in [("192.0.2.1", 'A'), ("192.0.2.2", 'A'), ("192.0.2.1", 'D')] {
        let request = Request::get("/").extension(Identity::new().ip(address.parse().unwrap()));
        assert_eq!(letter(call(&layer, &hello(), request).await), expected);
    }
}

#[tokio::test]
async fn a_missing_peer_is_an_error_only_where_it_matters() {
    let log = Log::start();
    let by_user = rule("r", "user", "9/min");
    for (text, status) in [
        (rule("r", "ip", "9/min"), 500),
        (format!("exempt.networks = ['10.0.0.0/8']\n{by_user}"), 500),
        (per_user("trusted_proxies = ['10.0.0.1']\nuser_header = 'x-user'"), 500),
        (by_user, 200),
    ] {
        let layer = layer(&text);
        for _ in 0..2 {
            assert_eq!(call(&layer, &hello(), Request::get("/")).await.status, status, "{text}");
        }
    }
    assert_eq!(log.count("cannot see the peer's address"), 3, "once for each layer");
}
