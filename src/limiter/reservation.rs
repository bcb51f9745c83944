//! A reserved turn, and the ways to wait for it.

use std::{fmt, time::Duration};

use super::hold::{Hold, give_back, next_sleep};

/// Units that are charged for a time to come. Go ahead after [`delay`](Self::delay), or
/// [`wait`](Self::wait) for it.
///
/// Dropping a reservation keeps the charge; [`cancel`](Self::cancel) gives it back.
#[must_use = "the units are charged: wait for the delay before going ahead"]
pub struct Reservation {
    holds: Vec<Hold>,
    delay: u64,
}

impl Reservation {
    pub(super) fn new(holds: Vec<Hold>, delay: u64) -> Self {
        Self { holds, delay }
    }

    /// The same reservation, whose clock stands still for `paused` nanoseconds.
    pub(super) fn later_by(self, paused: u64) -> Self {
        Self { delay: self.delay.saturating_add(paused), ..self }
    }

    /// The time from when the reservation was made until its turn.
    pub fn delay(&self) -> Duration {
        Duration::from_nanos(self.delay)
    }

    /// Gives the units back, as far as that is safe.
    ///
    /// A key's last reservation comes back whole. One with others behind it stays spent, because
    /// they have been told their times. One that had no delay comes back less what the bucket has
    /// refilled since.
    pub fn cancel(mut self) {
        give_back(&mut self.holds);
    }

    /// Blocks the thread until the turn comes.
    pub fn wait(self) {
        while let Some(sleep) = next_sleep(&self.holds) {
            std::thread::sleep(sleep);
        }
    }

    /// Ends when the turn comes, or at an earlier turn that another task has abandoned.
    ///
    /// Dropping the future before it ends abandons the turn. It then goes to the task that has the
    /// last turn for the same keys. With no task behind, it is [cancelled](Self::cancel).
    #[cfg(feature = "tokio")]
    pub fn wait_async(self) -> impl Future<Output = ()> + Send {
        struct CancelOnDrop(Vec<Hold>);

        impl Drop for CancelOnDrop {
            fn drop(&mut self) {
                give_back(&mut self.0);
            }
        }

        let turn = super::wait_list::Waiter::join(self.holds).map_err(CancelOnDrop);
        async move {
            match turn {
                Ok(waiter) => waiter.wait().await,
                Err(mut own) => {
                    while let Some(sleep) = next_sleep(&own.0) {
                        tokio::time::sleep(sleep).await;
                    }
                    own.0.clear();
                }
            }
        }
    }
}

/// Joins the waiting tasks at once, and gives a future that ends at the turn or with the denial.
#[cfg(feature = "tokio")]
pub(super) fn wait_for(
    reserved: Result<Reservation, crate::Denied>,
) -> impl Future<Output = Result<(), crate::Denied>> + Send {
    let turn = reserved.map(Reservation::wait_async);
    async move {
        turn?.await;
        Ok(())
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("delay", &self.delay()).finish_non_exhaustive()
    }
}
