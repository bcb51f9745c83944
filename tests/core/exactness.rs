//! The engine against exact arithmetic.

use weirgate::Reason;

use super::*;

const YEAR: u64 = 365 * 86_400;

fn agrees_with_the_model(algorithm: Algorithm) {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let data: Vec<u8> = (0..random.usize(20..2_000)).map(|_| random.u8(..)).collect();
        let outcome = std::panic::catch_unwind(|| operations::run(algorithm, &data));
        assert!(outcome.is_ok(), "seed {seed}");
    }
}

#[test]
fn the_token_bucket_agrees_with_its_model() {
    agrees_with_the_model(Algorithm::TokenBucket);
}

#[test]
fn the_leaky_bucket_agrees_with_its_model() {
    agrees_with_the_model(Algorithm::LeakyBucket);
}

#[test]
fn the_fixed_window_agrees_with_its_model() {
    agrees_with_the_model(Algorithm::FixedWindow);
}

#[test]
fn the_sliding_window_agrees_with_its_model() {
    agrees_with_the_model(Algorithm::SlidingWindow);
}

#[test]
fn the_sliding_log_agrees_with_its_model() {
    agrees_with_the_model(Algorithm::SlidingLog);
}

/// Runs ten years of greedy requests, `grain` nanoseconds apart at the finest, and gives the most
/// that the limiter ever showed above the exact bucket. It panics if the limiter shows less.
fn worst_excess(count: u64, period: Duration, grain: u64, random: &mut fastrand::Rng) -> u64 {
    let burst = count.min(1 << 20) + random.u64(..5);
    let (builder, clock) = on_manual_clock(Quota::new(count, period).burst(burst));
    let limiter = builder.build().unwrap();
    // The exact debt in tokens, times the period in nanoseconds.
    let (token, mut debt, mut worst) = (period.as_nanos(), 0u128, 0);
    let fill_time = (token * u128::from(burst) / u128::from(count)) as u64;
    while clock.now().as_secs() < 9 * YEAR {
        let longest = if random.u8(..100) == 0 { YEAR * 1_000_000_000 } else { fill_time.min(YEAR * 1_000_000) };
        let step = random.u64(..=longest / grain + 1) * grain;
        clock.advance(Duration::from_nanos(step));
        debt = debt.saturating_sub(u128::from(step) * u128::from(count));
        let exact = u128::from(burst).saturating_sub(debt.div_ceil(token)) as u64;
        let shown = remaining(&limiter, 0);
        assert!(shown >= exact, "{count}/{period:?} denies what the bucket holds");
        worst = worst.max(shown - exact);
        assert!(limiter.check_n(&0, shown + 1).is_err() && limiter.check_n(&0, shown).is_ok());
        debt += u128::from(shown) * token;
        assert!(debt < (u128::from(burst) + 1) * token, "{count}/{period:?} admitted a whole token early");
    }
    worst
}

#[test]
fn at_any_rate_nothing_held_is_denied_and_nothing_is_a_token_early() {
    let mut random = fastrand::Rng::with_seed(1);
    for count in [1, 7, 999_983, 600_000_000, 1 << 30, 12_499_999_999, 12_500_000_000] {
        for period in [1, 60, YEAR] {
            assert!(worst_excess(count, Duration::from_secs(period), 1, &mut random) <= 1);
        }
    }
}

#[test]
fn whole_milliseconds_are_exact_for_small_counts_and_whole_tokens_a_millisecond() {
    let mut random = fastrand::Rng::with_seed(2);
    let small = [1, 3, 997, 1_000].into_iter().flat_map(|count| [1, 7, 86_400, YEAR].map(|period| (count, period)));
    let whole = [1_001_000, 600_000_000, 12_345_679_000, 12_500_000_000].map(|count| (count, 1));
    for (count, period) in small.chain(whole) {
        assert_eq!(worst_excess(count, Duration::from_secs(period), 1_000_000, &mut random), 0, "{count}/{period}s");
    }
}

#[test]
fn a_retry_passes_at_the_quoted_nanosecond_and_not_before() {
    let mut random = fastrand::Rng::with_seed(3);
    for quota in [3, 7, 1_000].into_iter().flat_map(|count| every_algorithm(count, Duration::from_secs(11))) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        for _ in 0..300 {
            clock.advance(Duration::from_nanos(random.u64(..100_000_000)));
            let cost = random.u64(1..=quota.count());
            let Err(denied) = limiter.check_n(&0, cost) else { continue };
            clock.advance(denied.retry_after().unwrap() - Duration::from_nanos(1));
            assert!(limiter.check_n(&0, cost).is_err(), "{quota:?}");
            clock.advance(Duration::from_nanos(1));
            assert!(limiter.check_n(&0, cost).is_ok(), "{quota:?}");
        }
    }
}

#[test]
fn a_denial_tells_when_to_retry_and_why() {
    let (limiter, clock) = bucket("1/s burst 2");
    let allowed = limiter.check_n(&0, 2).unwrap();
    assert_eq!((allowed.refill_after(), allowed.reset_after()), (seconds(1.0), seconds(2.0)));
    assert_eq!(format!("{allowed:?}"), "Allowed { remaining: 0, delay: 0ns, reset_after: 2s }");
    clock.set(seconds(0.2));
    let denied = limiter.check(&0).unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::TooFast, Some(seconds(0.8))));
    assert_eq!(denied.to_string(), "rate limit exceeded; retry after 800ms");
    assert!(format!("{denied:?}").contains("TooFast"));
    let never = limiter.check_n(&0, 3).unwrap_err();
    assert_eq!(never.to_string(), "a cost of 3 can never fit a capacity of 2");
    assert!(never != denied && Err(denied) == limiter.check(&0) && Ok(allowed) != limiter.check(&1));
}

#[test]
fn a_batch_answers_as_single_checks_do_in_order() {
    let mut random = fastrand::Rng::with_seed(4);
    for quota in every_algorithm(3, Duration::from_secs(1)) {
        let (builder, clock) = on_manual_clock(quota);
        let batched = builder.build().unwrap();
        let single = Limiter::builder(quota).clock(clock.clone()).build().unwrap();
        for len in [0, 1, 31, 32, 33, 64, 1_000] {
            let keys: Vec<u64> = (0..len).map(|_| random.u64(..200)).collect();
            let mut answers = Vec::new();
            batched.check_batch(&keys, |index, answer| answers.push((index, answer)));
            assert_eq!(answers, keys.iter().map(|key| single.check(key)).enumerate().collect::<Vec<_>>());
            clock.advance(seconds(0.3));
        }
    }
}

#[test]
fn a_batch_is_decided_at_one_time() {
    let (limiter, clock) = bucket("1/s");
    let mut admitted = 0;
    limiter.check_batch(&[0; 100], |_, answer| {
        admitted += u32::from(answer.is_ok());
        clock.advance(seconds(1.0));
    });
    assert_eq!(admitted, 1);
}
