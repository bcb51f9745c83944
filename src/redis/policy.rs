//! A policy whose rules hold across servers.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::task::coop::consume_budget;

use super::Store;
use super::acquire::SharedMarks;
use super::decision::expiry::{put_off_expiry, slowest_limits};
use super::decision::shapes::fresh_rules;
use super::entries::{self, SharedEntries};
use crate::policy::bans::Edit;
use crate::policy::runtime::judge::Ruling;
use crate::policy::runtime::rules::ActiveRule;
use crate::policy::{
    Ban, BanTarget, Config, Decision, Error, Policy, Reload, Request, Settlement, Snapshot, Stats, Verdict,
};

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
    /// Built when somebody first waits or pauses.
    pub(super) marks: Arc<OnceLock<SharedMarks>>,
}

impl SharedPolicy {
    /// Puts `config` in force. It does not wait for Redis.
    ///
    /// # Errors
    ///
    /// As for [`Policy::new`], or if Redis cannot hold one of the limits.
    pub fn new(store: &Store, config: Config) -> Result<Self, Error> {
        let (own, runner) = (store.clone(), store.runner().clone());
        let local_quota = Box::new(move |quota: &_| own.outage_quota(quota));
        let on_slower =
            Box::new(move |rule: &ActiveRule| put_off_expiry(&runner, rule.name.as_str(), slowest_limits(rule)));
        let bans = store.journal().bans.clone();
        let local = Policy::with_local_quota(config, store.runner().clock.clone(), local_quota, on_slower, bans)?;
        Ok(Self { local, store: store.clone(), marks: Arc::default() })
    }

    /// Charges every rule that applies to `request`, or none of them, usually in one round trip.
    ///
    /// The denial that starts a lockout needs a second round trip. On Cluster so does any denial, to
    /// undo what the other shards charged, and each leaky bucket that is not the request's only shared
    /// rule. `docs/redis-internals.md` names the races in which a charge stays.
    ///
    /// If the future is dropped before it ends, what the request has paid so far stands. Only its
    /// places in flight are given back.
    pub async fn check(&self, request: &Request<'_>) -> Verdict {
        let verdict = self.rule_on(&self.local.snapshot(), request, |ruling| ruling.counted().verdict()).await;
        verdict.unwrap_or_else(Verdict::invalid)
    }

    /// [`Policy::try_check`], in Redis. Any server on the same store accepts the permit.
    pub async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.rule_on(&self.local.snapshot(), request, |ruling| ruling.counted().decision()).await
    }

    /// [`Policy::peek`]. It always asks Redis, and never this server's cache.
    pub async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        consume_budget().await;
        let snapshot = self.local.snapshot();
        let mut entries = SharedEntries::new(snapshot.rules());
        entries.peek(request)?;
        entries::peek(&self.store.decider, &mut entries, request).await;
        Ok(entries.ruling::<false>(false).decision())
    }

    /// [`Policy::settle`], in Redis. With a permit, it is safe to try again after an error, on any server.
    pub async fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        self.change(request, |entries| entries.settle(request, settlement)).await
    }

    /// [`Policy::reset`], in Redis. Other servers follow within the second that they cache a denial.
    pub async fn reset(&self, request: &Request<'_>) -> Result<(), Error> {
        self.change(request, |entries| entries.reset(request)).await
    }

    /// [`Policy::refund`], in Redis.
    pub async fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        self.change(request, |entries| entries.refund(request)).await
    }

    /// [`Policy::ban`], for every policy under the store's prefix. Other servers follow within a second, and keep
    /// to the bans that they know during an outage. After an error the ban may have been stored, and can be sent again.
    pub async fn ban(&self, target: &BanTarget, duration: Duration) -> Result<Ban, Error> {
        let edit = Edit::new(target, Some(duration), self.local.snapshot().client())?;
        self.store.journal().write(&edit).await.map(|_| edit.ban(self.local.snapshot().client()))
    }

    /// [`Policy::unban`], in Redis.
    pub async fn unban(&self, target: &BanTarget) -> Result<bool, Error> {
        let edit = Edit::new(target, None, self.local.snapshot().client())?;
        self.store.journal().write(&edit).await
    }

    /// [`Policy::bans`], as Redis has them now.
    pub async fn bans(&self) -> Result<Vec<Ban>, Error> {
        let journal = self.store.journal();
        journal.catch_up().await.map(|()| journal.bans.listed(self.local.snapshot().client()))
    }

    /// Charges `request`, and lends the ruling to `then`.
    pub(crate) async fn rule_on<T>(
        &self,
        snapshot: &Snapshot,
        request: &Request<'_>,
        then: impl FnOnce(&Ruling<'_>) -> T,
    ) -> Result<T, Error> {
        // A loop of checks that never reach Redis must not starve the tasks that talk to it.
        consume_budget().await;
        let mut entries = SharedEntries::new(snapshot.rules());
        entries.check(request)?;
        entries::check(&self.store.decider, &mut entries, request).await;
        Ok(then(&entries.ruling::<true>(false)))
    }

    async fn change(
        &self,
        request: &Request<'_>,
        list: impl FnOnce(&mut SharedEntries<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        consume_budget().await;
        let snapshot = self.local.snapshot();
        let mut entries = SharedEntries::new(snapshot.rules());
        list(&mut entries)?;
        entries::change(&self.store.decider, &mut entries, request).await;
        entries.stored()
    }

    /// Replaces the rules, as [`Policy::reload`] does. Keys keep what they have used in Redis,
    /// under the new limits. If one is slower, a scan in the background puts off the expiry of its keys.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old rules then stay in force.
    pub fn reload(&self, config: Config) -> Result<Reload, Error> {
        self.local.reload(config)
    }

    /// A sentence for each rule that starts fresh, because Redis has its usage only for another `by` or algorithm.
    /// Call it before the first check, which then finds every ban too. It gives none if Redis does not answer.
    pub async fn state_warnings(&self) -> Vec<String> {
        if self.store.runner().router.is_up() {
            // The journal's own task reports a failure.
            let _ = self.store.journal().catch_up().await;
        }
        fresh_rules(self.store.runner(), self.local.snapshot().rules()).await
    }

    /// This server's counts for each rule. The figures on tables are those of its own: a shared
    /// rule's table follows what Redis reports, and decides only in outages.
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

impl fmt::Debug for SharedPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedPolicy").field("rules", &self.local).field("store", &self.store).finish()
    }
}
