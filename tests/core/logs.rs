//! Sliding logs whose memory budget runs short.

use std::collections::VecDeque;

use super::*;

/// A tenth of the keys and of the default budget that would show the same.
fn log_with_a_tenth_of_the_budget(limit: &str) -> (Limiter<u64>, ManualClock) {
    let (builder, clock) = on_manual_clock(quota(limit, Algorithm::SlidingLog));
    (builder.max_keys(10_000).log_budget((64 << 20) / 10).build().unwrap(), clock)
}

#[test]
fn keys_that_burst_once_give_their_room_back() {
    let (limiter, clock) = log_with_a_tenth_of_the_budget("1000/min");
    for _ in 0..520 {
        clock.advance(seconds(0.001));
        assert!((1..=500).all(|key| limiter.check(&key).is_ok()));
    }
    let mut merges = vec![limiter.stats().log_merges];
    for second in 1..=1_500 {
        clock.advance(seconds(1.0));
        assert!(limiter.check(&0).is_ok(), "second {second}");
        assert!(second % 30 != 0 || (1..=500).all(|key| limiter.check(&key).is_ok()));
        merges.push(limiter.stats().log_merges);
    }
    assert!(merges[0] > 0 && merges[120] == merges[1_500], "the budget was spent, and came back");
}

#[test]
fn clients_well_within_the_limit_are_never_denied_though_the_budget_is_spent() {
    let (limiter, clock) = log_with_a_tenth_of_the_budget("100/min");
    for round in 0..120 {
        clock.advance(seconds(1.5));
        assert!((0..9_000).all(|key| limiter.check(&key).is_ok()), "round {round}");
    }
    assert!(limiter.stats().log_merges > 0);
}

#[test]
fn a_merged_request_counts_for_at_least_a_period_and_less_than_a_third_more() {
    const PERIOD: u64 = 900;
    for (seed, entries) in (0..12).zip([0, 4, 28, 124].into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (builder, clock) = on_manual_clock(quota("300/900ms", Algorithm::SlidingLog));
        let limiter = builder.max_keys(1).log_budget(entries * 16).build().unwrap();
        let (mut now, mut admitted) = (0, VecDeque::new());
        for step in 0..3_000 {
            now += random.u64(0..[3, 10, 200][step / 500 % 3]);
            clock.set(Duration::from_millis(now));
            admitted.retain(|then| then + 2 * PERIOD > now);
            let within = |span| admitted.iter().filter(|then| **then + span > now).count() as u64;
            let used = 300 - remaining(&limiter, 0);
            assert!((within(PERIOD)..=within(PERIOD + PERIOD / 3)).contains(&used), "seed {seed}, step {step}");
            admitted.extend(limiter.check(&0).is_ok().then_some(now));
        }
        assert!(limiter.stats().log_merges > 0);
    }
}
