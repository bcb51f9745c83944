//! Answers the entries of a policy's verb. The policy makes the list, and turns the answers into a verdict.

use std::sync::Arc;

use smallvec::SmallVec;

use super::answer::Source;
use super::decision::part::Part;
use super::script::quota::ScriptQuota;
use super::script::state::KeyState;
use super::store::StoreInner;
use crate::clock::nanos;
use crate::operation::Answer;
use crate::policy::commit::{Commit, Entry, Identities, Op, locked_out};
use crate::{Quota, Reason};

impl StoreInner {
    pub async fn commit(self: &Arc<Self>, commit: &mut Commit<'_>) {
        let mut parts = SmallVec::<[Part<'_>; 4]>::new();
        for entry in &commit.entries {
            parts.extend(self.lockout_part(entry, &commit.identities));
            parts.push(self.limit_part(entry, &commit.identities));
        }
        self.apply(&mut parts).await;

        for (entry, parts) in commit.entries.iter_mut().zip(parts.split_inclusive(|part| !part.is_lockout)) {
            let Some((limit, lockout)) = parts.split_last() else { continue };
            entry.outage = parts.iter().any(|part| part.answer.is_some_and(|answer| answer.source() == Source::Outage));
            entry.charged = limit.charged();
            entry.answer = limit.answer.map(|answer| answer.result());
            if let [lockout] = lockout {
                entry.answer = with_lockout(entry, lockout);
            }
        }
    }

    fn limit_part<'a>(&self, entry: &Entry<'a>, identities: &'a Identities) -> Part<'a> {
        let shared = (!entry.is_local()).then(|| {
            let limit = ScriptQuota::of(&entry.quota(), entry.is_adjustable());
            self.shared_key(entry.name(), limit, entry.is_leased(), identities.of(entry))
        });
        let on_outage = entry.on_outage().unwrap_or(self.on_outage);
        let mut part = Part::new(shared, Some(entry.claim()), entry.quota(), (entry.op, entry.cost), on_outage);
        (part.shadow, part.max_delay) = (entry.is_shadow(), entry.max_delay());
        part
    }

    /// A lockout is a bucket of one token, which has to be there for a request to pass.
    fn lockout_part<'a>(&self, entry: &Entry<'a>, identities: &'a Identities) -> Option<Part<'a>> {
        let duration = entry.lockout()?;
        let op = match entry.op {
            Op::Take | Op::Probe => Op::Probe,
            Op::Peek | Op::Reset => entry.op,
            Op::Charge | Op::Refund(_) => return None,
        };
        let shared = (!entry.is_local()).then(|| {
            self.shared_key(entry.name(), ScriptQuota::lockout(duration), false, identities.of_lockout(entry))
        });
        let on_outage = entry.on_outage().unwrap_or(self.on_outage);
        let mut part = Part::new(shared, entry.lockout_claim(), Quota::new(1, duration), (op, 1), on_outage);
        (part.shadow, part.is_lockout) = (entry.is_shadow(), true);
        Some(part)
    }
}

/// The answer of a rule, from that of its limit and that of its lockout.
fn with_lockout(entry: &Entry<'_>, lockout: &Part<'_>) -> Option<Answer> {
    let Some(lock) = lockout.answer else { return entry.answer };
    // The lockout's token is taken only by the denial that starts it.
    let starts = matches!(lockout.op, Op::Take);
    let (reason, left) = match lock.result() {
        Ok(taken) if starts => (Reason::TooFast, taken.reset_after()),
        Err(denied) if denied.reason() == Reason::TooFast => {
            (if starts { Reason::TooFast } else { Reason::LockedOut }, denied.reset_after())
        }
        // The lockout could not be read or cleared.
        Err(denied) if !starts && !matches!(entry.answer, Some(Err(_))) => return Some(Err(denied)),
        _ => return entry.answer,
    };
    let idle = || Ok(KeyState::default().peeked(&ScriptQuota::of(&entry.quota(), false), 0));
    Some(Err(locked_out(&entry.answer.unwrap_or_else(idle), reason, nanos(left))))
}
