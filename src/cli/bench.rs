//! `weirgate bench`: checks a second and their latency, on this machine.

use std::hint::black_box;
use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::value_parser;
use fastrand::Rng;
use hdrhistogram::Histogram;
use indicatif::BinaryBytes;
use serde_json::{Value, json};
use weirgate::{Limiter, Quota};

use crate::text::{counted, duration, percent, table};

const PHASE: Duration = Duration::from_millis(700);
const BATCH: usize = 32;
/// How many keys before its check a key is prefetched.
const AHEAD: usize = 8;
/// Checks between two looks at the time.
const ROUND: u64 = 1024;
const PERCENTILES: [(&str, f64); 5] = [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("p99.99", 0.9999), ("max", 1.0)];

#[derive(clap::Args)]
pub struct Args {
    /// Threads that share one limiter [default: one for each core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// Distinct keys, checked in random order
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    keys: u32,

    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
}

struct Results {
    threads: usize,
    cores: usize,
    keys: u32,
    memory: usize,
    single: Rate,
    prefetched: Rate,
    batched: Rate,
    denied: Rate,
    /// Nanoseconds, with the cost of the timer in them.
    latency: Histogram<u64>,
    timer: u64,
}

struct Rate {
    checks: u64,
    admitted: u64,
    elapsed: Duration,
}

impl Rate {
    fn per_second(&self) -> u64 {
        (self.checks as f64 / self.elapsed.as_secs_f64()) as u64
    }
}

pub fn run(args: Args) -> Result<()> {
    if cfg!(debug_assertions) {
        let _ = writeln!(io::stderr(), "warning: this is a debug build; measure with --release");
    }
    let results = measure(&args)?;
    let text = if args.json { to_json(&results).to_string() + "\n" } else { report(&results) };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn measure(args: &Args) -> Result<Results> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let (threads, keys) = (args.threads.map_or(cores, usize::from), args.keys);
    let key = |random: &mut Rng| u64::from(random.u32(..keys));

    // A slow refill and a deep bucket: every key stays in debt, and every check writes.
    let quota = Quota::per_minute(1).burst(1_000_000_000);
    let builder = Limiter::<u64>::builder(quota).max_keys(keys as usize);
    let memory = builder.memory()?;
    let limiter = builder.build().context("--keys is too large")?;
    for key in 0..u64::from(keys) {
        let _ = limiter.check(&key);
    }

    let single = rate(threads, |random| (0..ROUND).filter(|_| black_box(limiter.check(&key(random))).is_ok()).count())?;
    let prefetched = rate(threads, |random| {
        let mut ring: [_; AHEAD] = std::array::from_fn(|_| limiter.prefetched(&key(random)));
        let mut next = |turn: usize| std::mem::replace(&mut ring[turn % AHEAD], limiter.prefetched(&key(random)));
        (0..ROUND as usize).filter(|turn| black_box(next(*turn).check()).is_ok()).count()
    })?;
    let batched = rate(threads, |random| {
        let mut admitted = 0;
        for _ in 0..ROUND / BATCH as u64 {
            let batch: [u64; BATCH] = std::array::from_fn(|_| key(random));
            limiter.check_batch(&batch, |_, result| admitted += usize::from(black_box(result).is_ok()));
        }
        admitted
    })?;

    let drained = Limiter::<u64>::new(Quota::per_day(1));
    let _ = drained.check(&0);
    let denied = rate(threads, |_| (0..ROUND).filter(|_| black_box(drained.check(black_box(&0))).is_ok()).count())?;

    let latency = time_each(threads, PHASE, key, |key| _ = black_box(limiter.check(&key)))?;
    let timer = time_each(1, PHASE / 10, key, |_| ())?.value_at_quantile(0.5);
    Ok(Results { threads, cores, keys, memory, single, prefetched, batched, denied, latency, timer })
}

/// Repeats `round`, which makes [`ROUND`] checks and says how many were admitted.
fn rate(threads: usize, round: impl Fn(&mut Rng) -> usize + Sync) -> Result<Rate> {
    let start = Instant::now();
    let counts = on_threads(
        threads,
        PHASE,
        || (0, 0),
        |random, (checks, admitted)| {
            *checks += ROUND;
            *admitted += round(random) as u64;
        },
    )?;
    Ok(Rate {
        elapsed: start.elapsed(),
        checks: counts.iter().map(|count| count.0).sum(),
        admitted: counts.iter().map(|count| count.1).sum(),
    })
}

fn time_each(
    threads: usize,
    length: Duration,
    key: impl Fn(&mut Rng) -> u64 + Sync,
    check: impl Fn(u64) + Sync,
) -> Result<Histogram<u64>> {
    let empty = Histogram::<u64>::new_with_max(Duration::from_secs(3600).as_nanos() as u64, 2)?;
    let histograms = on_threads(
        threads,
        length,
        || empty.clone(),
        |random, histogram| {
            for _ in 0..ROUND {
                let key = black_box(key(random));
                // Unlike a bare TSC read, this clock waits for the check's loads to finish.
                let start = Instant::now();
                check(key);
                histogram.saturating_record(start.elapsed().as_nanos() as u64);
            }
        },
    )?;
    Ok(histograms.into_iter().fold(empty, |sum, histogram| sum + histogram))
}

/// Runs `round` on each thread, at least once and until `length` has passed.
fn on_threads<T: Send>(
    threads: usize,
    length: Duration,
    init: impl Fn() -> T + Sync,
    round: impl Fn(&mut Rng, &mut T) + Sync,
) -> Result<Vec<T>> {
    let end = Instant::now() + length;
    let work = || {
        let (mut random, mut state) = (Rng::new(), init());
        loop {
            round(&mut random, &mut state);
            if Instant::now() >= end {
                return state;
            }
        }
    };
    thread::scope(|scope| {
        let workers: io::Result<Vec<_>> =
            (0..threads).map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
        let workers = workers.context("cannot start a thread")?.into_iter();
        workers.map(|worker| worker.join().ok().context("a thread panicked")).collect()
    })
}

fn report(results: &Results) -> String {
    let row = |name: &str, rate: &Rate| {
        let millions = format!("{:.1} M", rate.per_second() as f64 / 1e6);
        [name.into(), millions, percent(rate.admitted, rate.checks)]
    };
    let rates = [
        ["", "Checks a second", "Admitted"].map(String::from),
        row("Random keys", &results.single),
        row(&format!("Random keys, prefetched {AHEAD} ahead"), &results.prefetched),
        row(&format!("Random keys, {BATCH} at a time"), &results.batched),
        row("One denied key", &results.denied),
    ];
    let nanos = |nanos| duration(Duration::from_nanos(nanos));
    let latency = [
        PERCENTILES.map(|(name, _)| name.to_string()),
        PERCENTILES.map(|(_, at)| nanos(results.latency.value_at_quantile(at))),
    ];
    format!(
        "Token bucket, {} in {}, {} on {}\n\n{}\nLatency of a check, including {} for the timer\n{}",
        counted(results.keys.into(), "u64 key"),
        BinaryBytes(results.memory as u64),
        counted(results.threads as u64, "thread"),
        counted(results.cores as u64, "core"),
        table(&rates, &[0]),
        nanos(results.timer),
        table(&latency, &[]),
    )
}

fn to_json(results: &Results) -> Value {
    let latency = PERCENTILES.map(|(name, at)| (name, results.latency.value_at_quantile(at)));
    json!({
        "threads": results.threads,
        "cores": results.cores,
        "keys": results.keys,
        "memory_bytes": results.memory,
        "checks_per_second": results.single.per_second(),
        "admitted_share": results.single.admitted as f64 / results.single.checks as f64,
        "prefetched_checks_per_second": results.prefetched.per_second(),
        "batched_checks_per_second": results.batched.per_second(),
        "denied_checks_per_second": results.denied.per_second(),
        "latency_ns": Value::from_iter(latency),
        "timer_ns": results.timer,
    })
}
