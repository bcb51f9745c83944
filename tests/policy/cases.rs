//! Inputs on which other limiters have failed.

use super::*;

#[test]
fn a_denied_request_drains_no_other_rule() {
    let (shared, own) = (rule("shared", "", "10/min", ""), rule("own", "'user'", "5/min", ""));
    for text in [format!("{shared}{own}"), format!("{own}{shared}")] {
        let policy = frozen(&text);
        assert_eq!(run(&policy, [user("u1"); 8]), "AAAAADDD");
        assert_eq!(run(&policy, [user("u2"); 5]), "AAAAA");
        let verdict = policy.check(&user("u3"));
        assert!(!verdict.is_allowed());
        assert_eq!(verdict.rule(), Some("shared"));

        policy.reload(own.parse().unwrap()).unwrap();
        assert_eq!(run(&policy, [user("u3"); 6]), "AAAAAD");
        assert_eq!(run(&policy, [user("u1")]), "D");
    }
}

#[test]
fn the_parts_of_a_key_do_not_run_together() {
    let policy = frozen(&rule("pair", "'user', 'header:team'", "1/min", ""));
    let pairs = [("a_b", "c"), ("a", "b_c"), ("ab", "c"), ("a", "bc"), ("c", "ab"), ("a\0", "b"), ("a", "\0b")];
    for expected in ["A", "D"] {
        for (name, team) in pairs {
            assert_eq!(run(&policy, [user(name).headers(&[("team", team)])]), expected, "{name:?} {team:?}");
        }
    }
}

#[test]
fn one_address_has_a_bucket_under_each_rule() {
    let policy =
        frozen(&(rule("a", "'ip'", "1/min", "paths = ['/a']") + &rule("b", "'ip'", "1/min", "paths = ['/b']")));
    assert_eq!(run(&policy, ["/a", "/b", "/a", "/b"].map(|p| from("192.0.2.1").path(p))), "AADD");
}

#[test]
fn a_shadow_rule_counts_and_never_denies() {
    let policy = frozen(&rule("trial", "'ip'", "2/min", "shadow = true"));
    for i in 0..10 {
        let verdict = policy.check(&from("192.0.2.1"));
        assert!(verdict.is_allowed());
        assert_eq!((verdict.rule(), verdict.shadow_denied()), (None, i >= 2));
    }
    assert_eq!(counts(&policy, "trial"), [2, 0, 8, 0]);
}

#[test]
fn respelling_a_path_buys_nothing() {
    let spellings = [
        "//login",
        "/%6cogin",
        "/a/../login",
        "/login?x=1",
        "/login/",
        "/%6Cogin",
        "/./login",
        "/../../login",
        "/a/%2e%2E/login",
        "/a%2f..%2flogin",
        "/login#x",
        "/login/.",
        "/login//",
        "/login/x/..",
        "login",
        "http://example.com/login",
        "/login?a=/../b",
    ];
    for (by, scope) in [("", "paths = ['/login']"), ("'endpoint'", "paths = ['/login']"), ("'endpoint'", "")] {
        let policy = frozen(&rule("login", by, "1/min", scope));
        assert_eq!(run(&policy, [path("/login")]), "A");
        for spelling in spellings {
            assert_eq!(run(&policy, [path(spelling)]), "D", "{spelling} by [{by}] {scope}");
        }
    }
}

#[test]
fn only_a_path_sent_clean_is_exempt() {
    let policy = frozen(&format!("[exempt]\npaths = ['/health/{{*rest}}']\n{}", rule("all", "", "0/min", "")));
    for clean in ["/health/x", "/health/x/y.z?a=/../b", "/health/.x", "/health/a%20b", "/health/caf%C3%A9"] {
        assert_eq!(run(&policy, [path(clean)]), "E", "{clean}");
    }
    let respelled = [
        "/health/../login",
        "/files/../health/x",
        "/health/%2e%2e/login",
        "/health/..%2flogin",
        "/health/..;/login",
        "/health/..\\login",
        "/health/..%5clogin",
        "/health/%252e%252e/login",
        "/health/%c0%ae%c0%ae/login",
        "/health/x%00",
        "/health/.\t./login",
        "/%68ealth/x",
        "//health/x",
        "/health//x",
        "/health/./x",
        "/health/x/",
        "/health%2fx",
        "health/x",
    ];
    for spelling in respelled {
        assert_eq!(run(&policy, [path(spelling)]), "D", "{spelling}");
    }
}

#[test]
fn an_endpoint_is_its_pattern() {
    let policy = frozen(&rule("users", "'endpoint'", "1/min", "paths = ['/users/{id}']"));
    assert_eq!(run(&policy, [path("/users/1"), path("/users/2")]), "AD");
}

#[test]
fn respelling_an_address_buys_nothing() {
    let verdicts = |client: &str, ips: [&str; 3]| {
        run(&frozen(&format!("{client}\n{}", rule("ip", "'ip'", "1/min", ""))), ips.map(from))
    };
    let v6 = ["2001:db8:1:2::1", "2001:db8:1:2::ffff", "2001:db8:1:3::1"];
    assert_eq!(verdicts("", v6), "ADA");
    assert_eq!(verdicts("client.ipv6_prefix = 48", v6), "ADD");
    assert_eq!(verdicts("client.ipv6_prefix = 128", v6), "AAA");
    assert_eq!(verdicts("", ["::ffff:192.0.2.1", "192.0.2.1", "::ffff:192.0.2.2"]), "ADA");
    assert_eq!(verdicts("", ["64:ff9b::192.0.2.1", "192.0.2.1", "64:ff9b::192.0.2.2"]), "ADA");
    assert_eq!(verdicts("client.ipv6_prefix = 128", ["::192.0.2.1", "192.0.2.1", "c000:201::"]), "AAA");
}
