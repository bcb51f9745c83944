//! The four verbs in JSON, on one server and on two that share a Redis.

use serde_json::{Value, json};

use crate::support::curl::{Curl, Reply};
use crate::support::serve::Serve;
use crate::support::{eventually, free_port};
use crate::{Redis, refused, rule};

/// A server with an admin address.
struct Node {
    serve: Serve,
    admin: u16,
}

impl Node {
    fn start(policy: &str, flags: &[&str]) -> Self {
        let admin = free_port();
        let serve = Serve::start_with(policy, &[&["--admin-listen", &format!("127.0.0.1:{admin}")], flags].concat());
        Self { serve, admin }
    }

    fn send(&self, verb: &str, body: &Value) -> Reply {
        let curl = Curl::new(
            if verb == "reset" || verb.ends_with("ban") { self.admin } else { self.serve.port },
            &format!("/v1/{verb}"),
        );
        curl.header("Content-Type: application/json").post(&body.to_string()).send()
    }

    #[track_caller]
    fn call(&self, verb: &str, body: &Value) -> Value {
        let reply = self.send(verb, body);
        assert_eq!(reply.status, 200, "{verb} {body}: {reply:?}");
        reply.json()
    }

    /// What a command of the manual prints.
    fn run(&self, command: &str) -> String {
        let command = command.replace("127.0.0.1:8082", &format!("127.0.0.1:{}", self.admin));
        let output = std::process::Command::new("sh").args(["-c", &command]).env("no_proxy", "*").output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    /// What remains of the first rule.
    #[track_caller]
    fn remaining(&self, body: &Value) -> Value {
        self.call("peek", body)["rules"][0]["remaining"].clone()
    }
}

/// Runs `test` with one server in both roles, and again with two that share a Redis.
fn alone_and_in_a_fleet(policy: &str, test: impl Fn(&Node, &Node)) {
    let alone = Node::start(policy, &[]);
    test(&alone, &alone);
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| Node::start(policy, &["--redis", &redis.url, "--redis-deadline", "30s"]));
    test(&one, &other);
}

/// `request` with further fields.
fn with(request: &Value, more: Value) -> Value {
    let mut both = request.clone();
    both.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    both
}

#[track_caller]
fn assert_about(seconds: &Value, expected: f64) {
    assert!((expected - 120.0..=expected + 1.0).contains(&seconds.as_f64().unwrap()), "{seconds}, not {expected}");
}

const LLM: &str = "[[rule]]\nname = 'tokens'\nby = ['user']\nlimit = '10000/year'\nunit = 'tokens'\n\
                   [[rule]]\nname = 'calls'\nby = ['user']\nlimit = '100/year'";

#[test]
fn an_estimate_is_settled_on_any_server_by_what_was_used() {
    alone_and_in_a_fleet(LLM, |one, other| {
        let request = json!({"user": "a", "costs": {"tokens": 1500}});
        let answer = one.call("check", &request);
        let rules = answer["rules"].as_array().unwrap().iter().map(|rule| [&rule["name"], &rule["remaining"]]);
        assert_eq!(json!(Vec::from_iter(rules)), json!([["tokens", 8500], ["calls", 99]]));
        let settle = |answer: &Value, tokens| {
            other.call("settle", &with(&request, json!({"used": {"tokens": tokens}, "permit": answer["permit"]})))
        };
        assert_eq!(settle(&answer, 200), json!({}));
        assert_eq!(one.remaining(&json!({"user": "a"})), 9800);

        settle(&one.call("check", &request), 50_000);
        let denied = one.call("check", &request);
        assert_eq!(
            (&denied["rule"], &denied["reason"], denied.get("permit")),
            (&json!("tokens"), &json!("too_fast"), None)
        );
        assert_eq!(denied["rules"][0]["overdrawn"], 40_200);
        for figure in ["allowed", "remaining", "retry_after", "reset_after"] {
            assert_eq!(denied["rules"][1].get(figure), Some(&Value::Null), "{denied}");
        }
        assert_eq!(other.call("peek", &request)["rules"][1]["allowed"], true);
    });
}

#[test]
fn a_peek_changes_and_counts_nothing() {
    alone_and_in_a_fleet(&rule("user", "1/day", ""), |one, other| {
        let request = json!({"user": "a"});
        assert_eq!([(); 2].map(|()| other.call("peek", &request)["allowed"].clone()), [true, true]);
        assert_eq!(one.call("check", &request)["allowed"], true);
        let counts = || {
            let text = other.serve.curl("/metrics").send().body;
            let counts = text.lines().filter(|line| line.contains("requests_total{") || line.contains("seconds_count"));
            Vec::from_iter(counts.map(str::to_owned))
        };
        let before = counts();
        let peeked = other.call("peek", &request);
        assert_eq!((&peeked["allowed"], &peeked["rules"][0]["limit"]), (&json!(false), &json!("1/day")));
        assert_about(&peeked["rules"][0]["retry_after"], 86_400.0);
        assert_about(&peeked["rules"][0]["reset_after"], 86_400.0);
        assert_eq!(counts(), before);
        assert_eq!(Curl::new(other.admin, "/v1/denied").send().json()["users"], json!([]));
    });
}

#[test]
fn five_of_forty_parallel_guesses_pass_and_a_reset_ends_the_lockout() {
    let login = "paths = ['/login']\ncount_status = [401]\nreset_status = [200]\nlockout = '1h'";
    alone_and_in_a_fleet(&rule("user", "5/day", login), |one, other| {
        let request = json!({"user": "a", "path": "/login"});
        let attempt = |node: &Node, status: u16| {
            let answer = node.call("check", &request);
            if answer["allowed"] == true {
                node.call("settle", &with(&request, json!({"status": status, "permit": answer["permit"]})));
            }
            answer["allowed"] == true
        };
        assert!([401, 401, 200, 500].into_iter().all(|status| attempt(one, status)));
        let passed = std::thread::scope(|scope| {
            let guesses =
                Vec::from_iter([one, other].repeat(20).into_iter().map(|node| scope.spawn(|| attempt(node, 401))));
            guesses.into_iter().map(|guess| usize::from(guess.join().unwrap())).sum::<usize>()
        });
        assert_eq!(passed, 5);
        assert_eq!(other.call("peek", &request)["reason"], "locked_out");

        assert_eq!(one.call("reset", &json!({"user": "a", "rules": ["r"]})), json!({}));
        assert!(attempt(one, 500));
        eventually("the other server's cached denial ends", || attempt(other, 500));
    });
}

#[test]
fn a_limit_given_with_the_request_keeps_what_was_used() {
    alone_and_in_a_fleet(&rule("user", "3/month", "adjustable = true"), |one, _| {
        let passes = |request: &Value| (0..9).take_while(|_| one.call("check", request)["allowed"] == true).count();
        assert_eq!(passes(&json!({"user": "a"})), 3);
        assert_eq!(passes(&json!({"user": "a", "limits": {"r": "5/month"}})), 2);
    });
}

#[test]
fn a_place_comes_back_once_with_its_permit_alone() {
    let policy = "[[rule]]\nname = 'exports'\nby = ['user']\nconcurrent = 2\nadjustable = true";
    alone_and_in_a_fleet(policy, |one, other| {
        let request = json!({"user": "a"});
        let answers = [one, other, other].map(|node| node.call("check", &request));
        assert_eq!(answers.each_ref().map(|answer| answer["allowed"] == true), [true, true, false]);
        let without = other.send("settle", &request);
        assert!(without.status == 400 && without.body.contains("permit"), "{without:?}");

        for node in [one, other, other] {
            assert_eq!(node.call("settle", &json!({"permit": answers[0]["permit"]})), json!({}));
        }
        assert_eq!([(); 2].map(|()| other.call("check", &request)["allowed"] == true), [true, false]);
        assert_eq!(other.call("check", &with(&request, json!({"limits": {"exports": 3}})))["allowed"], true);
    });
}

#[test]
fn only_the_named_rules_apply_but_deny_always_does() {
    let policy =
        rule("ip", "9/day", "[[rule]]\nname = 'u'\nby = ['user']\nlimit = '9/day'\n[deny]\nusers = ['mallory']");
    alone_and_in_a_fleet(&policy, |one, _| {
        let answer = one.call("check", &json!({"user": "a", "rules": ["u"]}));
        assert_eq!((answer["rules"].as_array().unwrap().len(), &answer["rule"]), (1, &json!("u")));
        for verb in ["check", "peek"] {
            assert_eq!(
                one.call(verb, &json!({"user": "mallory", "rules": ["u"]})),
                json!({"allowed": false, "remaining": null, "delay": 0.0, "retry_after": null, "rule": null,
                       "reason": "blocked", "rules": [], "shadow_denied": []})
            );
        }
    });
}

#[test]
fn whom_a_shadow_rule_would_hit_is_in_the_answer_and_the_list() {
    let policy = rule("ip", "1/day", "shadow = true\n[client]\nipv4_prefix = 24");
    alone_and_in_a_fleet(&policy, |one, _| {
        let request = json!({"ip": "192.0.2.1", "user": "a"});
        let answers = [(); 2].map(|()| one.call("check", &request));
        assert_eq!(answers.each_ref().map(|answer| &answer["shadow_denied"]), [&json!([]), &json!(["r"])]);
        assert_eq!((&answers[1]["allowed"], &answers[1]["rules"][0]["shadow"]), (&json!(true), &json!(true)));
        assert_eq!(one.serve.check("192.0.2.2").status, 200);

        let report = Curl::new(one.admin, "/v1/denied").send().json();
        assert_eq!(report["addresses"], json!([{"client": "192.0.2.0/24", "rule": "r", "denied": 2, "shadow": true}]));
        assert_eq!(report["users"], json!([{"client": "a", "rule": "r", "denied": 1, "shadow": true}]));
    });
}

#[test]
fn bad_input_is_named_and_changes_nothing() {
    let policy = format!("{LLM}\nadjustable = true");
    alone_and_in_a_fleet(&policy, |one, _| {
        let request = json!({"user": "a", "costs": {"tokens": 10}});
        assert_eq!(one.call("check", &request)["allowed"], true);
        let remaining = || [0, 1].map(|rule| one.call("peek", &request)["rules"][rule]["remaining"].clone());
        let before = remaining();
        for (verb, more, cause) in [
            ("check", json!({"rules": ["cals"]}), "cals"),
            ("check", json!({"rules": []}), "rules"),
            ("check", json!({"costs": {"token": 1}}), "token"),
            ("check", json!({"costs": {"tokens": -1}}), "-1"),
            ("check", json!({"limits": {"calls": "many"}}), "calls"),
            ("check", json!({"limits": {"calls": 5}}), "calls"),
            ("check", json!({"limits": {"calls": [5]}}), "100/min"),
            ("check", json!({"limits": {"tokens": "5/min"}}), "adjustable"),
            ("check", json!({"used": {"tokens": 1}}), "/v1/settle"),
            ("peek", json!({"rules": ["cals"]}), "cals"),
            ("settle", json!({"used": {"token": 1}}), "token"),
            ("settle", json!({"used": {"tokens": 1}, "permit": "forged"}), "permit"),
            ("settle", json!({"used": {"tokens": 1}, "status": 42}), "status"),
            ("reset", json!({}), "rules"),
            ("reset", json!({"rules": ["calls", "cals"]}), "cals"),
            ("reset", json!({"rules": ["calls"], "user": null}), "user"),
        ] {
            let reply = one.send(verb, &with(&request, more));
            assert!(
                reply.status == 400 && reply.json()["detail"].as_str().unwrap().contains(cause),
                "{verb}: {reply:?}"
            );
        }
        let twice = one.serve.curl("/v1/check").post(r#"{"user": "a", "costs": {"tokens": 1, "tokens": 2}}"#).send();
        assert_eq!((twice.status, twice.header("weirgate-reason")), (400, Some("invalid")));
        assert_eq!(remaining(), before);
    });
}

#[test]
fn a_settlement_or_reset_that_redis_did_not_store_is_503_and_counted() {
    let node = Node::start(LLM, &["--redis", &format!("redis://127.0.0.1:{}", free_port())]);
    let settle = node.send("settle", &json!({"user": "a", "used": {"tokens": 9}}));
    let reset = node.send("reset", &json!({"user": "a", "rules": ["calls"]}));
    for reply in [settle, reset] {
        assert_eq!((reply.status, reply.header("weirgate-reason")), (503, Some("unavailable")), "{reply:?}");
    }
    assert_eq!(node.serve.metric(&refused("unavailable")), 2);
}

#[test]
fn a_reset_is_only_on_the_admin_address_and_never_from_a_web_page() {
    let policy = rule("user", "1/day", "[client]\ntrusted_proxies = ['127.0.0.2']");
    let node = Node::start(&policy, &[]);
    let main = |route| node.serve.curl(route).source("127.0.0.2");
    let allowed = || main("/v1/check").post(r#"{"user": "a"}"#).send().json()["allowed"] == true;
    assert!(allowed());

    let (body, json) = (r#"{"user": "a", "rules": ["r"]}"#, "Content-Type: application/json");
    let reset = || Curl::new(node.admin, "/v1/reset");
    let alone = Serve::start(&rule("user", "1/day", ""));
    for (request, status) in [
        (main("/v1/reset").header(json).post(body), 404),
        (alone.curl("/v1/reset").header(json).post(body), 404),
        (reset().post(body), 415),
        (reset().header("Content-Type: text/plain; application/json").post(body), 415),
        (reset().header(json).header("Origin: https://example.com").post(body), 403),
        (reset().header(json).header("Origin: null").post(body), 403),
        (reset().args(&["--request", "OPTIONS"]).header("Origin: https://example.com"), 405),
        (reset(), 405),
        (main("/v1/denied"), 404),
        (Curl::new(node.admin, "/check").header("X-Forwarded-For: 192.0.2.1"), 404),
        (node.serve.curl("/v1/peek").post(body), 400),
        (node.serve.curl("/v1/settle").post(body), 400),
    ] {
        let reply = request.send();
        assert_eq!((reply.status, reply.header("access-control-allow-origin")), (status, None), "{reply:?}");
    }
    assert!(main("/v1/denied").send().body.contains("--admin-listen"));
    assert!(!allowed());

    assert_eq!(reset().header("content-type: Application/JSON; charset=utf-8").post(body).send().status, 200);
    assert!(allowed());
    assert_eq!([main("/metrics"), Curl::new(node.admin, "/metrics")].map(|request| request.send().status), [200, 200]);
}

#[test]
fn a_proxy_skips_the_rules_that_need_settling_with_a_warning_and_a_count() {
    let policy = rule("ip", "2/day", "[[rule]]\nname = 'exports'\nby = ['ip']\nconcurrent = 1");
    let mut serve = Serve::start(&policy);
    let nginx = || serve.curl("/check/nginx").header("X-Forwarded-For: 192.0.2.1").send().status;
    assert_eq!([serve.check("192.0.2.1").status, nginx(), nginx()], [200, 204, 403]);
    assert_eq!(serve.metric(r#"weirgate_requests_total{rule="exports",outcome="skipped"}"#), 3);
    serve.process.wait_for_output(r#"rules="exports""#);
    assert_eq!(serve.process.output().matches("a proxy cannot settle").count(), 1);
}

/// The fenced blocks of a page, in one language.
fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn the_recipe_for_unblocking_works() {
    let page = include_str!("../../docs/recipes/unblocking-on-the-server.md");
    alone_and_in_a_fleet(blocks(page, "toml").next().unwrap(), |one, _| {
        let login = json!({"ip": "203.0.113.7", "user": "alice", "path": "/login"});
        let permits = (0..7).filter_map(|_| one.call("check", &login).get("permit").cloned());
        assert_eq!(permits.map(|permit| one.call("settle", &json!({"permit": permit, "status": 401}))).count(), 5);

        let commands = blocks(page, "sh").filter(|block| block.starts_with("curl"));
        let answers = Vec::from_iter(commands.map(|command| serde_json::from_str::<Value>(&one.run(command)).unwrap()));
        assert_eq!(answers[0]["users"], json!([{"client": "alice", "rule": "login", "denied": 2}]));
        assert_eq!((&answers[1]["reason"], &answers[2]), (&json!("locked_out"), &json!({})));
        assert_eq!(one.call("check", &login)["allowed"], true);
    });
}

#[test]
fn the_recipe_for_an_attack_works() {
    let page = include_str!("../../docs/recipes/attack.md");
    alone_and_in_a_fleet(blocks(page, "toml").next().unwrap(), |one, other| {
        let mut commands = blocks(page, "sh").flat_map(str::lines);
        let mut next = || one.run(commands.next().unwrap());
        let parsed = |text: &str| serde_json::from_str::<Value>(text).unwrap();
        let bot = |host: usize| json!({"ip": format!("203.0.113.{host}"), "user": "mallory"}).to_string();
        let post = |body: String| {
            format!("POST /v1/check HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        };
        let flood = String::from_iter((0..120).map(|request| post(bot(1 + request % 60))));
        let mut answers = String::new();
        let mut stream =
            crate::send(one.serve.port, &(flood + "GET /healthz HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"));
        std::io::Read::read_to_string(&mut stream, &mut answers).unwrap();
        assert_eq!(answers.matches("200 OK").count(), 121);

        let (top, shown) = (parsed(&next()), parsed(blocks(page, "json").next().unwrap()));
        assert_eq!(top["addresses"].as_array().unwrap().len(), 60);
        for list in ["addresses", "networks", "users"] {
            assert_eq!(top[list][0], shown[list][0]);
        }

        assert_eq!(parsed(&next()), json!({"ip": "203.0.113.0/24", "ends_in": 3600.0}));
        assert_eq!(parsed(&next()), json!({"user": "mallory", "ends_in": 86400.0}));
        assert_eq!(one.serve.check("203.0.113.200").status, 403);
        let stranger = json!({"ip": "192.0.2.1", "user": "mallory"});
        eventually("the ban arrives", || other.call("peek", &stranger)["reason"] == "blocked");
        assert_eq!(Curl::new(one.admin, "/v1/top").send().json()["networks"][0]["denied"], 1);
        eventually("the ban is logged", || one.serve.process.output().contains("banned 203.0.113.0/24 for 3600s"));

        let bans = parsed(&next())["bans"].clone();
        assert_eq!((&bans[0]["ip"], &bans[1]["user"]), (&json!("203.0.113.0/24"), &json!("mallory")));
        assert_about(&bans[0]["ends_in"], 3600.0);
        assert_eq!(next(), "weirgate_requests_total{rule=\"\",outcome=\"blocked\"} 1\nweirgate_bans 2\n");

        assert_eq!(parsed(&next()), json!({"lifted": true}));
        eventually("the ban is lifted", || other.serve.check("203.0.113.200").status == 200);
    });
}

#[test]
fn bans_are_guarded_and_their_mistakes_are_named() {
    let node = Node::start(&rule("user", "9/hour", ""), &[]);
    for (verb, body, cause) in [
        ("ban", json!({"ip": "0.0.0.0/0", "for": "1h"}), "wider than a /8"),
        ("ban", json!({"ip": "192.0.2.1"}), "`for`"),
        ("ban", json!({"ip": "192.0.2.1", "for": -1}), "`for`"),
        ("ban", json!({"ip": "192.0.2.1", "for": "soon"}), "soon"),
        ("ban", json!({"ip": "192.0.2.1", "user": "a", "for": "1h"}), "either"),
        ("unban", json!({"ip": "192.0.2.1", "for": "1h"}), "only in /v1/ban"),
    ] {
        let reply = node.send(verb, &body);
        assert!(reply.status == 400 && reply.body.contains(cause), "{body}: {reply:?}");
    }
    let body = r#"{"user": "a", "for": "1h"}"#;
    for route in ["/v1/ban", "/v1/unban", "/v1/bans", "/v1/top"] {
        let ask = |port| match route.ends_with("ban") {
            true => Curl::new(port, route).post(body),
            false => Curl::new(port, route),
        };
        assert_eq!(ask(node.serve.port).send().status, 404);
        assert_eq!(ask(node.admin).header("Origin: https://example.com").send().status, 403);
        assert_eq!(ask(node.admin).send().status, if route.ends_with("ban") { 415 } else { 200 });
    }
    assert_eq!(node.call("ban", &json!({"ip": "192.0.2.1", "for": 1.5})), json!({"ip": "192.0.2.1", "ends_in": 1.5}));
    node.call("ban", &json!({"user": 7, "for": "1h"}));
    assert_eq!(node.call("check", &json!({"user": "7"}))["reason"], "blocked");
    assert_eq!(node.call("check", &json!({"user": "a"}))["allowed"], true, "a ban does not make `ip` required");
}

#[test]
fn the_manuals_way_to_check_in_the_proxy_and_the_application_charges_each_rule_once() {
    let page = include_str!("../../docs/kubernetes.md");
    let node = Node::start(blocks(page, "toml").next().unwrap(), &[]);
    assert_eq!(node.serve.check("203.0.113.7").header("x-ratelimit-remaining"), Some("599"));
    let answer = node.call("check", &serde_json::from_str(blocks(page, "json").next().unwrap()).unwrap());
    let rules = answer["rules"].as_array().unwrap().iter().map(|rule| [&rule["name"], &rule["remaining"]]);
    assert_eq!(json!(Vec::from_iter(rules)), json!([["per-user", 99], ["exports", 4]]));
}
