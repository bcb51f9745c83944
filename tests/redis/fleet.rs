//! Ten processes that hammer one key, with system clocks that are two days apart from each other.

use std::collections::HashSet;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use weirgate::redis::{SharedLimiter, Source};
use weirgate::{Algorithm, Quota};

use crate::servers::{Cluster, Server, VALKEY};
use crate::support::process::Process;
use crate::{connected, patient};

/// Set in the ten copies of this program.
const WORKER: &str = "WEIRGATE_TEST_WORKER";
const NAME: &str = "fleet::ten_processes_admit_one_limit";
/// In exact mode with two algorithms, then with leases.
const LIMITS: [(Algorithm, bool); 3] =
    [(Algorithm::TokenBucket, false), (Algorithm::SlidingLog, false), (Algorithm::TokenBucket, true)];

async fn work(url: &str) {
    println!("day {}", UNIX_EPOCH.elapsed().unwrap().as_secs() / 86_400);
    let store = connected(patient(url)).await;
    let gate = SharedLimiter::new(&store, "gate", Quota::per_day(10)).unwrap();
    assert!(gate.check("").await.is_allowed());
    while gate.peek("", 1).await.is_allowed() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    for (index, (algorithm, lease)) in LIMITS.into_iter().enumerate() {
        let quota = Quota::per_day(100).with_algorithm(algorithm);
        let limiter = SharedLimiter::builder(&store, &index.to_string(), quota).lease(lease).build().unwrap();
        let hammer = |limiter: SharedLimiter| async move {
            for _ in 0..50 {
                let answer = limiter.check("key").await;
                assert_ne!(answer.source(), Source::Outage);
                if answer.is_allowed() {
                    println!("admitted {index}");
                }
            }
        };
        for task in (0..4).map(|_| tokio::spawn(hammer(limiter.clone()))).collect::<Vec<_>>() {
            task.await.unwrap();
        }
    }
}

fn hammer(url: &str) {
    // The faketime program forks, and so would let a worker outlive a failed test.
    let mut faketime = Process::spawn(Command::new("faketime").args(["-f", "+0", "printenv", "LD_PRELOAD"]));
    assert!(faketime.wait_for_exit().success());
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", NAME, "--nocapture"]).env(WORKER, url);
    command.env("LD_PRELOAD", faketime.output().trim()).env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    let offsets = (-5..5).map(|worker| format!("{:+}d", 2 * worker));
    let mut workers: Vec<_> = offsets.map(|offset| Process::spawn(command.env("FAKETIME", offset))).collect();
    let mut output = String::new();
    for worker in &mut workers {
        assert!(worker.wait_for_exit().success());
        output += &worker.output();
    }
    let days: HashSet<_> = output.lines().filter_map(|line| Some(line.split_once("day ")?.1)).collect();
    assert_eq!(days.len(), 10, "{days:?}");
    let admitted = [0, 1, 2].map(|index| output.matches(&format!("admitted {index}")).count());
    assert_eq!(admitted[..2], [100, 100]);
    assert!((50..=100).contains(&admitted[2]), "{admitted:?}");
}

#[tokio::test]
async fn ten_processes_admit_one_limit() {
    if let Ok(url) = std::env::var(WORKER) {
        return work(&url).await;
    }
    hammer(&Server::redis().url());
    hammer(&Server::start(VALKEY, "").url());
    hammer(&Cluster::start().url());
}
