//! All that the users of a limiter share. It holds no pointer and no lock, and every field is a 64-bit atomic.

use super::settings::SettingsCell;
use crate::{
    counter::thread_number,
    sync::{AtomicU64, Ordering::Relaxed},
    table::{Common, Layout, Table},
};

/// Parts that different threads write lie this many bytes apart, since processors fetch cache lines in pairs.
pub(super) const PADDING: usize = 128;

/// The words in a stripe of counters. Under loom, where each word slows every model, there is no padding.
const STRIPE: usize = if cfg!(weirgate_loom) { 3 } else { PADDING / 8 };

/// A region of all zeroes is an empty table that has yet to be given its settings.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Region<Words: ?Sized = [AtomicU64]> {
    pub(crate) settings: SettingsCell,
    pub(super) common: Common,
    /// The first part of the table, then the stripes of counters.
    pub(super) words: Words,
}

/// A shortage of room, which the region counts.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    Evicted,
    TableFull,
    LogMerged,
}

/// Where things lie in a region's words. It follows from `max_keys` alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    table: Layout,
    first_counter: usize,
    /// A power of two.
    stripes: usize,
}

impl Shape {
    pub(crate) fn new(max_keys: usize) -> Self {
        let table = Layout::new(max_keys);
        // A small limiter has few stripes, to stay near its stated bytes a key.
        let stripes = 1 << (max_keys / 1_024).clamp(1, 64).ilog2();
        Self { table, first_counter: table.words().div_ceil(STRIPE).saturating_mul(STRIPE), stripes }
    }

    pub(super) fn words(&self) -> usize {
        self.first_counter.saturating_add(self.stripes * STRIPE)
    }

    /// The size of the whole region. It saturates.
    pub(crate) fn bytes(&self) -> usize {
        let words = self.words().saturating_mul(size_of::<AtomicU64>());
        words.div_ceil(PADDING).saturating_mul(PADDING).saturating_add(size_of::<Region<()>>())
    }
}

impl Region {
    pub(super) fn table(&self, shape: &Shape) -> Table<'_> {
        Table::new(&shape.table, &self.words, &self.common, None)
    }

    /// Relaxed is enough, since a count publishes nothing else.
    #[inline]
    pub(super) fn count(&self, shape: &Shape, event: Event) {
        self.counter(shape, thread_number() & (shape.stripes - 1), event).fetch_add(1, Relaxed);
    }

    pub(super) fn total(&self, shape: &Shape, event: Event) -> u64 {
        (0..shape.stripes).map(|stripe| self.counter(shape, stripe, event).load(Relaxed)).fold(0, u64::wrapping_add)
    }

    #[inline]
    fn counter(&self, shape: &Shape, stripe: usize, event: Event) -> &AtomicU64 {
        &self.words[shape.first_counter + stripe * STRIPE + event as usize]
    }
}
