//! Verdicts, against the definitions of the algorithms worked out in whole numbers.

use std::collections::{HashMap, HashSet};

use serde_json::json;

use crate::{Folder, NINE, assert_fields, log, log_line, verdicts};

/// Whether a request at `now` is admitted, given the seconds at which earlier ones were.
type Model = fn(admitted: &[u64], now: u64) -> bool;

fn in_window(admitted: &[u64], window: u64) -> u64 {
    admitted.iter().filter(|&&time| time / 10 == window).count() as u64
}

/// No stretch of time holds more than `capacity` and one for each `interval` of its length.
fn bucket(admitted: &[u64], now: u64, capacity: u64, interval: u64) -> bool {
    let mut stretches = (2..).zip(admitted.iter().rev());
    stretches.all(|(count, start)| count * interval <= capacity * interval + now - start)
}

const MODELS: [(&str, &str, Model); 5] = [
    ("token-bucket", "10/min burst 5", |admitted, now| bucket(admitted, now, 5, 6)),
    ("leaky-bucket", "1/2s queue 4", |admitted, now| {
        let free = admitted.iter().fold(0, |free: u64, &time| free.max(time) + 2);
        free <= now + 4 * 2
    }),
    ("fixed-window", "3/10s", |admitted, now| in_window(admitted, now / 10) < 3),
    ("sliding-window", "3/10s", |admitted, now| {
        let previous = in_window(admitted, now / 10 - 1) * (10 - now % 10);
        previous + (in_window(admitted, now / 10) + 1) * 10 <= 3 * 10
    }),
    ("sliding-log", "3/10s", |admitted, now| admitted.iter().filter(|&&time| time + 10 > now).count() < 3),
];

/// Clients and seconds, in no order. The first request falls in the middle of a window.
fn crowd() -> Vec<(u32, u64)> {
    let mut random = fastrand::Rng::with_seed(7);
    let request = |_| (random.u32(..200) >> random.u32(..8), random.u64(3..600));
    (0..3000).map(request).collect()
}

fn crowd_folder() -> Folder {
    let line = |(client, second)| log_line(&format!("192.0.2.{client}"), second, "GET /");
    Folder::of(crowd().into_iter().map(line).collect::<String>())
}

#[test]
fn every_algorithm_decides_a_shuffled_log_as_defined() {
    let mut requests: Vec<_> = (1..).zip(crowd()).collect();
    requests.sort_by_key(|(_, (_, second))| *second);
    let folder = crowd_folder();

    for (algorithm, limit, admits) in MODELS {
        let args = ["in", "--limit", limit, "--algorithm", algorithm];
        let decisions = folder.decisions(&args);
        assert_eq!(decisions.len(), requests.len());
        let (mut admitted, mut denied) = (HashMap::<u32, Vec<u64>>::new(), Vec::new());
        for (&(line, (client, second)), decision) in requests.iter().zip(&decisions) {
            let earlier = admitted.entry(client).or_default();
            let allowed = admits(earlier, NINE + second);
            assert_fields(decision, json!({"line": line, "allowed": allowed}));
            if allowed { earlier.push(NINE + second) } else { denied.push(client) }
        }
        assert!((100..2900).contains(&denied.len()), "{algorithm} is not exercised");
        let expected = json!({
            "requests": 3000, "allowed": 3000 - denied.len(), "denied": denied.len(), "skipped": 0,
            "keys": admitted.len(), "keys_denied": HashSet::<&u32>::from_iter(&denied).len(),
            "evictions": 0,
        });
        assert_fields(&folder.totals(&args), expected);
    }
}

#[test]
fn the_peak_of_keys_in_debt_is_exact() {
    let mut requests = crowd();
    requests.sort_by_key(|(_, second)| *second);
    let (mut full_at, mut peak) = (HashMap::new(), 0);
    for (client, now) in requests {
        let full = full_at.entry(client).or_insert(0);
        let next = now.max(*full) + 6;
        if next <= now + 5 * 6 {
            *full = next;
        }
        peak = peak.max(full_at.values().filter(|&&full| full > now).count());
    }
    let totals = crowd_folder().totals(&["in", "--limit", "10/min burst 5"]);
    assert_eq!(totals["peak_keys_in_debt"], peak);
}

#[test]
fn a_decision_tells_what_remains_and_when_to_retry() {
    let folder = Folder::of(
        r#"{"time": 0, "key": "a", "cost": 2}
           {"time": 0.2, "key": "a", "cost": 2}
           {"time": 0.2, "key": "a", "cost": 18446744073709551615}
           {"time": 0.2, "key": "a", "cost": 0}"#,
    );
    let expected = [
        json!({"file": "in", "line": 1, "time": 0.0, "key": "a", "allowed": true, "remaining": 1,
               "delay": 0.0, "retry_after": null, "reason": null}),
        json!({"allowed": false, "remaining": 1, "retry_after": 0.8, "reason": "too_fast"}),
        json!({"allowed": false, "retry_after": null, "reason": "never_fits"}),
        json!({"allowed": true, "remaining": 1}),
    ];
    let decisions = folder.decisions(&["in", "--limit", "1/s burst 3"]);
    assert_eq!(decisions.len(), expected.len());
    decisions.iter().zip(expected).for_each(|(d, e)| assert_fields(d, e));
}

#[test]
fn a_queue_tells_each_request_its_delay() {
    let folder = Folder::of("{\"time\": 0}\n".repeat(4));
    let args = ["in", "--limit", "1/2s queue 2"];
    let decisions = folder.decisions(&args);
    assert_eq!(verdicts(&decisions), "AAAD");
    assert_eq!(Vec::from_iter(decisions.iter().map(|d| &d["delay"])), [0.0, 2.0, 4.0, 0.0]);
    assert_fields(&folder.totals(&args), json!({"delayed": 2, "longest_delay": 4.0}));
}

#[test]
fn unix_times_keep_their_microseconds() {
    let folder = Folder::of(
        r#"{"time": 1773133200.000001}
           {"time": 1773133201.000000}
           {"time": "2026-03-10T10:00:01.000001+01:00"}"#,
    );
    assert_eq!(verdicts(&folder.decisions(&["in", "--limit", "1/s"])), "ADA");
}

#[test]
fn addresses_are_grouped_as_a_policy_groups_them() {
    let clients = [
        "2001:db8:1:2::1",
        "2001:DB8:1:2::ffff",
        "2001:db8:1:3::1",
        "::ffff:192.0.2.1",
        "192.0.2.1",
        "::ffff:192.0.2.2",
    ];
    let trace = |field: &str| clients.map(|c| json!({"time": 0, field: c}).to_string()).join("\n");
    for input in [log(&clients.map(|client| (client, 0))), trace("key"), trace("ip")] {
        let decisions = Folder::of(input).decisions(&["in", "--limit", "1/min"]);
        assert_eq!(verdicts(&decisions), "ADAADA");
        assert_eq!(decisions[1]["key"], "2001:db8:1:2::/64");
    }
}

#[test]
fn the_table_grows_with_the_input() {
    let keys = 130_000;
    let line = |n| format!("{{\"time\":0,\"key\":{}}}\n", n % keys);
    let folder = Folder::of((0..2 * keys).map(line).collect::<String>());
    let expected = json!({"allowed": keys, "denied": keys, "peak_keys_in_debt": keys, "evictions": 0});
    assert_fields(&folder.totals(&["in", "--limit", "1/day"]), expected);
}
