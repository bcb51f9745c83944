//! Rules with `fair_by`.

use weirgate::{Limiter, Quota};

use super::*;

const FAIR: &str = "name = 'all', by = [], limit = '100/min', fair_by = ['user']";
const PLACES: &str = "name = 'all', by = [], concurrent = 40, fair_by = ['user']";

/// What a bare limiter gives each of some clients that burst in turn.
fn bursts<const N: usize>(quota: Quota) -> [usize; N] {
    let limiter = Limiter::builder(quota).max_keys(N).clock(ManualClock::new()).build_fair().unwrap();
    std::array::from_fn(|key| (0..).take_while(|_| limiter.check(&key).is_ok()).count())
}

pub async fn a_flooder_is_cut_where_a_bare_limiter_cuts_it_and_then_charges_nothing<S: Subject>() {
    for (rule, quota) in [(FAIR, Quota::per_minute(100)), (PLACES, Quota::concurrent(40, HOUR))] {
        let (rig, mut left) = (Rig::<S>::new(&[rule]).await, quota.count());
        for (name, burst) in ["a", "b", "c"].into_iter().zip(bursts::<3>(quota)) {
            assert_eq!(rig.admitted(&user(name), burst + 10).await, burst, "{rule}: {name}");
            left -= burst as u64;
        }
        let (reason, wait) = rig.denial(&user("a")).await;
        assert!(reason == Reason::OverShare && !wait.is_zero() && wait < MINUTE, "{reason:?} {wait:?}");
        let peeked = rig.policy.peek(&user("a")).await.unwrap().verdict();
        assert_eq!((peeked.denied().map(|denied| denied.reason()), peeked.is_shed()), (Some(Reason::OverShare), false));
        assert_eq!(rig.remaining(&user("calm")).await, [left]);
        assert_eq!(rig.admitted(&user("calm"), 1).await, 1);
    }
}

pub async fn a_request_that_costs_nothing_is_never_cut<S: Subject>() {
    let rig = Rig::<S>::new(&[FAIR, "name = 'queue', by = [], limit = '1000/s queue 500'"]).await;
    rig.admitted(&user("a"), 100).await;
    rig.admitted(&user("b"), 100).await;
    assert_eq!(rig.denial(&user("a")).await.0, Reason::OverShare);
    for free in [user("a").cost(0), user("a").cost(0).max_delay(MINUTE)] {
        assert!(rig.policy.peek(&free).await.unwrap().verdict().is_allowed());
        assert_eq!(rig.admitted(&free, 1).await, 1);
    }
}

pub async fn a_faster_limit_makes_no_light_client_heavy<S: Subject>() {
    let rig = Rig::<S>::new(&[FAIR]).await;
    assert_eq!(rig.admitted(&user("a"), 1).await, 1);
    rig.reload(&["name = 'all', by = [], limit = '100/s', fair_by = ['user']"]);
    assert_eq!(rig.admitted(&user("a"), 10).await, 10);
}

pub async fn weights_and_costs_give_the_shares_of_a_bare_limiter<S: Subject>() {
    let rig = Rig::<S>::new(&["name = 'all', by = [], limit = '600/s', fair_by = ['user'], weights.pro = 4"]).await;
    let clients = [("pro", 8), ("small", 2), ("large", 12)];
    let bare =
        Limiter::<str>::builder(Quota::per_second(600)).clock(rig.clock.clone()).build_fair().unwrap().max_weight(4);
    let (mut units, mut of_bare, mut random) = ([0; 3], [0; 3], fastrand::Rng::with_seed(1));
    for step in 0..1_500 {
        rig.clock.advance(Duration::from_millis(4));
        let client = random.usize(..3);
        let (name, cost) = clients[client];
        let admitted = rig.admitted(&user(name).plan(name).cost(cost), 1).await as u64;
        units[client] += admitted * cost;
        of_bare[client] += bare.check_weighted(name, cost, if name == "pro" { 4 } else { 1 }).map_or(0, |_| cost);
        if step % 100 == 0 {
            assert!(rig.admitted(&user("calm"), 1).await == 1 && bare.check("calm").is_ok());
        }
    }
    // A denial that a server repeats without asking Redis can move a few requests.
    assert!(units.iter().zip(of_bare).all(|(got, due)| got.abs_diff(due) <= due / 20), "{units:?} {of_bare:?}");
    assert!(units[0] > 3 * units[1].max(units[2]), "{units:?}");
}

pub async fn a_client_is_its_key_or_its_address_within_one_bucket<S: Subject>() {
    let rig = Rig::<S>::new(&["name = 'all', by = ['header:t'], limit = '100/min', fair_by = ['user']"]).await;
    let (one, other) = (Request::new().headers(&[("t", "1")]), Request::new().headers(&[("t", "2")]));
    let clients = [one.user("a").ip([192, 0, 2, 1]), one.ip([192, 0, 2, 1]), one.ip([192, 0, 2, 2]), one];
    let bursts = bursts::<4>(Quota::per_minute(100));
    for (request, burst) in clients.iter().zip(bursts) {
        assert_eq!(rig.admitted(request, burst + 1).await, burst);
    }
    assert_eq!(rig.admitted(&one.user("a").ip([192, 0, 2, 9]), 1).await, 0);
    assert_eq!(rig.admitted(&other.user("a"), 100).await, bursts[0]);
}

pub async fn places_are_shared_and_come_back_once<S: Subject>() {
    let (rig, [most]) = (Rig::<S>::new(&[PLACES]).await, bursts(Quota::concurrent(40, HOUR)));
    let mut permits = Vec::new();
    for _ in 0..most {
        permits.push(rig.admit(&user("a")).await);
    }
    for permit in permits[2..].iter().chain(&permits[2..]) {
        rig.settle(&Request::new(), Settlement::new().permit(permit)).await;
    }
    assert_eq!(rig.admitted(&user("a"), 40).await, most - 2);

    // Having given all back, a client is as good as new, however scarce places are.
    let calm = rig.admit(&user("calm")).await;
    for other in 0..38 - most {
        rig.admit(&user(&other.to_string())).await;
    }
    assert_eq!(rig.denial(&user("calm")).await.0, Reason::OverShare);
    rig.settle(&Request::new(), Settlement::new().permit(&calm)).await;
    rig.admit(&user("last")).await;
    rig.admit(&user("calm")).await;
}

pub async fn what_is_settled_counts_towards_the_share<S: Subject>() {
    let rig = Rig::<S>::new(&["name = 'all', by = [], limit = '1000/min', unit = 'tokens', fair_by = ['user']"]).await;
    let (high, low) = (user("high").costs(&[("tokens", 400)]), user("low"));
    let permits = [rig.admit(&high).await, rig.admit(&low).await];
    rig.settle(&Request::new(), Settlement::new().permit(&permits[0]).used(&[("tokens", 1)])).await;
    rig.settle(&Request::new(), Settlement::new().permit(&permits[1]).used(&[("tokens", 300)])).await;
    rig.settle(&user("unpermitted"), Settlement::new().used(&[("tokens", 400)])).await;
    for name in ["low", "unpermitted"] {
        assert_eq!(rig.denial(&user(name)).await.0, Reason::OverShare);
    }
    assert_eq!(rig.admitted(&user("high").costs(&[("tokens", 1)]), 5).await, 5);
}

pub async fn a_shadow_rule_cuts_in_name_only<S: Subject>() {
    for (rule, quota) in [(FAIR, Quota::per_minute(100)), (PLACES, Quota::concurrent(40, HOUR))] {
        let (rig, [most]) = (Rig::<S>::new(&[&format!("{rule}, shadow = true")]).await, bursts(quota));
        assert_eq!(rig.admitted(&user("a"), 100).await, 100);
        assert_eq!(rig.policy.local().stats().rules[0].counts.shadow_denied, 100 - most as u64);
        assert_eq!(rig.remaining(&user("calm")).await, [quota.count() - most as u64]);
        assert!(!rig.check(&user("calm")).await.verdict().shadow_denied());
    }
}

pub async fn a_denial_by_another_rule_is_no_part_of_a_share<S: Subject>() {
    for local in [false, true] {
        let fair = format!("{FAIR}, status = 503, local = {local}");
        let rig = Rig::<S>::new(&[&fair, "name = 'posts', by = [], limit = '1/day', methods = ['POST']"]).await;
        let (post, [most]) = (user("a").method("POST"), bursts(Quota::per_minute(100)));
        assert_eq!(rig.admitted(&post, 30).await, 1);
        assert!(!rig.check(&post).await.verdict().is_shed());
        assert_eq!(rig.admitted(&user("a"), 100).await, most - 1);
        assert!(rig.check(&user("a")).await.verdict().is_shed());
    }
}

pub async fn a_share_outlasts_a_reload_but_not_a_reset<S: Subject>() {
    let (rig, [most]) = (Rig::<S>::new(&[FAIR]).await, bursts(Quota::per_minute(100)));
    assert_eq!(rig.admitted(&user("a"), 100).await, most);
    assert!(!rig.reload(&[&format!("{FAIR}, status = 503")]).contains("fresh"));
    assert_eq!(rig.admitted(&user("a"), 1).await, 0);
    rig.policy.refund(&user("a").cost(5)).await.unwrap();
    assert_eq!(rig.admitted(&user("a"), 100).await, 5);
    rig.policy.reset(&user("a").rules(&["all"])).await.unwrap();
    assert_eq!(rig.admitted(&user("a"), 100).await, most);
    // The bucket is the same without `fair_by`.
    rig.reload(&["name = 'all', by = [], limit = '100/min'"]);
    assert_eq!(rig.admitted(&user("a"), 100).await, 100 - most);
}

pub async fn what_a_shadow_cuts_takes_no_place_after_an_edit<S: Subject>() {
    let (rule, mut left) = ("name = 'all', by = [], concurrent = 10, fair_by = ['user'], shadow = true", Vec::new());
    for edit in ["", ", adjustable = true"] {
        let rig = Rig::<S>::new(&[rule]).await;
        let _still_in_use = rig.policy.local().snapshot();
        rig.reload(&[&format!("{rule}{edit}")]);
        rig.admitted(&user("a"), 20).await;
        left.extend(rig.remaining(&user("b")).await);
    }
    assert!(left[0] > 0 && left[1] == left[0], "{left:?}");
}
