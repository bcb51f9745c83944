//! `weirgate suggest`, against `weirgate replay` at the suggested limit and just below it.

use serde_json::{Value, json};

use crate::{Folder, Run, assert_fields, assert_has, case, log, log_line, weirgate};

fn suggest(folder: &Folder, args: &[&str]) -> Run {
    weirgate(&folder.0).args(["suggest", "in"]).args(args).output().unwrap().into()
}

fn advice(folder: &Folder, args: &[&str]) -> Value {
    suggest(folder, &[args, &["--json"]].concat()).json().remove(0)
}

/// An hour of 300 clients, each with a few visits of its own length and pace.
fn crowd(seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut lines = String::new();
    for client in (0..300).chain(0..100) {
        let (start, length, pace) = (random.u64(..3000), 2 + (random.u64(..80) >> random.u32(..6)), random.u64(2..120));
        for _ in 0..length {
            let request = if random.u8(..4) == 0 { "POST /login" } else { "GET /" };
            let line =
                log_line(&format!("10.0.{}.{}", client / 256, client % 256), start + random.u64(..pace), request);
            lines += &if random.bool() { line.replace(" 200 ", " 401 ") } else { line };
        }
    }
    lines
}

fn count(limit: &Value) -> u64 {
    limit.as_str().unwrap().split('/').next().unwrap().parse().unwrap()
}

#[test]
fn the_limit_is_the_lowest_within_the_share_and_its_figures_are_replays() {
    for (seed, share, allowance) in [(1, "1%", 3), (2, "0", 0), (3, "0.4%", 1), (4, "25%", 75)] {
        let folder = Folder::of(crowd(seed));
        let advice = advice(&folder, &["--max-clients", share]);
        let replay = |count: u64| folder.totals(&["in", "--limit", &format!("{count}/min")]);
        let totals = replay(count(&advice["limit"]));
        for field in ["limit", "requests", "denied", "keys", "keys_denied", "most_denied", "peak_keys_in_debt"] {
            assert_eq!(advice[field], totals[field], "{field} at {share}");
        }
        assert!(totals["keys_denied"].as_u64().unwrap() <= allowance);
        assert!(replay(count(&advice["limit"]) - 1)["keys_denied"].as_u64().unwrap() > allowance, "at {share}");
    }
}

#[test]
fn each_row_of_the_table_is_a_replay_and_names_whom_it_adds() {
    let folder = Folder::of(crowd(5));
    let denied_at = |limit: &Value| {
        let decisions = folder.decisions(&["in", "--limit", limit.as_str().unwrap()]);
        Vec::from_iter(decisions.into_iter().filter(|d| d["allowed"] == false).map(|d| d["key"].clone()))
    };
    let (advice, mut above) = (advice(&folder, &[]), Vec::new());
    assert_eq!(advice["table"].as_array().unwrap().len(), 7);
    for row in advice["table"].as_array().unwrap() {
        let denied = denied_at(&row["limit"]);
        assert_eq!(row["denied"], denied.len());
        let named = row["newly_denied"].as_array().unwrap();
        assert!(named.iter().all(|client| denied.contains(&client["key"]) && !above.contains(&client["key"])));
        assert_eq!(named.is_empty(), denied.iter().all(|client| above.contains(client)));
        above = denied;
    }
}

#[test]
fn the_policy_runs_in_shadow_and_its_two_limits_together_keep_the_share() {
    let folder = Folder::of(crowd(6));
    let advice = advice(&folder, &["--max-clients", "5%"]);
    let policy = advice["policy"].as_str().unwrap();
    assert!(suggest(&folder, &["--max-clients", "5%"]).text().ends_with(policy));
    assert!(!policy.contains("max_keys"), "a fixed size would stop the table from growing: {policy}");

    let burst = count(&advice["short_burst"]["limit"]);
    let enforced = policy.replace("shadow = true", "");
    let tighter = enforced.replace(&format!("\"{burst}/10s"), &format!("\"{}/10s", burst - 1));
    let folder = folder.with("shadow", policy).with("enforced", enforced).with("tighter", tighter);
    let shadow = folder.totals(&["in", "--policy", "shadow"]);
    assert_eq!(shadow["denied"], 0);
    assert_eq!(shadow["rules"][0]["shadow_denied"], advice["denied"]);
    assert_eq!(shadow["rules"][1]["shadow_denied"], advice["short_burst"]["denied"]);
    let denied = |policy| folder.totals(&["in", "--policy", policy])["keys_denied"].as_u64().unwrap();
    assert!(denied("enforced") <= 15 && denied("tighter") > 15);
}

#[test]
fn each_rule_gets_its_lowest_limit_and_keeps_the_rest_of_its_text() {
    let policy = r#"
        [exempt]
        networks = ["10.0.0.0/28"]

        [[rule]]
        name = "all"
        by = ["ip"]
        limit = "100/min burst 50"   # by guess
        cost = 2

        [[rule]]
        name = "login"
        by = ["ip"]
        paths = ["/login"]
        algorithm = "sliding-log"
        limit = "5/15min"
        count_status = [401]
        shadow = false

        [[rule]]
        name = "monthly"
        by = []
        limit = "5/month"
        max_keys = 1

        [[rule]]
        name = "keyed"
        by = ["header:x-api-key"]
        limit = "5/s"
    "#;
    let folder = Folder::of(crowd(7)).with("p", policy);
    let advice = advice(&folder, &["--policy", "p", "--max-clients", "3%"]);
    let revised = advice["policy"].as_str().unwrap();
    assert_has(revised, "\"   # by guess");
    assert_fields(&advice["rules"][3], json!({"name": "keyed", "limit": null, "current_limit": "5/s"}));

    let folder = folder.with("revised", revised);
    let totals = folder.totals(&["in", "--policy", "revised"]);
    for place in 0..3 {
        let (rule, replayed) = (&advice["rules"][place], &totals["rules"][place]);
        assert_fields(replayed, json!({"limit": rule["limit"], "shadow": true, "shadow_denied": rule["denied"]}));
        assert_eq!(replayed["keys_shadow_denied"], rule["keys_denied"]);
        assert!(rule["keys_denied"].as_u64().unwrap() * 100 <= rule["keys"].as_u64().unwrap() * 3);
    }
    assert_eq!(advice["rules"][2]["limit"], format!("{}/month", advice["rules"][2]["requests"]));
    let login = &advice["rules"][1];
    let lower =
        revised.replace(&format!("{}/15min", count(&login["limit"])), &format!("{}/15min", count(&login["limit"]) - 1));
    let denied = &folder.with("lower", lower).totals(&["in", "--policy", "lower"])["rules"][1]["keys_shadow_denied"];
    assert!(denied.as_u64().unwrap() * 100 > login["keys"].as_u64().unwrap() * 3);
}

#[test]
fn a_policy_of_inline_tables_is_revised_too() {
    let policy = "rule = [{ name = 'r', by = ['ip'], limit = '9/s', max_keys = 2 }]";
    let advice = advice(&Folder::of(log(&[("192.0.2.1", 0); 3])).with("p", policy), &["--policy", "p"]);
    assert_eq!(
        advice["policy"],
        "rule = [{ name = 'r', by = ['ip'], shadow = true, limit = \"3/s\", max_keys = 10000 }]\n"
    );
}

#[test]
fn a_log_that_cannot_tell_is_said_to_be_too_short_or_too_coarse() {
    let run = suggest(&Folder::of(case("caddy.json")), &[]);
    assert_has(run.text(), "the log is too short to tell: it covers 1 s");
    assert_has(run.text(), "the log is too small to tell: 1% of 2 clients is less than one");
    let minutes: Vec<_> = (0..50).map(|minute| ("192.0.2.1", minute * 60)).collect();
    assert_has(suggest(&Folder::of(log(&minutes)), &[]).text(), "too coarse to tell: its times are in steps of 1 min");
    assert_eq!(advice(&Folder::of(crowd(1)), &[])["notes"], json!([]));
}

#[test]
fn costs_count_and_requests_without_an_address_do_not() {
    let trace = "{\"time\": 0, \"user\": \"a\", \"cost\": 70000}\n{\"time\": 30, \"user\": \"a\", \"cost\": 80000}";
    let costly = advice(&Folder::of(trace), &[]);
    assert_eq!(costly["limit"], "100000/min");
    assert_has(costly["policy"].as_str().unwrap(), "by = [\"user\"]");
    assert_fields(&advice(&Folder::of(case("xff-dash.log")), &[]), json!({"limit": "1/min", "requests": 3, "keys": 1}));
}

#[test]
fn what_has_no_answer_is_refused() {
    let folder = Folder::of("{\"time\": 0, \"cost\": 18446744073709551615}");
    suggest(&folder, &[]).assert_fails(1, "even the highest limit denies too many clients");
    for share in ["0.5", "101%", "NaN%", "1,5%"] {
        suggest(&folder, &["--max-clients", share]).assert_fails(2, "expected a percentage");
    }
}
