//! Which rules apply to a request.

use weirgate::Quota;
use weirgate::policy::{By, Config, Rule};

use super::*;

fn matches(pattern: &str, target: &str) -> bool {
    let policy = frozen(&rule("r", "", "0/s", &format!("paths = ['{pattern}']")));
    !policy.check(&path(target)).is_allowed()
}

#[test]
fn patterns_match_whole_segments() {
    let table: [(&str, &[&str], &[&str]); 9] = [
        ("/", &["/", "//", "/?a", "/a/..", "http://example.com"], &["/a", ""]),
        ("/login", &["/login"], &["/login2", "/log", "/login/x", "/x/login", "/Login", "/%256cogin"]),
        ("/login/", &["/login", "/login/"], &["/"]),
        ("/users/{id}", &["/users/1", "/users/%7Bid%7D"], &["/users", "/users/", "/users/1/x"]),
        ("/api/{*rest}", &["/api/a", "/api/a/b/c"], &["/api", "/api/", "/apix/a"]),
        ("/files/a{name}.pdf", &["/files/ab.pdf", "/files/a.b.pdf"], &["/files/a.pdf", "/files/b.pdf"]),
        ("/v1/{job}:cancel", &["/v1/7:cancel", "/v1/7%3Acancel"], &["/v1/7"]),
        ("/café", &["/caf%C3%A9", "/caf%c3%a9", "/café"], &["/cafe"]),
        ("/a%20b", &["/a%20b", "/a b"], &["/a+b"]),
    ];
    for (pattern, yes, no) in table {
        yes.iter().for_each(|target| assert!(matches(pattern, target), "{pattern} on {target}"));
        no.iter().for_each(|target| assert!(!matches(pattern, target), "{pattern} not on {target}"));
    }
}

#[test]
fn a_rule_applies_however_the_server_behind_reads_the_path() {
    // A router that does not normalise takes these for one parameter.
    assert!(matches("/search/{query}", "/search/a%2Fb"));
    assert!(matches("/search/{query}", "/search/.."));
    assert!(matches("/files/{*rest}", "/files/../x"));
    // Servlet containers drop parameters, and Windows servers take a backslash for a slash.
    assert!(matches("/login", "/login;x=1"));
    assert!(matches("/login", "/a/..;/login"));
    assert!(matches("/api/login", "/api\\login"));
    assert!(!matches("/login", "/login/../other"));
}

#[test]
fn every_overlapping_rule_applies_once() {
    let patterns = ["'/users/me'", "'/users/{id}'", "'/{kind}/me'", "'/{*all}', '/users/{*rest}', '/users/me'", "'/x'"];
    let rules = patterns.iter().enumerate().map(|(i, p)| rule(&i.to_string(), "", "9/min", &format!("paths = [{p}]")));
    let policy = frozen(&rules.collect::<String>());
    assert_eq!(policy.check(&path("/users/me")).answer().unwrap().unwrap().remaining(), 8);
    assert_eq!(["0", "1", "2", "3", "4"].map(|name| counts(&policy, name)[0]), [1, 1, 1, 1, 0]);
}

#[test]
fn the_most_specific_pattern_is_the_endpoint() {
    let policy = frozen(&rule("r", "'endpoint'", "1/min", "paths = ['/u/{*rest}', '/u/{id}', '/u/{id}.png', '/u/me']"));
    let paths = ["/u/me", "/u/1", "/u/1.png", "/u/1/x", "/u/me", "/u/2", "/u/2.png", "/u/2/y"];
    assert_eq!(run(&policy, paths.map(path)), "AAAADDDD");
}

#[test]
fn methods_are_matched_and_keyed_in_any_case() {
    let policy = frozen(&rule("r", "'endpoint'", "1/min", "methods = ['post', 'PUT']"));
    let methods = ["POST", "post", "PUT", "Put", "GET", ""];
    assert_eq!(run(&policy, methods.map(|method| path("/a").method(method))), "ADAD--");
}

#[test]
fn a_request_that_lacks_a_fact_skips_the_rule() {
    for by in ["'ip'", "'user'", "'endpoint'", "'header:x-key'", "'ip', 'user'"] {
        let policy = frozen(&rule("r", by, "0/min", ""));
        assert_eq!(run(&policy, [Request::new(), user("").path("").headers(&[("x-key", " ")])]), "--", "{by}");
        assert_eq!(run(&policy, [from("::1").user("u").path("/").headers(&[("X-KEY", "k")])]), "D", "{by}");
    }
}

#[test]
fn a_plan_has_its_own_limit_and_bucket() {
    let policy = frozen(&rule("r", "'user'", "1/min", "plans = { pro = '3/min', basic = '2/min' }"));
    let plans = ["pro", "pro", "pro", "pro", "basic", "basic", "basic", "", "unknown"];
    assert_eq!(run(&policy, plans.map(|plan| user("u").plan(plan))), "AAADAADAD");
    assert_eq!(policy.check(&user("v").plan("pro")).quota(), Some(Quota::per_minute(3)));
}

#[test]
fn exempt_networks_and_users_skip_every_rule() {
    let exempt = "[exempt]\nusers = ['cron']\n\
        networks = ['10.0.0.0/8', '10.1.0.0/16', '192.0.2.7', '2001:db8::5', '::ffff:172.16.0.0/108']\n";
    let policy = frozen(&format!("{exempt}{}", rule("all", "", "0/min", "")));
    let inside = ["10.0.0.0", "10.255.255.255", "::ffff:10.2.3.4", "192.0.2.7", "2001:db8::5", "172.31.0.1"];
    let outside = ["9.255.255.255", "11.0.0.0", "192.0.2.8", "2001:db8::6", "172.32.0.1", "::10.0.0.1"];
    assert_eq!(run(&policy, inside.map(from)), "EEEEEE");
    assert_eq!(run(&policy, outside.map(from)), "DDDDDD");
    assert_eq!(run(&policy, ["cron", "Cron", "cron2", ""].map(user)), "EDDD");
}

#[test]
fn an_exempt_pattern_may_ask_for_a_closing_slash() {
    let policy = frozen(&format!("exempt.paths = ['/up/', '/ping']\n{}", rule("all", "", "0/min", "")));
    assert_eq!(run(&policy, ["/up/", "/up", "/up//", "/ping", "/ping/"].map(path)), "EEDED");
}

#[test]
fn client_settings_are_normalised() {
    let config = Config::new()
        .trusted_proxies(["10.0.0.0/8", "::1"])
        .user_header(" X-User-Id")
        .address_header("Forwarded")
        .rule(Rule::new("r", [By::User], Quota::per_second(1)).max_keys(1));
    let snapshot = Policy::new(config).unwrap().snapshot();
    let client = snapshot.client();
    let trusted = ["10.9.9.9", "::ffff:10.9.9.9", "::1", "127.0.0.1"].map(|ip| client.trusts(ip.parse().unwrap()));
    assert_eq!(trusted, [true, true, true, false]);
    assert!(client.has_trusted_proxies() && !snapshot.needs_address());
    assert_eq!((client.user_header(), client.plan_header()), (Some("x-user-id"), None));
    assert_eq!(client.address_header(), "forwarded");

    let snapshot = Policy::from_quota(Quota::per_second(1)).unwrap().snapshot();
    assert!(!snapshot.client().has_trusted_proxies() && snapshot.needs_address());
    assert_eq!(snapshot.client().address_header(), "x-forwarded-for");
    let verdict = snapshot.check(&from("::1"));
    assert_eq!((verdict.rule(), snapshot.by(&verdict)), (Some("default"), &[By::Ip][..]));
}

#[test]
fn a_thousand_rules_each_find_their_requests() {
    let own = |i| rule(&format!("r{i}"), "", "1/min", &format!("paths = ['/api/r{i}/{{id}}']\nmax_keys = 1"));
    let policy = frozen(&(0..1000).map(own).collect::<String>());
    for i in 0..1000 {
        let target = format!("/api/r{i}/7");
        assert_eq!(run(&policy, [path(&target)]), "A");
        assert_eq!(policy.check(&path(&target)).rule(), Some(&*format!("r{i}")));
    }
}

#[test]
fn a_thousand_rules_apply_all_or_nothing() {
    let all = |i| rule(&format!("r{i}"), "'user'", if i == 700 { "1/min" } else { "5/min" }, "max_keys = 1");
    let policy = frozen(&(0..1000).map(all).collect::<String>());
    assert_eq!(run(&policy, [user("u"); 9]), "ADDDDDDDD");
    policy.reload((0..1000).filter(|&i| i != 700).map(all).collect::<String>().parse().unwrap()).unwrap();
    assert_eq!(run(&policy, [user("u"); 5]), "AAAAD");
}
