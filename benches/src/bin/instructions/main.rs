//! Counts the instructions of a check with callgrind, and fails when a count has grown by over 5%.
//!
//! The counts to compare with are in `benches/instructions.txt`; `--record` rewrites it.

mod sharing;

use std::{error::Error, fmt::Write, hint::black_box, process::Command};

use clap::Parser;
use weirgate::{Algorithm, Builder, Clock, Limiter, Quota};
use weirgate_benches::{keys, policies, rivals::Limit};

const RECORD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/instructions.txt");
const ALLOWED_GROWTH: f64 = 1.05;
/// The most that fair sharing takes, as a multiple of the work before it: the two plain limits that it replaces.
const FAIR_RATIO: f64 = 1.3;
const KEYS: usize = 10_000;

const WORKS: [&str; 27] = [
    "one-key",
    "denied",
    "token-bucket",
    "leaky-bucket",
    "fixed-window",
    "sliding-window",
    "given-quota",
    "batch",
    "batch-denied",
    "batch-turnover",
    "older-part",
    "after-turnover",
    "new-keys",
    "turnover",
    "evictions",
    "two-limiters",
    "fair-limiter",
    "two-limiters-denied",
    "fair-limiter-denied",
    "two-rules",
    "fair-rule",
    "two-rules-denied",
    "fair-rule-denied",
    "two-rules-and-one",
    "fair-rule-and-one",
    "two-rules-concurrent",
    "fair-rule-concurrent",
];

#[derive(Debug, Parser)]
struct Options {
    /// Keep these counts as the ones to compare with.
    #[arg(long)]
    record: bool,
    /// Do one work and count nothing: this is what runs under callgrind.
    #[arg(long, value_parser = clap::builder::PossibleValuesParser::new(WORKS.iter().chain(&policies::WORKS)))]
    work: Option<String>,
}

/// The default hash function with a fixed seed, so that each key has the same slot in every run.
type Seeded = Limiter<u64, ahash::RandomState>;

fn limiter(quota: Quota, known: &[u64]) -> Seeded {
    build(Limiter::builder(quota), known)
}

fn build(builder: Builder<u64>, known: &[u64]) -> Seeded {
    let hasher = ahash::RandomState::with_seeds(keys::nth(1), keys::nth(2), keys::nth(3), keys::nth(4));
    let limiter = builder.max_keys(KEYS).clock(Clock::tsc()).hasher(hasher).build().unwrap();
    limiter.check_batch(known, |_, _| ());
    limiter
}

/// Brings `new` keys, 20 at a time, as the same number of `old` ones leave. Under callgrind no clock is
/// steady, so the old keys are reset where in use they would refill. The table is as full either way.
fn turn_over(limiter: &Seeded, old: &[u64], new: &[u64], check: fn(&Seeded, &[u64]) -> usize) -> usize {
    let turn = |(old, new): (&[u64], &[u64])| {
        old.iter().for_each(|key| limiter.reset(key));
        check(limiter, new)
    };
    old.chunks(20).zip(new.chunks(20)).map(turn).sum()
}

/// A limiter that holds the last `KEYS` of `keys`, after all the others have passed through it.
fn after_turnover(keys: &[u64]) -> Seeded {
    let limiter = limiter(Limit::IN_DEBT.quota(), &keys[..KEYS]);
    turn_over(&limiter, keys, &keys[KEYS..], |limiter, keys| {
        keys.iter().filter(|key| limiter.check(key).is_ok()).count()
    });
    limiter
}

#[inline(never)]
fn counted_singly(limiter: &Seeded, keys: &[u64]) -> usize {
    keys.iter().filter(|key| black_box(limiter).check(key).is_ok()).count()
}

#[inline(never)]
fn counted_with_quota(limiter: &Seeded, quota: &Quota, keys: &[u64]) -> usize {
    keys.iter().filter(|key| black_box(limiter).with_quota(*black_box(quota)).unwrap().check(key).is_ok()).count()
}

#[inline(never)]
fn counted_in_batches(limiter: &Seeded, keys: &[u64]) -> usize {
    let mut admitted = 0;
    for batch in keys.chunks(32) {
        limiter.check_batch(batch, |_, answer| admitted += usize::from(answer.is_ok()));
    }
    admitted
}

/// Makes `KEYS` counted checks.
fn run(work: &str) {
    let (all, one, in_debt) = (keys::distinct(5 * KEYS), vec![keys::nth(0); KEYS], Limit::IN_DEBT.quota());
    let (some, others) = all.split_at(KEYS);
    let admitted = match work {
        _ if policies::WORKS.contains(&work) => {
            let (policy, clients) = policies::work(work, policies::CLIENTS);
            (0..KEYS / clients.len()).map(|_| policies::counted_checks(&policy, &clients)).sum()
        }
        "one-key" => counted_singly(&limiter(in_debt, &one), &one),
        "denied" => counted_singly(&limiter(Limit::STRICT.quota(), &one), &one),
        "given-quota" => {
            let quota = Quota::per_day(1_000);
            counted_with_quota(&build(Limiter::builder(quota).adjustable(), some), &quota, some)
        }
        "batch" => counted_in_batches(&limiter(in_debt, some), some),
        "batch-denied" => counted_in_batches(&limiter(Limit::STRICT.quota(), some), some),
        "batch-turnover" => turn_over(&after_turnover(others), &others[3 * KEYS..], some, counted_in_batches),
        "older-part" => {
            let limiter = limiter(in_debt, some);
            limiter.set_max_keys(8 * KEYS).unwrap();
            counted_singly(&limiter, some)
        }
        "new-keys" => counted_singly(&limiter(in_debt, &[]), some),
        "after-turnover" => counted_singly(&after_turnover(others), &others[3 * KEYS..]),
        "turnover" => turn_over(&after_turnover(others), &others[3 * KEYS..], some, counted_singly),
        "evictions" => counted_singly(&limiter(in_debt, others), some),
        _ if work.starts_with("two-") || work.starts_with("fair-") => sharing::run(work, KEYS),
        algorithm => counted_singly(&limiter(Limit::roomy(algorithm.parse::<Algorithm>().unwrap()), some), some),
    };
    assert_eq!(admitted, if work.ends_with("denied") { 0 } else { KEYS });
}

fn count(work: &str) -> Result<f64, Box<dyn Error>> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--toggle-collect=*counted_*"])
        .arg(std::env::current_exe()?)
        .args(["--work", work])
        .output()
        .map_err(|error| format!("cannot run valgrind: {error}"))?;
    let report = String::from_utf8_lossy(&output.stderr);
    match report.lines().find_map(|line| line.split_once("Collected : ")) {
        Some((_, total)) if output.status.success() && total != "0" => Ok(total.parse::<f64>()? / KEYS as f64),
        _ => Err(format!("callgrind counted nothing for {work}:\n{report}").into()),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    if let Some(work) = options.work {
        run(&work);
        return Ok(());
    }
    let recorded = std::fs::read_to_string(RECORD)?;
    let (mut counts, mut grown, mut costly) = (String::new(), Vec::new(), Vec::new());
    println!("{:<24}{:>14}{:>10}", "work", "instructions", "recorded");
    let mut last = 0.0;
    for work in WORKS.into_iter().chain(policies::WORKS) {
        let now = count(work)?;
        if work.starts_with("fair-") && now > last * FAIR_RATIO {
            costly.push(format!("{work} takes {:.2} times", now / last));
        }
        last = now;
        let before =
            recorded.lines().find_map(|line| line.strip_prefix(work)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0.0);
        println!("{work:<24}{now:>14.1}{before:>10.1}");
        writeln!(counts, "{work} {now:.1}")?;
        if now > before * ALLOWED_GROWTH {
            grown.push(work);
        }
    }
    if !costly.is_empty() {
        return Err(format!("fair sharing may take {FAIR_RATIO} times two plain limits: {}", costly.join(", ")).into());
    } else if options.record {
        std::fs::write(RECORD, counts)?;
    } else if !grown.is_empty() {
        return Err(format!("over 5% more instructions than recorded: {}", grown.join(", ")).into());
    }
    Ok(())
}
