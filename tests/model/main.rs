//! Seeded scripts on each store, against an independent model of a policy. `docs/testing.md` describes it.
//!
//! `WEIRGATE_SEEDS=1000..5000` plays other scripts.

#[macro_use]
mod compare;
mod draw;
mod edits;
mod ledger;
mod matching;
mod model;
#[cfg(feature = "redis")]
mod redis;
mod script;
#[cfg(feature = "redis")]
#[path = "../redis/servers.rs"]
#[allow(dead_code, reason = "the tests of Redis use the rest")]
mod servers;
#[cfg(feature = "redis")]
#[path = "../support/mod.rs"]
mod support;

use std::ops::Range;

use compare::{Starter, Tally};
use draw::{POLICY_ROWS, ROW, Row};
use model::Store;

/// Each script has a few rules and verbs, and leaves some choices at their simplest. So it goes deep into the rest.
fn bytes(seed: u64) -> Vec<u8> {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let in_use = |rng: &mut fastrand::Rng, first: usize| -> [bool; ROW] {
        let share = rng.u8(20..100);
        std::array::from_fn(|place| place < first || rng.u8(..100) < share)
    };
    let row = |rng: &mut fastrand::Rng, in_use: [bool; ROW]| in_use.map(|is_used| rng.u8(..) * u8::from(is_used));

    let (rules, in_rules) = (rng.usize(1..POLICY_ROWS), in_use(rng, 7));
    let mut rows: Vec<Row> =
        (0..POLICY_ROWS).map(|at| if at <= rules { row(rng, in_rules) } else { [0; ROW] }).collect();
    rows[1][0] = 0;
    let verbs: Vec<_> = (0..16).map(|_| rng.u8(..32)).chain([0]).collect();
    let in_requests = in_use(rng, 0);
    for _ in 0..60 {
        let verb = verbs[rng.usize(..verbs.len())];
        let mut step = row(rng, if verb < draw::VERBS_WITH_A_REQUEST { in_requests } else { [true; ROW] });
        step[0] = verb;
        rows.push(step);
    }
    rows.concat()
}

fn play<'a>(store: Store, seeds: Range<u64>, empty_store: impl Fn() -> Starter<'a>) {
    let chosen = std::env::var("WEIRGATE_SEEDS").ok().map(|text| {
        let (from, to) = text.split_once("..").expect("WEIRGATE_SEEDS is a range, as in 0..100");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let (mut total, mut failures) = (Tally::new(), Vec::new());
    for seed in chosen.clone().unwrap_or(seeds) {
        match compare::judge(store, &empty_store, &bytes(seed)) {
            Ok(tally) => tally.into_iter().for_each(|(what, times)| *total.entry(what).or_default() += times),
            Err(failure) => failures.push(format!("seed {seed} in {failure}")),
        }
        if failures.len() == 3 {
            break;
        }
    }
    println!("{total:?}");
    assert!(failures.is_empty(), "\n{}\n", failures.join("\n\n"));
    for outcome in ["allowed", "too_fast", "locked_out", "never_fits", "blocked", "refused", "reloaded"] {
        assert!(chosen.is_some() || total.contains_key(outcome), "no script came to {outcome}");
    }
}

#[test]
fn in_memory() {
    play(Store::Memory, 0..600, compare::memory);
}

#[test]
#[cfg(all(feature = "file", target_os = "linux"))]
fn in_files() {
    play(Store::Files, 1_000..1_060, compare::files);
}
