//! A policy whose rules hold across servers.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::decision::part::Part;
use super::script::key::SharedKey;
use super::script::state::ScriptQuota;
use super::{Source, Store};
use crate::policy::{By, Config, Error, Key, Match, Policy, Reload, Request, Rules, Snapshot, Stats, Verdict, settle};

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
        let verdict = self.decide(&self.local.snapshot(), request).await;
        if !verdict.is_allowed() {
            self.local.count_denial(&verdict, false);
        }
        verdict
    }

    /// As [`check`](Self::check), but a denial is left for the caller to count.
    pub(crate) async fn decide(&self, snapshot: &Snapshot, request: &Request<'_>) -> Verdict {
        tokio::task::coop::consume_budget().await;
        let rules: &Rules = snapshot.rules();
        let mut identities = Vec::with_capacity(256);
        let mut matches = SmallVec::<[(Match<'_>, Range<usize>); INLINE]>::new();
        let skipped = rules.select(request, |matched, key| {
            let start = identities.len();
            if !matched.rule.local {
                write_identity(&matched, key, &mut identities);
            }
            matches.push((matched, start..identities.len()));
        });
        if let Some(verdict) = skipped {
            return verdict;
        }

        let store = &self.store.0;
        let mut parts = SmallVec::<[Part<'_>; INLINE]>::new();
        for (Match { rule, bucket, key, cost }, identity) in &matches {
            let subject = (!rule.local).then(|| {
                let (name, shape, identity) =
                    (rule.name.as_str(), ScriptQuota::of(&bucket.quota), &identities[identity.clone()]);
                SharedKey { name, shape, lease: rule.lease, identity, id: store.seed.hash_one((name, shape, identity)) }
            });
            let mut part = Part::new(subject, Some(bucket.limiter.claim(key, *cost)), &bucket.quota, *cost);
            part.shadow = rule.shadow;
            parts.push(part);
        }
        store.decide(&mut parts).await;

        let answers = matches.iter().zip(&parts).filter_map(|((matched, _), part)| Some((*matched, part.answer?)));
        let verdict = settle(answers.clone().map(|(matched, answer)| (matched, answer.result())));
        if answers.into_iter().any(|(_, answer)| answer.source() == Source::Outage) {
            verdict.in_outage()
        } else {
            verdict
        }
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

/// Appends the bytes that a rule's key in Redis is made from. They are a stored format.
fn write_identity(matched: &Match<'_>, key: &Key<'_>, out: &mut Vec<u8>) {
    let mut write = |texts: &[&str]| {
        out.extend((texts.iter().map(|text| text.len() as u64).sum::<u64>()).to_be_bytes());
        texts.iter().for_each(|text| out.extend_from_slice(text.as_bytes()));
    };
    write(&[matched.bucket.plan.as_deref().unwrap_or_default()]);
    for by in &matched.rule.by {
        match by {
            By::Ip => write(&["ip"]),
            By::User => write(&["user"]),
            By::Endpoint => write(&["endpoint"]),
            By::Header(name) => write(&["header:", name]),
        }
    }
    write(&[]);
    key.write(out);
}

impl fmt::Debug for SharedPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedPolicy").field("rules", &self.local).field("store", &self.store).finish()
    }
}
