//! A request that one rule refuses, a round trip later, must cost the other rules nothing.
//!
//! Most of these tests run on one thread, so that all of a crowd starts before the first reply.

use std::time::Duration;

use tokio::task::JoinSet;
use weirgate::ManualClock;
use weirgate::policy::{Policy, Request, Verdict};
use weirgate::redis::SharedPolicy;

use crate::servers::{Cluster, Server};
use crate::support::free_port;
use crate::{connected, patient, policy, verdicts};

fn crowd(policy: &SharedPolicy, size: usize) -> JoinSet<Verdict> {
    let check = |policy: SharedPolicy| async move { policy.check(&Request::new().user("m")).await };
    (0..size).map(|_| check(policy.clone())).collect()
}

async fn admitted(crowd: JoinSet<Verdict>) -> usize {
    crowd.join_all().await.iter().filter(|verdict| verdict.is_allowed()).count()
}

#[tokio::test]
async fn refused_requests_take_no_place_in_a_queue() {
    let (server, cluster) = (Server::redis(), Cluster::start());
    let layouts = [(server.url(), true, false), (server.url(), false, true), (cluster.url(), false, false)];
    for (index, (url, queue_local, user_local)) in layouts.into_iter().enumerate() {
        for (case, limit) in ["1/h", "1/h queue 0"].into_iter().enumerate() {
            let rules = format!(
                "rule = [{{ name = 'q', by = [], limit = '1/s queue 50', local = {queue_local} }},
                         {{ name = 'u', by = ['user'], limit = '{limit}', local = {user_local} }}]"
            );
            let store = connected(patient(&url).prefix(&format!("{index}.{case}")).clock(ManualClock::new())).await;
            let policy = policy(&store, &rules);
            assert_eq!(admitted(crowd(&policy, 40)).await, 1, "{url} {rules}");
            let delay = policy.check(&Request::new().user("bob")).await.delay();
            assert_eq!(delay, Duration::from_secs(1), "{url} {rules}");
        }
    }
}

#[tokio::test]
async fn refused_requests_leave_a_local_bucket_full_though_it_refills_meanwhile() {
    let (mut server, clock) = (Server::redis(), ManualClock::new());
    let rules = "rule = [{ name = 'g', by = [], limit = '100/s', local = true },
                         { name = 'u', by = ['user'], limit = '1/h' }]";
    let policy = policy(&connected(patient(&server.url()).clock(clock.clone())).await, rules);
    assert_eq!(admitted(crowd(&policy, 1)).await, 1);

    server.process.signal("STOP");
    let waiting = crowd(&policy, 90);
    tokio::time::sleep(Duration::from_millis(20)).await;
    clock.advance(Duration::from_millis(20));
    server.process.signal("CONT");
    assert_eq!(admitted(waiting).await, 0);
    assert_eq!(verdicts(&policy, Request::new(), 101).await, "A".repeat(100) + "D");
}

#[tokio::test]
async fn a_local_rule_lets_no_more_of_a_crowd_reach_redis_than_it_has_room_for() {
    let server = Server::redis();
    for limit in ["5/h", "1/h queue 4"] {
        let rules = format!(
            "rule = [{{ name = 'g', by = [], limit = '{limit}', local = true }},
                     {{ name = 'u', by = ['user'], limit = '99/h' }}]"
        );
        let store = connected(patient(&server.url()).clock(ManualClock::new())).await;
        let verdicts = crowd(&policy(&store, &rules), 40).join_all().await;
        let denials: Vec<_> = verdicts.iter().filter_map(Verdict::denied).collect();
        assert_eq!((denials.len(), store.stats().redis_checks), (35, 5));

        let alone = Policy::with_clock(rules.parse().unwrap(), ManualClock::new()).unwrap();
        let expected = (0..6).find_map(|_| alone.check(&Request::new()).denied()).unwrap();
        assert_eq!(denials, [expected; 35]);
    }
}

#[tokio::test]
async fn a_refused_request_leaves_the_next_to_renew_a_lease() {
    let server = Server::redis();
    let rules = "rule = [{ name = 'all', by = [], limit = '1000000/day', lease = true },
                         { name = 'u', by = ['user'], limit = '0/day' }]";
    let store = connected(patient(&server.url()).clock(ManualClock::new())).await;
    let policy = policy(&store, rules);
    for name in 0..500 {
        assert!(policy.check(&Request::new()).await.is_allowed());
        assert!(!policy.check(&Request::new().user(&name.to_string())).await.is_allowed());
    }
    let renewals = store.stats().redis_checks - 500;
    assert!(renewals < 250, "{renewals}");
}

#[tokio::test]
async fn a_request_that_needs_no_redis_leaves_the_room_of_one_that_is_on_its_way() {
    let mut server = Server::redis();
    let rules = "rule = [{ name = 'g', by = [], limit = '2/h', local = true },
                         { name = 'u', by = ['user'], limit = '99/h' }]";
    let policy = policy(&connected(patient(&server.url()).clock(ManualClock::new())).await, rules);
    server.process.signal("STOP");
    let waiting = crowd(&policy, 1);
    tokio::time::sleep(Duration::from_millis(20)).await;
    assert_eq!(verdicts(&policy, Request::new(), 2).await, "AD");
    server.process.signal("CONT");
    assert_eq!(admitted(waiting).await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn refused_requests_take_no_place_in_a_queue_during_an_outage() {
    let rules =
        "rule = [{ name = 'q', by = [], limit = '1/s queue 50' }, { name = 'u', by = ['user'], limit = '1/h' }]";
    let down = format!("redis://127.0.0.1:{}", free_port());
    let policy = policy(&patient(&down).clock(ManualClock::new()).build().unwrap(), rules);
    assert_eq!(admitted(crowd(&policy, 1)).await, 1);
    let flood = |policy: SharedPolicy| async move { verdicts(&policy, Request::new().user("m"), 5_000).await };
    let floods: JoinSet<_> = (0..4).map(|_| flood(policy.clone())).collect();
    assert!(floods.join_all().await.concat().chars().all(|letter| letter == 'd'));
    assert_eq!(policy.check(&Request::new().user("bob")).await.delay(), Duration::from_secs(1));
}

#[tokio::test]
async fn a_refused_request_and_its_batch_give_back_no_more_than_they_took() {
    let (cluster, clock) = (Cluster::start(), ManualClock::new());
    let rules = |lease| {
        format!(
            "rule = [{{ name = 'all', by = [], limit = '1000/s burst 10000', lease = {lease} }},
                     {{ name = 'u', by = ['user'], limit = '0/day' }}]"
        )
    };
    let store = connected(patient(&cluster.url()).clock(clock.clone())).await;
    let other = connected(patient(&cluster.url()).clock(clock.clone())).await;
    let (leasing, exact) = (policy(&store, &rules(true)), policy(&other, &rules(false)));
    assert_eq!(verdicts(&leasing, Request::new().cost(30), 1).await, "A");
    clock.advance(Duration::from_millis(50));
    assert_eq!(verdicts(&leasing, Request::new().user("m").cost(30), 1).await, "D");
    clock.advance(Duration::from_millis(50));

    assert_eq!(verdicts(&exact, Request::new().cost(9_990), 1).await, "A");
    let early = verdicts(&exact, Request::new().cost(10), 1).await;
    store.drain().await;
    // A third store has no denial cached.
    let exact = policy(&connected(patient(&cluster.url()).clock(clock)).await, &rules(false));
    let late = verdicts(&exact, Request::new().cost(10), 2).await;
    assert_eq!((early + &late).matches('A').count(), 1);
}
