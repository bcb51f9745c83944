//! Reads and changes what a claim's key has used, for a policy that carries it from one table to another.

use super::Claim;
use crate::{
    algorithm::{Carry, Usage},
    operation::{Verb, When},
};

impl Claim<'_> {
    /// The time on the limiter's timeline.
    pub(crate) fn time(&self) -> u64 {
        self.engine.now_after_upkeep()
    }

    /// What the key has used at the Unix time `at` if that is given, and otherwise now.
    pub(crate) fn usage(&self, at: Option<u64>) -> Usage {
        self.usage_after(Verb::Peek(0), at.map_or(When::Now, When::At))
    }

    /// What a [refund](Self::refund) with this `mark` would give back.
    pub(crate) fn refundable(&self, mark: Option<u64>) -> Usage {
        match mark {
            Some(mark @ 1..) => self.usage_after(Verb::Carry(Carry::Recall { mark }), When::Now).of_last(self.asked),
            _ => {
                let held = self.usage(None);
                held.min(Usage { earlier: self.asked.saturating_sub(held.units), ..Usage::of_units(self.asked) })
            }
        }
    }

    /// Makes the key hold at least `usage`, unless the window of the [time](Self::time) `at` has ended.
    pub(crate) fn raise(&self, usage: Usage, at: u64) {
        self.usage_after(Verb::Carry(Carry::Raise { usage, at }), When::Now);
    }

    pub(crate) fn subtract(&self, usage: Usage) {
        self.usage_after(Verb::Carry(Carry::Subtract(usage)), When::Now);
    }

    fn usage_after(&self, verb: Verb, when: When) -> Usage {
        let (answer, _) = self.engine.apply(self.hash, verb, when, self.limit);
        answer.map(|allowed| allowed.standing.usage()).unwrap_or_default()
    }
}
