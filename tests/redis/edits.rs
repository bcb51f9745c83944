//! An edit that gives a rule other keys: by restart, beside the old version and in a crowd.
//! `scenarios::edits` has what holds after a reload on every store.

use std::time::Duration;

use weirgate::ManualClock;
use weirgate::policy::Request;
use weirgate::redis::{SharedPolicy, Store};

use crate::scenarios::edits::{rates, shapes};
use crate::scenarios::released;
use crate::servers::{Cluster, Server, VALKEY};
use crate::{connected, patient, policy, verdicts};

fn user(name: &str) -> Request<'_> {
    Request::new().user(name)
}

fn start(store: &Store, rule: &str) -> SharedPolicy {
    policy(store, &format!("rule = [{{ max_keys = 500, {rule} }}]"))
}

async fn remaining(policy: &SharedPolicy, request: Request<'_>) -> u64 {
    policy.peek(&request).await.unwrap().rules()[0].remaining().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn restarts_and_two_versions_side_by_side_hold_one_limit() {
    let (server, cluster) = (Server::redis(), Cluster::start());
    let cases = rates().flat_map(|limit| [(shapes(&limit), 0), (shapes(&limit), 1)]).enumerate();
    for (url, (case, (shapes, first))) in cases.flat_map(|case| [(server.url(), case.clone()), (cluster.url(), case)]) {
        // Redis's own clock, in windows that are too long to end during the test.
        let shapes = shapes.map(|rule| rule.replace("/day", "/400days"));
        let store = || connected(patient(&url).prefix(&case.to_string()));
        let old = start(&store().await, &shapes[first]);
        assert_eq!(verdicts(&old, user("al"), 2).await + &verdicts(&old, user("cy"), 4).await, "AAAAAA");
        let (new, restarted) = (start(&store().await, &shapes[1 - first]), start(&store().await, &shapes[first]));
        assert_eq!((new.state_warnings().await, remaining(&new, user("cy")).await), (vec![], 6));
        let mut answers = String::new();
        for policy in [&new, &old, &restarted].repeat(4) {
            answers += &verdicts(policy, user("al"), 1).await;
        }
        assert_eq!(answers, "AAAAAAAADDDD", "{url} {}", shapes[1 - first]);
        new.reset(&user("al").rules(&["r"])).await.unwrap();
        for policy in [&old, &new, &restarted] {
            assert_eq!(remaining(policy, user("al")).await, 10);
        }

        let checks = [&old, &new].repeat(20).into_iter().cloned();
        let checks = checks.map(|policy| tokio::spawn(async move { policy.check(&user("cy")).await.is_allowed() }));
        let mut admitted = 0;
        for check in Vec::from_iter(checks) {
            admitted += u64::from(check.await.unwrap());
        }
        // On a cluster, a charge that is about to be undone can keep another request out.
        let least = if url == server.url() { 6 } else { 1 };
        assert!((least..=6).contains(&admitted), "{admitted} on {url}: {}", shapes[1 - first]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_says_that_a_rule_starts_fresh_and_going_back_finds_the_usage() {
    let server = Server::redis();
    let store = connected(patient(&server.url())).await;
    let good = "name = 'r', by = ['user'], limit = '1/month'";
    let first = start(&store, good);
    assert_eq!((first.state_warnings().await, verdicts(&first, user("al"), 1).await), (vec![], "A".into()));
    for bad in [good.replace("month", "M"), good.replace("['user']", "[]")] {
        let bad = start(&store, &bad);
        assert!(matches!(&bad.state_warnings().await[..], [only] if only.contains("\"r\" starts fresh")));
        assert_eq!(verdicts(&bad, user("al"), 1).await, "A");
        let back = start(&store, good);
        assert_eq!((back.state_warnings().await, verdicts(&back, user("al"), 1).await), (vec![], "D".into()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_check_is_one_call_again_once_the_other_shape_has_refilled() {
    let (server, clock) = (Server::redis(), ManualClock::at(Duration::from_secs(1_800_000_000)));
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let [plain, adjustable] = shapes("limit = '10/day'");
    assert_eq!(verdicts(&start(&store, &plain), user("al"), 1).await, "A");
    let new = start(&store, &adjustable);
    for calls in [2, 1] {
        assert_eq!(verdicts(&new, user("al"), 1).await, "A");
        let before = server.calls("evalsha");
        assert_eq!(verdicts(&new, user("al"), 5).await, "AAAAA");
        assert_eq!(server.calls("evalsha") - before, 5 * calls);
        clock.advance(Duration::from_secs(3 * 86_400));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_keys_of_the_last_release_have_their_usage() {
    let server = Server::redis();
    for line in std::fs::read_to_string(format!("{}/redis.txt", released::SAMPLES)).unwrap().lines() {
        let words = Vec::from_iter(line.split(' '));
        let bytes = |hex: &&str| {
            Vec::from_iter((0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()))
        };
        let mut command = redis::cmd(words[0]);
        words[2..].iter().map(bytes).fold(command.arg(words[1]), |command, value| command.arg(value));
        command.exec(&mut server.connection()).unwrap();
    }
    let store = connected(patient(&server.url()).clock(ManualClock::at(released::STORED_AT))).await;
    let (text, edited) = (released::policy_text(), policy(&store, &released::policy_text()));
    edited.reload(text.replace(", adjustable = true", "").parse().unwrap()).unwrap();
    for policy in [edited, policy(&store, &text)] {
        released::assert_usage_is_whole(&policy, 14).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn plans_are_summed_beside_the_old_version_and_an_old_shared_bucket_learns_of_them() {
    let (server, cluster) = (Server::redis(), Cluster::start());
    let [plain, adjustable] = shapes("limit = '10/month', plans.pro = '20/month'");
    for url in [server.url(), cluster.url()] {
        let clock = ManualClock::at(Duration::from_secs(1_800_000_000));
        let store = |prefix| connected(patient(&url).prefix(prefix).clock(clock.clone()));
        let (free, pro) = (user("al"), user("al").plan("pro"));
        let (old, new) = (start(&store("a").await, &plain), start(&store("a").await, &adjustable));
        for (policy, request, times) in [(&old, free, 6), (&old, pro, 2), (&new, pro, 1), (&old, pro, 3)] {
            assert_eq!(verdicts(policy, request, times).await, "A".repeat(times));
        }
        assert_eq!(remaining(&new, pro).await, 8);

        let (old, new) = (start(&store("b").await, &adjustable), start(&store("b").await, &plain));
        assert_eq!(verdicts(&old, pro, 5).await + &verdicts(&new, pro, 3).await, "AAAAAAAA");
        clock.advance(Duration::from_secs(1));
        // This look starts the reading of the markers, and a later one goes by it.
        let learns = async { while remaining(&old, pro).await != 12 {} };
        tokio::time::timeout(crate::support::PATIENCE, learns).await.unwrap();
        assert_eq!(verdicts(&old, pro, 2).await + &verdicts(&new, pro, 11).await, "AAAAAAAAAAAAD");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shard_that_is_down_with_a_rules_markers_takes_only_some_keys_with_it() {
    let mut cluster = Cluster::start();
    let store = connected(patient(&cluster.url())).await;
    let rule = "name = 'r', by = ['user'], limit = '10/day'";
    assert_eq!(verdicts(&start(&store, rule), user("al"), 1).await, "A");
    let has_marker = |node: &&mut Server| !node.query::<Vec<String>>("KEYS *~shape*").is_empty();
    cluster.nodes.iter().for_each(|node| node.run("CONFIG SET cluster-require-full-coverage no"));
    cluster.nodes.iter_mut().find(has_marker).unwrap().process.kill();
    let (policy, mut answers) = (start(&store, rule), String::new());
    for name in 0..60 {
        answers += &verdicts(&policy, user(&name.to_string()), 1).await;
    }
    assert!(answers.contains('A') && answers.contains('a'), "{answers}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slower_limit_puts_off_the_expiry_of_idle_keys_by_reload_and_by_restart() {
    let (servers, cluster) = ([Server::redis(), Server::start(VALKEY, "")], Cluster::start());
    let places = servers.iter().map(|server| (server.url(), std::slice::from_ref(server)));
    for (url, nodes) in places.chain([(cluster.url(), &cluster.nodes[..])]) {
        let store = connected(patient(&url).prefix("a[*]").clock(ManualClock::new())).await;
        // A manual clock adds an hour.
        let lasting = || {
            let ttls = |node: &Server| {
                let mut ttls = redis::pipe();
                node.keys().iter().for_each(|key| _ = ttls.ttl(key));
                if ttls.is_empty() { Vec::new() } else { ttls.query::<Vec<u64>>(&mut node.connection()).unwrap() }
            };
            nodes.iter().flat_map(ttls).filter(|seconds| *seconds > 7_200).count()
        };
        for (limit, restarts) in rates().skip(1).zip([false, true, false, true, false]) {
            nodes.iter().for_each(|node| node.run("FLUSHALL"));
            let [slow, fast] = ["/day", "/min"].map(|period| shapes(&limit.replace("/day", period))[0].clone());
            let (policy, other) = (start(&store, &fast), start(&store, &fast.replace("'r'", "'r2'")));
            for name in (0..if nodes.len() == 1 && restarts { 600 } else { 20 }).map(|n| n.to_string()) {
                assert_eq!(verdicts(&policy, user(&name).cost(2), 1).await, "A");
            }
            let keys = nodes.iter().map(|node| node.keys().len()).sum::<usize>();
            assert_eq!((verdicts(&other, user("al"), 1).await, lasting()), ("A".into(), 0));
            match restarts {
                true => assert_eq!(remaining(&start(&store, &slow), user("new")).await, 10),
                false => drop(policy.reload(format!("rule = [{{ {slow} }}]").parse().unwrap()).unwrap()),
            }
            crate::support::eventually("each key lasts, and none of another rule", || lasting() == keys);
        }
    }
}
