//! Seeded scripts on each store, against an independent model of a policy. `docs/testing.md` describes it.
//!
//! `WEIRGATE_SEEDS=1000..5000` plays other scripts.

#[macro_use]
mod stores;

mod bans;
mod carry;
mod checking;
mod compare;
mod draw;
mod edits;
mod game;
mod ledger;
mod leeway;
mod matching;
mod model;
#[cfg(feature = "redis")]
mod redis;
mod script;
mod seeds;
#[cfg(feature = "redis")]
#[path = "../redis/servers.rs"]
#[allow(dead_code, reason = "the tests of Redis use the rest")]
mod servers;
mod settling;
mod shares;
#[cfg(feature = "redis")]
#[path = "../support/mod.rs"]
mod support;
mod text;

use std::ops::Range;

use game::Tally;
use model::Store;
use stores::Starter;
use tokio::runtime::Runtime;

fn play<'a>(store: Store, runtime: &Runtime, seeds: Range<u64>, empty_store: impl Fn() -> Starter<'a>) {
    let chosen = std::env::var("WEIRGATE_SEEDS").ok().map(|text| {
        let (from, to) = text.split_once("..").expect("WEIRGATE_SEEDS is a range, as in 0..100");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let (mut total, mut failures) = (Tally::new(), Vec::new());
    for seed in chosen.clone().unwrap_or(seeds) {
        match game::judge(store, runtime, &empty_store, &seeds::bytes(seed)) {
            Ok(tally) => tally.into_iter().for_each(|(what, times)| *total.entry(what).or_default() += times),
            Err(failure) => {
                println!("seed {seed} in {failure}\n");
                failures.push(seed);
            }
        }
        if failures.len() == 3 {
            break;
        }
    }
    println!("{total:?}");
    assert!(failures.is_empty(), "the seeds {failures:?} differ from the model");
    for outcome in [
        "allowed",
        "too_fast",
        "locked_out",
        "never_fits",
        "over_share",
        "blocked",
        "refused",
        "reloaded",
        "waited",
        "gave up",
    ] {
        assert!(chosen.is_some() || total.contains_key(outcome), "no script came to {outcome}");
    }
}

#[test]
fn in_memory() {
    play(Store::Memory, &stores::sleepless(), 0..600, stores::memory);
}

#[test]
#[cfg(all(feature = "file", target_os = "linux"))]
fn in_files() {
    play(Store::Files, &stores::sleepless(), 1_000..1_060, stores::files);
}
