//! `acquire` and `pause` on every store. Two policies on one store stand for two processes.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};
use weirgate::http::Limits;
use weirgate::policy::{AcquireError, Decision, ErrorKind, Policy, Request, Settlement};
use weirgate::redis::{OnOutage, Store};
use weirgate::{Denied, ManualClock, Reason};

use crate::servers::Server;
use crate::support::{PATIENCE, free_port};
use crate::{connected, patient, policy};

const LLM: &str = "rule = [
    { name = 'calls', by = ['user'], limit = '100/min', plans = { pro = '200/min' } },
    { name = 'tokens', by = ['user'], limit = '6000/min', unit = 'tokens' },
    { name = 'places', by = ['user'], concurrent = 2 },
]";
/// Long enough for a waiter to look several times.
const A_WHILE: Duration = Duration::from_millis(300);
const FOR_EVER: Duration = Duration::MAX;

/// Runs `test` in memory, on a directory and on Redis. The clock is manual if one is given.
async fn on_every_store(rules: &str, is_manual: bool, test: impl AsyncFn([Limits; 2], ManualClock)) {
    let (server, directory, config) = (Server::redis(), TempDir::new().unwrap(), || rules.parse().unwrap());
    let [one, two, three] = [(); 3].map(|()| ManualClock::new());
    let memory = if is_manual { Policy::with_clock(config(), one.clone()) } else { Policy::new(config()) }.unwrap();
    let file = |()| match is_manual {
        true => Policy::open_with_clock(config(), &directory, two.clone()).unwrap().into(),
        false => Policy::open(config(), &directory).unwrap().into(),
    };
    let store = || if is_manual { patient(&server.url()).clock(three.clone()) } else { patient(&server.url()) };
    let shared = [connected(store()).await, connected(store()).await].map(|store| policy(&store, rules).into());
    let stores = [[memory.clone().into(), memory.into()], [(); 2].map(file), shared];
    for ((name, pair), clock) in ["memory", "files", "Redis"].into_iter().zip(stores).zip([one, two, three]) {
        println!("on {name}");
        timeout(PATIENCE, test(pair, clock)).await.expect("no waiter is left behind");
    }
}

fn api() -> Request<'static> {
    Request::new().user("api")
}

async fn acquire(limits: &Limits, tokens: u64, max_wait: Duration) -> Result<Decision, Denied> {
    match limits.acquire(&api().costs(&[("tokens", tokens)]), max_wait).await {
        Err(AcquireError::Failed(error)) => panic!("{error}"),
        Err(AcquireError::Denied(denied)) => Err(denied),
        Ok(decision) => Ok(decision),
    }
}

fn waiter(limits: &Limits, tokens: u64) -> JoinHandle<Decision> {
    let limits = limits.clone();
    tokio::spawn(async move { acquire(&limits, tokens, FOR_EVER).await.unwrap() })
}

async fn still_waits<T>(waiter: &JoinHandle<T>) -> bool {
    sleep(A_WHILE).await;
    !waiter.is_finished()
}

async fn settle(limits: &Limits, call: &Decision, used: u64) {
    let used = [("tokens", used)];
    limits.settle(&api(), &Settlement::new().used(&used).permit(call.permit().unwrap())).await.unwrap();
}

async fn remaining(limits: &Limits) -> Vec<u64> {
    limits.peek(&api()).await.unwrap().rules().iter().map(|rule| rule.remaining().unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn it_waits_for_tokens_and_a_place_together_and_holds_nothing_meanwhile() {
    on_every_store(LLM, true, async |[one, other], clock| {
        let [first, second] = [waiter(&one, 3000).await.unwrap(), waiter(&one, 3000).await.unwrap()];
        let third = waiter(&other, 2000);
        assert!(still_waits(&third).await);
        assert_eq!(remaining(&one).await, [98, 0, 0]);

        settle(&one, &first, 3000).await;
        assert!(still_waits(&third).await, "a place alone is not enough");
        clock.advance(Duration::from_secs(20));
        let third = third.await.unwrap();

        clock.advance(Duration::from_secs(20));
        let fourth = waiter(&other, 100);
        assert!(still_waits(&fourth).await, "nor are tokens");
        settle(&one, &second, 3000).await;
        settle(&other, &fourth.await.unwrap(), 50).await;
        settle(&other, &third, 2000).await;
        assert_eq!(remaining(&one).await, [99, 1950, 2]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_that_cannot_end_in_time_is_denied_and_charges_nothing() {
    on_every_store(LLM, true, async |[one, other], clock| {
        assert_eq!(acquire(&one, 6001, FOR_EVER).await.unwrap_err().reason(), Reason::NeverFits);
        let _held = [acquire(&one, 3000, Duration::ZERO).await.unwrap(), waiter(&one, 3000).await.unwrap()];
        let denied = acquire(&other, 3000, Duration::from_secs(29)).await.unwrap_err();
        assert_eq!(denied.retry_after(), Some(Duration::from_secs(30)));

        // Nobody knows when a place comes back, so these wait, one behind the other, until their time is up.
        clock.advance(Duration::from_secs(60));
        let wait = |other: Limits| tokio::spawn(async move { acquire(&other, 1, Duration::from_secs(5)).await });
        let waiters = [other.clone(), other].map(wait);
        assert!(still_waits(&waiters[0]).await);
        clock.advance(Duration::from_secs(5));
        for waiter in waiters {
            assert_eq!(waiter.await.unwrap().unwrap_err().reason(), Reason::TooFast);
        }
        assert_eq!(remaining(&one).await, [100, 6000, 0]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn waiters_go_in_order_and_one_that_leaves_holds_nobody_up() {
    on_every_store(LLM, true, async |[one, other], clock| {
        settle(&one, &waiter(&one, 6000).await.unwrap(), 6000).await;
        let large = waiter(&one, 5000);
        assert!(still_waits(&large).await);
        clock.advance(Duration::from_millis(500));
        let (near, far) = (waiter(&one, 10), waiter(&other, 10));
        assert!(still_waits(&near).await && !far.is_finished(), "50 tokens are there, but they are kept");

        large.abort();
        let _ = (near.await.unwrap(), far.await.unwrap());
        assert_eq!(remaining(&one).await[1], 30);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn small_requests_of_another_process_do_not_starve_a_large_one() {
    let rules = "rule = [{ name = 'tokens', by = ['user'], limit = '2000/s burst 1000', unit = 'tokens' }]";
    on_every_store(rules, false, async |[one, other], _| {
        let (served, mut crowd) = (Arc::new(AtomicU64::new(0)), JoinSet::new());
        for (one, served) in std::iter::repeat_n((one, served.clone()), 8) {
            crowd.spawn(async move {
                while acquire(&one, 50, FOR_EVER).await.is_ok() {
                    served.fetch_add(1, SeqCst);
                }
            });
        }
        while served.load(SeqCst) < 25 {
            sleep(Duration::from_millis(5)).await;
        }
        let _ = waiter(&other, 1000).await.unwrap();
        let before = served.load(SeqCst);
        while served.load(SeqCst) < before + 5 {
            sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_never_has_more_places_than_there_are() {
    on_every_store(&LLM.replace("/min", "/s"), false, async |pair, _| {
        let (in_flight, mut crowd) = (Arc::new(Mutex::new((0, 0))), JoinSet::new());
        for (limits, in_flight) in pair.iter().cycle().take(30).map(|limits| (limits.clone(), in_flight.clone())) {
            let change = move |by: i32| {
                let (now, most) = &mut *in_flight.lock().unwrap();
                *now += by;
                *most = (*now).max(*most);
            };
            crowd.spawn(async move {
                let call = acquire(&limits, 10, FOR_EVER).await.unwrap();
                change(1);
                sleep(Duration::from_millis(30)).await;
                change(-1);
                settle(&limits, &call, 5).await;
            });
        }
        crowd.join_all().await;
        assert_eq!(*in_flight.lock().unwrap(), (0, 2));
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_holds_those_who_wait_and_does_not_add_up() {
    on_every_store(LLM, true, async |[one, other], clock| {
        settle(&one, &waiter(&one, 6000).await.unwrap(), 6000).await;
        let waiting = waiter(&other, 100);
        assert!(still_waits(&waiting).await);

        let pause = |(limits, seconds): (Limits, u64)| async move {
            limits.pause(&api().plan("pro").rules(&["calls"]), Duration::from_secs(seconds)).await.unwrap();
        };
        let pauses = [&one, &other].into_iter().cloned().cycle().zip([10, 30, 30, 20, 30, 30, 5]);
        pauses.map(pause).collect::<JoinSet<_>>().join_all().await;
        let denied = acquire(&one, 1, Duration::from_secs(29)).await.unwrap_err();
        assert_eq!(denied.retry_after(), Some(Duration::from_secs(30)));
        assert!(one.acquire(&Request::new().user("another"), Duration::ZERO).await.is_ok());

        clock.advance(Duration::from_millis(29_999));
        assert!(still_waits(&waiting).await);
        clock.advance(Duration::from_millis(1));
        assert_eq!(waiting.await.unwrap().rules()[1].remaining(), Some(2900), "the pause has cost nothing");

        let month = Duration::from_secs(31 * 86_400);
        one.pause(&api(), month).await.unwrap();
        assert_eq!(acquire(&other, 1, A_WHILE).await.unwrap_err().retry_after(), Some(month));
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_that_would_hold_nothing_is_an_error() {
    on_every_store(LLM, true, async |[one, _], _| {
        let kind = async |request: Request<'_>, time| one.pause(&request, time).await.unwrap_err().kind();
        assert_eq!(kind(Request::new(), A_WHILE).await, ErrorKind::MissingKey);
        assert_eq!(kind(Request::new().rules(&["calls"]), A_WHILE).await, ErrorKind::MissingKey);
        assert_eq!(kind(api().rules(&["cals"]), A_WHILE).await, ErrorKind::UnknownRule);
        assert_eq!(kind(api(), FOR_EVER).await, ErrorKind::BadRequest);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn in_an_outage_a_pause_holds_this_server_and_says_so() {
    let dead = || Store::builder(&format!("redis://127.0.0.1:{}", free_port()));
    let limits = policy(&dead().outage_share(0.1).build().unwrap(), LLM).into();
    assert!(acquire(&limits, 1, PATIENCE).await.unwrap().verdict().is_outage());
    let error = limits.pause(&api(), Duration::from_secs(3600)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(acquire(&limits, 1, PATIENCE).await.unwrap_err().retry_after() > Some(PATIENCE));

    let strict = policy(&dead().on_outage(OnOutage::Deny).build().unwrap(), LLM).into();
    assert_eq!(acquire(&strict, 1, A_WHILE).await.unwrap_err().reason(), Reason::Unavailable);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_over_its_fair_share_holds_up_no_other_client() {
    let rule = "name = 'all', by = [], limit = '1000/hour', unit = 'tokens', fair_by = ['user']";
    on_every_store(&format!("rule = [{{ {rule} }}]"), true, async |pair, _| {
        let _ = acquire(&pair[0], 800, FOR_EVER).await.unwrap();
        let heavy = waiter(&pair[0], 1);
        assert!(still_waits(&heavy).await);
        for limits in pair {
            assert!(limits.acquire(&Request::new().user("calm").costs(&[("tokens", 1)]), Duration::ZERO).await.is_ok());
        }
        heavy.abort();
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_that_waits_locks_nobody_out() {
    let rules = "rule = [{ name = 'r', by = ['user'], limit = '5/s', lockout = '1h' }]";
    on_every_store(rules, false, async |pair, _| {
        let call = |limits: Limits| async move { limits.acquire(&api(), PATIENCE).await.map(drop).unwrap() };
        pair.into_iter().cycle().take(10).map(call).collect::<JoinSet<_>>().join_all().await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_holds_up_no_other_plan() {
    on_every_store(LLM, true, async |pair, _| {
        let pro = api().plan("pro").rules(&["calls"]);
        let _ = pair[0].acquire(&api().rules(&["calls"]).cost(100), FOR_EVER).await.unwrap();
        let limits = pair[0].clone();
        let free = tokio::spawn(async move { limits.acquire(&api().rules(&["calls"]), FOR_EVER).await.is_ok() });
        assert!(still_waits(&free).await);
        for limits in pair {
            assert!(limits.acquire(&pro, Duration::ZERO).await.is_ok());
        }
        free.abort();
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_that_a_server_has_seen_outlasts_redis() {
    let mut server = Server::redis();
    let store = || patient(&server.url()).outage_share(0.1);
    let [one, other] = [connected(store()).await, connected(store()).await].map(|it| Limits::from(policy(&it, LLM)));
    one.pause(&api(), Duration::from_secs(3600)).await.unwrap();
    let wait = async || acquire(&other, 1, A_WHILE).await.unwrap_err().retry_after().unwrap().as_secs();
    assert!(wait().await > 3000);
    server.process.signal("KILL");
    assert!(wait().await > 3000);
}
