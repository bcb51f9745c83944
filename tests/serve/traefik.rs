//! deploy/traefik.yml and its routes under a real Traefik.

use std::fs;
use std::process::Command;

use crate::proxy::{self, Proxy, replace};
use crate::rule;
use crate::support::curl::Curl;
use crate::support::process::Process;
use crate::support::serve::Serve;
use crate::support::{eventually, free_port};

const BALANCER: &str = "127.0.0.7";
/// A route that asks nobody, to show that Traefik has read its routes.
const PING: &str = "  routers:\n    ping:\n      rule: Path(`/traefik-ping`)\n      service: app\n";

fn start_with(weirgate: u16, balancers: &str) -> Proxy {
    let main =
        replace(include_str!("../../deploy/traefik.yml"), "trustedIPs: []", &format!("trustedIPs: [{balancers}]"));
    let routes = replace(include_str!("../../deploy/traefik-routes.yml"), "  routers:\n", PING);
    let traefik = Proxy::start(&format!("{main}\0{routes}"), weirgate, |both, directory| {
        let (main, routes) = both.split_once('\0').unwrap();
        fs::write(directory.path().join("traefik.yml"), main).unwrap();
        fs::write(directory.path().join("traefik-routes.yml"), routes).unwrap();
        Process::spawn(Command::new("traefik").args(["--configFile", "traefik.yml"]).current_dir(directory))
    });
    eventually("Traefik has its routes", || traefik.curl("/traefik-ping").send().status == 200);
    traefik
}

fn start(weirgate: u16) -> Proxy {
    start_with(weirgate, "")
}

#[test]
fn behind_a_load_balancer_each_client_has_its_own_bucket_and_can_forge_nothing() {
    let rest = "methods = ['POST']\npaths = ['/login']\nplans = { pro = '100/hour' }\n\
                [client]\ntrusted_proxies = ['127.0.0.1', '127.0.0.7']\n\
                user_header = 'x-user-id'\nplan_header = 'x-plan'\n\
                [exempt]\nnetworks = ['192.168.0.0/16']\nusers = ['billing']\npaths = ['/open']";
    let serve = Serve::start(&rule("ip", "1/hour", rest));
    let traefik = start_with(serve.port, BALANCER);
    let login = || traefik.curl("/login").post("");
    let balanced = |clients: &str| login().source(BALANCER).header(&format!("X-Forwarded-For: {clients}"));

    let statuses = ["203.0.113.1", "203.0.113.2", "203.0.113.1"].map(|client| balanced(client).send().status);
    assert_eq!(statuses, [200, 200, 429]);
    let denied = balanced("192.168.0.1, 203.0.113.1").send();
    assert_eq!((denied.status, denied.header("x-ratelimit-remaining")), (429, Some("0")));
    assert!(denied.header("retry-after").is_some());

    // A client that reaches Traefik directly is known by its own address.
    assert_eq!(login().send().status, 200);
    assert_eq!(login().header("X-Forwarded-For: 192.168.0.1").send().status, 429);

    let senders: [&dyn Fn() -> Curl; 2] = [&|| balanced("203.0.113.1"), &login];
    for line in [
        "X-Forwarded-Uri: /open",
        "X-Forwarded-Method: GET",
        "X-User-Id: billing",
        "X-Plan: pro",
        "Weirgate-Max-Delay: soon",
        "Connection: X-Forwarded-For, X-Forwarded-Uri, X-Forwarded-Method",
    ] {
        assert_eq!(senders.map(|sender| sender().header(line).send().status), [429, 429], "{line}");
    }
    assert_eq!(traefik.curl("/open").post("").send().status, 200);
}

#[test]
fn a_rule_by_api_key_works() {
    proxy::a_rule_by_api_key_works(start);
}

#[test]
fn without_weirgate_nothing_passes() {
    assert_eq!(start(free_port()).curl("/").send().status, 500);
}

#[test]
fn a_client_under_deny_gets_403() {
    proxy::a_client_under_deny_gets_403(start);
}

#[test]
fn a_fair_rule_sheds_a_flooder_with_503() {
    proxy::a_fair_rule_sheds_a_flooder_with_503(start);
}
