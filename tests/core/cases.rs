//! One-key traces whose verdicts come from exact rational arithmetic.

use serde_json::Value;

use super::*;

#[test]
fn every_recorded_trace_gets_its_verdicts() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("decisions.json")).unwrap();
    assert_eq!(cases.len(), 21);
    for case in cases {
        let text = |field: &str| case[field].as_str().unwrap();
        let requests = case["requests"].as_array().unwrap().iter();
        let requests = requests.map(|request| (seconds(request[0].as_f64().unwrap()), request[1].as_u64().unwrap()));

        let (limiter, clock) = limiter_of(text("limit"), text("algorithm").parse().unwrap());
        let at_given_times = letters(requests.clone().map(|(time, cost)| limiter.check_at(&0, cost, time)));
        assert_eq!(at_given_times, text("expect"), "{case}");

        let (limiter, clock) = (Limiter::builder(limiter.quota()).clock(clock.clone()).build().unwrap(), clock);
        let by_the_clock = letters(requests.map(|(time, cost)| {
            clock.set(time);
            limiter.check_n("key", cost)
        }));
        assert_eq!(by_the_clock, text("expect"), "{case}");
    }
}
