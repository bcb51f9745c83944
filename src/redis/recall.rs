//! Answering without Redis: when to keep a denial, and how leases are sized, spent and returned.

use std::sync::Arc;
use std::time::Duration;

use super::notes::{MAX_TOKENS, Note, Place, Subject};
use super::reading::{Kind, Reading, Shape};
use super::store::Shared;
use super::wire::Op;
use crate::{Allowed, Denied};

/// The longest that a denial is kept, in nanoseconds: a refund or a reset on another server goes
/// unseen for this long.
const DENIAL_LIFE: u64 = 1_000_000_000;
/// A lease is sized to last this many nanoseconds at the key's latest rate.
const LEASE_AIM: u64 = 200_000_000;
/// What is unspent after this long goes back.
const LEASE_LIFE: Duration = Duration::from_millis(500);

/// What this server can say by itself.
pub(super) enum Recalled {
    Denied(Denied),
    /// The cost is paid from the lease at this place, whose charge left this state in Redis.
    Spent(Allowed, Place, Reading),
    Nothing,
}

/// A caller's part in replacing a lease.
#[derive(Default)]
pub(super) struct Renewal {
    /// Tokens to ask for on top of the cost.
    pub extra: u64,
    /// Returns what the last lease had left.
    pub leftover: Option<Op>,
}

impl Shared {
    #[inline]
    pub fn recall(&self, id: u64, shape: &Shape, cost: u64) -> Recalled {
        let Some((note, place)) = self.notes.find(id) else { return Recalled::Nothing };
        let now = self.clock.read();
        let age = now.saturating_sub(note.made);
        match note.subject {
            _ if now >= note.until => Recalled::Nothing,
            Subject::Denial if cost >= note.units => {
                Recalled::Denied(note.reading.denied(shape, cost, note.units, age))
            }
            Subject::Lease => match self.notes.spend(place, cost) {
                Some(left) => Recalled::Spent(note.reading.allowed(shape, cost, left, age), place, note.reading),
                None => Recalled::Nothing,
            },
            _ => Recalled::Nothing,
        }
    }

    /// Keeps the denial of a call that was made at `asked`. Counting its life from then, and its
    /// age from now, never denies past the retry time and never quotes one too early.
    pub fn keep_denial(&self, id: u64, cost: u64, reading: Reading, denied: &Denied, asked: u64) {
        let until = asked + denied.retry_nanos().map_or(DENIAL_LIFE, |retry| retry.min(DENIAL_LIFE));
        let made = self.clock.read();
        if made < until {
            self.notes.put(id, &Note { subject: Subject::Denial, units: cost, made, until, reading }, 0);
        }
    }

    /// Takes on the fetching of the key's next lease. `None` if another caller is at it, in which
    /// case this one pays Redis for its own cost and waits for nobody.
    pub fn renew(&self, id: u64, cost: u64) -> Option<Renewal> {
        let now = self.clock.read();
        let (last, place) = match self.notes.find(id) {
            Some((note, place)) if note.subject == Subject::Lease => (note, place),
            Some((note, _)) if note.subject == Subject::Renewal && now < note.until => return None,
            _ => return Some(Renewal::default()),
        };
        if now < last.until && place.tokens() >= cost {
            return None;
        }
        let until = now + self.router.connector.deadline.as_nanos() as u64;
        let left = self.notes.replace(place, id, &Note { subject: Subject::Renewal, until, ..last })?;

        // At most double what the last lease spent: a short burst must not take a long lease.
        let spent = u128::from(last.units.saturating_sub(left));
        let elapsed = now.saturating_sub(last.made).max(LEASE_AIM / 2);
        let wanted = (spent * u128::from(LEASE_AIM) / u128::from(elapsed)) as u64;
        Some(Renewal {
            extra: wanted.saturating_sub(cost).min(MAX_TOKENS),
            leftover: (left > 0).then_some(Op::Undo { units: left, after: last.reading }),
        })
    }

    /// Keeps a lease, and sees that whatever is not spent in time goes back to Redis.
    pub fn keep_lease(self: &Arc<Self>, lease: Lease) {
        let Lease { id, shape, key, units, tokens, after, asked } = lease;
        let mut life = LEASE_LIFE.as_nanos() as u64;
        if shape.kind == Kind::Fixed {
            life = life.min(after.window_left(&shape) * 1_000);
        }
        let note =
            Note { subject: Subject::Lease, units, made: self.clock.read(), until: asked + life, reading: after };
        let place = self.notes.put(id, &note, tokens);
        if tokens == 0 {
            return;
        }
        let (store, outstanding) = (self.clone(), self.leases.subscribe());
        self.router.runtime.spawn(async move {
            let mut units = tokens;
            if let Some(place) = place {
                tokio::time::sleep(LEASE_LIFE).await;
                units = store.notes.remove(place).unwrap_or(0);
            }
            if units > 0 {
                store.router.call(vec![store.step(key, &shape, Op::Undo { units, after })]).await;
            }
            drop(outstanding);
        });
    }

    /// Drops the key's denial, and if `lease_too` its lease.
    pub fn forget(&self, id: u64, lease_too: bool) {
        if let Some((note, place)) = self.notes.find(id)
            && (lease_too || note.subject == Subject::Denial)
        {
            self.notes.remove(place);
        }
    }
}

/// A batch that Redis has granted.
pub(super) struct Lease {
    pub id: u64,
    pub shape: Shape,
    pub key: Vec<u8>,
    /// All that was charged, and the part of it that is still to spend.
    pub units: u64,
    pub tokens: u64,
    pub after: Reading,
    pub asked: u64,
}
