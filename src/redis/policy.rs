//! A policy whose rules hold across servers.

use std::fmt;

use smallvec::SmallVec;

use super::decision::part::Part;
use super::script::key::SharedKey;
use super::script::state::ScriptQuota;
use super::{Source, Store};
use crate::policy::commit::{Commit, Op, Verb};
use crate::policy::{Config, Decision, Error, Permit, Policy, Reload, Request, Settlement, Snapshot, Stats, Verdict};
use crate::{Denied, Reason};

/// How many matching rules a check holds without allocating.
const INLINE: usize = 4;

/// A [`Policy`] whose rules are counted in Redis, but for those marked `local`.
///
/// Servers share a rule's buckets when they agree on its name, `by` and algorithm. Clones are
/// cheap, and share every [`reload`](Self::reload).
#[derive(Clone)]
pub struct SharedPolicy {
    /// Matches requests and counts outcomes. Its tables hold the local rules, and this server's
    /// share of the others for outages.
    local: Policy,
    store: Store,
}

impl SharedPolicy {
    /// Puts `config` in force. It does not talk to Redis.
    ///
    /// # Errors
    ///
    /// As for [`Policy::new`], or if Redis cannot hold one of the limits.
    pub fn new(store: &Store, config: Config) -> Result<Self, Error> {
        let shared = store.0.clone();
        let local =
            Policy::with_local_quota(config, store.0.clock.clone(), Box::new(move |quota| shared.outage_quota(quota)))?;
        Ok(Self { local, store: store.clone() })
    }

    /// Charges every rule that applies to `request`, or none of them, in one round trip at most.
    /// On Cluster a denial takes a second, to undo what the other shards charged, and so does each
    /// leaky bucket that is not the request's only shared rule. `docs/redis.md` names the races in
    /// which a charge stays.
    ///
    /// If the future is dropped before it ends, what the request has paid so far stands.
    pub async fn check(&self, request: &Request<'_>) -> Verdict {
        let snapshot = self.local.snapshot();
        let verdict = self.admit(&snapshot, request, &mut None).await.unwrap_or(Verdict::INVALID);
        snapshot.rules().count_if_denied(&verdict);
        verdict
    }

    /// [`Policy::try_check`], in Redis. Any server on the same store accepts the permit.
    pub async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.run(&self.local.snapshot(), Verb::Check, request, |commit| Ok(commit.decision(Verb::Check))).await
    }

    /// [`Policy::peek`]. It always asks Redis, and never this server's cache.
    pub async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.run(&self.local.snapshot(), Verb::Peek, request, |commit| Ok(commit.decision(Verb::Peek))).await
    }

    /// [`Policy::settle`], in Redis.
    pub async fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        self.run(&self.local.snapshot(), Verb::Settle(settlement), request, |commit| commit.stored()).await
    }

    /// [`Policy::reset`], in Redis. Other servers follow within the second that they cache a denial.
    pub async fn reset(&self, request: &Request<'_>) -> Result<(), Error> {
        self.run(&self.local.snapshot(), Verb::Reset, request, |commit| commit.stored()).await
    }

    /// [`Policy::refund`], in Redis.
    pub async fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        self.run(&self.local.snapshot(), Verb::Refund, request, |commit| commit.stored()).await
    }

    /// A check that leaves a denial for the caller to count.
    pub(crate) async fn admit(
        &self,
        snapshot: &Snapshot,
        request: &Request<'_>,
        permit: &mut Option<Permit>,
    ) -> Result<Verdict, Error> {
        self.run(snapshot, Verb::Check, request, |commit| Ok(commit.admit(permit))).await
    }

    async fn run<T>(
        &self,
        snapshot: &Snapshot,
        verb: Verb<'_>,
        request: &Request<'_>,
        conclude: impl FnOnce(&mut Commit<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        tokio::task::coop::consume_budget().await;
        let mut commit = Commit::new(snapshot.rules(), verb, request)?;
        if !commit.entries.is_empty() {
            self.commit(&mut commit).await;
        }
        conclude(&mut commit)
    }

    /// Replaces the rules, as [`Policy::reload`] does. Keys keep what they have used in Redis,
    /// under the new limits. One that its rule neither charges nor denies before the old limit would
    /// have refilled it expires then.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old rules then stay in force.
    pub fn reload(&self, config: Config) -> Result<Reload, Error> {
        self.local.reload(config)
    }

    /// This server's counts for each rule. The figures on tables are those of its own: a shared
    /// rule's table is used only in outages.
    pub fn stats(&self) -> Stats {
        self.local.stats()
    }

    /// This server's side of the policy: its client settings, its counters and its own tables. It
    /// follows every reload. A check made through it never reaches Redis.
    pub fn local(&self) -> &Policy {
        &self.local
    }

    /// The store that holds the shared rules.
    pub fn store(&self) -> &Store {
        &self.store
    }
}

impl SharedPolicy {
    /// Answers each entry. An operation that the script lacks is unavailable.
    async fn commit(&self, Commit { entries, identities, .. }: &mut Commit<'_>) {
        if !entries.iter().all(|e| matches!(e.op, Op::Take) && e.lockout().is_none() && !e.is_adjustable()) {
            for entry in entries {
                entry.answer = Some(Err(Denied::because(Reason::Unavailable, entry.quota().capacity(), 1_000_000_000)));
            }
            return;
        }
        let store = &self.store.0;
        let quotas: SmallVec<[_; INLINE]> = entries.iter().map(|entry| entry.quota()).collect();
        let mut parts = SmallVec::<[Part<'_>; INLINE]>::new();
        for (entry, quota) in entries.iter().zip(&quotas) {
            let subject = (!entry.is_local()).then(|| {
                let (name, shape, identity) = (entry.name(), ScriptQuota::of(quota), identities.of(entry));
                SharedKey {
                    name,
                    shape,
                    lease: entry.is_leased(),
                    identity,
                    id: store.seed.hash_one((name, shape, identity)),
                }
            });
            let mut part = Part::new(subject, Some(entry.claim()), quota, entry.cost);
            part.shadow = entry.is_shadow();
            parts.push(part);
        }
        store.decide(&mut parts).await;
        for (entry, part) in entries.iter_mut().zip(&parts) {
            entry.answer = part.answer.map(|answer| answer.result());
            entry.outage = part.answer.is_some_and(|answer| answer.source() == Source::Outage);
        }
    }
}

impl fmt::Debug for SharedPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedPolicy").field("rules", &self.local).field("store", &self.store).finish()
    }
}
