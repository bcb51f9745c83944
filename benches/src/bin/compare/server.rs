//! What a check adds to a request that does about a microsecond of other work, which touches no memory.

use std::{hint::black_box, time::Instant};

use weirgate::Limiter;
use weirgate_benches::{
    keys,
    rivals::{Checks, Limit},
    timing::{interleave, median},
};

use crate::{Options, throughput::short};

/// Requests in a round. Rounds are short and many, since the check is a small part of each.
const REQUESTS: usize = 10_000;

#[inline(never)]
fn work(steps: usize) {
    black_box((0..steps).fold(black_box(1u64), |sum, _| (sum ^ sum >> 7).wrapping_mul(0x9E37_79B9_7F4A_7C15)));
}

/// Each request learns its key, calls `early`, works, and is then checked.
fn requests(
    steps: usize,
    early: impl Fn(&u64) + Sync + 'static,
    admits: impl Fn(&u64) -> bool + Sync + 'static,
) -> Checks<u64> {
    Box::new(move |keys| {
        let serve = |key: &&u64| {
            early(black_box(key));
            work(steps);
            admits(black_box(key))
        };
        keys.iter().filter(serve).count()
    })
}

pub fn print(options: &Options) {
    let start = Instant::now();
    work(100_000_000);
    let steps = (100.0 / start.elapsed().as_secs_f64()) as usize;
    println!("\n| Keys | The work alone | weirgate adds | With `prefetch` | governor adds | With aHash |");
    println!("|{}", "--:|".repeat(6));
    for count in [1_000_000, 10_000_000] {
        let (limit, known) = (Limit::IN_DEBT, keys::distinct(count));
        let [alone, ahead] = [(); 2].map(|()| Limiter::builder(limit.quota()).max_keys(count).build().unwrap());
        let governor = governor::RateLimiter::keyed(limit.for_governor());
        let with_ahash = governor::RateLimiter::dashmap_with_hasher(limit.for_governor(), ahash::RandomState::new());
        for key in &known {
            assert!(alone.check(key).is_ok() && ahead.check(key).is_ok());
            assert!(governor.check_key(key).is_ok() && with_ahash.check_key(key).is_ok());
        }
        let early = ahead.clone();
        let field = [
            &requests(steps, |_| (), |_| true),
            &requests(steps, |_| (), move |key| alone.check(key).is_ok()),
            &requests(steps, move |key| early.prefetch(key), move |key| ahead.check(key).is_ok()),
            &requests(steps, |_| (), move |key| governor.check_key(key).is_ok()),
            &requests(steps, |_| (), move |key| with_ahash.check_key(key).is_ok()),
        ];
        let results = interleave(&field, &keys::uniform(count), 1, REQUESTS, 8 * options.rounds);
        let added = results[1..].iter().map(|rounds| {
            format!("{:.0}", median(rounds.nanos.iter().zip(&results[0].nanos).map(|(with, alone)| with - alone)))
        });
        println!("| {} | {:.0} | {} |", short(count), results[0].median(), added.collect::<Vec<_>>().join(" | "));
    }
}
