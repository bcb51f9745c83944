//! Whom the server believes about the client, and which addresses are one client.

use crate::support::curl::{Curl, Reply};
use crate::support::serve::Serve;
use crate::{outcome, refused, rule};

const PROXY: &str = "127.0.0.2";

fn start() -> Serve {
    let rest = "[client]\ntrusted_proxies = ['127.0.0.2']\nuser_header = 'x-user-id'\n\
                [exempt]\nnetworks = ['192.168.0.0/16']\nusers = ['billing']";
    Serve::start(&rule("ip", "1/min", rest))
}

/// A or D for each request, which is given as its `X-Forwarded-For` lines.
fn verdicts(requests: &[&[&str]]) -> String {
    let serve = start();
    let ask = |lines: &&[&str]| {
        let add = |curl: Curl, line| curl.header(&format!("X-Forwarded-For: {line}"));
        match lines.iter().fold(serve.curl("/check").source(PROXY), add).send() {
            Reply { status: 200, .. } => 'A',
            Reply { status: 429, .. } => 'D',
            other => panic!("{other:?}"),
        }
    };
    requests.iter().map(ask).collect()
}

#[test]
fn what_a_client_puts_on_the_left_buys_nothing() {
    assert_eq!(verdicts(&[&["192.0.2.1, 203.0.113.7"], &["192.0.2.2, 203.0.113.7"]]), "AD");
    assert_eq!(verdicts(&[&["192.0.2.1", "203.0.113.7"], &["192.0.2.2", "203.0.113.7"]]), "AD");
    assert_eq!(verdicts(&[&["203.0.113.7"], &["192.168.0.1, 203.0.113.7, 127.0.0.2"]]), "AD");
}

#[test]
fn an_ipv6_network_is_one_client() {
    assert_eq!(verdicts(&[&["2001:db8:1:2::1"], &["2001:db8:1:2::ffff"], &["2001:db8:1:3::1"]]), "ADA");
}

#[test]
fn a_mapped_address_is_its_ipv4_address() {
    assert_eq!(verdicts(&[&["::ffff:192.0.2.1"], &["192.0.2.1"], &["::ffff:192.0.2.2"]]), "ADA");
}

#[test]
fn an_untrusted_peer_is_refused_whatever_it_claims() {
    let mut serve = start();
    let claims = |route| serve.curl(route).header("X-Forwarded-For: 192.168.0.1").header("X-User-Id: billing");
    for request in [
        claims("/check"),
        claims("/check/nginx"),
        serve.curl("/v1/check").post(r#"{"ip": "192.168.0.1", "user": "billing"}"#),
        serve.curl("/v1/denied"),
    ] {
        let reply = request.send();
        assert_eq!(reply.status, 400);
        assert!(reply.body.contains("127.0.0.1 is not a trusted proxy"), "{reply:?}");
    }
    assert_eq!(serve.metric(&refused("untrusted_peer")), 4);
    assert_eq!(serve.metric(&outcome("exempt")), 0);

    assert_eq!(claims("/check").source(PROXY).send().status, 200);
    assert_eq!(serve.metric(&outcome("exempt")), 1);
    serve.process.wait_for_output("not a trusted proxy");
}

#[test]
fn a_missing_address_is_refused_and_never_a_shared_bucket() {
    let serve = Serve::start(&rule("ip", "1/min", ""));
    for request in [
        serve.curl("/check"),
        serve.curl("/check/nginx"),
        serve.curl("/check").header("X-Forwarded-For: unknown"),
        serve.curl("/v1/check").post("{}"),
        serve.curl("/v1/check").post(r#"{"ip": "localhost"}"#),
    ] {
        let reply = request.send();
        assert_eq!((reply.status, reply.header("weirgate-reason")), (400, Some("no_address")));
    }
    assert_eq!(serve.metric(&refused("no_address")), 5);
    assert_eq!(serve.metric(&outcome("allowed")), 0);
}

#[test]
fn a_flood_of_refusals_is_counted_but_not_all_logged() {
    let serve = Serve::start(&rule("ip", "1/min", ""));
    let mut stream = crate::send(serve.port, &"HEAD /check HTTP/1.1\r\nHost: a\r\n\r\n".repeat(100));
    (0..100).for_each(|_| assert!(crate::read_head(&mut stream).starts_with("HTTP/1.1 400")));
    assert_eq!(serve.metric(&refused("no_address")), 100);
    assert!((1..20).contains(&serve.process.output().matches("refused a request").count()));
}

#[test]
fn the_policy_can_name_another_address_header() {
    let serve = Serve::start(&rule("ip", "1/min", "[client]\naddress_header = 'forwarded'"));
    let ask = || serve.curl("/check").header("Forwarded: for=192.0.2.1").send().status;
    assert_eq!([ask(), ask()], [200, 429]);
    assert_eq!(serve.check("192.0.2.2").status, 400);
}

#[test]
fn with_no_proxies_named_hops_on_loopback_are_skipped() {
    let serve = Serve::start(&rule("ip", "1/min", ""));
    assert_eq!(serve.check("192.0.2.1, 127.0.0.1").status, 200);
    assert_eq!(serve.check("192.0.2.1, ::1").status, 429);
    assert_eq!(serve.check("192.0.2.2, 127.0.0.1").status, 200);
}
