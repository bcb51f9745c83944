//! Counting by status, and lockouts.

use super::*;

const LOGIN: &str = "name = 'login', by = ['user', 'ip'], limit = '5/15min', count_status = [401], reset_status = [200], lockout = '1h'";

fn login(name: &str) -> Request<'_> {
    user(name).ip([192, 0, 2, 1])
}

impl<S: Subject> Rig<S> {
    async fn attempt(&self, name: &str, status: u16) {
        let permit = self.admit(&login(name)).await;
        self.settle(&Request::new(), Settlement::new().status(status).permit(&permit)).await;
    }

    async fn fail(&self, name: &str, times: usize) {
        for _ in 0..times {
            self.attempt(name, 401).await;
        }
    }
}

pub async fn only_five_of_forty_guesses_in_flight_pass<S: Subject>() {
    let rig = Rig::<S>::new(&[LOGIN]).await;
    assert_eq!(rig.admitted(&login("al"), 5).await, 5);
    assert_eq!(rig.denial(&login("al")).await, (Reason::TooFast, 3 * MINUTE));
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
    rig.fail("al", 4).await;
    assert_eq!(rig.admitted(&login("al"), 9).await, 0);
    rig.settle(&login("al"), Settlement::new().status(200).permit(&permit)).await;
    assert_eq!(rig.admitted(&login("al"), 9).await, 5);
}

pub async fn a_lockout_is_not_extended_and_charges_nothing<S: Subject>() {
    let rig = Rig::<S>::new(&[LOGIN, "name = 'all', by = ['ip'], limit = '100/day', algorithm = 'fixed-window'"]).await;
    rig.fail("al", 5).await;
    rig.clock.advance(3 * MINUTE);
    assert_eq!(rig.admitted(&login("al"), 2).await, 0);

    rig.clock.advance(56 * MINUTE);
    assert_eq!(rig.denial(&login("al")).await, (Reason::LockedOut, MINUTE));
    assert_eq!(rig.remaining(&login("al")).await, [0, 95]);
    rig.clock.advance(MINUTE);
    assert_eq!(rig.admitted(&login("al"), 9).await, 5);
}

pub async fn a_wait_covers_both_the_lockout_and_the_limit<S: Subject>() {
    let rig = Rig::<S>::new(&["name = 'r', by = ['user'], limit = '1/hour', lockout = '10min'"]).await;
    assert_eq!(rig.admitted(&user("al"), 1).await, 1);
    assert!(!rig.policy.peek(&user("al")).await.unwrap().verdict().is_allowed());
    assert_eq!(rig.denial(&user("al")).await, (Reason::TooFast, HOUR), "the peek started no lockout");
    rig.clock.advance(5 * MINUTE);
    assert_eq!(rig.denial(&user("al")).await.1, 55 * MINUTE);

    let too_costly = rig.check(&user("bo").cost(2)).await.verdict().denied().unwrap();
    assert_eq!(too_costly.reason(), Reason::NeverFits);
    assert_eq!(rig.admitted(&user("bo"), 1).await, 1, "only a denial as too fast locks out");
}

pub async fn a_lockout_holds_across_plans_and_reloads<S: Subject>() {
    let rig = Rig::<S>::new(&[&format!("{LOGIN}, plans.pro = '50/15min'")]).await;
    rig.fail("al", 5).await;
    assert_eq!(rig.denial(&login("al").plan("pro")).await, (Reason::LockedOut, HOUR));
    rig.reload(&[&LOGIN.replace("1h", "2h")]);
    rig.clock.advance(30 * MINUTE);
    assert_eq!(rig.denial(&login("al")).await, (Reason::LockedOut, 30 * MINUTE));
    rig.fail("bo", 5).await;
    assert_eq!(rig.denial(&login("bo")).await.1, 2 * HOUR);

    rig.policy.reset(&login("al").rules(&["login"])).await.unwrap();
    assert_eq!(rig.admitted(&login("al"), 1).await, 1);
}

pub async fn a_shadow_rule_locks_out_in_name_only<S: Subject>() {
    let rig =
        Rig::<S>::new(&[&format!("{LOGIN}, shadow = true"), "name = 'wide', by = [], limit = '9/s', shadow = true"])
            .await;
    rig.fail("al", 5).await;
    rig.clock.advance(30 * MINUTE);
    let decision = rig.check(&login("al")).await;
    assert!(decision.verdict().is_allowed() && decision.verdict().shadow_denied());
    assert_eq!(decision.shadow_denied().collect::<Vec<_>>(), ["login"]);
}

pub async fn eight_right_passwords_at_once_lock_nobody_out<S: Subject>() {
    for rule in [LOGIN.to_owned(), LOGIN.replace("reset_status = [200], ", "")] {
        let (rig, mut permits) = (Rig::<S>::new(&[&rule]).await, Vec::new());
        for _ in 0..5 {
            permits.push(rig.admit(&login("al")).await);
        }
        for _ in 0..3 {
            assert_eq!(rig.denial(&login("al")).await.0, Reason::TooFast);
        }
        for permit in &permits {
            rig.settle(&Request::new(), Settlement::new().status(200).permit(permit)).await;
        }
        assert_eq!(rig.admitted(&login("al"), 9).await, 5, "{rule}");
    }
}

pub async fn the_fifth_settled_failure_locks_out<S: Subject>() {
    for algorithm in ["token-bucket", "sliding-window", "fixed-window"] {
        let rig = Rig::<S>::new(&[&format!("{LOGIN}, algorithm = '{algorithm}'")]).await;
        // Four failures beside an attempt in flight are not five.
        let slow = rig.admit(&login("al")).await;
        rig.fail("al", 4).await;
        rig.settle(&Request::new(), Settlement::new().status(500).permit(&slow)).await;
        // This one has no permit and, as after a hang-up, no status.
        assert_eq!(rig.admitted(&login("al"), 1).await, 1, "{algorithm}");
        rig.settle(&login("al"), Settlement::new()).await;
        rig.clock.advance(Duration::from_secs(181));
        assert_eq!(rig.denial(&login("al")).await, (Reason::LockedOut, HOUR - Duration::from_secs(181)));
    }
}

pub async fn a_repeated_failure_is_one_failure_and_a_repeated_success_clears_nothing<S: Subject>() {
    let rig = Rig::<S>::new(&[LOGIN]).await;
    let (right, wrong) = (rig.admit(&login("al")).await, rig.admit(&login("al")).await);
    let success = Settlement::new().status(200).permit(&right);
    rig.settle(&Request::new(), success).await;
    for _ in 0..9 {
        rig.settle(&Request::new(), Settlement::new().status(401).permit(&wrong)).await;
    }
    rig.fail("al", 4).await;
    rig.settle(&Request::new(), success).await;
    assert_eq!(rig.denial(&login("al")).await, (Reason::LockedOut, HOUR));
}

pub async fn a_caller_that_cannot_wait_is_not_locked_out<S: Subject>() {
    let rig = Rig::<S>::new(&["name = 'r', by = ['user'], limit = '1/s queue 2', lockout = '1h'"]).await;
    let (hasty, second) = (user("al").max_delay(Duration::from_millis(500)), Duration::from_secs(1));
    assert_eq!(rig.admitted(&hasty, 1).await, 1);
    assert_eq!(rig.denial(&hasty).await, (Reason::TooFast, second / 2));
    assert_eq!(rig.admitted(&user("al"), 2).await, 2);
    assert_eq!(rig.denial(&hasty).await.1, HOUR, "a full queue is over the limit");

    rig.reload(&["name = 'r', by = ['user'], limit = '1/s queue 2'"]);
    assert_eq!(rig.denial(&hasty).await.1, 5 * second / 2, "the queue must also be short enough");
}

pub async fn every_rule_that_is_exceeded_starts_its_lockout<S: Subject>() {
    for first in ["", ", local = true"] {
        let by_both = format!("name = 'both', by = ['user', 'ip'], limit = '1/h', lockout = '2h'{first}");
        let rig = Rig::<S>::new(&[&by_both, "name = 'ip', by = ['ip'], limit = '2/h', lockout = '24h'"]).await;
        for name in ["a", "a", "a", "b", "a", "a"] {
            let _ = rig.check(&login(name)).await;
        }
        rig.clock.advance(3 * HOUR);
        assert_eq!(rig.denial(&login("c")).await, (Reason::LockedOut, 21 * HOUR));
    }
}

pub async fn a_named_rule_needs_no_path_or_method<S: Subject>() {
    let rig = Rig::<S>::new(&[
        "name = 'login', by = ['user'], limit = '1/h', lockout = '2h', paths = ['/login'], methods = ['POST']",
        "name = 'each', by = ['user', 'endpoint'], limit = '9/h', paths = ['/login']",
    ])
    .await;
    assert_eq!(rig.admitted(&user("z").method("POST").path("/login"), 2).await, 1);
    let named = user("z").rules(&["login", "login"]);
    for request in [named, named.path("/login"), named.method("post")] {
        assert_eq!(rig.denial(&request).await, (Reason::LockedOut, 2 * HOUR));
        assert_eq!(rig.remaining(&request).await, [0]);
    }
    for other in [named.path("/other"), named.method("GET"), named.user(""), user("z")] {
        assert!(rig.check(&other).await.rules().is_empty(), "{other:?}");
    }
    assert_error(rig.policy.try_check(&user("z").rules(&["each"])).await, ErrorKind::MissingKey, "endpoint");
}
