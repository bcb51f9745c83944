//! `[deny]`, networks, prefixes, exempt methods and the letter case of paths.

use weirgate::Reason;

use super::*;

#[test]
fn deny_wins_over_everything_and_charges_nothing() {
    let lists = "deny = { networks = ['198.51.100.0/24', '2001:db8::/32'], users = ['mallory'] }\n\
                 exempt = { networks = ['198.51.0.0/16'], paths = ['/up'] }\n";
    for more in ["", "lockout = '1h'"] {
        let policy = frozen(&format!("{lists}{}", rule("all", "", "1/min", more)));
        let spellings = ["198.51.100.7", "::ffff:198.51.100.7", "64:ff9b::198.51.100.7", "2001:db8::1"].map(from);
        for request in spellings.into_iter().chain([user("mallory").path("/up"), user("mallory").rules(&["all"])]) {
            for verdict in [policy.check(&request), policy.peek(&request).unwrap().verdict()] {
                let denied = verdict.denied().unwrap();
                assert!(verdict.is_blocked() && !verdict.is_allowed() && !verdict.is_exempt());
                assert_eq!((denied.reason(), denied.retry_after(), verdict.rule()), (Reason::Blocked, None, None));
            }
        }
        assert_eq!(run(&policy, [from("198.51.101.7"), user("mallory2"), user("al")]), "EAD");
        assert_eq!((policy.stats().unmatched.blocked, counts(&policy, "all")), (6, [1, 1, 0, 1]));
    }
}

#[test]
fn a_rule_with_networks_applies_only_to_them() {
    let policy = frozen(&rule("r", "", "1/min", "networks = ['203.0.113.0/24']"));
    let requests = ["203.0.113.1", "64:ff9b::203.0.113.2", "203.0.114.1"].map(from);
    assert_eq!(run(&policy, requests.into_iter().chain([Request::new()])), "AD--");
}

#[test]
fn an_ipv4_prefix_makes_one_client_but_lists_see_the_whole_address() {
    let top = "client.ipv4_prefix = 24\ndeny.networks = ['192.0.2.9']\nexempt.networks = ['192.0.2.8']\n";
    let policy = frozen(&format!("{top}{}", rule("r", "'ip'", "1/min", "")));
    let ips = ["192.0.2.1", "::ffff:192.0.2.200", "64:ff9b::192.0.2.3", "192.0.3.1", "192.0.2.8"];
    assert_eq!(run(&policy, ips.map(from)), "ADDAE");
    assert_eq!(["192.0.2.9", "192.0.2.10"].map(|ip| policy.check(&from(ip)).is_blocked()), [true, false]);
    assert_eq!(policy.snapshot().client().ipv4_prefix(), 24);
}

#[test]
fn an_exempt_method_skips_every_rule() {
    let policy = frozen(&format!("exempt.methods = ['options']\n{}", rule("r", "", "1/min", "")));
    assert_eq!(run(&policy, ["GET", "OPTIONS", "Options", "POST", ""].map(|m| Request::new().method(m))), "AEEDD");
}

#[test]
fn letter_case_buys_nothing_where_it_is_ignored() {
    let spellings = ["/Login", "/LOGIN/", "/%4Cogin", "/a/../LogIn?X=1", "/LOGIN;x=1"];
    for (by, scope) in [("", "paths = ['/login']"), ("'endpoint'", "paths = ['/LogIn']"), ("'endpoint'", "")] {
        let policy = frozen(&format!("ignore_path_case = true\n{}", rule("r", by, "1/min", scope)));
        assert_eq!(run(&policy, [path("/login")]), "A");
        // Only patterns are matched against the other readings.
        for spelling in &spellings[..if scope.is_empty() { 4 } else { 5 }] {
            assert_eq!(run(&policy, [path(spelling)]), "D", "{spelling} by [{by}] {scope}");
        }
    }
    let paths = "paths = ['/café/{name}.PDF', '/Σ']";
    let policy = frozen(&format!("ignore_path_case = true\nexempt.paths = ['/ok']\n{}", rule("r", "", "0/s", paths)));
    assert_eq!(run(&policy, ["/CAF%C3%89/a.pdf", "/ς", "/OK", "/o\u{212a}", "/x/../OK", "/%FF"].map(path)), "DDE---");
    let policy = frozen(&format!("ignore_path_case = false\n{}", rule("r", "", "0/s", "paths = ['/login', '/Up']")));
    assert_eq!(run(&policy, ["/Login", "/Login%0A", "/up", "/Up", "/Up.json"].map(path)), "---DD");
}

#[test]
fn a_policy_says_what_it_needs() {
    let needs = |top: &str, by: &str, more: &str| {
        let policy = frozen(&format!("{top}\n{}", rule("r", by, "1/min", more))).snapshot();
        [policy.needs_address(), policy.needs_path(), policy.needs_method(), policy.needs_settling()].map(u8::from)
    };
    assert_eq!(needs("exempt = { paths = ['/up'], methods = ['HEAD'] }", "'user'", ""), [0, 0, 0, 0]);
    assert_eq!(needs("deny.networks = ['::/0']", "'endpoint'", ""), [1, 1, 0, 0]);
    assert_eq!(needs("", "", "networks = ['::/0']\nmethods = ['GET']\nunit = 'u'"), [1, 0, 1, 1]);

    let policy = frozen(&(rule("ip", "'ip'", "1/s", "") + &rule("user", "'user'", "1/s", ""))).snapshot();
    let requests = [user("al"), user("al").rules(&["user"]), user("al").rules(&["user", "ip"]), from("::1")];
    assert_eq!(requests.map(|request| policy.lacks_address(&request)), [true, false, true, false]);

    let client = frozen(&format!("client.path_header = 'X-Original-URL'\n{}", rule("r", "", "1/s", ""))).snapshot();
    assert_eq!(
        [client.client().path_header(), client.client().method_header()],
        ["x-original-url", "x-forwarded-method"]
    );
}
