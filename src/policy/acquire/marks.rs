//! Marks: names that are in force until a time, for every process on a store.
//!
//! A mark is a key of an adjustable token bucket that earns a unit each millisecond, so the time that the key owes
//! is the time that the mark has left. To take what remains under a burst of `n` makes it end in `n` ms, unless it
//! ends later. So marks need no operation of their own, and they expire by themselves.

use std::time::Duration;

use tokio::time::Instant;

use crate::operation::Answer;
use crate::policy::{Error, ErrorKind};
use crate::{Quota, Reason};

/// A stored format: `p` for a pause or `c` for a claim, the rule's name, a zero byte and the key.
pub(crate) type Mark = Vec<u8>;

/// What the limiter of marks is called in a store.
pub(crate) const NAME: &str = "weirgate-waits";
pub(crate) const QUOTA: Quota = Quota::per_second(1000);

/// The claim of a waiter that has been killed ends after this long, which is the period of [`QUOTA`].
const CLAIM: Duration = Duration::from_secs(1);
const RENEW_AFTER: Duration = Duration::from_millis(100);
/// A claim on a key that no longer holds its waiter up is kept this long, in case that key runs short again.
const STALE_AFTER: Duration = Duration::from_millis(600);

/// The limiter of marks.
pub(crate) trait Marks: Sync {
    /// The time on the store's clock, since any moment.
    fn now(&self) -> Duration;
    fn times_left(&self, marks: Vec<&Mark>) -> impl Future<Output = Vec<Duration>> + Send;
    /// Checks `cost` under `quota`, or only peeks at a cost of zero. Also tells whether the answer is the one that all
    /// processes share, and not an outage's.
    fn take(
        &self,
        mark: &Mark,
        quota: Quota,
        cost: u64,
    ) -> impl Future<Output = Result<(Answer, bool), crate::Error>> + Send;
    /// Ends the mark. It does not wait, since a waiter that has been charged must not be cancelled here.
    fn clear(&self, mark: &Mark);
}

fn units(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

/// Makes `mark` last for `duration` at least.
pub(super) async fn extend(marks: &impl Marks, mark: &Mark, duration: Duration) -> Result<(), Error> {
    if duration.is_zero() {
        return Ok(());
    }
    let quota = QUOTA.burst(units(duration));
    let too_long =
        |_| ErrorKind::BadRequest.error(format!("a pause of {duration:?} is longer than the store can hold"));
    loop {
        let (missing, is_shared) = marks.take(mark, quota, 0).await.map_err(too_long)?;
        let taken = marks.take(mark, quota, missing.map_or(0, |it| it.remaining())).await.map_err(too_long)?;
        match (taken.0, taken.1 && is_shared) {
            (Ok(_), true) => return Ok(()),
            // Another caller has extended it meanwhile, though perhaps by less.
            (Err(denied), true) if denied.reason() == Reason::TooFast => {}
            (Err(denied), true) => return Err(ErrorKind::TableFull.error(format!("cannot keep the pause: {denied}"))),
            (_, false) => {
                return Err(
                    ErrorKind::Unavailable.error("the store did not answer, so other processes may not be paused")
                );
            }
        }
    }
}

/// The claims of one waiter, each with the time at which it was last renewed.
pub(super) struct Claims<'a, M: Marks> {
    marks: &'a M,
    held: Vec<(&'a Mark, Instant)>,
}

impl<'a, M: Marks> Claims<'a, M> {
    pub(super) fn new(marks: &'a M) -> Self {
        Self { marks, held: Vec::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Makes or renews a claim, and tells whether it is held. Without one a waiter is only slower, so no
    /// failure matters.
    pub(super) async fn hold(&mut self, mark: &'a Mark) -> bool {
        if let Some((_, renewed)) = self.held.iter_mut().find(|(held, _)| *held == mark) {
            if renewed.elapsed() >= RENEW_AFTER {
                *renewed = Instant::now();
                _ = extend(self.marks, mark, CLAIM).await;
            }
            return true;
        }
        // The whole burst fits only while nobody else has the mark.
        let is_made = matches!(self.marks.take(mark, QUOTA, QUOTA.capacity()).await, Ok((Ok(_), _)));
        self.held.extend(is_made.then(|| (mark, Instant::now())));
        is_made
    }

    pub(super) fn release_stale(&mut self) {
        let stale = self.held.extract_if(.., |(_, renewed)| renewed.elapsed() >= STALE_AFTER);
        stale.for_each(|(mark, _)| self.marks.clear(mark));
    }

    pub(super) fn release_all(&mut self) {
        self.held.drain(..).for_each(|(mark, _)| self.marks.clear(mark));
    }
}

impl<M: Marks> Drop for Claims<'_, M> {
    fn drop(&mut self) {
        self.release_all();
    }
}
