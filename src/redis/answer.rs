//! A decision, and where it was made.

use crate::{Allowed, Denied};

/// A [`SharedLimiter`](super::SharedLimiter)'s decision, and where it was made.
#[derive(Clone, Copy, Debug)]
#[must_use = "the request may have been denied"]
pub struct Answer {
    result: Result<Allowed, Denied>,
    source: Source,
}

/// Where a decision was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// In Redis.
    Redis,
    /// On this server, from tokens that it had leased.
    Lease,
    /// On this server, from a denial that Redis gave less than a second ago.
    Cache,
    /// By the outage setting, as Redis did not answer.
    Outage,
}

impl Answer {
    #[inline]
    pub(super) fn new(result: Result<Allowed, Denied>, source: Source) -> Self {
        Self { result, source }
    }

    /// The decision, as a local [`Limiter`](crate::Limiter) gives it.
    #[inline]
    pub fn result(&self) -> Result<Allowed, Denied> {
        self.result
    }

    /// Whether the request may go ahead, after its [delay](Allowed::delay).
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.result.is_ok()
    }

    /// Where the decision was made.
    #[inline]
    pub fn source(&self) -> Source {
        self.source
    }
}
