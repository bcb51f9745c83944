//! Costs that are known only afterwards.

use super::*;

const CALLS: &str = "name = 'calls', by = ['user'], limit = '100/min'";
const TOKENS: &str = "name = 'tokens', by = ['user'], limit = '10000/hour', unit = 'tokens'";

fn estimated(name: &str) -> Request<'_> {
    user(name).costs(&[("tokens", 1_500)])
}

fn tokens_by(algorithm: &str) -> String {
    format!("{TOKENS}, algorithm = '{algorithm}'")
}

pub async fn an_estimate_that_was_too_low_is_charged_into_debt<S: Subject>() {
    let rig = Rig::<S>::new(&[CALLS, TOKENS]).await;
    let permit = rig.admit(&estimated("al")).await;
    assert_eq!(rig.remaining(&user("al")).await, [99, 8_500]);
    rig.settle(&estimated("al"), Settlement::new().used(&[("tokens", 50_000)]).permit(&permit)).await;

    let peeked = rig.policy.peek(&user("al")).await.unwrap();
    assert_eq!(peeked.rules().iter().map(|rule| rule.overdrawn().unwrap()).collect::<Vec<_>>(), [0, 40_000]);
    let (reason, wait) = rig.denial(&user("al")).await;
    assert_eq!((reason, wait.as_secs()), (Reason::TooFast, 4 * 3_600));
    rig.clock.advance(4 * HOUR);
    assert_eq!(rig.admitted(&user("al"), 1).await, 0);
    rig.clock.advance(Duration::from_secs(1));
    assert_eq!(rig.admitted(&user("al"), 1).await, 1);
}

pub async fn an_estimate_that_was_too_high_comes_back<S: Subject>() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        let rig = Rig::<S>::new(&[CALLS, &tokens_by(algorithm)]).await;
        let (permit, used) = (rig.admit(&estimated("al")).await, Settlement::new().used(&[("tokens", 200)]));
        rig.settle(&estimated("al"), used.permit(&permit)).await;
        assert_eq!(rig.remaining(&user("al")).await, [99, 9_800], "{algorithm}");

        rig.admit(&estimated("al")).await;
        rig.settle(&estimated("al"), used).await;
        assert_eq!(rig.remaining(&user("al")).await, [98, 9_600], "{algorithm}, without the permit");

        let permit = rig.admit(&estimated("al")).await;
        rig.settle(&estimated("al"), Settlement::new().status(200).permit(&permit)).await;
        assert_eq!(rig.remaining(&user("al")).await, [97, 8_100], "{algorithm}: the estimate stands");

        rig.settle(&estimated("bo"), used).await;
        assert_eq!(rig.remaining(&user("bo")).await, [100, 10_000], "{algorithm}: no count goes below zero");
    }
}

pub async fn a_request_without_a_cost_is_free_until_nothing_remains<S: Subject>() {
    let rig = Rig::<S>::new(&[TOKENS]).await;
    let permit = rig.admit(&user("al").cost(7)).await;
    assert_eq!(rig.remaining(&user("al")).await, [10_000]);
    rig.settle(&user("al"), Settlement::new().used(&[("tokens", 9_999)]).permit(&permit)).await;
    assert_eq!(rig.admitted(&user("al"), 3).await, 3);
    rig.settle(&user("al"), Settlement::new().used(&[("tokens", 1)])).await;
    assert_eq!(rig.admitted(&user("al"), 1).await, 0);
    assert_eq!(rig.admitted(&user("al").costs(&[("tokens", 0)]), 1).await, 0);
}

pub async fn a_denial_by_one_unit_charges_no_other<S: Subject>() {
    let rig = Rig::<S>::new(&[CALLS, TOKENS]).await;
    assert_eq!(rig.admitted(&estimated("al"), 10).await, 6);
    let denied = rig.check(&estimated("al")).await;
    assert_eq!((denied.verdict().rule(), denied.permit()), (Some("tokens"), None));
    let answers: Vec<_> = denied.rules().iter().map(|rule| (rule.name(), rule.remaining())).collect();
    assert_eq!(answers, [("calls", None), ("tokens", Some(1_000))]);
    assert_eq!(rig.remaining(&user("al")).await, [94, 1_000]);
}

pub async fn a_refund_is_dropped_once_its_window_has_ended<S: Subject>() {
    let rig = Rig::<S>::new(&[&tokens_by("fixed-window")]).await;
    let (over, under) = (rig.admit(&estimated("al")).await, rig.admit(&estimated("al")).await);
    rig.clock.advance(HOUR);
    rig.admit(&estimated("al")).await;
    rig.settle(&estimated("al"), Settlement::new().used(&[("tokens", 0)]).permit(&over)).await;
    assert_eq!(rig.remaining(&user("al")).await, [8_500]);
    rig.settle(&estimated("al"), Settlement::new().used(&[("tokens", 2_000)]).permit(&under)).await;
    assert_eq!(rig.remaining(&user("al")).await, [8_000], "extra use is always charged");
}

pub async fn a_refund_is_dropped_once_its_rule_has_started_fresh<S: Subject>() {
    let rig = Rig::<S>::new(&[TOKENS]).await;
    let (over, under) = (rig.admit(&estimated("al")).await, rig.admit(&estimated("al")).await);
    assert!(rig.reload(&[&tokens_by("fixed-window")]).contains("starts fresh"));
    rig.admit(&estimated("al")).await;
    rig.settle(&estimated("al"), Settlement::new().used(&[("tokens", 0)]).permit(&over)).await;
    rig.settle(&estimated("al"), Settlement::new().used(&[("tokens", 2_000)]).permit(&under)).await;
    assert_eq!(rig.remaining(&user("al")).await, [8_000]);
}

pub async fn a_permit_decides_whose_key_is_paid<S: Subject>() {
    let rig = Rig::<S>::new(&[TOKENS]).await;
    let (permit, _) = (rig.admit(&estimated("al")).await, rig.admit(&estimated("bo")).await);
    rig.settle(&estimated("bo"), Settlement::new().used(&[("tokens", 0)]).permit(&permit)).await;
    assert_eq!([rig.remaining(&user("al")).await, rig.remaining(&user("bo")).await], [[10_000], [8_500]]);
}

pub async fn a_later_correction_touches_only_units<S: Subject>() {
    let rig = Rig::<S>::new(&[TOKENS, "name = 'streams', by = ['user'], concurrent = 5"]).await;
    let (permit, _) = (rig.admit(&estimated("al")).await, rig.admit(&user("al")).await);
    rig.settle(&estimated("al"), Settlement::new().used(&[("tokens", 300)]).permit(&permit)).await;
    let correction = Settlement::new().used(&[("tokens", 700)]).permit(&permit).usage_only();
    rig.settle(&user("al").costs(&[("tokens", 300)]), correction).await;
    assert_eq!(rig.remaining(&user("al")).await, [9_300, 4]);
}

pub async fn a_plain_cost_can_be_refunded<S: Subject>() {
    let rig = Rig::<S>::new(&[CALLS, TOKENS]).await;
    rig.admit(&estimated("al").cost(100)).await;
    assert_eq!(rig.admitted(&user("al"), 1).await, 0);
    rig.policy.refund(&estimated("al").cost(30)).await.unwrap();
    assert_eq!(rig.admitted(&user("al"), 1).await, 1);
    assert_eq!(rig.remaining(&user("al")).await, [29, 8_500]);
}
