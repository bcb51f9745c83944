//! Answers a list of parts, each one key under one limit: from this server's tables, from its cache,
//! from Redis, or by the outage setting.

mod call;
mod check;
mod fallback;
pub(super) mod holds;
pub(super) mod part;
mod place;
mod update;

use std::sync::Arc;

pub use self::call::with_patience;
use self::part::Part;
use crate::policy::commit::Op;
use crate::redis::store::{OUTAGE_ANSWERS, OVERLOAD_ANSWERS, REDIS_CHECKS, StoreInner};

impl StoreInner {
    /// Applies each part's operation, and leaves an answer in each part that was consulted. The
    /// parts belong to one verb: a check, a peek, or changes to what keys have used.
    pub async fn apply<'a>(self: &'a Arc<Self>, parts: &mut [Part<'a>]) {
        match parts.first().map(|part| part.op) {
            None => {}
            Some(Op::Take | Op::Probe) => {
                let consulted = self.check(parts).await;
                let counts = [
                    (REDIS_CHECKS, consulted.redis),
                    (OUTAGE_ANSWERS, consulted.outage),
                    (OVERLOAD_ANSWERS, consulted.outage && consulted.overloaded),
                ];
                counts.into_iter().filter(|&(_, happened)| happened).for_each(|(which, _)| self.counters.add(which));
            }
            // Boxed, so that the future of a check stays small.
            Some(Op::Peek) => Box::pin(self.peek(parts)).await,
            Some(Op::Charge | Op::Refund(_) | Op::Reset) => Box::pin(self.update(parts)).await,
        }
    }
}
