use std::time::Duration;

use weirgate::policy::{Change, Config, Policy, Request};
use weirgate::redis::{OnOutage, SharedPolicy, Store};
use weirgate::{Algorithm, ManualClock, Reason};

use crate::servers::{Cluster, Server};
use crate::support::free_port;
use crate::{connected, patient, policy, verdicts};

fn user(name: &str) -> Request<'_> {
    Request::new().user(name)
}

/// A shared policy and a local one must agree, on rules of every algorithm and kind.
async fn compare(store: &Store, clock: &ManualClock, flags: &str) {
    let mut rules = format!(
        r#"exempt.users = ["u0"]
        [[rule]]
        name = "all"
        by = []
        limit = "30/s burst 40"
        {flags}
        [[rule]]
        name = "watch"
        by = ["user"]
        limit = "2/s"
        shadow = true
        "#
    );
    for (index, algorithm) in Algorithm::ALL.iter().enumerate() {
        let (by, queue) =
            (["ip", "user"][index % 2], if *algorithm == Algorithm::LeakyBucket { "queue 7" } else { "" });
        rules += &format!(
            "[[rule]]\nname = '{algorithm}'\nalgorithm = '{algorithm}'\nby = ['{by}']\n\
             limit = '{}/s {queue}'\nplans.pro = '20/s {queue}'\nmax_keys = 100\n",
            7 + index
        );
    }
    let local = Policy::with_clock(rules.parse().unwrap(), clock.clone()).unwrap();
    let shared = policy(store, &rules);
    let mut rng = fastrand::Rng::with_seed(7);
    let (mut admitted, mut shadowed) = (0, 0);
    for step in 0..600 {
        clock.advance(Duration::from_millis(rng.u64(..60)));
        let name = format!("u{}", rng.u8(..5));
        let request = user(&name).ip([192, 0, 2, rng.u8(..4)]).plan(["", "pro"][rng.usize(..2)]).cost(rng.u64(..6));
        let (expected, found) = (local.check(&request), shared.check(&request).await);
        let facts = |verdict: &weirgate::policy::Verdict| {
            (verdict.is_allowed(), verdict.is_exempt(), verdict.shadow_denied(), verdict.is_outage())
        };
        assert_eq!(facts(&found), facts(&expected), "step {step}: {found:?} but locally {expected:?}");
        assert!(found.delay().abs_diff(expected.delay()) < Duration::from_micros(2), "step {step}");
        admitted += u32::from(found.is_allowed());
        shadowed += u32::from(found.shadow_denied());
    }
    assert!((100..550).contains(&admitted) && shadowed > 10, "{admitted} admitted, {shadowed} shadowed");
    let counts = |stats: weirgate::policy::Stats| {
        let denied: u64 = stats.rules.iter().map(|rule| rule.counts.denied).sum();
        (
            denied,
            stats
                .rules
                .iter()
                .map(|rule| (rule.counts.allowed, rule.counts.shadow_denied, rule.counts.exempt))
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(counts(shared.stats()), counts(local.stats()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shared_policy_decides_as_a_local_one() {
    let (server, cluster) = (Server::redis(), Cluster::start());
    for (url, prefix, flags) in [(server.url(), "a", ""), (server.url(), "b", "local = true"), (cluster.url(), "c", "")]
    {
        let clock = ManualClock::at(Duration::from_secs(1_800_000_000));
        compare(&connected(patient(&url).prefix(prefix).clock(clock.clone())).await, &clock, flags).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_whole_policy_is_one_call_and_a_local_rule_spares_even_that() {
    let server = Server::redis();
    let rules = r#"rule = [
        { name = "first", by = ["user"], limit = "3/day", local = true },
        { name = "all", by = [], limit = "4/day" },
        { name = "user", by = ["user"], limit = "9/day", algorithm = "sliding-log" },
    ]"#;
    let one = policy(&connected(patient(&server.url())).await, rules);
    assert_eq!(verdicts(&one, user("a"), 6).await, "AAADDD");
    // The first check also reads the markers of each shared rule.
    assert_eq!((server.calls("evalsha"), server.keys().len()), (2 + 3, 2));

    // Another server has a first layer of its own, and the same shared rules.
    let other = policy(&connected(patient(&server.url())).await, rules);
    assert_eq!(verdicts(&other, user("a"), 1).await, "A");
    for _ in 0..5 {
        assert_eq!(other.check(&user("a")).await.rule(), Some("all"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn leased_tokens_are_put_back_when_another_rule_refuses() {
    let server = Server::redis();
    let rules = r#"rule = [
        { name = "all", by = [], limit = "500/day", lease = true },
        { name = "user", by = ["user"], limit = "100/day" },
    ]"#;
    let store = connected(patient(&server.url()).clock(ManualClock::new())).await;
    let policy = policy(&store, rules);
    for name in ["a", "b", "c", "d", "e"] {
        assert_eq!(verdicts(&policy, user(name), 150).await, "A".repeat(100) + &"D".repeat(50));
    }
    assert_eq!(policy.check(&user("f")).await.rule(), Some("all"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_keeps_shared_counts_and_drops_cached_denials() {
    let server = Server::redis();
    let rules = |limit: &str| format!("rule = [{{ name = 'user', by = ['user'], limit = '{limit}' }}]");
    let policy = policy(&connected(patient(&server.url())).await, &rules("2/day"));
    assert_eq!(verdicts(&policy, user("a"), 3).await, "AAD");
    policy.reload(rules("3/day").parse().unwrap()).unwrap();
    assert_eq!(verdicts(&policy, user("a"), 2).await, "AD");

    let error = policy.reload(rules("1000000/s burst 2000000000000000").parse().unwrap()).unwrap_err().to_string();
    assert!(error.contains("user") && error.contains("in Redis"), "{error}");
    assert_eq!(verdicts(&policy, user("b"), 4).await, "AAAD");
}

#[tokio::test(flavor = "multi_thread")]
async fn in_an_outage_shared_rules_get_their_share_and_local_rules_stay_whole() {
    let url = format!("redis://127.0.0.1:{}", free_port());
    let rules = r#"rule = [
        { name = "here", by = [], limit = "5/day", local = true },
        { name = "user", by = ["user"], limit = "4/day" },
    ]"#;
    let halved = policy(&patient(&url).outage_share(0.5).build().unwrap(), rules);
    assert_eq!(verdicts(&halved, user("a"), 4).await, "aadd");
    halved.reload(rules.parse().unwrap()).unwrap();
    assert_eq!(verdicts(&halved, user("a"), 1).await, "d");
    assert_eq!(verdicts(&halved, Request::new(), 4).await, "AAAD");

    let store = patient(&url).on_outage(OnOutage::Deny).build().unwrap();
    let verdict = policy(&store, rules).check(&user("a")).await;
    assert_eq!((verdict.denied().unwrap().reason(), verdict.rule()), (Reason::Unavailable, Some("user")));
    let watching: Config = "rule = [{ name = 'w', by = [], limit = '1/day', shadow = true }]".parse().unwrap();
    assert_eq!(verdicts(&SharedPolicy::new(&store, watching).unwrap(), user("a"), 2).await, "aa");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_shard_takes_only_its_own_keys_along() {
    let mut cluster = Cluster::of(3, "cluster-require-full-coverage no");
    let store = connected(patient(&cluster.url())).await;
    let policy = policy(&store, "rule = [{ name = 'user', by = ['user'], limit = '1/day' }]");
    cluster.nodes[1].process.kill();
    let mut seen = std::collections::BTreeSet::new();
    for name in 0..30 {
        seen.insert(verdicts(&policy, user(&name.to_string()), 2).await);
    }
    assert_eq!(Vec::from_iter(seen), ["AD", "ad"]);
    assert!(!store.stats().up);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denial_under_a_tighter_limit_puts_off_the_expiry() {
    let server = Server::redis();
    let store = connected(patient(&server.url()).clock(ManualClock::new())).await;
    for algorithm in Algorithm::ALL.iter().copied() {
        let queue = if algorithm == Algorithm::LeakyBucket { "queue 4" } else { "" };
        let rules =
            |limit| format!("rule = [{{ name = 'r', by = [], algorithm = '{algorithm}', limit = '{limit} {queue}' }}]");
        server.run("FLUSHALL");
        let policy = policy(&store, &rules("5/2s"));
        assert_eq!(verdicts(&policy, Request::new(), 5).await, "AAAAA");
        policy.reload(rules("5/day").parse().unwrap()).unwrap();
        assert_eq!(verdicts(&policy, Request::new().cost(2), 1).await, "D");
        // A manual clock adds an hour.
        let hours = server.query::<u64>(&format!("TTL {}", server.keys()[0])).div_ceil(3_601);
        assert_eq!(hours, if algorithm == Algorithm::SlidingWindow { 49 } else { 25 }, "{algorithm}");

        let writes = server.calls("pexpire");
        assert_eq!(verdicts(&policy, Request::new(), 1).await, "D");
        assert_eq!(server.calls("pexpire"), writes, "the next denial writes nothing");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_calls_a_shared_rule_fresh_only_if_it_is_so_in_redis() {
    let server = Server::redis();
    let rules = |limit: &str, algorithm: &str| {
        let rest = format!("by = [], limit = '{limit}', algorithm = '{algorithm}'");
        format!("rule = [{{ name = 'shared', {rest} }}, {{ name = 'here', local = true, {rest} }}]")
    };
    let store = connected(patient(&server.url()).clock(ManualClock::new())).await;
    let policy = policy(&store, &rules("1/day", "token-bucket"));
    let fresh = |algorithm| {
        let report = policy.reload(rules("1000000000/h", algorithm).parse().unwrap()).unwrap();
        Vec::from_iter(report.rules.iter().map(|(_, change)| matches!(change, Change::Fresh(_))))
    };
    assert_eq!(verdicts(&policy, Request::new(), 1).await, "A");
    assert_eq!(fresh("token-bucket"), [false, true]);
    assert_eq!(policy.check(&Request::new().cost(1_000_000_000)).await.rule(), Some("shared"));
    assert_eq!(fresh("fixed-window"), [true, true]);
}
