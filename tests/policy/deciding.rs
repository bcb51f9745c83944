//! What the verdict says when several rules apply.

use std::thread;
use std::time::Duration;

use weirgate::{Quota, Reason};

use super::*;

fn in_both_orders(a: &str, b: &str, test: impl Fn(Policy)) {
    test(frozen(&format!("{a}{b}")));
    test(frozen(&format!("{b}{a}")));
}

#[test]
fn a_denial_names_the_longest_wait() {
    in_both_orders(&rule("second", "", "1/s", ""), &rule("hour", "", "1/hour", ""), |policy| {
        assert_eq!(run(&policy, [Request::new()]), "A");
        let verdict = policy.check(&Request::new());
        assert_eq!((verdict.rule(), verdict.quota()), (Some("hour"), Some(Quota::per_hour(1))));
        assert_eq!(verdict.denied().unwrap().retry_after().unwrap().as_secs_f64().round(), 3600.0);
        assert_eq!([counts(&policy, "second"), counts(&policy, "hour")], [[1, 0, 0, 0], [1, 1, 0, 0]]);
    });
}

#[test]
fn a_cost_that_never_fits_is_the_longest_wait() {
    in_both_orders(&rule("small", "", "2/s", ""), &rule("slow", "", "3/day", ""), |policy| {
        assert_eq!(run(&policy, [Request::new()]), "A");
        let verdict = policy.check(&Request::new().cost(3));
        assert_eq!((verdict.rule(), verdict.denied().unwrap().reason()), (Some("small"), Reason::NeverFits));
    });
}

#[test]
fn an_admission_names_the_rule_with_room_for_the_fewest_requests() {
    in_both_orders(&rule("few", "", "5/min", ""), &rule("dear", "", "100/min", "cost = 30"), |policy| {
        let verdict = policy.check(&Request::new());
        assert_eq!((verdict.rule(), verdict.answer().unwrap().unwrap().remaining()), (Some("dear"), 70));
    });
}

#[test]
fn costs_multiply_without_overflow() {
    let policy = frozen(&rule("r", "", "10/min", "cost = 2"));
    assert_eq!(run(&policy, [1 << 63, u64::MAX, 4, 2, 1, 1, 0].map(|cost| Request::new().cost(cost))), "DDADADA");
}

#[test]
fn the_delay_is_the_longest_whichever_rule_is_tightest() {
    in_both_orders(&rule("pace", "", "1/s queue 50", ""), &rule("tight", "", "3/min", ""), |policy| {
        for seconds in 0..3 {
            let verdict = policy.check(&Request::new());
            assert_eq!(verdict.rule(), Some("tight"));
            assert_eq!(verdict.delay().as_secs_f64().round(), f64::from(seconds));
            assert_eq!(verdict.answer().unwrap().unwrap().delay(), verdict.delay());
        }
        assert_eq!(policy.check(&Request::new()).delay(), Duration::ZERO);
    });
}

#[test]
fn a_shadow_rule_sees_only_admitted_requests_and_does_not_hold_them() {
    in_both_orders(&rule("real", "", "3/min", ""), &rule("trial", "", "1/min queue 1", "shadow = true"), |policy| {
        for i in 0..6 {
            let verdict = policy.check(&Request::new());
            assert_eq!((verdict.is_allowed(), verdict.shadow_denied()), (i < 3, i == 2));
            assert_eq!((verdict.rule(), verdict.delay()), (Some("real"), Duration::ZERO));
        }
        assert_eq!([counts(&policy, "real"), counts(&policy, "trial")], [[3, 3, 0, 0], [2, 0, 1, 0]]);
    });
}

#[test]
fn every_algorithm_is_given_back_what_another_rule_refuses() {
    for algorithm in weirgate::Algorithm::ALL {
        let limit = if *algorithm == weirgate::Algorithm::LeakyBucket { "1/min queue 2" } else { "3/min" };
        let wide = rule("wide", "", limit, &format!("algorithm = '{algorithm}'"));
        in_both_orders(&wide, &rule("own", "'user'", "1/min", ""), |policy| {
            assert_eq!(run(&policy, ["a", "a", "a", "a", "b", "c", "d"].map(user)), "ADDDAAD", "{algorithm}");
        });
    }
}

#[test]
fn racing_threads_get_no_more_than_any_rule_allows() {
    let policy = frozen(&(rule("shared", "", "100/day", "") + &rule("own", "'user'", "30/day", "")));
    let names = ["a", "b", "c", "d", "a", "b", "c", "d"];
    let policy = &policy;
    let admitted = thread::scope(|scope| {
        let racers = names.map(|name| scope.spawn(move || run(policy, [user(name); 500]).matches('A').count()));
        racers.map(|racer| racer.join().unwrap())
    });
    assert!((0..4).all(|i| admitted[i] + admitted[i + 4] <= 30), "{admitted:?}");
    // Whatever a race left unused is still there.
    let late = run(policy, (0..200).map(|_| Request::new())).matches('A').count();
    assert_eq!(admitted.iter().sum::<usize>() + late, 100);
}
