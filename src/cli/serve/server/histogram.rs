//! A histogram of times that threads add to without a lock. That of `prometheus-client` takes one.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// The upper bounds in microseconds, from a check in memory to a reply of Redis that is late.
const BOUNDS: [u64; 17] =
    [1, 2, 5, 10, 25, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 20_000, 50_000, 100_000, 250_000, 1_000_000];
const STRIPES: usize = 64;

/// Clones share their counts. The counts publish nothing else, so all access is Relaxed.
#[derive(Clone, Debug)]
pub struct Histogram(Arc<[CachePadded<Stripe>]>);

#[derive(Debug, Default)]
struct Stripe {
    /// The last is for times above every bound.
    buckets: [AtomicU64; BOUNDS.len() + 1],
    nanos: AtomicU64,
}

impl Histogram {
    pub fn new() -> Self {
        Self((0..STRIPES).map(|_| CachePadded::default()).collect())
    }

    pub fn observe(&self, time: Duration) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);

        let (stripe, nanos) = (&self.0[STRIPE.with(|stripe| *stripe)], time.as_nanos() as u64);
        let bucket = BOUNDS.iter().position(|micros| nanos <= micros * 1000).unwrap_or(BOUNDS.len());
        stripe.buckets[bucket].fetch_add(1, Relaxed);
        stripe.nanos.fetch_add(nanos, Relaxed);
    }
}

impl EncodeMetric for Histogram {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let bounds = BOUNDS.iter().map(|&micros| micros as f64 / 1e6).chain([f64::INFINITY]);
        let count = |bucket: usize| self.0.iter().map(|stripe| stripe.buckets[bucket].load(Relaxed)).sum();
        let buckets: Vec<(f64, u64)> = bounds.zip((0..=BOUNDS.len()).map(count)).collect();
        let seconds = self.0.iter().map(|stripe| stripe.nanos.load(Relaxed) as f64 / 1e9).sum();
        encoder.encode_histogram::<NoLabelSet>(seconds, buckets.iter().map(|bucket| bucket.1).sum(), &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}
