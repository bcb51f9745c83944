//! What a check answers.

use std::{fmt, time::Duration};

use crate::algorithm::{Figures, Standing};

/// The request is admitted. Times count from the moment of the decision.
#[derive(Clone, Copy)]
pub struct Allowed {
    pub(crate) standing: Standing,
}

/// The request is denied, and was not charged. Times count from the moment of the decision.
#[derive(Clone, Copy)]
pub struct Denied {
    pub(crate) standing: Standing,
    cost: u64,
    /// A reason that the figures do not show.
    stated: Option<Reason>,
}

/// Why a request was denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The key has used its quota for now.
    TooFast,
    /// The cost is above the capacity, so waiting will not help.
    NeverFits,
    /// The key is new and there is no room for it. See [`WhenFull`](crate::WhenFull).
    TableFull,
    /// The store that holds the limit did not answer, so the request could not be checked.
    Unavailable,
    /// A policy's rule has locked the key out, after an earlier denial.
    LockedOut,
    /// A policy's `[deny]` lists the client, so waiting will not help.
    Blocked,
    /// The request names a rule or a unit that the policy lacks, or gives a limit that does not fit.
    Invalid,
    /// A capacity that is shared fairly is scarce, and this client has had its share. The retry time is an estimate.
    OverShare,
}

impl Reason {
    /// The reason's name in snake case, such as `too_fast`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::TooFast => "too_fast",
            Self::NeverFits => "never_fits",
            Self::TableFull => "table_full",
            Self::Unavailable => "unavailable",
            Self::LockedOut => "locked_out",
            Self::Blocked => "blocked",
            Self::Invalid => "invalid",
            Self::OverShare => "over_share",
        }
    }
}

macro_rules! shared_figures {
    () => {
        /// The whole units that the key can still spend now.
        #[inline]
        pub fn remaining(&self) -> u64 {
            self.standing.remaining()
        }

        /// The most that an idle key can spend at once. See [`Quota::capacity`](crate::Quota::capacity).
        #[inline]
        pub fn capacity(&self) -> u64 {
            self.standing.capacity()
        }

        /// The units that the key owes beyond its capacity, rounded up. A late charge, a reservation
        /// or a lowered quota can leave it so.
        pub fn overdrawn(&self) -> u64 {
            self.standing.overdrawn()
        }

        /// The time until one more unit remains, or zero if the whole capacity does.
        pub fn refill_after(&self) -> Duration {
            Duration::from_nanos(self.standing.refill())
        }

        /// The time until the whole capacity remains.
        pub fn reset_after(&self) -> Duration {
            Duration::from_nanos(self.standing.reset())
        }
    };
}

impl Allowed {
    /// An admission from plain numbers, `figures.wait` being its delay.
    pub(crate) fn from_figures(figures: Figures) -> Self {
        Self { standing: Standing::Known(figures) }
    }

    /// The same admission, held back for `delay` nanoseconds.
    #[inline]
    pub(crate) fn with_delay(self, delay: u64) -> Self {
        if delay == self.standing.delay() { self } else { Self::from_figures(self.standing.figures(delay)) }
    }

    /// How long to hold the request before serving it: zero but for a leaky bucket.
    #[inline]
    pub fn delay(&self) -> Duration {
        Duration::from_nanos(self.standing.delay())
    }

    shared_figures!();
}

impl Denied {
    #[inline(always)]
    pub(crate) fn new(standing: Standing, cost: u64) -> Self {
        Self { standing, cost, stated: None }
    }

    /// The denial of `cost` from plain numbers, `figures.wait` being the time until it fits.
    pub(crate) fn from_figures(figures: Figures, cost: u64) -> Self {
        Self::new(Standing::Known(figures), cost)
    }

    /// The denial of a new key for which room comes in `wait` nanoseconds.
    pub(crate) fn table_full(capacity: u64, wait: u64) -> Self {
        Self::because(Reason::TableFull, capacity, wait)
    }

    /// A denial that is not about what the key has used, and may end in `wait` nanoseconds.
    pub(crate) fn because(reason: Reason, capacity: u64, wait: u64) -> Self {
        Self::stating(reason, Figures { capacity, wait, refill: wait, reset: wait, ..Figures::default() })
    }

    /// A denial for `reason`, which may end after `figures.wait`.
    pub(crate) fn stating(reason: Reason, figures: Figures) -> Self {
        Self { stated: Some(reason), ..Self::from_figures(figures, 0) }
    }

    /// A denial for `reason` that no wait ends.
    #[cfg(feature = "policy")]
    pub(crate) fn refused(reason: Reason) -> Self {
        Self { stated: Some(reason), ..Self::from_figures(Figures::default(), 1) }
    }

    /// The time until the same request is admitted, if nothing else is charged; `None` if it can never fit.
    ///
    /// For a full table it is the time until a slot frees.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_nanos().map(Duration::from_nanos)
    }

    /// The same denial for a request that may overdraw a bucket, and so has a retry time for any cost.
    pub(crate) fn as_overdraft(&self, cost: u64) -> Self {
        self.standing.time_to_earn(cost).map_or(*self, |wait| Self::from_figures(self.standing.figures(wait), 0))
    }

    #[inline(always)]
    pub(crate) fn cost(&self) -> u64 {
        self.cost
    }

    pub(crate) fn retry_nanos(&self) -> Option<u64> {
        self.standing.retry(self.cost)
    }

    /// Why the request was denied.
    #[inline]
    pub fn reason(&self) -> Reason {
        if let Some(reason) = self.stated {
            reason
        } else if self.cost > self.capacity() {
            Reason::NeverFits
        } else {
            Reason::TooFast
        }
    }

    shared_figures!();
}

impl fmt::Debug for Allowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allowed")
            .field("remaining", &self.remaining())
            .field("delay", &self.delay())
            .field("reset_after", &self.reset_after())
            .finish()
    }
}

impl fmt::Debug for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denied")
            .field("reason", &self.reason())
            .field("remaining", &self.remaining())
            .field("retry_after", &self.retry_after())
            .field("reset_after", &self.reset_after())
            .finish()
    }
}

/// Answers are equal when all their figures are.
impl PartialEq for Allowed {
    fn eq(&self, other: &Self) -> bool {
        let figures = |allowed: &Self| allowed.standing.figures(allowed.standing.delay());
        figures(self) == figures(other)
    }
}

impl Eq for Allowed {}

/// Answers are equal when all their figures are.
impl PartialEq for Denied {
    fn eq(&self, other: &Self) -> bool {
        let figures = |denied: &Self| (denied.reason(), denied.standing.figures(denied.retry_nanos().unwrap_or(0)));
        figures(self) == figures(other)
    }
}

impl Eq for Denied {}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.retry_after() {
            None if self.stated == Some(Reason::Blocked) => f.write_str("the client is blocked"),
            None if self.stated == Some(Reason::Invalid) => f.write_str("the request does not fit the policy"),
            None if self.capacity() == 0 => f.write_str("the limit is zero, so nothing is admitted"),
            None => write!(f, "a cost of {} can never fit a capacity of {}", self.cost, self.capacity()),
            Some(wait) => {
                let cause = match self.stated {
                    Some(Reason::TableFull) => "the limiter has no room for a new key",
                    Some(Reason::Unavailable) => "the rate limit could not be checked",
                    Some(Reason::LockedOut) => "locked out after too many requests",
                    Some(Reason::OverShare) => "the client is over its share of the capacity",
                    _ => "rate limit exceeded",
                };
                write!(f, "{cause}; retry after {wait:?}")
            }
        }
    }
}

impl std::error::Error for Denied {}
