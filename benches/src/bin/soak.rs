//! Many more threads than cores on small limiters, with what they admit held against an exact bound.
//!
//! `cargo run --release -p weirgate-benches --bin soak -- 600`
//!
//! In each round a few *watched* keys share a small table with a flood of new keys, while the
//! threads take turns to move a manual clock and change the quota. The exact model says the most
//! that a key can have had. Watched keys are drained before each move, so they reach that bound,
//! and one unit too many is seen.

#[path = "../../../tests/core/model.rs"]
#[expect(dead_code, reason = "the soak needs only a part of the model")]
mod model;

use std::{
    process::ExitCode,
    sync::{
        Mutex,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use clap::{Parser, value_parser};
use fastrand::Rng;
use model::Ledger;
use weirgate::{Algorithm, Limiter, ManualClock, Quota, WhenFull, check_all};

const MAX_KEYS: usize = 30;

/// The watched keys are 0 to `WATCHED`. Those below `PLAIN` are only ever checked.
const WATCHED: u64 = 6;
const PLAIN: u64 = 3;

/// Watched keys spend and earn in pairs and a flood key owes one unit, so an eviction, which
/// forgets the least debt, forgives them nothing. The bound needs no allowance for evictions.
const COST: u64 = 2;
const PERIOD: Duration = Duration::from_millis(10);
const COUNTS: [u64; 3] = [20, 40, 60];

/// A thread's operations between two moves of the clock.
const STRETCH: u64 = 1_000;

const LONGEST_ROUND: Duration = Duration::from_secs(1);

/// Runs checks, refunds, quota changes, evictions and a clock that jumps, and fails if a key gets too much.
#[derive(Parser)]
struct Args {
    /// How long to run
    #[arg(value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// How many threads race
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u16).range(1..=1_000))]
    threads: u16,
}

fn quota(algorithm: Algorithm, count: u64) -> Quota {
    let quota = Quota::new(count, PERIOD).with_algorithm(algorithm);
    if algorithm == Algorithm::LeakyBucket { quota.queue(count - 1) } else { quota }
}

/// The clock's and the quota's history, and a key that takes all it can through them.
#[derive(Default)]
struct History {
    /// Every time that the clock has shown, in order. It goes back only to these.
    times: Vec<Duration>,
    greedy: Ledger,
    bound: u64,
    changes: u64,
}

struct Round {
    limiter: Limiter<u64>,
    clock: ManualClock,
    /// What each watched key was admitted, less what it gave back.
    spent: [AtomicI64; WATCHED as usize],
    history: Mutex<History>,
}

impl Round {
    fn new(algorithm: Algorithm, when_full: WhenFull) -> Self {
        let clock = ManualClock::new();
        let builder = Limiter::builder(quota(algorithm, COUNTS[0])).max_keys(MAX_KEYS).when_full(when_full);
        Self {
            limiter: builder.clock(clock.clone()).build().expect("the quota is valid"),
            clock,
            spent: Default::default(),
            history: Mutex::new(History { times: vec![Duration::ZERO], ..History::default() }),
        }
    }

    fn record(&self, key: u64, admitted: bool) -> bool {
        if admitted {
            self.spent[key as usize].fetch_add(COST as i64, Relaxed);
        }
        admitted
    }

    fn check(&self, key: u64) -> bool {
        self.record(key, self.limiter.check_n(&key, COST).is_ok())
    }

    /// One thread's part. Gives the number of its operations.
    fn work(&self, until: Instant) -> u64 {
        let (mut rng, mut operations) = (Rng::new(), 0);
        while Instant::now() < until {
            let began = self.limiter.elapsed();
            if let Ok(mut history) = self.history.try_lock() {
                self.drain(&mut history);
                self.disturb(&mut history, &mut rng);
            }
            (0..STRETCH).for_each(|_| self.operate(&mut rng, began));
            operations += STRETCH;
        }
        operations
    }

    fn operate(&self, rng: &mut Rng, old_time: Duration) {
        let limiter = &self.limiter;
        let (key, mixed, other) = (rng.u64(..WATCHED), rng.u64(PLAIN..WATCHED), rng.u64(PLAIN..WATCHED));
        match rng.u8(..16) {
            0..=2 => _ = limiter.check(&rng.u64(WATCHED..)),
            3 => limiter.check_batch(&[(); 4].map(|()| rng.u64(WATCHED..)), |_, _| ()),
            4 => _ = self.record(key, limiter.check_at(&key, COST, old_time).is_ok()),
            // A key that was just denied is deep in debt, so none of the refund overflows its bucket.
            5 if !self.check(mixed) => {
                limiter.refund(&mixed, COST);
                self.spent[mixed as usize].fetch_sub(COST as i64, Relaxed);
            }
            6 | 7 => {
                let admitted = check_all(&mut [limiter.claim(&mixed, COST), limiter.claim(&other, COST)]).is_ok();
                self.record(mixed, admitted);
                self.record(other, admitted);
            }
            8 => _ = limiter.reserve(&mixed, COST, Duration::ZERO).map(weirgate::Reservation::cancel),
            _ => _ = self.check(key),
        }
    }

    /// Spends all that the watched keys hold at the latest time, and adds the model's to the bound.
    fn drain(&self, history: &mut History) {
        let (latest, quota) = (history.times[history.times.len() - 1], self.limiter.quota());
        self.clock.set(latest);
        for key in 0..WATCHED {
            (0..quota.capacity()).take_while(|_| self.check(key)).count();
        }
        let now = latest.as_nanos() as u64;
        let held = history.greedy.remaining(&quota, now);
        history.greedy.charge(&quota, now, now, held);
        history.bound += held;
    }

    /// Changes the quota, or moves the clock back, a step on or far ahead.
    fn disturb(&self, history: &mut History, rng: &mut Rng) {
        let (latest, old) = (self.clock.now(), self.limiter.quota());
        match rng.u8(..8) {
            0 => {
                let new = quota(old.algorithm(), COUNTS[rng.usize(..COUNTS.len())]);
                self.limiter.set_quota(new).expect("the quota is in range");
                history.greedy.leave(&old, latest.as_nanos() as u64);
                history.changes += u64::from(new != old);
            }
            1 => self.clock.set(history.times[history.times.len().saturating_sub(rng.usize(1..50))]),
            choice => {
                self.clock.advance(Duration::from_millis(rng.u64(1..if choice < 4 { 100 } else { 4 })));
                history.times.push(self.clock.now());
            }
        }
    }
}

#[derive(Default)]
struct Totals {
    operations: u64,
    changes: u64,
    evictions: u64,
    table_full: u64,
    /// Of the plain keys.
    admitted: u64,
    bound: u64,
}

/// Runs one round and adds it to `totals`, or says which key got the wrong amount.
fn run(
    algorithm: Algorithm,
    when_full: WhenFull,
    threads: u16,
    span: Duration,
    totals: &mut Totals,
) -> Result<(), String> {
    let (round, until) = (Round::new(algorithm, when_full), Instant::now() + span);
    totals.operations += thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(|| round.work(until))).collect();
        workers.into_iter().map(|worker| worker.join().expect("a thread panicked")).sum::<u64>()
    });
    let history = &mut *round.history.lock().expect("no thread panicked");
    round.drain(history);

    // A full table can shut a key out, and a sliding window can hold an odd unit that no pair fits.
    let is_exact = when_full == WhenFull::Evict && algorithm != Algorithm::SlidingWindow;
    let bound = history.bound as i64;
    for (key, spent) in (0..).zip(round.spent.iter().map(|spent| spent.load(Relaxed))) {
        if spent > bound || (is_exact && key < PLAIN && spent < bound) {
            return Err(format!("{algorithm}, {when_full:?}: key {key} got {spent} units, and the bound is {bound}"));
        }
        if key < PLAIN {
            totals.admitted += spent as u64;
            totals.bound += history.bound;
        }
    }
    totals.changes += history.changes;
    totals.evictions += round.limiter.stats().evictions;
    totals.table_full += round.limiter.stats().table_full;
    Ok(())
}

fn main() -> ExitCode {
    let args = Args::parse();
    let kinds =
        Algorithm::ALL.iter().flat_map(|&algorithm| [(algorithm, WhenFull::Evict), (algorithm, WhenFull::Deny)]);
    let mut rows: Vec<_> = kinds.map(|kind| (kind, Totals::default())).collect();
    let share = Duration::from_secs(args.seconds.into()) / rows.len() as u32;
    let rounds = share.div_duration_f64(LONGEST_ROUND).ceil() as u32;
    for _ in 0..rounds {
        for ((algorithm, when_full), totals) in &mut rows {
            if let Err(fault) = run(*algorithm, *when_full, args.threads, share / rounds, totals) {
                eprintln!("soak failed: {fault}");
                return ExitCode::FAILURE;
            }
        }
    }
    println!("| Algorithm | When full | Operations | Quota changes | Evictions | Table full | Admitted | Bound |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    for ((algorithm, when_full), Totals { operations, changes, evictions, table_full, admitted, bound }) in rows {
        println!(
            "| {algorithm} | {when_full:?} | {operations} | {changes} | {evictions} | {table_full} | {admitted} | {bound} |"
        );
    }
    ExitCode::SUCCESS
}
