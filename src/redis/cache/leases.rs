//! How leases are sized, fetched and returned.

use std::sync::Arc;
use std::time::Duration;

use super::keys::Cache;
use super::table::{Entry, EntryKind, MAX_TOKENS};
use crate::redis::script::key::SharedKey;
use crate::redis::script::quota::{Kind, ScriptQuota};
use crate::redis::script::runner::Runner;
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::ScriptOp;

/// A lease is sized to last this many nanoseconds at the key's latest rate.
const LEASE_AIM: u64 = 200_000_000;
/// What is unspent after this long goes back.
const LEASE_LIFE: Duration = Duration::from_millis(500);

/// A caller's part in replacing a lease. Dropped without a new lease, it leaves that to the next caller.
pub(in crate::redis) struct Renewal {
    /// Tokens to ask for on top of the cost.
    pub extra: u64,
    /// Returns what the last lease had left.
    pub leftover: Option<ScriptOp>,
    cache: Arc<Cache>,
    runner: Arc<Runner>,
    id: u64,
    limit: ScriptQuota,
    /// Empty unless `extra` may have to go back.
    key: Vec<u8>,
    cost: u64,
    asked: u64,
    /// The entry that announces this renewal, and the end of the lease that it replaced.
    notice: Option<(Entry, u64)>,
}

impl Cache {
    /// Takes on the fetching of the key's next lease. `None` if another caller is at it, in which
    /// case this one pays Redis for its own cost and waits for nobody.
    pub fn renew(
        self: &Arc<Self>,
        runner: &Arc<Runner>,
        shared: &SharedKey<'_>,
        cost: u64,
        now: u64,
    ) -> Option<Box<Renewal>> {
        let SharedKey { id, limit, .. } = *shared;
        let renewal = |extra, leftover, notice| {
            let key = if extra > 0 { runner.key_of(shared) } else { Vec::new() };
            let (cache, runner) = (self.clone(), runner.clone());
            Some(Box::new(Renewal { extra, leftover, cache, runner, id, limit, key, cost, asked: now, notice }))
        };
        let (last, found) = match self.table.find(id) {
            Some((entry, found)) if entry.kind == EntryKind::Lease => (entry, found),
            Some((entry, _)) if entry.kind == EntryKind::Renewal && now < entry.until => return None,
            _ => return renewal(0, None, None),
        };
        if now < last.until && found.tokens() >= cost {
            return None;
        }
        let until = now + 2 * runner.router.connector.deadline.as_nanos() as u64;
        let notice = Entry { kind: EntryKind::Renewal, until, ..last };
        let left = self.table.replace(found, id, &notice)?;

        // At most double what the last lease spent: a short burst must not take a long lease.
        let spent = last.units.saturating_sub(left);
        let elapsed = now.saturating_sub(last.made).max(LEASE_AIM / 2);
        let wanted = (u128::from(spent) * u128::from(LEASE_AIM) / u128::from(elapsed)) as u64;
        renewal(
            // The cost may have to go back into the lease, so the balance needs room for both.
            wanted.min(MAX_TOKENS).saturating_sub(cost),
            (left > 0).then_some(ScriptOp::Undo { units: left, after: last.key_state() }),
            Some((Entry { units: spent, ..notice }, last.until)),
        )
    }
}

impl Renewal {
    /// Whether tokens are lost if its call is abandoned.
    pub fn moves_tokens(&self) -> bool {
        self.extra > 0 || self.leftover.is_some()
    }

    /// Keeps the `units` that Redis granted in the state `before`, and sees that whatever is not
    /// spent in time goes back.
    pub fn keep(mut self, units: u64, before: KeyState) {
        let (cache, runner) = (self.cache.clone(), self.runner.clone());
        let (limit, key) = (self.limit, std::mem::take(&mut self.key));
        let (tokens, after) = (units.saturating_sub(self.cost), before.charged(&limit, units));
        let mut life = LEASE_LIFE.as_nanos() as u64;
        if limit.kind == Kind::Fixed {
            life = life.min(after.window_left(&limit));
        }
        let (made, until) = (cache.clock.read(), self.asked + life);
        let found = cache.table.put(
            self.id,
            &Entry { kind: EntryKind::Lease, units, made, until, state: Entry::words(after, 0) },
            tokens,
        );
        self.notice = None;
        if tokens == 0 {
            return;
        }
        self.runner.run_errand(async move {
            let mut units = tokens;
            if let Some(found) = found {
                tokio::time::sleep(LEASE_LIFE).await;
                units = cache.table.remove(found).unwrap_or(0);
            }
            if units > 0 {
                let _ = runner.send(runner.step(key, &limit, ScriptOp::Undo { units, after })).await;
            }
        });
    }
}

/// Puts the last lease back, spent, so that the next caller asks for a batch of the same size.
impl Drop for Renewal {
    fn drop(&mut self) {
        if let Some((notice, until)) = self.notice
            && let Some((entry, found)) = self.cache.table.find(self.id)
            && (entry.kind, entry.until) == (EntryKind::Renewal, notice.until)
        {
            self.cache.table.replace(found, self.id, &Entry { kind: EntryKind::Lease, until, ..notice });
        }
    }
}
