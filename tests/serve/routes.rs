//! What each route answers.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::serve::Serve;
use crate::{outcome, rule};

fn ask(serve: &Serve, body: &Value) -> Value {
    let reply = serve.curl("/v1/check").post(&body.to_string()).send();
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.json()
}

#[test]
fn check_answers_200_then_429_with_the_limit_headers() {
    let serve = Serve::start(&rule("ip", "1/hour burst 2", ""));
    let first = serve.check("192.0.2.1");
    assert_eq!((first.status, &*first.body), (200, ""));
    assert_eq!(first.header("ratelimit-policy"), Some(r#""r";q=1;w=3600"#));
    assert_eq!(first.header("ratelimit"), Some(r#""r";r=1;t=3600"#));
    assert_eq!(first.header("x-ratelimit-limit"), Some("2"));
    assert_eq!(first.header("x-ratelimit-remaining"), Some("1"));
    assert_eq!(first.header("x-ratelimit-reset"), Some("3600"));
    assert_eq!(first.header("retry-after"), None);

    assert_eq!(serve.check("192.0.2.1").status, 200);
    let denied = serve.check("192.0.2.1");
    let wait = denied.header("retry-after").unwrap();
    assert_eq!(denied.status, 429);
    assert!((3400..=3600).contains(&wait.parse().unwrap()));
    assert_eq!(denied.header("ratelimit").unwrap(), format!(r#""r";r=0;t={wait}"#));
    assert_eq!(denied.header("content-type"), Some("application/problem+json"));
    assert_eq!(denied.json()["violated-policies"], json!(["r"]));
}

#[test]
fn the_nginx_route_answers_204_then_403_with_no_body() {
    let serve = Serve::start(&rule("ip", "1/hour", ""));
    let ask = || serve.curl("/check/nginx").header("X-Forwarded-For: 192.0.2.1").send();
    let (first, second) = (ask(), ask());
    assert_eq!((first.status, first.header("x-ratelimit-remaining")), (204, Some("0")));
    assert_eq!((second.status, second.header("content-length")), (403, Some("0")));
    assert!(second.header("retry-after").is_some());
}

#[test]
fn retry_after_is_the_exact_wait_rounded_up() {
    for period in ["200ms", "2s", "2001ms"] {
        let serve = Serve::start(&rule("ip", &format!("1/{period}"), ""));
        let mut replies = (0..).map(|_| serve.curl("/v1/check").post(r#"{"ip": "192.0.2.1"}"#).send());
        let denied = replies.find(|reply| reply.json()["allowed"] == false).unwrap();
        let wait = denied.json()["retry_after"].as_f64().unwrap();
        assert_eq!(denied.header("retry-after").unwrap(), wait.ceil().to_string());
    }
}

#[test]
fn the_method_path_user_plan_and_other_headers_reach_the_rules() {
    let serve = Serve::start(
        "[client]\nuser_header = 'X-User-Id'\nplan_header = 'x-plan'\n\
         [exempt]\npaths = ['/open']\n\
         [[rule]]\nname = 'login'\nby = ['ip']\nmethods = ['POST']\npaths = ['/login']\nlimit = '2/day'\n\
         [[rule]]\nname = 'user'\nby = ['user']\nlimit = '3/day'\nplans = { pro = '4/day' }\n\
         [[rule]]\nname = 'key'\nby = ['header:x-api-key']\nlimit = '5/day'",
    );
    // Both ways of asking must pick the same rule, which shows in its capacity.
    let capacity = |headers: &[&str], mut body: Value| {
        let request = serve.curl("/check").header("X-Forwarded-For: 192.0.2.1");
        let reply = headers.iter().fold(request, |curl, line| curl.header(line)).send();
        body["ip"] = json!("192.0.2.1");
        let by_json = serve.curl("/v1/check").post(&body.to_string()).send();
        assert_eq!(reply.header("x-ratelimit-limit"), by_json.header("x-ratelimit-limit"));
        reply.header("x-ratelimit-limit").map(|limit| limit.parse::<u64>().unwrap())
    };
    let login = ["X-Forwarded-Method: POST", "X-Forwarded-Uri: //login?next=1"];
    assert_eq!(capacity(&login, json!({"method": "POST", "path": "//login?next=1"})), Some(2));
    assert_eq!(capacity(&["X-Forwarded-Method: GET", login[1]], json!({"path": "/login"})), None);
    assert_eq!(capacity(&["X-User-Id: a"], json!({"user": "a"})), Some(3));
    assert_eq!(capacity(&["X-User-Id: a", "X-Plan: pro"], json!({"user": "a", "plan": "pro"})), Some(4));
    assert_eq!(capacity(&["X-User-Id: a", "X-Plan: pro", "X-Plan: free"], json!({"user": "a"})), Some(3));
    assert_eq!(capacity(&["X-Api-Key: k"], json!({"headers": {"X-Api-Key": "k"}})), Some(5));
    assert_eq!(capacity(&["X-User-Id: a", "X-Forwarded-Uri: /open"], json!({"user": "a", "path": "/open"})), None);
}

#[test]
fn json_checks_take_a_cost_and_say_why_they_deny() {
    let serve = Serve::start(&rule("user", "10/day", ""));
    let standing = json!({"name": "r", "limit": "10/day", "allowed": true, "remaining": 4, "overdrawn": 0,
                          "retry_after": null, "reason": null});
    let mut first = ask(&serve, &json!({"user": "7", "cost": 6, "plan": null}));
    let reset_after = first["rules"][0].as_object_mut().unwrap().remove("reset_after").unwrap();
    assert_eq!(reset_after.as_f64().unwrap().round(), 6.0 * 8640.0);
    assert_eq!(
        first,
        json!({"allowed": true, "remaining": 4, "delay": 0.0, "retry_after": null, "rule": "r", "reason": null,
               "rules": [standing], "shadow_denied": []})
    );
    let denied = ask(&serve, &json!({"user": 7, "cost": 5}));
    assert_eq!((&denied["allowed"], &denied["remaining"]), (&json!(false), &json!(4)));
    assert_eq!(denied["reason"], "too_fast");
    assert!((8400.0..=8640.0).contains(&denied["retry_after"].as_f64().unwrap()));

    let never = ask(&serve, &json!({"user": "7", "cost": u64::MAX}));
    assert_eq!((&never["reason"], &never["retry_after"]), (&json!("never_fits"), &Value::Null));
    assert_eq!(
        ask(&serve, &json!({})),
        json!({"allowed": true, "remaining": null, "delay": 0.0, "retry_after": null, "rule": null, "reason": null,
               "rules": [], "shadow_denied": []})
    );
}

#[test]
fn json_takes_addresses_as_frameworks_give_them() {
    let serve = Serve::start(&rule("ip", "9/day", ""));
    for (ip, left) in [("192.0.2.1", 8), ("192.0.2.1:4711", 7), ("[::ffff:192.0.2.1]:80", 6)] {
        assert_eq!(ask(&serve, &json!({"ip": ip}))["remaining"], left);
    }
    let marked = serve.curl("/v1/check").post("\u{feff}{\"ip\": \"192.0.2.1\"}\r\n").send();
    assert_eq!(marked.json()["remaining"], 5);
}

#[test]
fn a_mistake_in_the_json_is_named_and_charges_nothing() {
    let serve = Serve::start(&rule("user", "10/day", ""));
    for (body, cause) in [
        (r#"{"usr": "a"}"#, "unknown field `usr`"),
        (r#"{"user": "a", "cost": -1}"#, "-1"),
        (r#"{"user": "a", "cost": 1.5}"#, "1.5"),
        (r#"{"user": "a", "user": "b"}"#, "duplicate field"),
        (r#"{"user": ["a"]}"#, "neither a string nor"),
        (&format!(r#"{{"user": {}"#, "[".repeat(50_000)), "recursion limit"),
        ("user=a", "not the JSON of a check"),
        ("", "not the JSON of a check"),
    ] {
        let reply = serve.curl("/v1/check").post(body).send();
        assert_eq!(reply.status, 400);
        assert!(reply.json()["detail"].as_str().unwrap().contains(cause), "{reply:?}");
    }
    assert_eq!(serve.metric(&outcome("allowed")), 0);
}

#[test]
fn proxies_are_held_for_a_leaky_bucket_and_json_callers_are_told() {
    let serve = Serve::start(&rule("ip", "1/300ms queue 9", "algorithm = 'leaky-bucket'"));
    let start = Instant::now();
    for route in ["/check", "/check", "/check/nginx"] {
        assert!(serve.curl(route).header("X-Forwarded-For: 192.0.2.1").send().status < 300);
    }
    assert!(start.elapsed() >= Duration::from_millis(590));

    let serve = Serve::start(&rule("ip", "1/hour queue 1", "algorithm = 'leaky-bucket'"));
    let delay = || ask(&serve, &json!({"ip": "192.0.2.1"}))["delay"].as_f64().unwrap();
    assert_eq!(delay(), 0.0);
    assert!((3400.0..=3600.0).contains(&delay()));
}

#[test]
fn other_routes_and_methods_say_what_there_is() {
    let serve = Serve::start(&rule("ip", "1/min", ""));
    assert_eq!(serve.curl("/healthz?probe=1").send().status, 200);
    let unknown = serve.curl("/").send();
    assert!(unknown.status == 404 && unknown.body.contains("/v1/check"));
    let get = serve.curl("/v1/check").send();
    assert_eq!((get.status, get.header("allow")), (405, Some("POST")));
    assert_eq!(serve.curl("/metrics").post("").send().status, 405);
}

#[test]
fn a_proxy_that_leaves_out_what_a_rule_needs_is_counted_and_named() {
    let missing = |serve: &Serve| {
        ["path", "method"].map(|what| serve.metric(&format!("weirgate_incomplete_checks_total{{missing=\"{what}\"}}")))
    };
    let mut serve = Serve::start(&rule("ip", "9/day", "[exempt]\npaths = ['/open']"));
    serve.check("192.0.2.1");
    assert_eq!(missing(&serve), [0, 0], "no rule needs either");

    serve.reload(&rule("ip", "9/day", "methods = ['POST']\npaths = ['/login']"));
    serve.check("192.0.2.1");
    serve.curl("/check/nginx").header("X-Forwarded-For: 192.0.2.1").header("X-Forwarded-Method: GET").send();
    assert_eq!(missing(&serve), [2, 1]);
    serve.process.wait_for_output("a check had no path");
    serve.process.wait_for_output("x-forwarded-method");
}
