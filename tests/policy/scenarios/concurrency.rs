//! Requests in flight.

use weirgate::Quota;

use super::*;

const EXPORTS: &str = "name = 'exports', by = ['user'], concurrent = 5";

pub async fn five_places_admit_five<S: Subject>() {
    let rig = Rig::<S>::new(&[EXPORTS]).await;
    let permit = rig.admit(&user("al").cost(3)).await;
    assert_eq!(rig.admitted(&user("al"), 9).await, 4);
    assert_eq!(rig.denial(&user("al")).await, (Reason::TooFast, Duration::from_secs(1)));
    rig.settle(&user("al"), Settlement::new().permit(&permit)).await;
    assert_eq!(rig.admitted(&user("al"), 9).await, 1);
}

pub async fn a_place_needs_its_permit<S: Subject>() {
    let rig = Rig::<S>::new(&["name = 'tokens', by = ['user'], limit = '9/day', unit = 'tokens'", EXPORTS]).await;
    rig.admit(&user("al")).await;
    let unpermitted = rig.policy.settle(&user("al"), &Settlement::new().used(&[("tokens", 4)])).await;
    assert_error(unpermitted, ErrorKind::BadPermit, "\"exports\" limits requests in flight");
    let other = rig.admit(&user("bo")).await;
    rig.settle(&user("al"), Settlement::new().permit(&other)).await;
    assert_eq!(rig.remaining(&user("al")).await, [9, 4]);
}

pub async fn places_that_are_never_given_back_expire<S: Subject>() {
    let rig = Rig::<S>::new(&[EXPORTS]).await;
    let late = rig.admit(&user("al")).await;
    assert_eq!(rig.admitted(&user("al"), 9).await, 4);
    rig.clock.advance(10 * MINUTE - Duration::from_secs(1));
    assert_eq!(rig.admitted(&user("al"), 1).await, 0);
    rig.clock.advance(10 * MINUTE + Duration::from_secs(1));
    assert_eq!(rig.admitted(&user("al"), 9).await, 5);
    rig.settle(&user("al"), Settlement::new().permit(&late)).await;
    assert_eq!(rig.admitted(&user("al"), 1).await, 0, "an expired place cannot free another's");
}

pub async fn a_denial_by_another_rule_takes_no_place<S: Subject>() {
    let rig = Rig::<S>::new(&[EXPORTS, "name = 'rate', by = ['user'], limit = '2/day'"]).await;
    assert_eq!(rig.admitted(&user("al"), 9).await, 2);
    assert_eq!(rig.remaining(&user("al")).await, [3, 0]);
}

pub async fn plans_have_their_own_places<S: Subject>() {
    let rig = Rig::<S>::new(&[&format!("{EXPORTS}, plans.pro = 7, overrides.acme = 1")]).await;
    assert_eq!(rig.admitted(&user("acme"), 9).await, 1);
    assert_eq!(rig.admitted(&user("al"), 9).await, 5);
    assert_eq!(rig.admitted(&user("al").plan("pro"), 9).await, 2);
    assert_eq!(rig.admitted(&user("al").limits(&[("exports", Quota::concurrent(8, HOUR))]), 9).await, 1);
}
