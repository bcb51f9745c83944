//! A table in a file beside one on the heap.
//!
//! `cargo run --release -p weirgate-benches --features file --bin file -- [large | writeback]`
//!
//! One file lies in `/dev/shm`, and one in the system's temporary directory, which should be on a disk.

use std::{
    fs::File,
    hash::Hash,
    hint::black_box,
    net::Ipv4Addr,
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;
use tempfile::TempDir;
use weirgate::{
    Algorithm, HashKey, Limiter, Quota, StableKey,
    policy::{Config, Policy, Request},
};
use weirgate_benches::{
    keys::{self, Key},
    rivals::Checks,
    timing::{Rounds, interleave},
};

/// Slow to refill and too large to drain: every key is in debt, and every check is admitted.
const AMPLE: Quota = Quota::per_day(1_000).burst(100_000_000);

const ROUNDS: usize = 21;
const CHECKS: usize = 500_000;

fn directories() -> [TempDir; 2] {
    [tempfile::tempdir_in("/dev/shm").unwrap(), tempfile::tempdir().unwrap()]
}

fn checks<K: Hash + 'static, S: HashKey<K> + Sync + 'static>(limiter: Limiter<K, S>) -> Checks<K> {
    Box::new(move |keys| keys.iter().filter(|key| limiter.check(black_box(key)).is_ok()).count())
}

/// On the heap, then in a file in each directory, with every key inserted.
fn limiters<K: Key + StableKey>(quota: Quota, max_keys: usize, keys: &[K], directories: &[TempDir]) -> Vec<Checks<K>> {
    let builder = || Limiter::builder(quota).max_keys(max_keys);
    let files = directories.iter().map(|directory| checks(builder().open(directory.path().join("table")).unwrap()));
    let limiters: Vec<_> = [checks(builder().build().unwrap())].into_iter().chain(files).collect();
    limiters.iter().for_each(|checks| _ = checks(keys));
    limiters
}

fn print_row<K: Key>(name: &str, contenders: &[Checks<K>], keys: &[K], threads: usize) {
    let results = interleave(&Vec::from_iter(contenders), keys, threads, CHECKS, ROUNDS);
    let cell = |file: &Rounds| format!("{:.1} | {:.2}", file.median(), results[0].times_faster_than(file));
    let (heap, admitted) = (results[0].median(), results[1].admitted_percent());
    println!("| {name} | {admitted:.0}% | {heap:.1} | {} | {} |", cell(&results[1]), cell(&results[2]));
}

fn compare<K: Key + StableKey>(name: &str, quota: Quota, max_keys: usize, keys: &[K], threads: usize) {
    print_row(name, &limiters(quota, max_keys, keys, &directories()), keys, threads);
}

fn compare_policies() {
    let rule = |by| format!("{{ name = '{by}', by = ['{by}'], limit = '{AMPLE}', max_keys = 1000 }}");
    let config: Config = format!("rule = [{}]", ["ip", "user", "endpoint"].map(rule).join(", ")).parse().unwrap();
    let directories = directories();
    let files = directories.iter().map(|directory| Policy::open(config.clone(), directory));
    let contenders = [Policy::new(config.clone())].into_iter().chain(files).map(|policy| -> Checks<u64> {
        let policy = policy.unwrap();
        let is_allowed = move |key: &u64| {
            let (address, user) = (Ipv4Addr::from(*key as u32), key.to_le_bytes());
            policy.check(&Request::new().ip(address).user(&user[..]).method("GET").path("/")).is_allowed()
        };
        Box::new(move |keys| keys.iter().filter(|key| is_allowed(key)).count())
    });
    print_row("a policy of three rules, 1k clients", &Vec::from_iter(contenders), &keys::uniform(1_000), 1);
}

fn print_heading() {
    println!("| Case | Admitted | Heap, ns | tmpfs, ns | times the heap | Disk, ns | times the heap |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
}

fn in_cache() {
    print_heading();
    let few = keys::uniform(1_000);
    compare("1k keys", AMPLE, 1_000, &few, 1);
    compare("1k strings of 20 bytes", AMPLE, 1_000, &keys::as_strings(&few), 1);
    compare("1k keys, denied", Quota::per_day(1), 1_000, &few, 1);
    for algorithm in [Algorithm::FixedWindow, Algorithm::SlidingWindow] {
        compare(&format!("1k keys, {algorithm}"), Quota::per_day(1_000_000).with_algorithm(algorithm), 1_000, &few, 1);
    }
    compare("10k keys", AMPLE, 10_000, &keys::uniform(10_000), 1);
    compare("10k keys, two threads", AMPLE, 10_000, &keys::uniform(10_000), 2);
    compare("new keys that evict, in a table for 10k", AMPLE, 10_000, &keys::distinct(2_000_000), 1);
    compare_policies();
}

fn large() {
    print_heading();
    for (name, count) in [("100k keys", 100_000), ("1M keys", 1_000_000), ("10M keys", 10_000_000)] {
        compare(name, AMPLE, count, &keys::uniform(count), 1);
    }
}

/// Times each check for 12 seconds, while another thread has the file written back every two.
fn writeback() {
    println!("| Table | Checks | Median, ns | 99.9%, ns | 99.999%, µs | Slowest, µs |");
    println!("|---|--:|--:|--:|--:|--:|");
    for (name, count) in [("100k", 100_000), ("1M", 1_000_000)] {
        let (keys, directories) = (keys::uniform(count), directories());
        let limiters = limiters(AMPLE, count, &keys, &directories);
        for ((place, directory), checks) in ["tmpfs", "disk"].into_iter().zip(&directories).zip(&limiters[1..]) {
            let file = File::open(directory.path().join("table")).unwrap();
            let (running, ended) = channel::<()>();
            let writer = thread::spawn(move || {
                while ended.recv_timeout(Duration::from_secs(2)) == Err(RecvTimeoutError::Timeout) {
                    file.sync_data().unwrap();
                }
            });
            let (mut times, start) = (Histogram::<u64>::new_with_max(1 << 40, 3).unwrap(), Instant::now());
            let mut last = start;
            for key in keys.chunks(1).cycle() {
                checks(key);
                let now = Instant::now();
                times.record((now - std::mem::replace(&mut last, now)).as_nanos() as u64).unwrap();
                if now - start > Duration::from_secs(12) {
                    break;
                }
            }
            drop(running);
            writer.join().unwrap();
            let [median, high, rare, slowest] = [0.5, 0.999, 0.999_99, 1.0].map(|share| times.value_at_quantile(share));
            let (checks, rare, slowest) = (times.len() / 1_000_000, rare / 1_000, slowest / 1_000);
            println!("| {name} keys, {place} | {checks}M | {median} | {high} | {rare} | {slowest} |");
        }
    }
}

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("large") => large(),
        Some("writeback") => writeback(),
        _ => in_cache(),
    }
}
