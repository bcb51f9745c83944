//! The slowest single checks while five million new keys arrive.

use hdrhistogram::Histogram;
use weirgate::Limiter;
use weirgate_benches::{
    keys,
    rivals::{self, Checks, Limit, Way},
    timing::median,
};

use crate::Options;

const KEYS: usize = 5_000_000;

/// Times each check by itself. The times include one read of the clock.
fn histogram(checks: &Checks<u64>, keys: &[u64]) -> Histogram<u64> {
    let (clock, mut histogram) = (quanta::Clock::new(), Histogram::new_with_max(100_000_000_000, 3).unwrap());
    for key in keys.chunks(1) {
        let start = clock.raw();
        std::hint::black_box(checks(key));
        histogram.saturating_record(clock.delta_as_nanos(start, clock.raw()));
    }
    histogram
}

/// Takes about as long as a check, so it meets as many of the machine's own pauses.
fn wait() -> Checks<u64> {
    let clock = quanta::Clock::new();
    Box::new(move |keys| {
        let start = clock.raw();
        while clock.delta_as_nanos(start, clock.raw()) < 200 {}
        keys.len()
    })
}

pub fn print(options: &Options) {
    let (keys, limit) = (keys::distinct(KEYS), Limit::IN_DEBT);
    let field: [(&str, &dyn Fn() -> Checks<u64>); 5] = [
        ("weirgate, growing from 100k", &|| Way::Alone.of(Limiter::new(limit.quota()))),
        ("weirgate, built for 5M", &|| rivals::weirgate(limit.quota(), KEYS)),
        ("governor", &|| rivals::governor(limit)),
        ("governor, aHash", &|| rivals::governor_with_ahash(limit)),
        ("a wait of 200 ns that touches no memory", &wait),
    ];
    let rounds: Vec<Vec<_>> =
        (0..options.rounds).map(|_| field.iter().map(|(_, build)| histogram(&build(), &keys)).collect()).collect();

    println!(
        "\n| While 5M keys arrive | p50, ns | p99.99, µs | Worst, µs | Worst beside the first |\n|---|--:|--:|--:|--:|"
    );
    for (at, (name, _)) in field.iter().enumerate() {
        let quantile = |share| median(rounds.iter().map(|round| round[at].value_at_quantile(share) as f64));
        let ratio = median(rounds.iter().map(|round| round[at].max() as f64 / round[0].max() as f64));
        println!(
            "| {name} | {:.0} | {:.1} | {:.0} | {ratio:.1} |",
            quantile(0.5),
            quantile(0.9999) / 1e3,
            quantile(1.0) / 1e3
        );
    }
}
