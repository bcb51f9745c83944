//! Fair sharing, and the two plain limits that it replaces: one for everybody, and one for each user.
//!
//! Three fifths of the capacity are gone, so that shares are in force. No clock is steady under callgrind, so every
//! limit is too slow to refill meanwhile.

use std::hint::black_box;

use weirgate::policy::{Policy, Request};
use weirgate::{Limiter, Quota, check_all};

const CAPACITY: u64 = 10_000_000;
const SPENT: u64 = CAPACITY / 5 * 3;
const USERS: usize = 1_000;

#[inline(never)]
fn counted_users(users: &[&str], admits: impl Fn(&str, u64) -> bool) -> usize {
    users.iter().filter(|user| admits(black_box(user), 1)).count()
}

/// Makes this many counted checks, of many known users or of one who is over its limit, and tells how many pass.
pub fn run(work: &str, checks: usize) -> usize {
    let names = Vec::from_iter((0..USERS).map(|user| format!("user-{user}")));
    let users = Vec::from_iter(names.iter().map(|name| if work.ends_with("denied") { "heavy" } else { name }));
    let users = users.repeat(checks / USERS);
    let warm_up = |admits: &dyn Fn(&str, u64) -> bool| {
        assert!(admits("heavy", SPENT) && names.iter().all(|name| admits(name, 1)));
    };
    let (all, each) = (Quota::per_day(1_000).burst(CAPACITY), Quota::per_day(1_000).burst(SPENT));
    if work.starts_with("two-limiters") {
        let (all, each) = (Limiter::builder(all).max_keys(1).build().unwrap(), Limiter::<str>::new(each));
        let admits = |user: &str, cost| check_all(&mut [all.claim(&(), cost), each.claim(user, cost)]).is_ok();
        warm_up(&admits);
        return counted_users(&users, admits);
    } else if work.starts_with("fair-limiter") {
        let fair = Limiter::<str>::builder(all).build_fair().unwrap();
        let admits = |user: &str, cost| fair.check_n(user, cost).is_ok();
        warm_up(&admits);
        return counted_users(&users, admits);
    }

    let counts_places = work.ends_with("concurrent");
    let [all, each] = [all, each].map(|quota| match counts_places {
        true => "concurrent = 100_000".to_owned(),
        false => format!("limit = '{quota}'"),
    });
    let mut rules = match work.starts_with("fair-") {
        true => format!("{{ name = 'all', by = [], {all}, fair_by = ['user'] }}"),
        false => format!("{{ name = 'all', by = [], {all} }}, {{ name = 'each', by = ['user'], {each} }}"),
    };
    if work.ends_with("and-one") {
        rules += &format!(", {{ name = 'ip', by = ['ip'], {all} }}");
    }
    let policy: Policy = format!("rule = [{rules}]").parse().unwrap();
    let admits = |user: &str, cost| policy.check(&Request::new().ip([192, 0, 2, 1]).user(user).cost(cost)).is_allowed();
    warm_up(&admits);
    counted_users(&users, admits)
}
