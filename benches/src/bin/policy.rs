//! Policies beside bare limiters and governor on the same keys, and policies of many rules.
//!
//! `cargo run --release -p weirgate-benches --bin policy`

use std::hash::{BuildHasher, Hash, RandomState};
use std::hint::black_box;
use std::num::NonZeroU32;
use std::thread;
use std::time::{Duration, Instant};

use governor::RateLimiter;
use weirgate::policy::{Config, Policy};
use weirgate::{Limiter, Quota};
use weirgate_benches::policies::{BURST, CLIENTS, Client, PER_HOUR, clients, rule, work};
use weirgate_benches::timing::median;

const CHECKS: usize = 100_000;
const ROUNDS: usize = 21;

/// Nanoseconds for each request on each of `threads` threads, which pick clients at random.
#[inline(never)]
fn time(threads: usize, checks: usize, clients: &[Client], admits: &(impl Fn(&Client) -> bool + Sync)) -> f64 {
    let work = || {
        let mut rng = fastrand::Rng::new();
        let order: Vec<_> = (0..checks).map(|_| &clients[rng.usize(..clients.len())]).collect();
        let start = Instant::now();
        let admitted = order.iter().filter(|client| admits(black_box(client))).count();
        assert_eq!(admitted, checks);
        start.elapsed()
    };
    let spent: Duration = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    spent.as_nanos() as f64 / (threads * checks) as f64
}

/// A bare limiter in which each client's key is in debt.
fn bare<K: Hash + ?Sized>(clients: &[Client], key: impl Fn(&Client) -> &K) -> Limiter<K> {
    let quota = Quota::per_hour(PER_HOUR.into()).burst(BURST.into());
    let limiter = Limiter::builder(quota).max_keys(clients.len().max(100_000)).build().unwrap();
    clients.iter().for_each(|client| _ = limiter.check_n(key(client), 100_000));
    limiter
}

/// governor's checks of the keys of one rule, or of the three rules.
fn governor<S>(is_one: bool, clients: &[Client]) -> impl Fn(&Client) -> bool + Sync + use<S>
where
    S: BuildHasher + Default + Clone + Send + Sync,
{
    let nonzero = |n| NonZeroU32::new(n).unwrap();
    let quota = governor::Quota::per_hour(nonzero(PER_HOUR)).allow_burst(nonzero(BURST));
    let by_ip = RateLimiter::dashmap_with_hasher(quota, S::default());
    let by_user = RateLimiter::dashmap_with_hasher(quota, S::default());
    let by_endpoint = RateLimiter::dashmap_with_hasher(quota, S::default());
    let admits = move |client: &Client| {
        by_ip.check_key(&client.ip).is_ok()
            && (is_one || by_user.check_key(&client.user).is_ok() && by_endpoint.check_key(&client.endpoint).is_ok())
    };
    assert!(clients.iter().all(&admits));
    admits
}

fn row(name: &str, count: usize, threads: usize) {
    let ((policy, clients), is_one) = (work(name, count), name == "one-rule");
    let (by_ip, by_user) = (bare(&clients, |client| &client.ip), bare(&clients, |client| client.user.as_str()));
    let by_endpoint = bare(&clients, |client| &client.endpoint);
    let ours = |client: &Client| policy.check(&client.request()).is_allowed();
    let bare = |client: &Client| {
        by_user.check(&client.user).is_ok()
            && (is_one || by_ip.check(&client.ip).is_ok() && by_endpoint.check(&client.endpoint).is_ok())
    };
    let (sip, fast) = (governor::<RandomState>(is_one, &clients), governor::<ahash::RandomState>(is_one, &clients));
    let round = |_| {
        let (a, b) = (time(threads, CHECKS, &clients, &ours), time(threads, CHECKS, &clients, &bare));
        [a, b, time(threads, CHECKS, &clients, &sip), time(threads, CHECKS, &clients, &fast)]
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    assert!(policy.stats().rules.iter().all(|rule| rule.evictions == 0));
    let nanos = |at: usize| median(rounds.iter().map(|round| round[at]));
    let others = [1, 2, 3].map(|at| format!("{:.0} ({:.2})", nanos(at), median(rounds.iter().map(|r| r[0] / r[at]))));
    println!("| {name} | {count} | {threads} | {:.0} | {} |", nanos(0), others.join(" | "));
}

/// The time of a check under the policy `name`, as a multiple of one under the plain three rules.
fn beside_three_rules(name: &str) -> f64 {
    let works = [work(name, CLIENTS), work("three-rules", CLIENTS)];
    let timed = |(policy, clients): &(Policy, Vec<Client>)| {
        time(1, CHECKS, clients, &|client| policy.check(&client.request()).is_allowed())
    };
    median((0..ROUNDS).map(|_| timed(&works[0]) / timed(&works[1])))
}

/// Each of `count` rules has a path of its own, and the requests go to ten of them. Then none has a path.
fn many_rules(count: usize) {
    let one = |i| rule(&format!("r{i}"), &["ip"], &format!("max_keys = {CLIENTS}\npaths = ['/api/r{i}/{{id}}']"));
    let text: String = (0..count).map(one).collect();
    let millis = |work: &dyn Fn()| {
        median((0..5).map(|_| {
            let start = Instant::now();
            work();
            start.elapsed().as_secs_f64() * 1e3
        }))
    };
    let load = millis(&|| drop(text.parse::<Policy>().unwrap()));
    let policy: Policy = text.parse().unwrap();
    let reload = millis(&|| drop(policy.reload(text.parse().unwrap()).unwrap()));
    let memory = text.parse::<Config>().unwrap().memory().unwrap() as f64 / f64::from(1 << 20);
    let clients = clients(CLIENTS, |i| format!("/api/r{}/{i}", i % 10 * count / 10));
    let check = |policy: &Policy, checks| {
        let admits = |client: &Client| matches!(policy.check(&client.request()).answer(), Some(Ok(_)));
        assert!(clients.iter().all(admits));
        median((0..9).map(|_| time(1, checks, &clients, &admits)))
    };
    let one = check(&policy, CHECKS);
    let text: String = (0..count).map(|i| rule(&format!("r{i}"), &["ip"], &format!("max_keys = {CLIENTS}"))).collect();
    let all = check(&text.parse().unwrap(), CHECKS / count) / count as f64;
    println!("| {count} | {load:.1} ms | {reload:.1} ms | {memory:.1} MiB | {one:.0} ns | {all:.0} ns a rule |");
}

fn main() {
    println!("Clients picked evenly at random, all in debt, all admitted; medians of {ROUNDS} rounds.");
    println!("Nanoseconds a request, and in brackets the policy's time as a multiple of that.\n");
    println!("| Policy | Clients | Threads | Time | Bare checks | governor | governor with aHash |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    row("one-rule", CLIENTS, 1);
    row("three-rules", CLIENTS, 1);
    row("three-rules", CLIENTS, 2);
    row("three-rules", 1_000_000, 1);
    println!("\n| Policy | Time beside the plain three rules |\n|---|--:|");
    for name in ["exemptions", "shadow", "month-login", "lockout"] {
        println!("| {name} | {:.2} |", beside_three_rules(name));
    }
    println!("\n| Rules | Load | Reload | Memory | A check that one rule matches | That all match |");
    println!("|--:|--:|--:|--:|--:|--:|");
    [10, 100, 1_000].into_iter().for_each(many_rules);
}
