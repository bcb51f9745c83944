//! The sliding log's locks.

use std::hash::BuildHasherDefault;

use weirgate::{Algorithm, Limiter, ManualClock, Quota};

use crate::rig::*;

/// With no budget, a key's fifth timestamp makes it search both stripes while it holds its own.
#[test]
fn keys_that_search_each_others_stripes_do_not_deadlock() {
    model(4, || {
        let quota = Quota::per_minute(5).with_algorithm(Algorithm::SlidingLog);
        let builder = Limiter::builder(quota).max_keys(32).log_budget(0).clock(ManualClock::new());
        let limiter = builder.hasher(BuildHasherDefault::<Identity>::default()).build().unwrap();
        for (time, key) in (0..4).flat_map(|time| [(time, 1u64), (time, 2)]) {
            limiter.check_at(&key, 1, seconds(time)).unwrap();
        }
        let verdicts =
            race(&limiter, [|it| it.check_at(&1, 1, seconds(4)).is_ok(), |it| it.check_at(&2, 1, seconds(4)).is_ok()]);
        assert_eq!((verdicts, limiter.stats().log_merges), ([true; 2], 2));
        assert!(limiter.check(&1).is_err() && limiter.check(&2).is_err());
    });
}
