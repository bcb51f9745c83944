//! What a key has used, in a form that means the same to every table of one algorithm.

use super::{Meter, Standing};

/// What a key has used at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// For a sliding window or a limit on concurrency, only those of the present window.
    pub(crate) units: u64,
    /// A bucket's part of a further unit, in 2^-64.
    pub(crate) fraction: u64,
    /// The units of the window before.
    pub(crate) earlier: u64,
    /// The nanoseconds for which a sliding log's newest unit still counts.
    pub(crate) lasts: u64,
}

#[cfg_attr(not(feature = "policy"), allow(dead_code))]
impl Usage {
    pub(crate) fn of_units(units: u64) -> Self {
        Self { units, ..Self::default() }
    }

    /// Combines the present amounts, and apart from them the earlier ones.
    fn zip(self, other: Self, combine: fn(u128, u128) -> u128) -> Self {
        let wide = |units: u64, fraction: u64| u128::from(units) << 64 | u128::from(fraction);
        let present = combine(wide(self.units, self.fraction), wide(other.units, other.fraction));
        let earlier = (combine(wide(self.earlier, 0), wide(other.earlier, 0)) >> 64) as u64;
        Self { units: (present >> 64) as u64, fraction: present as u64, earlier, lasts: self.lasts }
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self { lasts: self.lasts.max(other.lasts), ..self.zip(other, u128::max) }
    }

    pub(crate) fn min(self, other: Self) -> Self {
        self.zip(other, u128::min)
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self { lasts: self.lasts.max(other.lasts), ..self.zip(other, u128::saturating_add) }
    }

    /// What this holds beyond `other`.
    pub(crate) fn beyond(self, other: Self) -> Self {
        let rest = self.zip(other, u128::saturating_sub);
        if rest.is_none() { Self::default() } else { rest }
    }

    pub(crate) fn is_none(self) -> bool {
        self.units | self.fraction | self.earlier == 0
    }

    /// As much of this as one charge of `cost` can account for, if that was the last.
    pub(crate) fn of_last(self, cost: u64) -> Self {
        let earlier = if self.units == 0 { cost } else { 0 };
        self.min(Self { earlier, ..Self::of_units(cost) })
    }
}

impl Standing {
    pub(crate) fn usage(&self) -> Usage {
        match self {
            Self::Bucket(level) => level.usage(),
            Self::Fixed(stair) => Usage::of_units(stair.used),
            Self::Sliding(weights) => weights.unpack().usage(),
            #[cfg(feature = "redis")]
            Self::Counters(weights) => weights.usage(),
            Self::Known(figures) => Usage {
                lasts: figures.reset,
                ..Usage::of_units((figures.capacity - figures.remaining).saturating_add(figures.overdrawn))
            },
        }
    }
}

/// The verbs by which usage passes from one table to another.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "policy"), allow(dead_code))]
pub(crate) enum Carry {
    /// Makes the key hold at least `usage`, which was read at the time `at`. Doing it twice changes nothing.
    Raise {
        usage: Usage,
        at: u64,
    },
    Subtract(Usage),
    /// Changes nothing, and answers as for a key in the state `mark`.
    Recall {
        mark: u64,
    },
}

impl Carry {
    /// The next state, and the standing to answer with.
    #[cold]
    #[inline(never)]
    pub(crate) fn step<M: Meter>(self, meter: M, state: u64, now: u64) -> (u64, Standing) {
        let held = meter.standing(0, state, now).usage();
        let wanted = match self {
            // The window that it was read in has ended.
            Self::Raise { at, .. } if M::IS_ALIGNED && meter.floor(at) != meter.floor(now) => held,
            Self::Raise { usage, .. } => held.max(usage),
            Self::Subtract(usage) => held.beyond(usage),
            Self::Recall { mark } => return (state, meter.standing(0, mark, now)),
        };
        let next = if wanted == held { state } else { meter.holding(state, now, wanted) };
        (next, meter.standing(0, next, now))
    }
}
