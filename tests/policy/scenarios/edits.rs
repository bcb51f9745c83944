//! An edit that gives a rule other tables or keys loses no usage, and counts none twice.

use weirgate::policy::Settlement;

use super::*;

/// Each has ten units a day or a month, and twenty for the plan `pro`.
const RATES: [&str; 6] = [
    "limit = '10/month', plans.pro = '20/month'",
    "limit = '10/day', plans.pro = '20/day', algorithm = 'fixed-window'",
    "limit = '10/day', plans.pro = '20/day', algorithm = 'sliding-window'",
    "limit = '10/day', plans.pro = '20/day', algorithm = 'sliding-log'",
    "limit = '10/day', plans.pro = '10/day burst 20'",
    "limit = '10/day queue 9', plans.pro = '10/day queue 19', algorithm = 'leaky-bucket'",
];

/// The rule as it is, and with the first override.
pub fn shapes(limit: &str) -> [String; 2] {
    let rule = format!("name = 'r', by = ['user'], {limit}");
    let of_bo = limit.split_once(" = ").unwrap().1.split(',').next().unwrap().replacen("10", "30", 1);
    [rule.clone(), format!("{rule}, overrides.bo = {of_bo}")]
}

pub fn without_plans(limit: &str) -> String {
    limit.split(", ").filter(|part| !part.starts_with("plans")).collect::<Vec<_>>().join(", ")
}

pub fn rates() -> impl Iterator<Item = String> {
    RATES.into_iter().map(without_plans)
}

pub async fn usage_outlasts_the_first_override_and_the_last<S: Subject>() {
    for limit in rates() {
        let ([plain, adjustable], al) = (shapes(&limit), user("al"));
        let rig = Rig::<S>::new(&[&plain]).await;
        assert_eq!([rig.admitted(&al, 3).await, rig.admitted(&user("bo"), 11).await], [3, 10]);
        for (rule, left) in [(&adjustable, 7), (&plain, 5), (&adjustable, 3)] {
            assert_eq!(rig.reload(&[rule]), "1 rule is kept with its state");
            assert_eq!((rig.remaining(&al).await, rig.admitted(&al, 2).await), (vec![left], 2), "{limit}");
        }
        if !limit.contains("queue") {
            assert_eq!(rig.admitted(&user("bo"), 30).await, 20, "{limit}");
        }
        rig.reload(&[&plain]);
        assert_eq!([rig.admitted(&al, 5).await, rig.admitted(&user("bo"), 1).await], [1, 0], "{limit}");
        // What was used under the override is no overdraft.
        rig.clock.advance(2 * DAY);
        assert_eq!([rig.admitted(&al, 11).await, rig.admitted(&user("bo"), 11).await], [10, 10], "{limit}");
    }
}

pub async fn plans_are_summed_once_however_often_the_shape_changes<S: Subject>() {
    for limit in RATES {
        let (plain, free, pro) = (shapes(limit)[0].clone(), user("al"), user("al").plan("pro"));
        let (rig, adjustable) = (Rig::<S>::new(&[&plain]).await, format!("{plain}, adjustable = true"));
        assert_eq!([rig.admitted(&free, 3).await, rig.admitted(&pro, 2).await], [3, 2]);
        let left = || async { [rig.remaining(&free).await[0], rig.remaining(&pro).await[0]] };
        for _ in 0..3 {
            for rule in [&adjustable, &plain] {
                rig.reload(&[rule]);
                assert_eq!(left().await, [5, 15], "{rule}");
            }
        }
        assert_eq!([rig.admitted(&free, 1).await, rig.admitted(&pro, 3).await], [1, 3]);
        assert_eq!(left().await, [4, 12], "{limit}");
        rig.reload(&[&adjustable]);
        assert_eq!(left().await, [1, 11], "{limit}");

        rig.policy.reset(&free.rules(&["r"])).await.unwrap();
        for rule in [&adjustable, &plain] {
            rig.reload(&[rule]);
            assert_eq!(left().await, [10, 20], "{rule}");
        }
    }
}

pub async fn carried_usage_refills_as_if_nothing_had_been_edited<S: Subject>() {
    for (limit, first) in rates().flat_map(|limit| [(limit.clone(), 0), (limit, 1)]) {
        let (shapes, al) = (shapes(&limit), user("al"));
        let [edited, steady] = [Rig::<S>::new(&[&shapes[first]]).await, Rig::<S>::new(&[&shapes[first]]).await];
        for step in 0..24 {
            if step % 7 == 3 {
                edited.reload(&[&shapes[(first + 1 + step / 7) % 2]]);
            }
            // A log's units are carried at the time of its newest, so its key comes once a period.
            let wanted = if limit.contains("log") { 11 * usize::from(step % 6 == 0) } else { 3 };
            assert_eq!(edited.admitted(&al, wanted).await, steady.admitted(&al, wanted).await, "{limit}, step {step}");
            assert_eq!(edited.remaining(&al).await, steady.remaining(&al).await, "{limit}, step {step}");
            [&edited, &steady].iter().for_each(|rig| rig.clock.advance(4 * HOUR + 7 * MINUTE));
        }
    }
}

pub async fn a_permit_from_before_the_edit_settles<S: Subject>() {
    for (limit, first) in RATES.into_iter().flat_map(|limit| [(limit, 0), (limit, 1)]) {
        let shapes = shapes(&format!("{limit}, unit = 'tokens'"));
        let (rig, al) = (Rig::<S>::new(&[&shapes[first]]).await, user("al").costs(&[("tokens", 2)]));
        let permits = [rig.admit(&al).await, rig.admit(&al).await, rig.admit(&al).await, rig.admit(&al).await];
        for (edit, (permit, (used, left))) in (first + 1..).zip(permits.iter().zip([(0, 4), (3, 3), (1, 4), (0, 6)])) {
            rig.reload(&[&shapes[edit % 2]]);
            for _repeat in 0..2 {
                rig.settle(&Request::new(), Settlement::new().permit(permit).used(&[("tokens", used)])).await;
                assert_eq!(rig.remaining(&al).await, [left], "{limit}, edit {edit}");
            }
        }
    }
}

pub async fn places_from_before_the_edit_stay_taken_and_come_back<S: Subject>() {
    for first in 0..2 {
        let plain = "name = 'r', by = ['user'], concurrent = 3, plans.pro = 5";
        let shapes = [plain.to_owned(), format!("{plain}, overrides.bo = 9")];
        let (rig, al) = (Rig::<S>::new(&[&shapes[first]]).await, user("al"));
        let mut permits = vec![rig.admit(&al).await, rig.admit(&al).await];
        rig.reload(&[&shapes[1 - first]]);
        permits.insert(1, rig.admit(&al).await);
        assert_eq!(rig.admitted(&al, 1).await, 0);
        for (permit, left) in permits.iter().zip(1..) {
            rig.settle(&Request::new(), Settlement::new().permit(permit)).await;
            assert_eq!(rig.remaining(&al).await, [left]);
        }
        rig.reload(&[&shapes[first]]);
        assert_eq!(rig.admitted(&al, 4).await, 3);
    }
}

pub async fn a_limit_beyond_the_range_of_its_table_keeps_the_usage<S: Subject>() {
    let rule = |count| format!("name = 'r', by = ['user'], limit = '{count}/day', algorithm = 'sliding-window'");
    let rig = Rig::<S>::new(&[&rule(10)]).await;
    assert_eq!(rig.admitted(&user("al"), 4).await, 4);
    assert_eq!(rig.reload(&[&rule(1_000_000)]), "1 rule is kept with its state");
    assert_eq!((rig.admitted(&user("al"), 1).await, rig.remaining(&user("al")).await), (1, vec![999_995]));
    rig.reload(&[&format!("{}, adjustable = true", rule(10))]);
    assert_eq!(rig.remaining(&user("al")).await, [5]);
}

pub async fn a_permit_from_before_a_reset_in_the_other_shape_gives_nothing_back<S: Subject>() {
    for (first, goes_back) in [(0, false), (0, true), (1, false), (1, true)] {
        let shapes = shapes("limit = '10/month', plans.pro = '20/month', unit = 'tokens'");
        let (rig, al) = (Rig::<S>::new(&[&shapes[first]]).await, user("al").plan("pro"));
        let permit = rig.admit(&al.costs(&[("tokens", 5)])).await;
        rig.reload(&[&shapes[1 - first]]);
        rig.policy.reset(&al.rules(&["r"])).await.unwrap();
        rig.reload(&[&shapes[if goes_back { first } else { 1 - first }]]);
        rig.admit(&al.costs(&[("tokens", 9)])).await;
        rig.settle(&Request::new(), Settlement::new().permit(&permit).used(&[("tokens", 0)])).await;
        assert_eq!(rig.remaining(&al).await, [11], "{first} {goes_back}");
    }
}

pub async fn settled_failures_are_carried_and_reset_in_both_shapes<S: Subject>() {
    for first in 0..2 {
        let shapes = shapes("limit = '10/h', count_status = [401], lockout = '1day'");
        let (rig, al) = (Rig::<S>::new(&[&shapes[first]]).await, user("al"));
        let (rig, al) = (&rig, al);
        let fail = |times| async move {
            for _ in 0..times {
                rig.settle(&Request::new(), Settlement::new().permit(&rig.admit(&al).await).status(401)).await;
            }
        };
        fail(9).await;
        rig.reload(&[&shapes[1 - first]]);
        fail(1).await;
        assert_eq!(rig.denial(&al).await.0, Reason::LockedOut);
        rig.policy.reset(&al.rules(&["r"])).await.unwrap();
        rig.reload(&[&shapes[first]]);
        fail(9).await;
        assert_eq!(rig.admitted(&al, 2).await, 1);
    }
}

/// It does not hold while the old version runs beside the new, so it is not among those that every subject passes.
pub async fn a_faster_limit_keeps_its_retry_time_and_its_rate<S: Subject>() {
    let slow = "name = 'r', by = ['user'], limit = '100/h'";
    let fast = "'10000/h burst 50'";
    for edited in [slow.replace("'100/h'", fast) + ", adjustable = true", format!("{slow}, overrides.al = {fast}")] {
        let rig = Rig::<S>::new(&[slow]).await;
        assert_eq!(rig.admitted(&user("al").cost(100), 1).await, 1);
        rig.reload(&[&edited]);
        for most in [19_000].into_iter().chain([360; 60]) {
            let wait = rig.denial(&user("al")).await.1;
            rig.clock.advance(wait);
            assert!(wait.as_millis() <= most && rig.admitted(&user("al"), 1).await == 1, "{edited}: {wait:?}");
        }
    }
}
