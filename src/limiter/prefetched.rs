//! A key that is hashed once, for its prefetch and its check.

use std::fmt;

use crate::{Allowed, Denied, algorithm::KeyLimit, engine::Engine};

/// A key whose memory is being fetched. Made by [`Limiter::prefetched`](crate::Limiter::prefetched).
///
/// It holds no place and no state, so it can be kept for any time, and checked any number of times.
#[derive(Clone, Copy)]
#[must_use = "nothing is charged until it is checked"]
pub struct Prefetched<'a> {
    engine: &'a Engine,
    hash: u64,
}

impl<'a> Prefetched<'a> {
    #[inline(always)]
    pub(super) fn new(engine: &'a Engine, hash: u64) -> Self {
        engine.prefetch(hash);
        Self { engine, hash }
    }

    /// As [`Limiter::check`](crate::Limiter::check).
    #[inline(always)]
    pub fn check(&self) -> Result<Allowed, Denied> {
        self.check_n(1)
    }

    /// As [`Limiter::check_n`](crate::Limiter::check_n).
    #[inline(always)]
    pub fn check_n(&self, cost: u64) -> Result<Allowed, Denied> {
        self.engine.check(self.hash, cost, KeyLimit::NONE)
    }
}

/// Leaves the hash out, since clients must not learn it.
impl fmt::Debug for Prefetched<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefetched").finish_non_exhaustive()
    }
}
