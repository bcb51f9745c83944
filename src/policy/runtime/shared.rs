//! The names of a key in a shared store, which are the same on every server and in every release.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ring::digest::{Context, SHA256};
use smallvec::SmallVec;

use super::entry::{RuleKey, write_key, write_plan};
use super::fair::Fair;
use super::rules::{ActiveRule, Rules};
use crate::policy::Request;
use crate::policy::matching::Key;
use crate::policy::permit::Digests;
use crate::stable_hash::StableHasher;

/// What one version of a rule knows of its keys in another shape. The times are those of the store's clock.
#[derive(Default)]
pub(crate) struct Shapes {
    pub(crate) has_other: AtomicBool,
    /// Whether a reload has changed the shape, and the store has yet to be told. The old one's keys may be unknown to it.
    pub(crate) was_changed: AtomicBool,
    /// Whether this process has compared the rule's limits with those that the store had before it started.
    pub(crate) knows_limits: AtomicBool,
    /// Before this time a call has nothing to do about them. It is zero while there are any.
    pub(crate) quiet_until: AtomicU64,
    /// When the store is to be asked again, and from when a call waits for that.
    pub(crate) due: AtomicU64,
    pub(crate) trusted_until: AtomicU64,
    /// How many readings that calls waited for have ended. The lock has whether the last one failed, and was never sent.
    pub(crate) readings: AtomicU64,
    pub(crate) last_reading: tokio::sync::Mutex<Option<bool>>,
}

impl Shapes {
    /// For the version that follows `old`.
    pub(super) fn after(old: &ActiveRule, adjustable: bool) -> Self {
        let was_changed = old.adjustable != adjustable || old.shapes.was_changed.load(Ordering::SeqCst);
        Self {
            was_changed: was_changed.into(),
            knows_limits: old.shapes.knows_limits.load(Ordering::SeqCst).into(),
            ..Self::default()
        }
    }
}

/// The name of the key of these `bytes` under a plan or under all plans. `None` stands for a lockout, which has no plan.
fn digest(plan: Option<Option<&str>>, bytes: &[u8]) -> u128 {
    let mut context = Context::new(&SHA256);
    plan.into_iter().for_each(|plan| write_plan(plan, |part| context.update(part)));
    context.update(bytes);
    u128::from_be_bytes(*context.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

impl Fair {
    /// The name of the request's client within `bucket`.
    #[inline(never)]
    pub(super) fn name_in_shared_store(&self, bucket: &RuleKey<'_>, key: &Key<'_>, seed: &StableHasher) -> u64 {
        let mut bytes = SmallVec::<[u8; 128]>::from_slice(&bucket.issuer().digest.to_be_bytes());
        self.write_client(key, seed, |part| bytes.extend_from_slice(part));
        (digest(None, &bytes) >> 64) as u64
    }
}

impl RuleKey<'_> {
    /// The key's names in the rule's other shape, each with the place of its plan or `None` for all plans, and whether
    /// those are all. They are not if `request` is for another key, since a permit names only that of its own plan.
    pub(crate) fn digests_of_relatives(
        &self,
        rules: &Rules,
        request: &Request<'_>,
    ) -> (Vec<(Option<usize>, u128)>, bool) {
        let (rule, known, mut bytes) = (self.rule, self.digests.unwrap_or_default(), Vec::new());
        rules.with_facts(request, |facts| {
            let key = facts.key_under(rule);
            if key.hash(&rules.seed).is_some() {
                write_key(rule, &key, |part| bytes.extend_from_slice(part));
            }
        });
        let of_all_plans = digest(Some(None), &bytes);
        if !rule.adjustable {
            (vec![(None, if rule.settles { known.of_all_plans } else { of_all_plans })], true)
        } else if of_all_plans == known.of_all_plans {
            let plans = rule.plans.iter().enumerate();
            (plans.map(|(place, plan)| (Some(place), digest(Some(Some(&plan.name)), &bytes))).collect(), true)
        } else {
            (vec![(rule.place_of(self.plan.name.as_bytes()), known.of_plan)], rule.plans.len() == 1)
        }
    }

    /// A permit carries all the digests, since the rule may have another shape by the time it is settled.
    pub(super) fn name_in_shared_store(&mut self, key: &Key<'_>) {
        let (rule, mut bytes) = (self.rule, SmallVec::<[u8; 128]>::new());
        write_key(rule, key, |part| bytes.extend_from_slice(part));
        let digest = |is_needed: bool, plan| if is_needed { digest(plan, &bytes) } else { 0 };
        let digests = self.digests.insert(Digests {
            of_plan: digest(rule.settles || !rule.adjustable, Some(Some(&self.plan.name))),
            of_no_plan: digest(rule.settles, Some(Some(""))),
            of_all_plans: digest(rule.settles || rule.adjustable, Some(None)),
            of_lockout: digest(rule.settles || rule.lockout.is_some(), None),
        });
        if rule.settles {
            // So that any server finds a permit's key in its own table for outages.
            self.hash = digests.of_lockout as u64;
        }
    }
}
