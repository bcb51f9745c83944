//! A policy's verbs in Redis: the scenarios that a local policy passes, and what only a fleet shows.

use std::cell::RefCell;
use std::time::Duration;

use tokio::task::JoinSet;
use weirgate::policy::{Config, Decision, Error, ErrorKind, Permit, Policy, Request, Settlement};
use weirgate::redis::{OnOutage, SharedPolicy, Store};
use weirgate::{ManualClock, Reason};

use crate::scenarios::{self, HOUR, Subject};
use crate::servers::{Cluster, Server, VALKEY};
use crate::{connected, patient, policy, verdicts};

thread_local! {
    /// Where this thread's scenarios count, each under a prefix of its own.
    static URL: RefCell<String> = RefCell::default();
}

impl Subject for SharedPolicy {
    async fn new(config: Config, clock: ManualClock) -> Self {
        let builder = URL.with_borrow(|url| patient(url)).prefix(&fastrand::u64(..).to_string());
        // Under `deny`, no answer can come from this server's tables unnoticed.
        Self::new(&connected(builder.on_outage(OnOutage::Deny).clock(clock)).await, config).unwrap()
    }

    fn local(&self) -> &Policy {
        self.local()
    }

    async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.try_check(request).await
    }

    async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.peek(request).await
    }

    async fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        self.settle(request, settlement).await
    }

    async fn reset(&self, request: &Request<'_>) -> Result<(), Error> {
        self.reset(request).await
    }

    async fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        self.refund(request).await
    }
}

scenarios::test_scenarios!(SharedPolicy, every_scenario);

#[tokio::test]
async fn the_scenarios_hold_in_redis() {
    let server = Server::redis();
    URL.set(server.url());
    every_scenario().await;
    scenarios::edits::a_faster_limit_keeps_its_retry_time_and_its_rate::<SharedPolicy>().await;
}

#[tokio::test]
async fn the_scenarios_hold_in_valkey() {
    let server = Server::start(VALKEY, "");
    URL.set(server.url());
    every_scenario().await;
}

#[tokio::test]
async fn the_scenarios_hold_on_cluster() {
    let cluster = Cluster::start();
    URL.set(cluster.url());
    every_scenario().await;
}

const LOGIN: &str =
    "name = 'login', by = ['user'], limit = '5/15min', count_status = [401], reset_status = [200], lockout = '1h'";
const EXPORTS: &str = "name = 'exports', by = ['user'], concurrent = 5";
const TOKENS: &str = "name = 'tokens', by = ['user'], limit = '10000/hour', unit = 'tokens'";

fn rules(rules: &[&str]) -> String {
    let rules: Vec<_> = rules.iter().map(|rule| format!("{{ max_keys = 100, {rule} }}")).collect();
    format!("rule = [{}]", rules.join(", "))
}

fn alice() -> Request<'static> {
    Request::new().user("alice")
}

async fn store(url: &str, clock: &ManualClock) -> Store {
    connected(patient(url).clock(clock.clone())).await
}

async fn fleet(url: &str, clock: &ManualClock, list: &[&str]) -> [SharedPolicy; 2] {
    [policy(&store(url, clock).await, &rules(list)), policy(&store(url, clock).await, &rules(list))]
}

/// The permits of 40 checks at once, half of them on each server.
async fn crowd(fleet: &[SharedPolicy; 2]) -> Vec<Permit> {
    let check = |policy: SharedPolicy| async move { policy.try_check(&alice()).await.unwrap().into_permit() };
    let checks: JoinSet<_> = fleet.iter().cycle().take(40).cloned().map(check).collect();
    checks.join_all().await.into_iter().flatten().collect()
}

async fn denial(policy: &SharedPolicy, request: Request<'_>) -> (Reason, Duration) {
    let denied = policy.check(&request).await.denied().expect("a denial");
    (denied.reason(), denied.retry_after().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_on_two_servers_gets_exactly_five_and_either_server_settles() {
    let (server, cluster, clock) = (Server::redis(), Cluster::start(), ManualClock::new());
    for url in [server.url(), cluster.url()] {
        let logins = fleet(&url, &clock, &[LOGIN]).await;
        let guesses = crowd(&logins).await;
        assert_eq!(guesses.len(), 5);
        for (permit, policy) in guesses.iter().flat_map(|permit| logins.iter().map(move |policy| (permit, policy))) {
            policy.settle(&Request::new(), &Settlement::new().status(401).permit(permit)).await.unwrap();
        }
        for policy in &logins {
            assert_eq!(denial(policy, alice()).await, (Reason::LockedOut, HOUR));
        }
        logins[0].reset(&alice().rules(&["login"])).await.unwrap();
        assert_eq!(verdicts(&logins[0], alice(), 1).await + &verdicts(&logins[1], alice(), 1).await, "AD");
        assert!(logins[1].peek(&alice()).await.unwrap().verdict().is_allowed(), "a peek asks Redis");
        clock.advance(Duration::from_secs(1));
        assert_eq!(verdicts(&logins[1], alice(), 1).await, "A", "a stale denial starts no new lockout");

        let exports = fleet(&url, &clock, &[EXPORTS]).await;
        let permits = crowd(&exports).await;
        assert_eq!(permits.len(), 5);
        for permit in &permits {
            exports[1].settle(&alice(), &Settlement::new().permit(permit)).await.unwrap();
        }
        assert_eq!(verdicts(&exports[1], alice(), 6).await, "AAAAAD");
    }
}

/// In an outage the settlements are errors, and count all the same.
async fn fail_five_times(policy: &SharedPolicy, request: Request<'_>) {
    for _ in 0..5 {
        let verdict = policy.check(&request).await;
        let settled = policy.settle(&request, &Settlement::new().status(401).permit(verdict.permit().unwrap())).await;
        assert_eq!(settled.is_err(), verdict.is_outage());
    }
}

#[tokio::test]
async fn a_check_that_is_dropped_gives_its_places_and_tickets_back() {
    let mut server = Server::redis();
    let store = store(&server.url(), &ManualClock::new()).await;
    let policy = policy(&store, &rules(&[EXPORTS, "name = 'here', by = ['user'], concurrent = 5, local = true"]));
    assert!(policy.peek(&alice()).await.unwrap().verdict().is_allowed());
    server.process.signal("STOP");
    for _ in 0..5 {
        assert!(tokio::time::timeout(Duration::from_millis(10), policy.check(&alice())).await.is_err());
    }
    server.process.signal("CONT");
    store.drain().await;
    assert_eq!(verdicts(&policy, alice(), 6).await, "AAAAAD");
    let record = server.keys().into_iter().find(|key| key.contains("permits")).unwrap();
    assert_eq!(server.query::<u64>(&format!("ZCARD {record}")), 5);
}

#[tokio::test]
async fn in_an_outage_a_flooder_leaves_some_of_a_servers_share_of_places() {
    let store = Store::builder(&format!("redis://127.0.0.1:{}", crate::support::free_port())).outage_share(0.1);
    let policy =
        policy(&store.build().unwrap(), &rules(&["name = 'r', by = [], concurrent = 100, fair_by = ['user']"]));
    let taken = verdicts(&policy, alice(), 20).await.matches('a').count();
    assert!((4..=7).contains(&taken), "{taken} of 10");
    assert_eq!(verdicts(&policy, Request::new().user("bob"), 1).await, "a");
}

#[tokio::test]
async fn a_local_rule_of_a_shared_policy_has_the_same_verbs() {
    let server = Server::redis();
    let list = [&format!("{LOGIN}, local = true"), "name = 'all', by = [], limit = '100/day'"];
    let policy = policy(&store(&server.url(), &ManualClock::new()).await, &rules(&list));
    let permit = policy.try_check(&alice()).await.unwrap().into_permit().unwrap();
    policy.settle(&alice(), &Settlement::new().status(500).permit(&permit)).await.unwrap();
    fail_five_times(&policy, alice()).await;
    assert_eq!(denial(&policy, alice()).await, (Reason::LockedOut, HOUR));
    assert_eq!(server.keys().len(), 1);
    policy.reset(&alice().rules(&["login"])).await.unwrap();
    let remaining =
        policy.peek(&alice()).await.unwrap().rules().iter().map(|rule| rule.remaining()).collect::<Vec<_>>();
    assert_eq!(remaining, [Some(5), Some(94)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_keeps_lockouts_overdrafts_and_places_that_this_server_has_seen() {
    let (mut server, clock) = (Server::redis(), ManualClock::new());
    let [here, elsewhere] = fleet(&server.url(), &clock, &[LOGIN, EXPORTS, TOKENS]).await;
    let [login, exports, tokens] = [&["login"], &["exports"], &["tokens"]].map(|rule| alice().rules(rule));
    fail_five_times(&elsewhere, login).await;
    elsewhere.settle(&tokens, &Settlement::new().used(&[("tokens", 50_000)])).await.unwrap();
    clock.advance(HOUR / 2);
    assert_eq!(verdicts(&here, login, 1).await + &verdicts(&here, tokens, 1).await, "DD");
    assert_eq!(verdicts(&elsewhere, exports, 2).await, "AA");
    let shared_place = here.try_check(&exports).await.unwrap().into_permit().unwrap();

    server.process.kill();
    clock.advance(Duration::from_secs(60));
    assert_eq!(denial(&here, login).await, (Reason::LockedOut, HOUR / 60 * 29));
    assert_eq!(denial(&here, tokens).await.1.as_secs() / 60, 209);
    let local_place = here.try_check(&exports).await.unwrap().into_permit().unwrap();
    assert_eq!(verdicts(&here, exports, 2).await, "ad");

    // A place that the outage granted is not Redis's to take back. The other one is, and is counted.
    here.settle(&exports, &Settlement::new().permit(&local_place)).await.unwrap();
    let error = here.settle(&exports, &Settlement::new().permit(&shared_place)).await.unwrap_err();
    assert_eq!((error.kind(), here.store().stats().failed_updates), (ErrorKind::Unavailable, 1));
    here.settle(&exports, &Settlement::new().permit(&shared_place)).await.unwrap_err();
    assert_eq!(verdicts(&here, exports, 3).await, "aad", "a retry frees no further place here");
    assert_eq!(here.stats().rules[1].counts.unrecorded, 4);

    let bob = Request::new().user("bob").rules(&["login"]);
    fail_five_times(&here, bob).await;
    assert_eq!(denial(&here, bob).await, (Reason::LockedOut, HOUR));
    assert!(here.peek(&bob).await.unwrap().verdict().is_outage());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_settlement_that_redis_ran_late_is_safe_to_retry() {
    let (mut server, clock) = (Server::redis(), ManualClock::new());
    let [here, _] = fleet(&server.url(), &clock, &[TOKENS]).await;
    let hasty = Store::builder(&server.url()).deadline(Duration::from_millis(300)).clock(clock.clone());
    let hasty = policy(&connected(hasty).await, &rules(&[TOKENS]));
    let remaining = async || here.peek(&alice()).await.unwrap().rules()[0].remaining().unwrap();
    let verdict = here.check(&alice().costs(&[("tokens", 100)])).await;
    let settlement = Settlement::new().permit(verdict.permit().unwrap()).used(&[("tokens", 3_000)]);
    // A rule's first call waits for the markers of its shape.
    while hasty.peek(&alice()).await.unwrap().verdict().is_outage() {}

    server.process.signal("STOP");
    assert_eq!(hasty.settle(&Request::new(), &settlement).await.unwrap_err().kind(), ErrorKind::Unavailable);
    server.process.signal("CONT");
    let ran = async { while remaining().await != 7_000 {} };
    tokio::time::timeout(crate::support::PATIENCE, ran).await.expect("Redis runs the late call");
    here.settle(&Request::new(), &settlement).await.unwrap();
    assert_eq!(remaining().await, 7_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rule_chooses_its_own_outage_answer() {
    let mut server = Server::redis();
    let store = connected(patient(&server.url()).on_outage(OnOutage::Allow).outage_share(0.5)).await;
    let rule = |name: &str, rest: &str| format!("name = '{name}', by = [], {rest}");
    let list = [
        rule("open", "limit = '4/month'"),
        rule("shut", "limit = '4/month', on_outage = 'deny'"),
        rule("share", "limit = '4/month', on_outage = 'local'"),
        rule("places", "concurrent = 4, on_outage = 'local'"),
    ];
    let policy = policy(&store, &rules(&list.each_ref().map(String::as_str)));
    server.process.kill();
    for (name, expected) in [("open", "aaaaa"), ("shut", "ddddd"), ("share", "aaddd"), ("places", "aaddd")] {
        assert_eq!(verdicts(&policy, Request::new().rules(&[name]), 5).await, expected, "{name}");
    }
    assert_eq!(denial(&policy, Request::new()).await.0, Reason::TooFast);
    assert_eq!(denial(&policy, Request::new().rules(&["open", "shut"])).await.0, Reason::Unavailable);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reset_without_the_limit_overrides_a_denial_that_was_cached_under_it() {
    let server = Server::redis();
    let list = ["name = 'r', by = ['user'], limit = '9/month', adjustable = true"];
    let policy = policy(&store(&server.url(), &ManualClock::new()).await, &rules(&list));
    let limits = [("r", weirgate::Quota::per_month(1))];
    assert_eq!(verdicts(&policy, alice().limits(&limits), 3).await, "ADD");
    assert_eq!(policy.store().stats().redis_checks, 2);
    policy.reset(&alice().rules(&["r"])).await.unwrap();
    assert_eq!(verdicts(&policy, alice().limits(&limits), 2).await, "AD");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cached_denial_starts_no_lockout_after_a_reset_elsewhere() {
    let server = Server::redis();
    let list = ["name = 'r', by = ['user'], limit = '1/h', lockout = '2h', shadow = true"];
    let [one, other] = fleet(&server.url(), &ManualClock::new(), &list).await;
    assert!(!one.check(&alice()).await.shadow_denied() && one.check(&alice()).await.shadow_denied());
    other.reset(&alice().rules(&["r"])).await.unwrap();
    assert!(!one.check(&alice()).await.shadow_denied());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_to_a_slower_limit_says_what_redis_will_forget() {
    let server = Server::redis();
    let limit = |limit: &str| rules(&[&format!("name = 'r', by = [], limit = '{limit}'")]);
    let policy = policy(&connected(patient(&server.url())).await, &limit("2/2s"));
    let reload = |to: &str| policy.reload(limit(to).parse().unwrap()).unwrap().to_string();
    assert!(reload("2/hour").contains("forgets"));
    assert_eq!(reload("2/min"), "1 rule is kept with its state");
}
