//! Limits as text, and the limits that are refused.

use super::*;

#[test]
fn what_people_type_is_understood() {
    let same = [
        (
            "100/s burst 200",
            &["100/s burst 200", " 100 / S  BURST 200\n", "100r/s burst=200", "100/1sec, burst: 200"][..],
        ),
        ("100/min", &["100 per minute", "100/m", "100 requests per min", "100/60s", "100 a minute", "100\u{a0}/min"]),
        ("1000/hour", &["1_000/Hour", "1000/h", "1000 req/hr", "1000 an hour"]),
        ("3/10s", &["3 per 10 seconds", "3 every 10s", "3/10000ms"]),
        ("1/2s queue 4", &["1/2s; queue 4"]),
        ("5/week", &["5/7d"]),
        ("1/year", &["1/365 days"]),
        ("2/1500us", &["2/1500000ns"]),
        ("1000000/month", &["1_000_000/Month", "1000000 per month", "1000000/mo", "1000000/1 month"]),
        ("0/s", &["0/second"]),
    ];
    for (clean, spellings) in same {
        for spelling in spellings {
            assert_eq!(spelling.parse::<Quota>().unwrap().to_string(), clean);
        }
    }
    assert_eq!("7/s".parse(), Ok(Quota::per_second(7)));
    assert_eq!("7/min burst 7".parse(), Ok(Quota::per_minute(7)));
    assert_eq!("7/hour queue 2".parse(), Ok(Quota::per_hour(7).queue(2)));
    assert_eq!("7/day".parse(), Ok(Quota::per_day(7)));
}

#[test]
fn a_limit_that_cannot_be_read_names_its_fault() {
    let long = "1".repeat(257);
    for (text, fault) in [
        ("", "expected COUNT/PERIOD"),
        ("-1/s", "expected COUNT/PERIOD"),
        ("100", "expected \"/\""),
        ("1,5/s", "ambiguous"),
        ("1.000/s", "ambiguous"),
        ("1/0.5s", "ambiguous"),
        ("1/s burst 1,000", "ambiguous"),
        ("1/10", "no unit"),
        ("1/fortnight", "unknown unit \"fortnight\""),
        ("1/3months", "one calendar month"),
        ("1/month burst 5", "a calendar month is a fixed window"),
        ("1/s burts 5", "found \"burts 5\""),
        ("1/s burst", "whole number after \"burst\""),
        ("1/s burst 1 burst 2", "twice"),
        ("1/s burst 1 queue 2", "not both"),
        ("1/s burst 0", "at least 1"),
        ("0/s burst 5", "count of zero"),
        ("0/s queue 5", "count of zero"),
        ("1/0s", "above zero"),
        ("1/11years", "at most 10 years"),
        ("1/18446744073709551615years", "at most 10 years"),
        ("18446744073709551616/s", "too large"),
        ("12500000001/s", "highest rate is 12500000000/s"),
        ("1/s burst 288230376151711745", "largest count, burst or queue is 288230376151711744"),
        ("1/\u{1b}[0m", "\\u{1b}"),
        (&long, "at most 256 bytes"),
    ] {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        assert!(message.contains(fault), "{text:?}: {message}");
    }
    assert!(format!("{:256}", "1/10years burst 2").parse::<Quota>().is_ok());
    assert!("12500000000/s burst 288230376151711744".parse::<Quota>().is_ok());
}

#[test]
fn algorithms_are_read_by_name() {
    for &algorithm in Algorithm::ALL {
        assert_eq!(algorithm.to_string().parse(), Ok(algorithm));
    }
    assert_eq!(" Sliding_Log ".parse(), Ok(Algorithm::SlidingLog));
    assert!("gcra".parse::<Algorithm>().unwrap_err().to_string().contains("token-bucket, leaky-bucket"));
}

#[test]
fn equal_quotas_hash_alike() {
    use std::hash::BuildHasher;
    let hasher = std::hash::RandomState::new();
    assert_eq!(hasher.hash_one(Quota::per_second(5)), hasher.hash_one(Quota::per_second(5).burst(5)));
    assert_ne!(hasher.hash_one(Quota::per_second(5)), hasher.hash_one(Quota::per_second(5).burst(6)));
}

#[test]
fn building_refuses_what_cannot_be_held_and_names_the_limit() {
    let build = |quota| Limiter::<u64>::builder(quota).max_keys(1).build().map(drop).map_err(|error| error.to_string());
    let sliding = |count, period| Quota::new(count, period).with_algorithm(Algorithm::SlidingWindow);
    for (quota, fault) in [
        (quota("5/s burst 9", Algorithm::FixedWindow), "only token-bucket has a burst"),
        (quota("5/s queue 9", Algorithm::TokenBucket), "only leaky-bucket has a queue"),
        (sliding(1, Duration::from_micros(999)), "at least 1 ms"),
        (sliding(4_096, seconds(0.001)), "up to 4095 in this period; token-bucket and fixed-window"),
        (sliding(131_072, seconds(1.0)), "up to 131071"),
        (sliding(1_048_576, seconds(60.0)), "up to 1048575"),
        (
            Quota::per_day(1).burst((1 << 31) + 1),
            "\"1/day burst 2147483649\": at this rate the largest burst or queue is 2147483648",
        ),
    ] {
        assert!(build(quota).unwrap_err().contains(fault), "{quota:?}: {:?}", build(quota));
    }
    for quota in [sliding(4_095, seconds(0.001)), sliding(1_048_575, seconds(60.0)), Quota::per_day(1).burst(1 << 31)] {
        assert_eq!(build(quota), Ok(()));
    }
    assert!(
        Limiter::<u64>::builder(Quota::per_day(1)).max_keys(0).build().unwrap_err().to_string().contains("at least 1")
    );
}

#[test]
#[should_panic(expected = "the highest rate is")]
fn new_panics_where_build_fails() {
    Limiter::<u64>::new(Quota::per_second(u64::MAX));
}
