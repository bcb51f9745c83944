//! The time that a key is decided at. On a file, the upkeep that has come due runs first, since it may
//! move the time or change the quota.

use super::Engine;
use crate::{algorithm::Meter, operation::When};

impl Engine {
    /// To be called once the key's state has been read.
    #[inline(always)]
    pub(super) fn time<M: Meter>(&self, when: When) -> u64 {
        match when {
            When::At(time) | When::Since(time) => time,
            When::Recent if M::IS_ALIGNED => self.timeline.at(self.keep_up_and_read()),
            When::Recent => self.keep_up_and_read(),
            When::Now => self.now_after_upkeep(),
        }
    }

    /// The exact time on the limiter's timeline.
    #[inline(always)]
    pub(crate) fn now_after_upkeep(&self) -> u64 {
        self.timeline.at(self.keep_up_and_read_in_order())
    }

    /// Runs a file's upkeep if it is due, and [reads](crate::Clock::read) the clock.
    #[inline(always)]
    pub(crate) fn keep_up_and_read(&self) -> u64 {
        self.timeline.clock.read_or_else(false, |_| self.keep_up::<false>())
    }

    /// The same, for a reading that is [in order](crate::Clock::read_in_order).
    #[inline(never)]
    pub(crate) fn keep_up_and_read_in_order(&self) -> u64 {
        self.timeline.clock.read_or_else(true, |_| self.keep_up::<true>())
    }

    #[inline(never)]
    fn keep_up<const IN_ORDER: bool>(&self) -> u64 {
        #[cfg(feature = "file")]
        if let Some(upkeep) = &self.upkeep {
            return upkeep.run_if_due(IN_ORDER);
        }
        self.timeline.clock.read_in_order()
    }
}
