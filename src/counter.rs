//! Counts that many threads add to without sharing a cache line.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;

/// `N` counts, each kept in several stripes. They publish nothing else, so all access is Relaxed.
#[derive(Debug)]
#[cfg_attr(not(feature = "redis"), allow(dead_code))]
pub(crate) struct Counters<const N: usize> {
    stripes: Box<[CachePadded<[AtomicU64; N]>]>,
}

#[cfg_attr(not(feature = "redis"), allow(dead_code))]
impl<const N: usize> Counters<N> {
    /// `stripes` is a power of two.
    pub(crate) fn new(stripes: usize) -> Self {
        Self { stripes: (0..stripes).map(|_| CachePadded::new([const { AtomicU64::new(0) }; N])).collect() }
    }

    #[inline]
    pub(crate) fn add(&self, which: usize) {
        self.stripes[thread_number() & (self.stripes.len() - 1)][which].fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn sum(&self, which: usize) -> u64 {
        self.stripes.iter().map(|stripe| stripe[which].load(Ordering::Relaxed)).sum()
    }
}

/// Numbers threads in the order in which they first ask, so that the threads of a pool spread evenly.
#[inline]
pub(crate) fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed);
    }
    NUMBER.with(|number| *number)
}
