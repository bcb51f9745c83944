//! What a reload keeps.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use weirgate::Quota;
use weirgate::policy::{By, Change, Config, Rule};

use super::*;

fn reload(policy: &Policy, text: &str) -> Vec<Change> {
    let report = policy.reload(text.parse().unwrap()).unwrap();
    report.rules.into_iter().map(|(_, change)| change).collect()
}

#[test]
fn keys_keep_what_they_have_used_and_clones_follow() {
    let policy = frozen(&rule("r", "'user'", "3/min", ""));
    let clone = policy.clone();
    assert_eq!(run(&clone, [user("u"); 4]), "AAAD");
    assert_eq!(reload(&policy, &rule("r", "'user'", "5/min", "")), [Change::Kept]);
    assert_eq!(run(&clone, [user("u"); 3]), "AAD");
    assert_eq!(clone.check(&user("u")).quota(), Some(Quota::per_minute(5)));
    assert_eq!(counts(&clone, "r"), [5, 3, 0, 0]);
}

#[test]
fn state_follows_names_not_places() {
    let policy = frozen(&rule("r", "'user', 'endpoint'", "1/min", "paths = ['/u/{id}']\nplans.pro = '1/min'"));
    let requests = [user("u").path("/u/1"), user("u").path("/u/1").plan("pro")];
    assert_eq!(run(&policy, requests), "AA");
    let moved = rule("first", "", "9/min", "")
        + &rule(
            "r",
            "'endpoint', 'user'",
            "1/min",
            "paths = ['/a', '/u/{name}']\nplans = { a = '1/s', pro = '1/min' }",
        );
    assert_eq!(reload(&policy, &moved), [Change::Added, Change::Kept]);
    assert_eq!(run(&policy, requests), "DD");
}

#[test]
fn a_rule_that_cannot_keep_its_state_starts_fresh_and_says_why() {
    let changes = [
        (rule("r", "'user', 'ip'", "1/day", ""), "`by` changed"),
        (rule("r", "'user'", "1/day", "algorithm = 'fixed-window'"), "from token-bucket to fixed-window"),
        (rule("r", "'user'", "10_000_000_000/s", ""), "shorter period"),
    ];
    for (text, why) in changes {
        let policy = frozen(&rule("r", "'user'", "1/day", ""));
        let request = from("::1").user("u");
        assert_eq!(run(&policy, [request; 2]), "AD");
        let report = policy.reload(text.parse().unwrap()).unwrap().to_string();
        assert!(report.contains("rule \"r\" starts fresh") && report.contains(why), "{report}");
        assert_eq!(run(&policy, [request]), "A");
        assert_eq!(counts(&policy, "r"), [2, 1, 0, 0]);
    }
}

#[test]
fn a_reload_raises_max_keys_or_lets_the_table_grow_and_all_usage_stays() {
    let sized = |more: &str| format!("[[rule]]\nname = 'r'\nby = ['user']\nlimit = '1/month'\n{more}");
    let policy = frozen(&sized("max_keys = 10"));
    let admitted = |users| (0..users).filter(|n: &u32| policy.check(&user(&n.to_string())).is_allowed()).count();
    let sizes = || policy.stats().rules.iter().map(|rule| (rule.max_keys, rule.most_keys)).next().unwrap();
    let early = admitted(500);
    assert!((10..100).contains(&early), "a full month denies new keys, but {early} were admitted");

    assert_eq!(reload(&policy, &sized("max_keys = 500")), [Change::Kept]);
    assert_eq!((early + admitted(500), sizes()), (500, (500, 500)));
    assert_eq!(reload(&policy, &sized("max_keys = 10")), [Change::KeptOldSize]);
    assert!(policy.reload(sized("max_keys = 1_000_000_000_000").parse().unwrap()).is_err());

    assert_eq!(reload(&policy, &sized("")), [Change::Kept]);
    assert_eq!((admitted(3_000), admitted(3_000), sizes()), (2_500, 0, (4_000, 16_384_000)));
    assert_eq!(reload(&policy, &sized("max_keys = 4000\nwhen_full = 'evict'")), [Change::Kept]);
    assert!(admitted(20_000) >= 17_000 && policy.stats().rules[0].evictions > 0);
}

#[test]
fn lockouts_grow_with_their_rule_and_are_never_evicted() {
    let sized = |more: &str| format!("[[rule]]\nname = 'r'\nby = ['user']\nlimit = '1/h'\nlockout = '9h'\n{more}");
    let policy = frozen(&sized("max_keys = 1"));
    reload(&policy, &sized("when_full = 'evict'"));
    let is_locked_out = |n: &u32| {
        let [_, _, third] = [(); 3].map(|()| policy.check(&user(&n.to_string())));
        third.answer().unwrap().unwrap_err().reason() == weirgate::Reason::LockedOut
    };
    assert_eq!(((0..500).filter(is_locked_out).count(), policy.stats().rules[0].lockouts_dropped), (500, 0));
}

#[test]
fn a_shadow_rule_is_enforced_with_the_state_it_has() {
    let policy = frozen(&rule("r", "", "1/min", "shadow = true"));
    assert_eq!(run(&policy, [Request::new(); 2]), "--");
    assert_eq!(reload(&policy, &rule("r", "", "1/min", "")), [Change::Kept]);
    assert_eq!(run(&policy, [Request::new()]), "D");
}

#[test]
fn a_failed_reload_changes_nothing() {
    let policy = frozen(&rule("r", "'user'", "1/min", ""));
    assert_eq!(run(&policy, [user("u")]), "A");
    let raised = Config::new().rule(Rule::new("r", [By::User], Quota::per_minute(50)).max_keys(500));
    let other = Rule::new("other", [By::Ip], Quota::per_second(1));
    for bad in [other.clone().paths(["no-slash"]), other.max_keys(usize::MAX / 1024)] {
        assert!(policy.reload(raised.clone().rule(bad)).is_err());
        assert_eq!(run(&policy, [user("u")]), "D");
        assert_eq!(policy.stats().rules.len(), 1);
    }
}

#[test]
fn reloads_under_load_mint_nothing_and_lose_no_count() {
    let versions =
        [rule("r", "", "100/day", ""), rule("other", "", "1/s", "paths = ['/x']") + &rule("r", "", "90/day", "")];
    let policy = frozen(&versions[0]);
    let done = AtomicBool::new(false);
    let check = || {
        let mut checks = 0;
        while checks < 200 || !done.load(Ordering::Relaxed) {
            checks += run(&policy, [Request::new()]).len() as u64;
        }
        checks
    };
    let checks: u64 = thread::scope(|scope| {
        let checkers = [scope.spawn(check), scope.spawn(check)];
        for version in versions.iter().cycle().take(101) {
            reload(&policy, version);
        }
        done.store(true, Ordering::Relaxed);
        checkers.map(|checker| checker.join().unwrap()).iter().sum()
    });
    run(&policy, [Request::new(); 10]);
    assert_eq!(counts(&policy, "r"), [100, checks + 10 - 100, 0, 0]);
}

#[test]
fn a_reload_that_is_too_large_is_measured_with_all_of_its_tables() {
    let plans: String = (0..100).map(|plan| format!("plans.p{plan} = '1/s'\n")).collect();
    let more = format!("max_keys = 1_000_000_000\ncount_status = [401]\nlockout = '1h'\n{plans}");
    let config: weirgate::policy::Config = rule("r", "'user'", "5/min", &more).parse().unwrap();
    let mebibytes = |error: weirgate::policy::Error| error.to_string().split(' ').nth_back(1).unwrap().parse::<u64>();
    let needed = mebibytes(config.memory().unwrap_err()).unwrap();
    let refused = frozen(&rule("r", "'ip'", "5/min", "")).reload(config).unwrap_err();
    assert!(mebibytes(refused).unwrap().abs_diff(needed) <= 1);
}
