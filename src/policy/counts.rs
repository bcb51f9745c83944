//! Counting outcomes without threads sharing a cache line.
//!
//! A tally has one padded lane for each of a few threads. A thread that holds a lane
//! alone counts with a plain load and store; the threads beyond those share lanes.

use std::num::NonZero;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::thread;

use crossbeam_utils::CachePadded;

/// How often each outcome has happened. No count ever goes down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Admitted requests that the rule charged. Each rule that applied counts one.
    pub allowed: u64,
    /// Requests that were refused. Only the deciding rule counts one.
    pub denied: u64,
    /// Denials that got a lesser answer in place of a refusal. They are not in `denied`.
    pub degraded: u64,
    /// Admitted requests that this shadow rule would have denied.
    pub shadow_denied: u64,
    /// Exempt requests to which the rule would have applied.
    pub exempt: u64,
    /// Requests that skipped this rule because their caller [cannot settle](super::Request::without_settling).
    pub skipped: u64,
    /// Requests that `[deny]` refused. They are counted under no rule.
    pub blocked: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Allowed,
    Denied,
    Degraded,
    ShadowDenied,
    Exempt,
    Skipped,
    Blocked,
}

const OUTCOMES: usize = Outcome::Blocked as usize + 1;

/// Which seats are held. Stripe `n` owns lane `n` of every tally.
static SEATS: LazyLock<Box<[AtomicBool]>> = LazyLock::new(|| {
    // Pools often have a thread or two more than there are cores.
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    (0..(2 * cores).clamp(16, 512)).map(|_| AtomicBool::new(false)).collect()
});

thread_local! {
    static TICKET: Ticket = Ticket::take();
}

/// Holds the calling thread's seat until the thread ends.
struct Ticket(Stripe);

/// Where one thread counts. It is of use only on the thread that got it.
#[derive(Clone, Copy)]
pub(super) struct Stripe {
    lane: usize,
    alone: bool,
}

impl Ticket {
    fn take() -> Self {
        static STANDING: AtomicUsize = AtomicUsize::new(0);
        // Acquire pairs with the Release in `drop`: the last holder's counts are visible.
        let free = (SEATS.iter()).position(|held| !held.load(Relaxed) && !held.swap(true, Acquire));
        Self(Stripe {
            // Relaxed: the number only spreads threads over the lanes.
            lane: free.unwrap_or_else(|| STANDING.fetch_add(1, Relaxed) % SEATS.len()),
            alone: free.is_some(),
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.0.alone {
            SEATS[self.0.lane].store(false, Release);
        }
    }
}

impl Stripe {
    #[inline]
    pub(super) fn mine() -> Self {
        // A check made while the thread is ending may find the ticket gone.
        TICKET.try_with(|ticket| ticket.0).unwrap_or(Self { lane: 0, alone: false })
    }
}

#[derive(Default)]
struct Lane {
    holder: [AtomicU64; OUTCOMES],
    others: [AtomicU64; OUTCOMES],
}

/// One rule's counters. Clones share them.
#[derive(Clone)]
pub(crate) struct Tally(Arc<[CachePadded<Lane>]>);

impl Tally {
    pub(super) fn new() -> Self {
        Self(SEATS.iter().map(|_| CachePadded::default()).collect())
    }

    pub(super) fn memory() -> usize {
        SEATS.len() * size_of::<CachePadded<Lane>>()
    }

    /// Relaxed is enough throughout: a count publishes nothing else.
    #[inline]
    pub(super) fn add(&self, stripe: Stripe, outcome: Outcome) {
        let lane = &self.0[stripe.lane];
        if stripe.alone {
            let count = &lane.holder[outcome as usize];
            count.store(count.load(Relaxed) + 1, Relaxed);
        } else {
            lane.others[outcome as usize].fetch_add(1, Relaxed);
        }
    }

    pub(super) fn read(&self) -> Counts {
        let sum = |outcome: Outcome| {
            (self.0.iter())
                .flat_map(|lane| [&lane.holder, &lane.others])
                .map(|counts| counts[outcome as usize].load(Relaxed))
                .sum()
        };
        Counts {
            allowed: sum(Outcome::Allowed),
            denied: sum(Outcome::Denied),
            degraded: sum(Outcome::Degraded),
            shadow_denied: sum(Outcome::ShadowDenied),
            exempt: sum(Outcome::Exempt),
            skipped: sum(Outcome::Skipped),
            blocked: sum(Outcome::Blocked),
        }
    }
}
