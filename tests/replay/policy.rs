//! `--policy`: what reaches the rules, and the report by rule.

use serde_json::{Value, json};

use crate::{Folder, assert_fields, assert_has, log, log_line, verdicts};

const ARGS: [&str; 3] = ["in", "--policy", "policy.toml"];

fn folder(policy: &str, input: impl AsRef<[u8]>) -> Folder {
    Folder::of(input).with("policy.toml", policy)
}

fn trace(requests: impl IntoIterator<Item = Value>) -> String {
    requests.into_iter().map(|request| format!("{request}\n")).collect()
}

#[test]
fn rules_are_charged_together_and_reported_apart() {
    let policy = r#"rule = [
        { name = "all", by = [], limit = "10/min" },
        { name = "per-user", by = ["user"], limit = "5/min" },
        { name = "trial", by = ["user"], limit = "2/min", shadow = true },
    ]"#;
    let users = [&["u1"; 8][..], &["u2"; 5], &["u3"]].concat();
    let folder = folder(policy, trace(users.iter().map(|user| json!({"time": 0, "user": user}))));

    let decisions = folder.decisions(&ARGS);
    assert_eq!(verdicts(&decisions), "AAAAADDDAAAAAD");
    assert_fields(&decisions[2], json!({"shadow_denied": true, "key": "u1"}));
    assert_fields(&decisions[5], json!({"rule": "per-user", "retry_after": 12.0}));
    assert_fields(&decisions[13], json!({"rule": "all", "retry_after": 6.0}));

    let totals = folder.totals(&ARGS);
    assert_fields(&totals, json!({"allowed": 10, "denied": 4, "keys": 3, "keys_denied": 2}));
    let rules = &totals["rules"];
    assert_fields(&rules[0], json!({"name": "all", "allowed": 10, "denied": 1}));
    assert_fields(&rules[1], json!({"allowed": 10, "denied": 3, "peak_keys_in_debt": 2}));
    assert_fields(&rules[2], json!({"shadow": true, "denied": 0}));
    assert_has(folder.replay(&ARGS).text(), "per-user  5/min        10       3");
}

#[test]
fn a_trace_gives_plans_and_costs() {
    let policy = r#"rule = [{ name = "r", by = ["user"], limit = "2/min", plans = { pro = "6/min" } }]"#;
    let requests = [("a", "free"), ("a", "free"), ("b", "pro"), ("b", "pro"), ("b", "pro"), ("b", "pro")];
    let requests = requests.map(|(user, plan)| json!({"time": 0, "user": user, "plan": plan, "cost": 2}));
    assert_eq!(verdicts(&folder(policy, trace(requests)).decisions(&ARGS)), "ADAAAD");
}

#[test]
fn a_log_gives_methods_and_paths_in_any_spelling() {
    let policy = r#"rule = [
        { name = "r", by = ["ip"], methods = ["POST"], paths = ["/login", "/é"], limit = "1/min" },
    ]"#;
    let requests = [
        "POST /login",
        "GET /login",
        "POST /other",
        "POST //login",
        "POST /%6cogin",
        "POST /login?x=1",
        r"POST /\xC3\xA9",
        r#"POST /\"/../login"#,
        "POST http://shop.example/login",
    ];
    let log = requests.map(|request| log_line("192.0.2.1", 0, request)).concat();
    assert_eq!(verdicts(&folder(policy, log).decisions(&ARGS)), "AAADDDDDD");
}

#[test]
fn a_log_gives_the_authenticated_user() {
    let policy = r#"rule = [{ name = "r", by = ["user"], limit = "1/min" }]"#;
    let line = |user: &str| log(&[("192.0.2.1", 0)]).replace("- -", &format!("- {user}"));
    let log = ["ann", "bob", "ann", "-", "-", "\"\"", "\"\""].map(line).concat();
    assert_eq!(verdicts(&folder(policy, log).decisions(&ARGS)), "AADAAAA");
}

#[test]
fn exempt_requests_count_as_allowed_and_match_on_the_whole_address() {
    let policy = r#"
        client = { ipv6_prefix = 48 }
        exempt = { networks = ["2001:db8:1:1::5/128"], paths = ["/healthz"] }
        rule = [{ name = "r", by = ["ip"], limit = "1/min" }]"#;
    let clients = ["2001:db8:1:1::1", "2001:db8:1:2::1", "2001:db8:1:1::5"];
    let log = log(&clients.map(|c| (c, 0))) + &log_line(clients[0], 0, "GET /healthz?full=1");
    let folder = folder(policy, log);
    let decisions = folder.decisions(&ARGS);
    assert_eq!(verdicts(&decisions), "ADAA");
    let expected = json!({"exempt": true, "rule": null, "remaining": null, "key": "2001:db8:1::/48"});
    assert_fields(&decisions[2], expected);
    assert_fields(&folder.totals(&ARGS), json!({"allowed": 3, "exempt": 2, "keys": 1}));
}

#[test]
fn evictions_are_reported() {
    let policy = r#"rule = [{ name = "r", by = ["user"], limit = "1/day", max_keys = 16 }]"#;
    let folder = folder(policy, trace((0..5000).map(|user| json!({"time": 0, "user": user}))));
    let run = folder.replay(&[&ARGS[..], &["--json"]].concat());
    let totals = &run.json()[0];
    let kept = totals["rules"][0]["peak_keys_in_debt"].as_u64().unwrap();
    assert!(kept < 5000);
    assert_eq!(totals["rules"][0]["peak_keys"], 5000);
    assert_eq!(totals["evictions"], 5000 - kept);
    assert_has(&run.stderr, "max_keys");
}

#[test]
fn a_rule_that_the_input_cannot_feed_is_pointed_out() {
    let policy = r#"rule = [{ name = "r", by = ["ip"], limit = "1/min" }]"#;
    let run = folder(policy, r#"{"time": 0, "key": "a"}"#).replay(&ARGS);
    assert_has(run.text(), "1 rule decided nothing");
}

#[test]
fn a_bad_policy_fails_before_the_log_is_opened() {
    let folder = Folder::new().with("policy.toml", "[[rule]]\nnmae = \"r\"\n");
    folder.replay(&ARGS).assert_fails(1, "nmae");
}

#[cfg(target_os = "linux")]
#[test]
fn a_policy_beyond_the_memory_fails_before_the_log_is_opened() {
    let policy = r#"rule = [{ name = "r", by = ["ip"], limit = "1/min", max_keys = 1_000_000_000_000 }]"#;
    Folder::new().with("policy.toml", policy).replay(&ARGS).assert_fails(1, "lower max_keys");
}

#[test]
fn of_a_thousand_rules_the_report_lists_those_that_deny_most() {
    let rule = |i| format!("[[rule]]\nname = 'r{i}'\nby = []\nlimit = '1/min'\npaths = ['/{i}']\n");
    let trace = [7, 7, 900, 900, 900, 500].map(|i| format!("{{\"time\": 0, \"path\": \"/{i}\"}}\n"));
    let folder = folder(&(0..1000).map(rule).collect::<String>(), trace.concat());
    let run = folder.replay(&ARGS);
    let rows = run.text().lines().filter(|line| line.starts_with("  r"));
    let names: Vec<_> = rows.filter_map(|row| row.split_whitespace().next()).collect();
    assert_eq!((&names[..4], names.len()), (&["r900", "r7", "r500", "r0"][..], 25));
    assert_has(run.text(), "and 975 rules with no more denials");
    assert_eq!(folder.totals(&ARGS)["rules"].as_array().unwrap().len(), 1000);
}

#[test]
fn peak_keys_are_exact_under_many_rules_and_large_tables() {
    let rule =
        |i| format!("[[rule]]\nname = 'r{i}'\nby = ['user']\nlimit = '1/s'\npaths = ['/{i}']\nmax_keys = 20_000\n");
    let spike = (0..5001).map(|user| json!({"time": 100, "user": user, "path": "/7"}));
    let calm = (0..3000).map(|second| json!({"time": 200 + second, "user": "a", "path": "/7"}));
    let totals = folder(&(0..50).map(rule).collect::<String>(), trace(spike.chain(calm))).totals(&ARGS);
    assert_fields(&totals["rules"][7], json!({"peak_keys": 5001, "peak_keys_in_debt": 5001}));
    assert_eq!(totals["rules"][8]["peak_keys"], 0);
}

#[test]
fn the_status_counts_failed_logins_and_a_lockout_follows() {
    let policy = r#"rule = [
        { name = "r", by = ["ip"], limit = "2/min", count_status = [401], reset_status = [200], lockout = "10min" },
    ]"#;
    let line = |(second, status)| log_line("192.0.2.1", second, "POST /login").replace(" 200 ", &format!(" {status} "));
    let requests = [(0, 401), (0, 500), (0, 500), (0, 200), (1, 401), (1, 401), (1, 200), (300, 200), (602, 200)];
    let folder = folder(policy, requests.map(line).concat());
    let decisions = folder.decisions(&ARGS);
    assert_eq!(verdicts(&decisions), "AAAAAADDA");
    assert_fields(&decisions[7], json!({"reason": "locked_out", "retry_after": 301.0}));
    assert_fields(&folder.totals(&ARGS), json!({"denied": 2, "locked_out": 2}));
}

#[test]
fn a_refunded_key_is_not_in_debt() {
    let policy =
        r#"rule = [{ name = "r", by = ["user"], limit = "2/min", count_status = [401], reset_status = [200] }]"#;
    let requests = [("a", 401), ("a", 200), ("b", 404), ("c", 401), ("d", 401), ("e", 404)];
    let input = trace(requests.map(|(user, status)| json!({"time": 0, "user": user, "status": status})));
    assert_eq!(folder(policy, input).totals(&ARGS)["rules"][0]["peak_keys"], 2);
}

#[test]
fn blocks_months_overrides_and_prefixes_apply() {
    let policy = r#"
        client.ipv4_prefix = 24
        deny.networks = ["203.0.113.0/24"]
        rule = [{ name = "r", by = ["user"], limit = "1/month", overrides = { acme = "2/month" } }]"#;
    let request = |time, user, ip| json!({"time": time, "user": user, "ip": ip});
    let (end, start) = ("2028-02-29T23:59:59Z", "2028-03-01T00:00:00Z");
    let requests = [(end, "a"), (end, "a"), (end, "acme"), (end, "acme"), (end, "acme"), (start, "a")];
    let requests = requests.map(|(time, user)| request(time, user, "192.0.2.1"));
    let folder = folder(policy, trace(requests) + &trace([request(start, "b", "203.0.113.9")]));
    let decisions = folder.decisions(&ARGS);
    assert_eq!(verdicts(&decisions), "ADAADAD");
    assert_fields(&decisions[6], json!({"reason": "blocked", "key": "203.0.113.0/24"}));
    let run = folder.replay(&ARGS);
    assert_has(run.text(), "    blocked ");
    assert!(!run.text().contains("cost more than"));
}

#[test]
fn what_a_log_cannot_tell_is_named() {
    let policy = r#"rule = [
        { name = "keyed", by = ["header:x-api-key"], limit = "1/min" },
        { name = "tokens", by = ["ip"], limit = "1/min", unit = "tokens" },
        { name = "exports", by = ["ip"], concurrent = 1 },
        { name = "login", by = ["ip"], limit = "5/min", count_status = [401] },
        { name = "tiers", by = ["ip"], limit = "5/min", plans = { pro = "9/min" } },
    ]"#;
    let run = folder(policy, trace(vec![json!({"time": 0, "ip": "192.0.2.1"}); 2]))
        .replay(&[&ARGS[..], &["--json"]].concat());
    assert_eq!(run.json()[0]["denied"], 0);
    for note in [
        "cannot apply the rule \"keyed\"",
        "cannot apply the `unit` of the rule \"tokens\"",
        "cannot apply `concurrent` in the rule \"exports\"",
        "in the rule \"login\" to the 2 requests without a status",
        "`plans` or `weights` of the rule \"tiers\"",
    ] {
        assert_has(&run.stderr, note);
    }
}

#[test]
fn the_report_shows_whom_each_shadow_rule_would_deny() {
    let policy = r#"rule = [
        { name = "strict", by = ["user"], limit = "1/min", shadow = true },
        { name = "mild", by = ["user"], limit = "3/min", shadow = true },
    ]"#;
    let folder = folder(policy, trace(["a", "a", "b", "b", "b", "b"].map(|user| json!({"time": 0, "user": user}))));
    let expected = "
  Shadow rule  Would deny  Requests  Denied
  strict       b                  4       3  75.0%
               a                  2       1  50.0%
  mild         b                  4       1  25.0%
";
    assert_has(folder.replay(&ARGS).text(), expected);
    let mild = json!({"keys_shadow_denied": 1, "most_shadow_denied": [{"key": "b", "requests": 4, "denied": 1}]});
    assert_fields(&folder.totals(&ARGS)["rules"][1], mild);
    assert_eq!(folder.decisions(&ARGS)[5]["shadow_rules"], json!(["strict", "mild"]));
}

#[test]
fn a_sliding_logs_merges_are_reported() {
    let policy = r#"rule = [{ name = "r", by = [], algorithm = "sliding-log", limit = "99/min", log_budget_mib = 0 }]"#;
    let folder = folder(policy, trace((0..20).map(|second| json!({"time": second}))));
    let totals = folder.totals(&ARGS);
    assert_eq!([&totals["log_merges"], &totals["rules"][0]["log_merges"]], [16, 16]);
    assert_has(folder.replay(&ARGS).text(), "the sliding log of the rule \"r\" ran out of its budget and merged 16");
}

#[test]
fn a_fair_rule_shows_who_would_have_been_cut() {
    let requests =
        (0..2_000).map(|i| json!({"time": f64::from(i) / 200.0, "user": if i % 100 == 99 { "calm" } else { "loud" }}));
    let input = trace(requests);
    let policy = |rest| format!("[[rule]]\nname = 'all'\nby = []\nlimit = '50/s'\nfair_by = ['user']\n{rest}");

    let enforced = folder(&policy(""), &input);
    let totals = enforced.totals(&ARGS);
    assert_fields(&totals, json!({"keys_denied": 1, "over_share": totals["denied"]}));
    assert_fields(&totals["most_denied"][0], json!({"key": "loud"}));
    assert_fields(&enforced.decisions(&ARGS)[60], json!({"reason": "over_share"}));
    assert_has(enforced.replay(&ARGS).text(), "over share");

    let shadow = folder(&policy("shadow = true"), &input).totals(&ARGS);
    assert_eq!(shadow["rules"][0]["most_shadow_denied"], totals["most_denied"]);
}
