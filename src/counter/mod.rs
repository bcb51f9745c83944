//! Counts that many threads add to without sharing a cache line.

#[cfg(feature = "policy")]
mod striped;

use std::sync::atomic::{AtomicUsize, Ordering};

#[cfg(feature = "policy")]
pub(crate) use striped::{Counters, Stripe};

/// Numbers threads in the order in which they first ask, so that the threads of a pool spread evenly.
#[inline]
pub(crate) fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed);
    }
    NUMBER.with(|number| *number)
}
