//! `weirgate bench` measures what it says it does. How fast that is, no test asserts.

use serde_json::json;

use crate::{Run, assert_fields, assert_has, weirgate};

fn bench(args: &[&str]) -> Run {
    weirgate(".").arg("bench").args(args).output().unwrap().into()
}

#[test]
fn json_holds_rates_and_rising_percentiles() {
    let results = bench(&["--threads", "2", "--keys", "1000", "--json"]).json().remove(0);
    assert_fields(&results, json!({"threads": 2, "keys": 1000, "admitted_share": 1.0}));
    for rate in ["checks", "prefetched_checks", "batched_checks", "denied_checks"] {
        assert!(results[format!("{rate}_per_second")].as_u64() > Some(0));
    }
    let latency = ["p50", "p99", "p99.9", "p99.99", "max"];
    let latency = latency.map(|name| results["latency_ns"][name].as_u64().unwrap());
    assert!(latency[4] > 0 && latency.is_sorted(), "{latency:?}");
}

#[test]
fn the_report_states_its_conditions() {
    let run = bench(&["--threads", "1", "--keys", "2000"]);
    for part in ["2,000 u64 keys", "1 thread on", "100.0%", " 0.0%", "p99.99"] {
        assert_has(run.text(), part);
    }
}

#[test]
fn nothing_to_measure_is_wrong_usage() {
    bench(&["--threads", "0"]).assert_fails(2, "--threads");
    bench(&["--keys", "0"]).assert_fails(2, "--keys");
}
