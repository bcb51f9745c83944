//! Counters with one padded stripe for each of a few threads.
//!
//! A thread that owns a stripe counts with a plain load and store. The threads beyond those share
//! stripes, and count with an atomic add in words of their own.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};
use std::thread;

use crossbeam_utils::CachePadded;

use super::thread_number;

/// Which stripes have an owner. A thread owns the same stripe in all counters.
static OWNED: LazyLock<Box<[AtomicBool]>> = LazyLock::new(|| {
    // Pools often have a thread or two more than there are cores.
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    (0..(2 * cores).clamp(16, 512)).map(|_| AtomicBool::new(false)).collect()
});

const NONE: usize = usize::MAX;

thread_local! {
    static GUARD: StripeGuard = StripeGuard::acquire();
    /// The stripe that the guard owns. With no destructor, it is read in one instruction.
    static OWN: Cell<usize> = const { Cell::new(NONE) };
}

/// Where one thread counts. It is valid only on the thread that got it.
#[derive(Clone, Copy)]
pub(crate) struct Stripe {
    index: usize,
    is_owned: bool,
}

impl Stripe {
    #[inline(always)]
    pub(crate) fn mine() -> Self {
        match OWN.get() {
            NONE => Self::find(),
            index => Self { index, is_owned: true },
        }
    }

    #[cold]
    fn find() -> Self {
        // A thread that is ending may find its guard gone.
        GUARD.try_with(|guard| guard.0).unwrap_or(Self { index: 0, is_owned: false })
    }
}

/// Keeps the thread's stripe until the thread ends.
struct StripeGuard(Stripe);

impl StripeGuard {
    fn acquire() -> Self {
        // Acquire pairs with the Release in `drop`: the last owner's counts are visible.
        let free = OWNED.iter().position(|owned| !owned.load(Relaxed) && !owned.swap(true, Acquire));
        OWN.set(free.unwrap_or(NONE));
        Self(Stripe { index: free.unwrap_or_else(|| thread_number() % OWNED.len()), is_owned: free.is_some() })
    }
}

impl Drop for StripeGuard {
    fn drop(&mut self) {
        if self.0.is_owned {
            OWN.set(NONE);
            OWNED[self.0.index].store(false, Release);
        }
    }
}

#[derive(Debug)]
struct Words<const N: usize> {
    owner: [AtomicU64; N],
    others: [AtomicU64; N],
}

/// `N` counts, which clones share. They publish nothing else, so all access to them is Relaxed.
#[derive(Clone, Debug)]
pub(crate) struct Counters<const N: usize>(Arc<[CachePadded<Words<N>>]>);

impl<const N: usize> Counters<N> {
    pub(crate) fn new() -> Self {
        let zeros = || [const { AtomicU64::new(0) }; N];
        Self(OWNED.iter().map(|_| CachePadded::new(Words { owner: zeros(), others: zeros() })).collect())
    }

    /// The bytes that [`new`](Self::new) allocates.
    pub(crate) fn memory() -> usize {
        OWNED.len() * size_of::<CachePadded<Words<N>>>()
    }

    #[inline]
    pub(crate) fn add(&self, which: usize) {
        self.add_in(Stripe::mine(), which);
    }

    /// As [`add`](Self::add), for a caller that counts several things and looks its stripe up once.
    #[inline]
    pub(crate) fn add_in(&self, stripe: Stripe, which: usize) {
        let words = &self.0[stripe.index];
        if stripe.is_owned {
            words.owner[which].store(words.owner[which].load(Relaxed) + 1, Relaxed);
        } else {
            words.others[which].fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn sum(&self, which: usize) -> u64 {
        self.0.iter().map(|words| words.owner[which].load(Relaxed) + words.others[which].load(Relaxed)).sum()
    }
}
