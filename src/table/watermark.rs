//! What the table remembers of the keys that have lost their slots.

use crate::sync::{AtomicU64, Ordering::SeqCst};

/// A time by which every refilled state that lost its slot had refilled.
///
/// A key with no slot is decided no earlier. So a clock that goes back, or a thread that read it long
/// ago, cannot hand a key again what it has spent. The watermark moves only when a state above its floor
/// is dropped, and the floor has risen since. That is about once in each turnover of the table.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Watermark {
    time: AtomicU64,
    /// The floor at that time, or at an earlier one.
    floor: AtomicU64,
}

impl Watermark {
    /// To be called before the CAS that drops `state` at `time`, whose floor is `floor`.
    #[inline(always)]
    pub(super) fn cover(&self, state: u64, time: u64, floor: u64) {
        if state.min(floor) > self.floor.load(SeqCst) {
            // The time rises first, because whoever sees the new floor leaves the time alone.
            self.time.fetch_max(time, SeqCst);
            self.floor.fetch_max(floor, SeqCst);
        }
    }

    /// To be read after the lookup that found a key absent.
    #[inline(always)]
    pub(crate) fn time(&self) -> u64 {
        self.time.load(SeqCst)
    }
}
