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
