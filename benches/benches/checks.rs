//! Admitted checks on one thread under criterion: `cargo bench -p weirgate-benches`.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use weirgate::Algorithm;
use weirgate_benches::{
    keys,
    rivals::{self, Checks, Limit},
};

/// The checks in one iteration.
const RUN: usize = 1_024;

/// Times each contender on random draws from `count` keys that it has seen.
fn measure(criterion: &mut Criterion, group: &str, count: usize, field: &[(String, &dyn Fn() -> Checks<u64>)]) {
    let mut group = criterion.benchmark_group(group);
    group.throughput(Throughput::Elements(RUN as u64));
    for (name, build) in field {
        // Built on first use, so that a filter on the command line skips the large tables.
        let mut prepared = None;
        group.bench_function(BenchmarkId::new(name, count), |bencher| {
            let (checks, draws, next) = prepared.get_or_insert_with(|| {
                let checks = build();
                checks(&keys::distinct(count));
                (checks, keys::uniform(count), 0)
            });
            bencher.iter(|| {
                *next = (*next + RUN) % (draws.len() - RUN);
                assert_eq!(checks(&draws[*next..][..RUN]), RUN, "a check was denied");
            });
        });
    }
}

fn beside_governor(criterion: &mut Criterion) {
    let limit = Limit::DEEP;
    for count in [1, 1_000, 100_000, 1_000_000, 10_000_000] {
        let field: [(String, &dyn Fn() -> Checks<u64>); 4] = [
            ("weirgate".into(), &|| rivals::weirgate(limit.quota(), count)),
            ("weirgate in batches".into(), &|| rivals::Way::Batches.weirgate(limit.quota(), count)),
            ("governor".into(), &|| rivals::governor(limit)),
            ("floor".into(), &|| rivals::floor(count)),
        ];
        measure(criterion, "keys", count, &field);
    }
}

fn algorithms(criterion: &mut Criterion) {
    for &algorithm in Algorithm::ALL {
        let build = || rivals::weirgate(Limit::roomy(algorithm), 1_000);
        measure(criterion, "algorithms", 1_000, &[(algorithm.to_string(), &build)]);
    }
}

criterion_group!(benches, beside_governor, algorithms);
criterion_main!(benches);
