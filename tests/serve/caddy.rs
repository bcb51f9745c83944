//! deploy/Caddyfile under a real Caddy.

use std::process::Command;

use crate::proxy::{self, Proxy, replace};
use crate::support::free_port;
use crate::support::process::Process;

const SHIPPED: &str = include_str!("../../deploy/Caddyfile");

fn start(weirgate: u16) -> Proxy {
    start_with(SHIPPED, weirgate)
}

fn start_with(config: &str, weirgate: u16) -> Proxy {
    Proxy::start(config, weirgate, |config, directory| {
        let config = replace(&config, ":2019\n", &format!(":{}\n", free_port()));
        std::fs::write(directory.path().join("Caddyfile"), config).unwrap();
        let homes = ["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, directory.path()));
        Process::spawn(Command::new("caddy").arg("run").current_dir(directory).envs(homes))
    })
}

#[test]
fn limits_each_client_and_passes_on_the_headers() {
    proxy::limits_each_client_and_passes_on_the_headers(start);
}

#[test]
fn forged_headers_change_nothing() {
    proxy::forged_headers_change_nothing(start);
}

#[test]
fn a_rule_by_api_key_works() {
    proxy::a_rule_by_api_key_works(start);
}

#[test]
fn curl_retry_waits_and_then_succeeds() {
    proxy::curl_retry_waits_and_then_succeeds(start);
}

#[test]
fn an_outage_is_marked_on_what_it_admits_and_denies() {
    proxy::an_outage_is_marked_on_what_it_admits_and_denies(start);
}

#[test]
fn checks_share_one_connection() {
    proxy::checks_share_one_connection(start, |_| "HTTP/1.1 429 No\r\nContent-Length: 2\r\n\r\n{}".into());
}

#[test]
fn without_weirgate_nothing_passes() {
    assert_eq!(start(free_port()).curl("/").send().status, 502);
}

#[test]
fn a_turn_later_than_the_proxy_waits_is_denied() {
    proxy::a_turn_later_than_the_proxy_waits_is_denied(start);
}

#[test]
fn the_advice_on_basic_auth_is_safe() {
    // The password is `right`, under bcrypt at its lowest cost.
    let login = "basicauth /private/* {\nalice $2b$04$abcdefghijklmnopqrstuuFmEfrkTQnczNzw475xE2VhDrK1uwJiC\n}";
    let advice = SHIPPED.split('`').find(|quoted| quoted.contains("{http.auth.user.id}")).unwrap();
    let config = replace(SHIPPED, "request_header -X-Plan\n", &format!("request_header -X-Plan\n{login}\n{advice}\n"));
    proxy::only_a_verified_user_is_charged(|port| start_with(&config, port));
}

#[test]
fn a_client_under_deny_gets_403() {
    proxy::a_client_under_deny_gets_403(start);
}

#[test]
fn a_fair_rule_sheds_a_flooder_with_503() {
    proxy::a_fair_rule_sheds_a_flooder_with_503(start);
}
