//! Any text as a limit: no panic, and what parses prints as text that parses to the same limit,
//! and makes a limiter that holds its capacity or an error that names it.

#![no_main]

use weirgate::{Algorithm, Limiter, ManualClock, Quota};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(algorithm) = text.parse::<Algorithm>() {
        assert_eq!(algorithm.to_string().parse(), Ok(algorithm));
    }
    let quota = match text.parse::<Quota>() {
        Ok(quota) => quota,
        Err(error) => return assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    };
    assert_eq!(quota.to_string().parse(), Ok(quota));

    for &algorithm in Algorithm::ALL {
        let quota = quota.with_algorithm(algorithm);
        match Limiter::builder(quota).max_keys(1).clock(ManualClock::new()).build() {
            Ok(limiter) => {
                assert_eq!(limiter.check_n(&(), quota.capacity()).map(|allowed| allowed.remaining()), Ok(0));
                assert_eq!(limiter.check(&()).unwrap_err().retry_after().is_some(), quota.count() > 0);
            }
            Err(error) => assert!(error.to_string().contains(&quota.to_string()), "{error}"),
        }
    }
});
