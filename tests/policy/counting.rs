//! Each rule's counters.

use std::sync::Barrier;
use std::thread;

use super::*;

#[test]
fn an_exempt_request_counts_for_the_rules_that_it_skipped() {
    let rules = rule("a", "", "1/min", "paths = ['/a']") + &rule("user", "'user'", "1/min", "paths = ['/a', '/b']");
    let policy = frozen(&format!("exempt.users = ['cron']\n{rules}"));
    assert_eq!(run(&policy, ["/a", "/a", "/b", "/c"].map(|p| user("cron").path(p))), "EEEE");
    assert_eq!(run(&policy, [path("/a"), path("/b"), path("/c")]), "A--");
    assert_eq!([counts(&policy, "a"), counts(&policy, "user")], [[1, 0, 0, 2], [0, 0, 0, 3]]);
    let unmatched = policy.stats().unmatched;
    assert_eq!((unmatched.allowed, unmatched.exempt), (2, 1));
}

#[test]
fn no_count_is_lost_among_more_threads_than_lanes() {
    let threads = 2 * thread::available_parallelism().unwrap().get() + 24;
    let policy = frozen(&rule("r", "", "100/day", ""));
    // The second round takes over the lanes of the first.
    for round in 1..=2 {
        let all_seated = Barrier::new(threads);
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    run(&policy, [Request::new()]);
                    all_seated.wait();
                    run(&policy, [Request::new(); 999]);
                });
            }
        });
        assert_eq!(counts(&policy, "r"), [100, round * threads as u64 * 1000 - 100, 0, 0]);
    }
}

#[test]
fn table_figures_are_by_rule_and_never_go_down() {
    let rules = |by| {
        rule("evicts", by, "1/day", "max_keys = 8\npaths = ['/e']")
            + &rule("denies", by, "1/day", "max_keys = 8\npaths = ['/d']\nwhen_full = 'deny'")
    };
    let policy = frozen(&rules("'user'"));
    let names: Vec<_> = (0..1000).map(|i| i.to_string()).collect();
    assert_eq!(run(&policy, names.iter().map(|name| user(name).path("/e"))), "A".repeat(1000));
    let refused = run(&policy, names.iter().map(|name| user(name).path("/d"))).matches('D').count() as u64;

    let figures = || -> Vec<_> {
        policy.stats().rules.iter().map(|rule| (rule.keys_in_debt as u64, rule.evictions, rule.table_full)).collect()
    };
    let held = figures()[0].0;
    assert!(refused > 500 && (8..500).contains(&held));
    assert_eq!(figures(), [(held, 1000 - held, 0), (1000 - refused, 0, refused)]);
    for (by, back) in [("'ip'", 0), ("'ip'", 0), ("'user'", 1)] {
        policy.reload(rules(by).parse().unwrap()).unwrap();
        assert_eq!(figures(), [(back * held, 1000 - held, 0), (back * (1000 - refused), 0, refused)]);
    }
}

#[test]
fn a_full_plan_shows_beside_an_empty_one_and_a_shared_bucket_is_never_full() {
    let policy = frozen(
        &(rule("user", "'user'", "1/min", "max_keys = 10\nplans.pro = '2/min'")
            + &rule("all", "", "99/min", "max_keys = 1")),
    );
    (0..9).for_each(|i| assert_eq!(run(&policy, [user(&i.to_string())]), "A"));
    assert_eq!(Vec::from_iter(policy.stats().rules.iter().map(|rule| rule.fill_ratio)), [0.9, 0.0]);
}

#[test]
fn a_log_s_budget_is_the_rule_s_and_its_merges_are_counted() {
    let merges = |budget: &str| {
        let (policy, clock) =
            on_clock(&rule("r", "'user'", "500/hour", &format!("algorithm = 'sliding-log'\n{budget}")));
        for _ in 0..400 {
            clock.advance(std::time::Duration::from_secs(1));
            assert_eq!(run(&policy, [user("al")]), "A");
        }
        let merges = policy.stats().rules[0].log_merges;
        #[cfg(feature = "metrics")]
        assert!(
            weirgate::metrics::render(&policy).contains(&format!("weirgate_log_merges_total{{rule=\"r\"}} {merges}\n"))
        );
        merges
    };
    assert!(merges("log_budget_mib = 0") > 0);
    assert_eq!(merges("log_budget_mib = 8"), 0);
}
