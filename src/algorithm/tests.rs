//! What the engine relies on in every algorithm, and no answer shows.

use std::time::Duration;

use super::*;
use crate::clock::END_OF_TIME;

const SECOND: u64 = 1_000_000_000;
const BEGAN: u64 = 1_800_000_000 * SECOND + 123;

fn meter<M: Meter>(count: u64, period: Duration) -> M {
    M::new(&Quota::new(count, period), BEGAN).unwrap()
}

fn a_denial_is_close_only_just_before_it_passes<M: Meter>() {
    for count in [3, 1_000, 100_000] {
        let meter: M = meter(count, Duration::from_secs(1));
        let state = meter.take(0, BEGAN, count).unwrap();
        let passes = BEGAN + meter.standing(state, state, BEGAN).retry(2).unwrap();
        for (early, is_close) in [(1, true), (2_000, true), (10_000, false)] {
            assert_eq!(meter.take(state, passes - early, 2), None);
            assert_eq!(meter.is_close(state, passes - early, 2), is_close, "{count}/s, {early} ns early");
        }
    }
}

#[test]
fn close_denials() {
    a_denial_is_close_only_just_before_it_passes::<Bucket<false>>();
    a_denial_is_close_only_just_before_it_passes::<Fixed>();
    a_denial_is_close_only_just_before_it_passes::<Sliding>();
}

#[test]
fn a_denial_is_close_before_a_tick_that_takes_milliseconds() {
    let bucket = Bucket::<false>::new(&Quota::per_second(1).burst(1 << 45), BEGAN).unwrap();
    let state = bucket.take(0, BEGAN, 1 << 45).unwrap();
    assert_eq!(bucket.take(state, BEGAN + SECOND - 1, 1), None);
    assert!(bucket.is_close(state, BEGAN + SECOND - 1, 1));
}

fn the_floor_rises_until_the_end_and_then_stands<M: Meter>(count: u64) {
    let first: M = meter(count, Duration::from_millis(1));
    let lowered = first.changed(&Quota::new(count - 1, Duration::from_millis(1))).unwrap();
    for meter in [first, lowered.continuing(&first, BEGAN + 86_400 * SECOND)] {
        let end = meter.end();
        assert!(end >= BEGAN + crate::quota::TEN_YEARS);
        assert!(meter.floor(end - 1_000_000) < meter.floor(end));
        assert_eq!(meter.floor(end), meter.floor(end + 1_000_000));
        assert!(meter.take(0, end, count - 1).is_some_and(|state| state <= MAX_STATE));
    }
}

#[test]
fn the_end_of_time() {
    the_floor_rises_until_the_end_and_then_stands::<Bucket<false>>(12_500_000);
    the_floor_rises_until_the_end_and_then_stands::<Fixed>(12_500_000);
    the_floor_rises_until_the_end_and_then_stands::<Sliding>(4_095);
}

/// Without these settings every check would take the slow path, and still give the right answer.
fn settings_for_one_time_decide_as_the_general_ones<M: Meter>(count: u64) {
    let first: M = meter(count, Duration::from_millis(1));
    let general = first.continuing(&first, BEGAN + 7 * SECOND);
    let words = general.to_words();
    for now in [BEGAN + 7 * SECOND, BEGAN + 86_400 * SECOND + 1, BEGAN + crate::quota::TEN_YEARS] {
        let quick = M::from_words_at(|at| words[at], now).unwrap();
        assert_eq!(quick.take(0, now, 3), general.take(0, now, 3));
    }
    for now in [0, BEGAN + 7 * SECOND - 1, general.end().min(END_OF_TIME - 1) + 1, END_OF_TIME] {
        assert!(M::from_words_at(|at| words[at], now).is_none_or(|quick| quick.floor(now) == general.floor(now)));
    }
}

#[test]
fn settings_for_one_time() {
    settings_for_one_time_decide_as_the_general_ones::<Bucket<false>>(12_500_000);
    settings_for_one_time_decide_as_the_general_ones::<Fixed>(12_500_000);
    settings_for_one_time_decide_as_the_general_ones::<Sliding>(4_095);
}

#[test]
fn token_clocks_stop_just_below_their_end() {
    let first: Fixed = meter(12_500_000, Duration::from_millis(1));
    let lowered = first.changed(&Quota::new(3_000, Duration::from_micros(1))).unwrap();
    let fixed = lowered.continuing(&first, BEGAN + SECOND);
    assert!((CLOCK_END - 3_000..=CLOCK_END).contains(&fixed.floor(u64::MAX)));
    assert!(fixed.floor(fixed.end() - 1_000) < CLOCK_END && fixed.floor(fixed.end()) == CLOCK_END);

    let first: Bucket<false> = meter(12_500_000, Duration::from_millis(1));
    let bucket = first.continuing(&first, BEGAN + SECOND);
    assert!((CLOCK_END - 25..=CLOCK_END).contains(&bucket.floor(u64::MAX)));
}

#[test]
fn a_window_ends_a_nanosecond_before_the_next() {
    let windows = Windows::new(SECOND, BEGAN);
    assert_eq!(windows.locate(windows.end_of(7)), (7, 1));
}

#[test]
fn a_refused_change_of_a_sliding_window_names_the_true_limits() {
    let sliding: Sliding = meter(4_000_000, Duration::from_secs(3_600));
    let change = |count, millis| sliding.changed(&Quota::new(count, Duration::from_millis(millis)));
    let message = change(1, 1).unwrap_err().to_string();
    let after = |words| message.split_once(words).unwrap().1.split(' ').next().unwrap().parse::<u64>().unwrap();
    let (most, shortest) = (after("counts from 0 to "), after("periods from "));
    assert!(change(most, shortest).is_ok(), "{message}");
    assert!(change(most + 1, shortest).is_err() && change(most, shortest - 1).is_err(), "{message}");
}

fn adjustable<M: Meter>(count: u64, period: Duration) -> M {
    M::new(&Quota::new(count, period).for_limiter(true), BEGAN).unwrap()
}

#[test]
fn a_usual_quota_is_given_to_a_key_by_the_same_rules_as_any_other() {
    let (day, month) = (Duration::from_secs(86_400), Duration::from_secs(30 * 86_400));
    let (fixed, sliding): (Fixed, Sliding) = (adjustable(5, month), adjustable(5, month));
    for (count, period) in [(7, month), (7, day), (1 << 27, month), ((1 << 50) - 1, month), (1 << 50, month)] {
        let (quota, nanos) = (Quota::new(count, period), period.as_nanos() as u64);
        assert_eq!(fixed.holds(nanos, count), fixed.key_limit(&quota).is_ok(), "{quota}");
        assert_eq!(sliding.holds(nanos, count), sliding.key_limit(&quota).is_ok(), "{quota}");
    }
    let (bucket, quota): (Bucket<false>, _) = (adjustable(5, day), Quota::per_second(7).burst(3));
    assert_eq!(KeyLimit::of_usual_bucket(&quota, quota.algorithm()), Some(bucket.key_limit(&quota).unwrap()));
}

#[test]
fn an_adjustable_bucket_takes_a_rate_that_is_off_by_a_thousandth_and_no_more() {
    // A millisecond has 16,000,000 ticks. These counts leave 16,000 and 16,100 of them over.
    let bucket: Bucket<false> = adjustable(5, Duration::from_secs(1));
    let takes = |count| bucket.key_limit(&Quota::new(count, Duration::from_millis(1))).is_ok();
    assert_eq!([159_840, 159_839].map(takes), [true, false]);
}

#[test]
fn an_adjustable_fixed_window_has_the_highest_step_that_lasts_ten_years() {
    let lasts = adjustable::<Fixed>(5, Duration::from_secs(1)).end() - BEGAN;
    assert!((crate::quota::TEN_YEARS..crate::quota::TEN_YEARS + 5 * SECOND).contains(&lasts), "{lasts}");
}

#[test]
fn a_fixed_window_that_is_ready_for_one_time_is_right_at_another() {
    let fixed: Fixed = meter(5, Duration::from_secs(1));
    assert_eq!(fixed.ready_for(BEGAN).floor(BEGAN + SECOND), 5);
}

#[test]
fn a_fixed_window_is_overdrawn_by_a_count_for_each_reserved_window() {
    let overdrawn = |fixed: Fixed, state| fixed.standing(0, state, BEGAN).figures(0).overdrawn;
    let fixed: Fixed = adjustable(10, Duration::from_secs(1));
    assert_eq!(overdrawn(fixed, fixed.take(0, BEGAN + 2 * SECOND, 4).unwrap()), 14);
    assert_eq!(overdrawn(meter(0, Duration::from_secs(1)), 5), 5);
}

#[test]
fn a_longer_sliding_window_takes_over_only_the_use_that_still_counted() {
    let (first, at): (Sliding, _) = (meter(100, Duration::from_secs(1)), |seconds| BEGAN + seconds * SECOND);
    let state = first.take(first.take(0, at(23), 3).unwrap(), at(24), 4).unwrap();
    let longer = |now| first.changed(&Quota::per_minute(100)).unwrap().continuing(&first, now);
    assert_eq!([24, 25, 26].map(|seconds| longer(at(seconds)).rank(state, at(seconds))), [7, 4, 0]);
}

#[test]
fn a_sliding_window_can_be_made_longer_at_the_end_of_time() {
    let first: Sliding = meter(4_095, Duration::from_millis(1));
    let longer = first.changed(&Quota::per_day(4_095)).unwrap().continuing(&first, first.end());
    assert!(longer.end() >= first.end());
}

#[test]
fn too_many_places_are_refused_in_terms_of_places() {
    let quota = Quota::new(1 << 40, Duration::from_secs(3_600)).with_algorithm(crate::Algorithm::Concurrent);
    assert!(Sliding::new(&quota, BEGAN).unwrap_err().to_string().contains("with this hold there can be up to"));
}

#[cfg(feature = "file")]
#[test]
fn stored_settings_cannot_merge_windows_from_before_the_first() {
    let (first, quota): (Sliding, _) = (meter(100, Duration::from_secs(1)), Quota::per_minute(100));
    let mut words = first.changed(&quota).unwrap().continuing(&first, BEGAN + 5 * SECOND).to_words();
    assert!(Sliding::from_words(|at| words[at]).is_for(&quota));
    words[5] = words[6] << 16 | words[5] & 0xFFFF;
    assert!(!Sliding::from_words(|at| words[at]).is_for(&quota));
}
