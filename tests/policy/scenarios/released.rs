//! What release 0.1.1 stored, in `tests/samples/release-0.1.1`.

use super::*;

pub const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/release-0.1.1");

/// A few seconds after they were made.
pub const STORED_AT: Duration = Duration::from_secs(1798677881);

pub fn policy_text() -> String {
    std::fs::read_to_string(format!("{SAMPLES}/policy.toml")).unwrap()
}

pub async fn assert_usage_is_whole(policy: &impl Subject, rules: usize) {
    for (request, left) in [(user("al"), 7), (user("bo").plan("pro"), 16), (user("new"), 10)] {
        let found = policy.peek(&request).await.unwrap();
        assert_eq!(Vec::from_iter(found.rules().iter().map(|rule| rule.remaining().unwrap())), vec![left; rules]);
    }
    let locked_out = policy.peek(&Request::new().ip([192, 0, 2, 1])).await.unwrap();
    assert_eq!(locked_out.verdict().denied().unwrap().reason(), Reason::LockedOut);
}
