//! A limit for one customer, and calendar months.

use weirgate::Quota;

use super::*;

const MONTHLY: &str = "name = 'r', by = ['user'], limit = '3/month', adjustable = true";

fn limit(text: &str) -> [(&'static str, Quota); 1] {
    [("r", text.parse().unwrap())]
}

pub async fn the_first_limit_that_is_given_applies<S: Subject>() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        let rule = "name = 'r', by = ['user'], limit = '1/hour', plans.pro = '2/hour', overrides.acme = '3/hour'";
        let rig = Rig::<S>::new(&[&format!("{rule}, algorithm = '{algorithm}'")]).await;
        let given = limit("4/hour");
        let requests =
            [user("al").plan("new"), user("bo").plan("pro"), user("acme").plan("pro"), user("cy").limits(&given)];
        for (count, request) in (1..).zip(requests) {
            assert_eq!(rig.admitted(&request, 9).await, count, "{algorithm}");
            assert_eq!(rig.check(&request).await.verdict().quota().unwrap().count(), count as u64);
        }
        assert_eq!(rig.check(&user("acme").limits(&given)).await.verdict().quota().unwrap().count(), 4);
    }
}

pub async fn a_raised_limit_counts_what_was_used<S: Subject>() {
    let rig = Rig::<S>::new(&[&format!("{MONTHLY}, plans.pro = '6/month'")]).await;
    assert_eq!(rig.admitted(&user("al"), 9).await, 3);
    assert_eq!(rig.admitted(&user("al").limits(&limit("5/month")), 9).await, 2);
    assert_eq!(rig.admitted(&user("al").plan("pro"), 9).await, 1);
    assert_eq!(rig.policy.peek(&user("al")).await.unwrap().rules()[0].overdrawn(), Some(3));
}

pub async fn a_cut_limit_locks_out_for_one_period_at_most<S: Subject>() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-log"] {
        let rule =
            format!("name = 'r', by = ['user'], limit = '1000/min', adjustable = true, algorithm = '{algorithm}'");
        let (rig, cut) = (Rig::<S>::new(&[&rule]).await, limit("10/min"));
        assert_eq!(rig.admitted(&user("al").cost(1_000), 1).await, 1);
        let (_, wait) = rig.denial(&user("al").limits(&cut)).await;
        assert!(wait <= MINUTE, "{algorithm}: {wait:?}");
        rig.clock.advance(MINUTE);
        assert_eq!(rig.admitted(&user("al").limits(&cut), 20).await, 10, "{algorithm}");
    }
}

pub async fn a_month_turns_on_the_first<S: Subject>() {
    for more in ["", ", adjustable = true"] {
        let rig =
            Rig::<S>::new(&[&format!("name = 'r', by = ['user'], limit = '1_000_000_000_000/month'{more}")]).await;
        assert_eq!(rig.admitted(&user("al").cost(999_999_999_999), 1).await, 1);
        assert_eq!(rig.admitted(&user("al"), 2).await, 1);
        assert_eq!(rig.denial(&user("al")).await.1, 2 * DAY, "February has a 29th");
        rig.clock.advance(2 * DAY);
        assert_eq!(rig.admitted(&user("al").cost(1_000_000_000_000), 1).await, 1);
        assert_eq!(rig.denial(&user("al")).await.1, 31 * DAY);
    }
}
