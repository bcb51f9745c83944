//! A policy of three rules beside three governor checks of the same keys, and policies of many rules.
//!
//! `cargo run --release -p weirgate-benches --features policy --bin policy`
//!
//! With the argument `instructions` it counts the instructions of a check with callgrind instead.

use std::hint::black_box;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use governor::{DefaultKeyedRateLimiter, RateLimiter};
use weirgate::policy::{Config, Policy, Request};

const CLIENTS: usize = 1_000;
const CHECKS: usize = 100_000;
const ROUNDS: usize = 31;
const PATTERNS: [&str; 2] = ["/login", "/users/{id}/password"];

/// Slow to refill and too large to drain: every key is in debt, and every check is admitted.
const PER_HOUR: u32 = 1_000_000;
const BURST: u32 = 1_000_000_000;

const EXEMPTIONS: &str = r#"[exempt]
    networks = ["192.168.0.0/16"]
    users = ["billing-service"]
    paths = ["/healthz", "/internal/{*rest}"]"#;

struct Client {
    ip: IpAddr,
    user: String,
    path: String,
    /// What governor is given in place of the path: its caller has done the matching.
    endpoint: (IpAddr, &'static str, &'static str),
}

impl Client {
    fn request(&self) -> Request<'_> {
        Request::new().ip(self.ip).user(&self.user).method(self.endpoint.1).path(&self.path)
    }
}

fn clients(path: impl Fn(usize) -> String) -> Vec<Client> {
    let mut rng = fastrand::Rng::with_seed(1);
    let client = |i| {
        let ip = IpAddr::from([10, rng.u8(..), rng.u8(..), rng.u8(..)]);
        Client { ip, user: format!("user-{}", rng.u32(..)), path: path(i), endpoint: (ip, "POST", PATTERNS[i % 2]) }
    };
    (0..CLIENTS).map(client).collect()
}

fn rule(name: &str, by: &[&str], max_keys: usize, more: &str) -> String {
    let limit = format!("{PER_HOUR}/hour burst {BURST}");
    format!("\n[[rule]]\nname = {name:?}\nby = {by:?}\nlimit = {limit:?}\nmax_keys = {max_keys}\n{more}\n")
}

/// Nanoseconds for each request on each of `threads` threads, which pick clients at random.
#[inline(never)]
fn time(threads: usize, checks: usize, clients: &[Client], admits: impl Fn(&Client) -> bool + Sync) -> f64 {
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

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn governor<K: Clone + Eq + std::hash::Hash>() -> DefaultKeyedRateLimiter<K> {
    let nonzero = |n| NonZeroU32::new(n).unwrap();
    RateLimiter::keyed(governor::Quota::per_hour(nonzero(PER_HOUR)).allow_burst(nonzero(BURST)))
}

/// The rules by address, by user, and by address and endpoint. `more` is further lines of the second.
fn policy_of_three(exemptions: &str, max_keys: usize, more: &str) -> (Policy, Vec<Client>) {
    let login = rule("login", &["ip", "endpoint"], max_keys, &format!("methods = ['POST']\npaths = {PATTERNS:?}"));
    let text =
        [exemptions.into(), rule("per-ip", &["ip"], max_keys, ""), rule("per-user", &["user"], max_keys, more), login];
    (text.concat().parse().unwrap(), clients(|i| PATTERNS[i % 2].replace("{id}", &(i * 97).to_string())))
}

fn three_rules(label: &str, exemptions: &str, max_keys: usize, threads: usize) {
    let (policy, clients) = policy_of_three(exemptions, max_keys, "");
    let (by_ip, by_user, by_endpoint) = (governor(), governor(), governor());

    let ours = |client: &Client| policy.check(&client.request()).is_allowed();
    let theirs = |client: &Client| {
        by_ip.check_key(&client.ip).is_ok()
            && by_user.check_key(&client.user).is_ok()
            && by_endpoint.check_key(&client.endpoint).is_ok()
    };
    let rounds: Vec<_> =
        (0..ROUNDS).map(|_| (time(threads, CHECKS, &clients, ours), time(threads, CHECKS, &clients, theirs))).collect();
    let charged = (ROUNDS * threads * CHECKS) as u64;
    assert!(policy.stats().rules.iter().all(|rule| rule.counts.allowed == charged && rule.evictions == 0));
    println!(
        "| {label} | {max_keys} | {threads} | {:.0} ns | {:.0} ns | {:.2} |",
        median(rounds.iter().map(|round| round.0)),
        median(rounds.iter().map(|round| round.1)),
        median(rounds.iter().map(|round| round.0 / round.1)),
    );
}

/// Each of `count` rules has a path of its own, and the requests go to ten of them. Then none has a path.
fn many_rules(count: usize) {
    let one = |i| rule(&format!("r{i}"), &["ip"], CLIENTS, &format!("paths = ['/api/r{i}/{{id}}']"));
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
    let clients = clients(|i| format!("/api/r{}/{i}", i % 10 * count / 10));
    let check = |policy: &Policy, checks| {
        let admits = |client: &Client| matches!(policy.check(&client.request()).answer(), Some(Ok(_)));
        assert!(clients.iter().all(admits));
        median((0..9).map(|_| time(1, checks, &clients, admits)))
    };
    let one = check(&policy, CHECKS);
    let text: String = (0..count).map(|i| rule(&format!("r{i}"), &["ip"], CLIENTS, "")).collect();
    let all = check(&text.parse().unwrap(), CHECKS / count) / count as f64;
    println!("| {count} | {load:.1} ms | {reload:.1} ms | {memory:.1} MiB | {one:.0} ns | {all:.0} ns a rule |");
}

const WORKS: [&str; 7] = [
    "one rule",
    "one rule, denied",
    "three rules",
    "with exemptions",
    "one a shadow",
    "one adjustable",
    "one with a lockout",
];

#[inline(never)]
fn counted(policy: &Policy, clients: &[Client]) -> usize {
    clients.iter().filter(|client| policy.check(&black_box(client).request()).is_allowed()).count()
}

/// Checks each client once where callgrind counts, after a warm-up that it does not count.
fn work(name: &str) {
    let one = |text: String| (text.parse().unwrap(), clients(|_| "/".into()));
    let (policy, clients) = match name {
        "one rule" => one(rule("r", &["ip"], 100_000, "")),
        "one rule, denied" => one("[[rule]]\nname = 'r'\nby = ['ip']\nlimit = '1/day'".into()),
        "three rules" => policy_of_three("", 100_000, ""),
        "with exemptions" => policy_of_three(EXEMPTIONS, 100_000, ""),
        "one a shadow" => policy_of_three("", 100_000, "shadow = true"),
        "one adjustable" => policy_of_three("", 100_000, "adjustable = true"),
        _ => policy_of_three("", 100_000, "lockout = '1h'"),
    };
    // The large charge keeps each key in debt, however slowly callgrind runs.
    for (client, cost) in clients.iter().flat_map(|client| [(client, 1), (client, 100_000)]) {
        let _ = policy.check(&client.request().cost(cost));
    }
    assert_eq!(counted(&policy, &clients), if name.ends_with("denied") { 0 } else { CLIENTS });
}

fn instructions() {
    println!("| Policy | Instructions a check |\n|---|--:|");
    for name in WORKS {
        let output = Command::new("valgrind")
            .args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--toggle-collect=policy::counted"])
            .arg(std::env::current_exe().unwrap())
            .args(["work", name])
            .output()
            .expect("valgrind is installed");
        let report = String::from_utf8_lossy(&output.stderr);
        match report.lines().find_map(|line| line.split_once("Collected : ")?.1.parse::<usize>().ok()) {
            Some(total @ 1..) if output.status.success() => println!("| {name} | {} |", total / CLIENTS),
            _ => panic!("callgrind counted nothing for {name}:\n{report}"),
        }
    }
}

fn main() {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => compare(),
        [mode] if mode == "instructions" => instructions(),
        [mode, name] if mode == "work" => work(name),
        _ => panic!("give no argument, or `instructions`"),
    }
}

fn compare() {
    println!("{CLIENTS} clients picked evenly at random, all in debt, all admitted; medians of {ROUNDS} rounds\n");
    println!(
        "| Three rules | `max_keys` | Threads | weirgate | Three governor checks | Ratio |\n|---|---|---|---|---|---|"
    );
    for threads in [1, 2] {
        // The default size, and a table that is full.
        for max_keys in [100_000, CLIENTS] {
            three_rules("alone", "", max_keys, threads);
            three_rules("with exemptions", EXEMPTIONS, max_keys, threads);
        }
    }
    println!(
        "\n| Rules | Load | Reload | Memory | A check that one rule matches | That all match |\n|---|---|---|---|---|---|"
    );
    [10, 100, 1_000].into_iter().for_each(many_rules);
}
