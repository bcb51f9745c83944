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
