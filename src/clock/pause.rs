//! Pauses of a clock. During one the time stands still, and afterwards it goes on from there.

use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicU64, Ordering},
};

/// Turns the readings of a clock into a time that leaves out every pause.
///
/// That time is the reading less `skipped`, and never below `stopped_at`. A pause raises `skipped`
/// by its whole length at once, so the time stands at `stopped_at` until the readings catch up.
#[derive(Debug, Default)]
pub(super) struct Pauses {
    skipped: AtomicU64,
    stopped_at: AtomicU64,
    /// Puts calls of `pause` in order. No reader takes it.
    writer: Mutex<()>,
}

impl Pauses {
    /// The time at `reading`, and how much longer it will stand still.
    pub(super) fn apply(&self, reading: u64) -> (u64, u64) {
        // Acquire pairs with the store in `pause`: a longer skip comes with the time that it stopped at.
        let skipped = self.skipped.load(Ordering::Acquire);
        let stopped_at = self.stopped_at.load(Ordering::Relaxed);
        let resumes = stopped_at.saturating_add(skipped);
        (stopped_at + reading.saturating_sub(resumes), resumes.saturating_sub(reading))
    }

    /// Stops the time until `length` after `reading`, unless it is already stopped for longer.
    pub(super) fn pause(&self, reading: u64, length: u64) {
        let _writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        let (time, left) = self.apply(reading);
        if length > left {
            self.stopped_at.store(time, Ordering::Relaxed);
            self.skipped.store(reading.saturating_add(length).saturating_sub(time), Ordering::Release);
        }
    }
}
