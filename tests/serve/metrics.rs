//! Metrics, alert rules, and the list of who is denied most.

use std::process::Command;

use serde_json::json;

use crate::support::process::Process;
use crate::support::serve::Serve;
use crate::{outcome, rule};

#[test]
fn every_outcome_is_counted_by_rule_and_no_client_text_is_a_label() {
    let rest = "[[rule]]\nname = 'trial'\nby = []\nlimit = '1/day'\nshadow = true\n\
                [exempt]\nnetworks = ['192.168.0.0/16']";
    let serve = Serve::start(&rule("ip", "2/day", rest));
    let series = || {
        let text = serve.curl("/metrics").send().body;
        text.lines().map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect::<std::collections::BTreeSet<_>>()
    };
    let before = series();

    for client in ["192.0.2.1", "192.0.2.1", "192.0.2.1", "192.0.2.2", "192.168.0.1", "x\"y"] {
        serve.check(client);
    }
    let counts = ["allowed", "denied", "degraded", "exempt"].map(|name| serve.metric(&outcome(name)));
    assert_eq!(counts, [3, 1, 0, 1]);
    assert_eq!(serve.metric(r#"weirgate_requests_total{rule="trial",outcome="shadow_denied"}"#), 2);
    assert_eq!(serve.metric(r#"weirgate_keys_in_debt{rule="r"}"#), 2);
    assert_eq!(serve.metric(r#"weirgate_max_keys{rule="r"}"#), 100_000);
    assert_eq!(series(), before);
}

#[test]
fn a_full_table_shows() {
    for (when_full, series) in [("evict", "evictions"), ("deny", "table_full")] {
        let serve = Serve::start(&rule("ip", "1/day", &format!("max_keys = 4\nwhen_full = '{when_full}'")));
        let series = format!(r#"weirgate_{series}_total{{rule="r"}}"#);
        assert_eq!(serve.metric(&series), 0);
        let mut stream = crate::send(serve.port, "");
        for client in 0..1000 {
            let request = format!("GET /check/nginx HTTP/1.1\r\nX-Forwarded-For: 2001:db8:{client}::\r\n\r\n");
            std::io::Write::write_all(&mut stream, request.as_bytes()).unwrap();
            crate::read_head(&mut stream);
        }
        assert!(serve.metric(&series) > 500);
    }
}

#[test]
fn the_most_denied_are_listed_by_address_and_by_user() {
    let serve = Serve::start(&rule("ip", "1/day", ""));
    let hostile = format!("\"\u{1b}[2J{}", "x".repeat(500));
    for (ip, user, times) in [("2001:db8::7", "mallory", 4), ("192.0.2.1", &hostile, 2), ("192.0.2.2", "", 1)] {
        for _ in 0..times {
            serve.curl("/v1/check").post(&json!({"ip": ip, "user": user}).to_string()).send();
        }
    }
    let report = serve.curl("/v1/denied").send().json();
    let row = |client: &str, denied: u64| json!({"client": client, "rule": "r", "denied": denied});
    assert_eq!(report["addresses"], json!([row("2001:db8::/64", 3), row("192.0.2.1", 1)]));
    assert_eq!(report["users"], json!([row("mallory", 3), row(&hostile[..128], 1)]));
}

#[test]
fn the_alert_rules_pass_their_tests_under_promtool() {
    let mut promtool = Process::spawn(
        Command::new("promtool")
            .args(["test", "rules", "alerts.test.yml"])
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy")),
    );
    assert!(promtool.wait_for_exit().success());
}

#[test]
fn the_alert_rules_use_only_series_that_the_server_has() {
    let down = format!("redis://127.0.0.1:{}", crate::support::free_port());
    let serve = Serve::start_with(&rule("ip", "1/day", ""), &["--redis", &down]);
    let text = serve.curl("/metrics").send().body;
    let words = include_str!("../../deploy/alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("weirgate_")).collect();
    assert!(names.len() >= 7);
    for name in names {
        assert!(text.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
    }
}

#[test]
fn metrics_come_in_the_format_that_is_asked_for_and_promtool_finds_no_fault() {
    let down = format!("redis://127.0.0.1:{}", crate::support::free_port());
    let serve = Serve::start_with(&rule("ip", "1/day", ""), &["--redis", &down]);
    serve.check("192.0.2.1");
    for (accept, open_metrics) in [
        ("", false),
        ("*/*", false),
        ("text/plain;version=0.0.4", false),
        ("application/openmetrics-text;q=0", false),
        ("application/openmetrics-text; q=0.2, text/plain", false),
        ("Application/OpenMetrics-Text", true),
        ("application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2", true),
    ] {
        let reply = serve.curl("/metrics").header(&format!("Accept:{accept}")).send();
        let expected = if open_metrics { "application/openmetrics-text;" } else { "text/plain; version=0.0.4" };
        assert!(reply.header("content-type").unwrap().starts_with(expected), "{accept}");
        assert_eq!(reply.body.ends_with("# EOF\n"), open_metrics, "{accept}");
    }

    let scrape = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&scrape, serve.curl("/metrics").send().body).unwrap();
    let mut promtool = Command::new("promtool");
    let lint = promtool.args(["check", "metrics"]).stdin(scrape.reopen().unwrap()).output().unwrap();
    assert!(lint.status.success() && lint.stderr.is_empty(), "{lint:?}");
}

#[test]
fn the_time_of_each_decision_is_in_the_histogram() {
    let bucket = |bound: &str| format!(r#"weirgate_decision_duration_seconds_bucket{{le="{bound}"}}"#);
    let serve = Serve::start(&rule("ip", "1/day", ""));
    serve.check("192.0.2.1");
    serve.curl("/v1/check").post(r#"{"ip": "192.0.2.1"}"#).send();
    serve.check("nobody");
    assert_eq!([serve.metric("weirgate_decision_duration_seconds_count"), serve.metric(&bucket("+Inf"))], [2, 2]);
}

#[test]
fn the_fill_ratio_is_that_of_the_fullest_plan_and_ignores_a_rule_with_one_key() {
    let rest = "max_keys = 4\nplans = { pro = '9/day' }\n[[rule]]\nname = 'all'\nby = []\nlimit = '99/day'";
    let serve = Serve::start(&rule("user", "1/day", rest));
    (0..4).for_each(|user| drop(serve.curl("/v1/check").post(&json!({"user": user}).to_string()).send()));
    let text = serve.curl("/metrics").send().body;
    for line in [r#"weirgate_table_fill_ratio{rule="r"} 1.0"#, r#"weirgate_table_fill_ratio{rule="all"} 0.0"#] {
        assert!(text.lines().any(|other| other == line), "{text}");
    }
}
