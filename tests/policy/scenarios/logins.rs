//! Counting by status, and lockouts.

use super::*;

const LOGIN: &str = "name = 'login', by = ['user', 'ip'], limit = '5/15min', count_status = [401], reset_status = [200], lockout = '1h'";

fn login(name: &str) -> Request<'_> {
    user(name).ip([192, 0, 2, 1])
}

impl<S: Subject> Rig<S> {
    async fn attempt(&self, name: &str, status: u16) {
        let permit = self.admit(&login(name)).await;
        self.settle(&login(name), Settlement::new().status(status).permit(&permit)).await;
    }
}

pub async fn only_five_of_forty_guesses_in_flight_pass<S: Subject>() {
    let rig = Rig::<S>::new(&[LOGIN]).await;
    assert_eq!(rig.admitted(&login("al"), 5).await, 5);
    assert_eq!(rig.denial(&login("al")).await, (Reason::TooFast, HOUR));
    assert_eq!(rig.admitted(&login("al"), 34).await, 0);
    assert_eq!(rig.admitted(&login("al").ip([192, 0, 2, 2]), 1).await, 1);
}

pub async fn a_success_clears_the_count_and_other_statuses_cost_nothing<S: Subject>() {
    let rig = Rig::<S>::new(&[LOGIN]).await;
    for status in [401, 401, 500, 400, 401, 302] {
        rig.attempt("al", status).await;
    }
    assert_eq!(rig.remaining(&login("al")).await, [2]);
    rig.attempt("al", 200).await;
    assert_eq!(rig.remaining(&login("al")).await, [5]);

    // The right password was among the guesses in flight.
    let permit = rig.admit(&login("al")).await;
    assert_eq!(rig.admitted(&login("al"), 9).await, 4);
    rig.settle(&login("al"), Settlement::new().permit(&permit)).await;
    assert_eq!(rig.denial(&login("al")).await.1, HOUR, "without a status the charge stays");
    rig.settle(&login("al"), Settlement::new().status(200).permit(&permit)).await;
    assert_eq!(rig.admitted(&login("al"), 9).await, 5);
}

pub async fn a_lockout_is_not_extended_and_charges_nothing<S: Subject>() {
    let rig = Rig::<S>::new(&[LOGIN, "name = 'all', by = ['ip'], limit = '100/day', algorithm = 'fixed-window'"]).await;
    assert_eq!(rig.admitted(&login("al"), 5).await, 5);
    assert!(!rig.policy.peek(&login("al")).await.unwrap().verdict().is_allowed());
    rig.clock.advance(3 * MINUTE);
    assert_eq!(rig.admitted(&login("al"), 2).await, 1, "the peek started no lockout");

    rig.clock.advance(59 * MINUTE);
    assert_eq!(rig.denial(&login("al")).await, (Reason::LockedOut, MINUTE));
    assert_eq!(rig.remaining(&login("al")).await, [0, 94]);
    rig.clock.advance(MINUTE);
    assert_eq!(rig.admitted(&login("al"), 9).await, 5);
}

pub async fn a_wait_covers_both_the_lockout_and_the_limit<S: Subject>() {
    let rig = Rig::<S>::new(&["name = 'r', by = ['user'], limit = '1/hour', lockout = '10min'"]).await;
    assert_eq!(rig.admitted(&user("al"), 1).await, 1);
    assert_eq!(rig.denial(&user("al")).await.1, HOUR);
    rig.clock.advance(5 * MINUTE);
    assert_eq!(rig.denial(&user("al")).await.1, 55 * MINUTE);

    let too_costly = rig.check(&user("bo").cost(2)).await.verdict().denied().unwrap();
    assert_eq!(too_costly.reason(), Reason::NeverFits);
    assert_eq!(rig.admitted(&user("bo"), 1).await, 1, "only a denial as too fast locks out");
}

pub async fn a_lockout_holds_across_plans_and_reloads<S: Subject>() {
    let rig = Rig::<S>::new(&[&format!("{LOGIN}, plans.pro = '50/15min'")]).await;
    assert_eq!(rig.admitted(&login("al"), 6).await, 5);
    assert_eq!(rig.denial(&login("al").plan("pro")).await, (Reason::LockedOut, HOUR));
    rig.reload(&[&LOGIN.replace("1h", "2h")]);
    rig.clock.advance(30 * MINUTE);
    assert_eq!(rig.denial(&login("al")).await, (Reason::LockedOut, 30 * MINUTE));
    assert_eq!(rig.admitted(&login("bo"), 5).await, 5);
    assert_eq!(rig.denial(&login("bo")).await.1, 2 * HOUR);

    rig.policy.reset(&login("al").rules(&["login"])).await.unwrap();
    assert_eq!(rig.admitted(&login("al"), 1).await, 1);
}

pub async fn a_shadow_rule_locks_out_in_name_only<S: Subject>() {
    let rig =
        Rig::<S>::new(&[&format!("{LOGIN}, shadow = true"), "name = 'wide', by = [], limit = '9/s', shadow = true"])
            .await;
    assert_eq!(rig.admitted(&login("al"), 6).await, 6);
    rig.clock.advance(30 * MINUTE);
    let decision = rig.check(&login("al")).await;
    assert!(decision.verdict().is_allowed() && decision.verdict().shadow_denied());
    assert_eq!(decision.shadow_denied().collect::<Vec<_>>(), ["login"]);
}
