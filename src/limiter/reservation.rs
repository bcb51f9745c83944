//! A place in line, and the ways to wait for it.

use std::{fmt, sync::Arc, time::Duration};

use crate::{
    algorithm::{KeyLimit, Receipt},
    engine::Engine,
    operation::{Verb, When},
};

/// How often a waiter looks at a manual clock, which can move at any moment.
const MANUAL_POLL: Duration = Duration::from_millis(1);

/// Units that are charged for a time to come. Go ahead after [`delay`](Self::delay), or
/// [`wait`](Self::wait) for it.
///
/// Dropping a reservation keeps the charge; [`cancel`](Self::cancel) gives it back.
#[must_use = "the units are charged: wait for the delay before going ahead"]
pub struct Reservation {
    holds: Vec<Hold>,
    delay: u64,
}

/// One limiter's part of a reservation.
pub(crate) struct Hold {
    engine: Arc<Engine>,
    hash: u64,
    limit: KeyLimit,
    receipt: Receipt,
}

impl Hold {
    pub(crate) fn new(engine: &Arc<Engine>, hash: u64, limit: KeyLimit, receipt: Receipt) -> Self {
        Self { engine: Arc::clone(engine), hash, limit, receipt }
    }

    /// How long to sleep before looking again, or `None` once the turn has come.
    fn next_sleep(&self) -> Option<Duration> {
        let timeline = &self.engine.timeline;
        let left = Duration::from_nanos(self.receipt.time.saturating_sub(timeline.now()));
        let sleep = if timeline.clock.is_manual() { left.min(MANUAL_POLL) } else { left };
        (self.receipt.reserved && !left.is_zero()).then_some(sleep)
    }
}

impl Reservation {
    pub(crate) fn new(holds: Vec<Hold>, delay: u64) -> Self {
        Self { holds, delay }
    }

    /// The time from when the reservation was made until its turn.
    pub fn delay(&self) -> Duration {
        Duration::from_nanos(self.delay)
    }

    /// Gives the units back, as far as that is safe.
    ///
    /// The last reservation in a key's line comes back whole. One with others behind it stays
    /// spent, because they have been told their times. One that had no delay comes back less what
    /// the bucket has refilled since.
    pub fn cancel(mut self) {
        self.give_back();
    }

    /// Blocks the thread until the turn comes.
    pub fn wait(self) {
        while let Some(sleep) = self.next_sleep() {
            std::thread::sleep(sleep);
        }
    }

    /// Ends when the turn comes. Dropping the future before it ends [cancels](Self::cancel) the reservation.
    #[cfg(feature = "tokio")]
    pub fn wait_async(self) -> impl Future<Output = ()> + Send {
        struct CancelOnDrop(Reservation);

        impl Drop for CancelOnDrop {
            fn drop(&mut self) {
                self.0.give_back();
            }
        }

        let mut waiting = CancelOnDrop(self);
        async move {
            let CancelOnDrop(reservation) = &mut waiting;
            while let Some(sleep) = reservation.next_sleep() {
                tokio::time::sleep(sleep).await;
            }
            reservation.holds.clear();
            drop(waiting);
        }
    }

    fn next_sleep(&self) -> Option<Duration> {
        self.holds.iter().filter_map(Hold::next_sleep).max()
    }

    fn give_back(&mut self) {
        for hold in self.holds.drain(..).filter(|hold| hold.receipt.cost > 0) {
            let _ = hold.engine.apply(hold.hash, Verb::Undo(hold.receipt), When::Now, hold.limit);
        }
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("delay", &self.delay()).finish_non_exhaustive()
    }
}
