//! No key in debt is forgotten up to `max_keys`. The `room` benchmark runs this with millions.

use std::time::Duration;

use weirgate::{Limiter, ManualClock, Quota};

/// Fills a table to `max_keys` three times: fresh, after every slot has been used, and with keys
/// that were first seen singly and then all go into debt in reverse order.
pub fn holds_all_its_keys(max_keys: u64) {
    let clock = ManualClock::new();
    let builder = Limiter::builder(Quota::per_second(1)).clock(clock.clone());
    let limiter = builder.max_keys(max_keys as usize).build().unwrap();
    let fill = |keys: &mut dyn Iterator<Item = u64>| {
        let evictions = limiter.stats().evictions;
        keys.for_each(|key| assert!(limiter.check(&key).is_ok()));
        assert_eq!((limiter.stats().evictions, limiter.keys_in_debt() as u64), (evictions, max_keys));
        clock.advance(Duration::from_secs(1));
    };
    fill(&mut (0..max_keys));
    (max_keys..5 * max_keys).for_each(|key| assert!(limiter.check(&key).is_ok()));
    clock.advance(Duration::from_secs(1));
    fill(&mut (0..max_keys));
    let singly = 5 * max_keys..6 * max_keys;
    for key in singly.clone() {
        assert!(limiter.check(&key).is_ok());
        clock.advance(Duration::from_secs(1));
    }
    fill(&mut singly.rev());
}
