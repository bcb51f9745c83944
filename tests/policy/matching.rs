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
        (
            "/login",
            &["/login"],
            &["/login2", "/log", "/login/x", "/x/login", "/login%0A%0A", "/login%20", "/%256cogin"],
        ),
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
    let spellings: [(&str, &str, &[&str]); 13] = [
        ("Express", "/login", &["/Login", "/LOGIN/", "http://host/logiN"]),
        ("Express", "/Café/{name}.PDF", &["/caf%C3%A9/A.pdf", "/CAF%C3%89/a.Pdf"]),
        ("Express", "/u/{id}/x", &["/u/a%2Fb/x", "/u/../X", "/u\\..\\x#", "/u\\a%5Cb\\x#"]),
        ("axum", "/u/{id}/x", &["/u//x", "/u/./x"]),
        ("axum", "/files/{*rest}", &["/files/../x", "/files//"]),
        ("Starlette", "/login", &["/login%0A", "/login%0a?x", "%2Flogin"]),
        ("Starlette", "/u/{id}/x", &["/u/#/x", "/u/1#/x", "/u/../x%0A", "/u/a\\b/x%0A"]),
        ("Starlette", "/u/{id}", &["/u/#a", "/u/%0A"]),
        ("Flask and Django", "/u/{id}/x", &["/u%2F../x", "//u%2F../x#y"]),
        ("Rails", "/login", &["/login.json", "/login.json/", "//login.a%2Eb", "/login.a%2F..", "/login.;"]),
        ("Rails", "/v1.0/{name}.pdf", &["/v1.0/a.pdf.json", "/v1.0/a.pdf.x%2Ey"]),
        ("Spring", "/api/login", &["/api;v=1/login;x", "/api/login;x=%2Fa", "/api/login;%5Ca", "/api/login.a.b"]),
        ("Tomcat and Windows", "/api/login", &["/a/..;/api/login", "/api\\login", "/api%5Clogin"]),
    ];
    for (server, pattern, targets) in spellings {
        targets.iter().for_each(|target| assert!(matches(pattern, target), "{server}: {pattern} on {target}"));
    }
    for other in ["/login/../other", "/login.d/x", "/x.login", "/.login", "/logins.json"] {
        assert!(!matches("/login", other), "{other}");
    }
}

#[test]
fn no_further_spelling_is_exempt() {
    let policy =
        frozen(&format!("exempt = {{ paths = ['/up', '/Ok'], methods = ['GET'] }}\n{}", rule("r", "", "0/s", "")));
    assert_eq!(run(&policy, ["/up", "/Ok", "/Up", "/ok", "/up.json", "/up%0A", "/up;x"].map(path)), "EEDDDDD");
    let post = path("/").method("POST").headers(&[("X-HTTP-Method-Override", "GET")]);
    assert_eq!(run(&policy, [path("/").method("GET"), path("/").method("HEAD"), post]), "EDD");
}

#[test]
fn every_spelling_shares_the_bucket_of_its_pattern() {
    let policy =
        frozen(&rule("r", "'endpoint'", "1/min", "paths = ['/u/{id}', '/u/Me', '/Twin', '/twin', '/a', '/a.b']"));
    assert_eq!(run(&policy, ["/u/me", "/u/ME", "/u/Me", "/u/1", "/U/2"].map(path)), "ADDAD");
    assert_eq!(run(&policy, ["/Twin", "/twin", "/TWIN", "/Twin"].map(path)), "AADD");
    assert_eq!(run(&policy, ["/a.b", "/a.b.c", "/a.c", "/a%0A"].map(path)), "ADAD");
    // Without patterns, the endpoint is the clean path in its own case.
    assert_eq!(run(&frozen(&rule("r", "'endpoint'", "1/min", "")), ["/a", "/A", "/A/"].map(path)), "AAD");
}

#[test]
fn a_method_counts_as_the_one_whose_handler_it_runs() {
    let policy = |methods: &str| frozen(&rule("r", "'endpoint'", "1/min", &format!("methods = [{methods}]")));
    let plain = ["HEAD", "GET", "head", "POST"].map(|method| path("/a").method(method));
    assert_eq!(run(&policy("'GET'"), plain), "ADD-");
    assert_eq!(run(&policy("'GET', 'HEAD'"), plain), "ADD-");
    assert_eq!(run(&policy("'HEAD'"), plain), "A-D-");

    let overridden = |method| path("/a").method(method).headers(&[("X-HTTP-Method-Override", "delete")]);
    assert_eq!(run(&policy("'DELETE'"), [overridden("POST"), path("/a").method("DELETE"), overridden("GET")]), "AD-");
    assert_eq!(run(&policy("'POST'"), [overridden("POST"), path("/a").method("POST")]), "AD");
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
