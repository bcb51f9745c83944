//! The record of a charge, for settling it later.

/// What an admitted request was charged, and in which window. Give it to
/// [`Limiter::settle`](crate::Limiter::settle), once, with the same limiter and key.
///
/// It is plain data, and dropping it keeps the charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Receipt {
    cost: u64,
    /// The state that the charge left, or a sliding log's time for it. Zero if neither is known.
    mark: u64,
}

impl Receipt {
    /// A receipt for a charge of `cost` whose time is not known. What it pays back is a plain
    /// [`refund`](crate::Limiter::refund).
    pub const fn undated(cost: u64) -> Self {
        Self { cost, mark: 0 }
    }

    /// The units that were charged.
    pub const fn cost(&self) -> u64 {
        self.cost
    }

    /// The receipt as numbers, to keep it outside the program's memory.
    pub const fn to_words(self) -> [u64; 2] {
        [self.cost, self.mark]
    }

    /// The receipt that gave `words`. Other numbers do no more than a refund of the first could.
    pub const fn from_words([cost, mark]: [u64; 2]) -> Self {
        Self { cost, mark }
    }

    pub(crate) const fn mark(&self) -> u64 {
        self.mark
    }
}
