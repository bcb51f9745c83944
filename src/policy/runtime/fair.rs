//! A rule that is shared fairly: who a request's client is, and the entry for that client's count.

use std::borrow::Cow;

use super::entries::Entries;
use super::entry::{Entry, Op, Role, RuleKey};
use super::table::Table;
use crate::limiter::share::{Curve, handicap};
use crate::math::MIX;
use crate::policy::config::ValidRule;
use crate::policy::matching::{By, Key, KeyParts};
use crate::stable_hash::StableHasher;

pub(crate) struct Fair {
    pub(crate) by: Vec<By>,
    /// Those of `by`, and then those of an address, which stands in for it.
    key_parts: [KeyParts; 2],
    /// The [`handicap`] of each plan that has a weight, and that of the rest.
    handicaps: ahash::HashMap<Box<[u8]>, f32>,
    default_handicap: f32,
    max_weight: u32,
    /// Those of the rule's own limit: as it is written, and as this process's table enforces it.
    curves: [Curve; 2],
    /// The clients' counts, under all of the rule's buckets.
    pub(crate) table: Table,
}

/// One of those who share a bucket.
#[derive(Clone, Copy)]
pub(crate) struct Sharer {
    /// The key of its count, here and in a shared store.
    pub(crate) hash: u64,
    pub(crate) handicap: f32,
}

impl Fair {
    pub(super) fn new(rule: &ValidRule<'_>, table: Table) -> Self {
        let max_weight = rule.weights.iter().map(|(_, weight)| *weight).max().unwrap_or(1);
        let of_plan = |&(plan, weight): &(&str, u32)| (plan.as_bytes().into(), handicap(weight, max_weight));
        Self {
            by: rule.fair_by.clone(),
            key_parts: [KeyParts::new(&rule.fair_by).on(&rule.methods), KeyParts::new(&[By::Ip])],
            handicaps: rule.weights.iter().map(of_plan).collect(),
            default_handicap: handicap(1, max_weight),
            max_weight,
            curves: [rule.plans[0].quota, rule.plans[0].local_quota].map(|quota| Curve::new(&quota, max_weight)),
            table,
        }
    }

    pub(crate) fn has_weights(&self) -> bool {
        !self.handicaps.is_empty()
    }

    /// The request's client within the bucket that has this `key`. Those with neither key nor address are one client.
    #[inline(always)]
    pub(super) fn sharer(&self, bucket: &RuleKey<'_>, key: &Key<'_>, seed: &StableHasher) -> Sharer {
        let hash = match bucket.digests {
            #[cfg(feature = "redis")]
            Some(_) => self.name_in_shared_store(bucket, key, seed),
            // A table holds a count as the time that it takes to fade, which another half-life would misread.
            _ => {
                let scope = bucket.hash ^ bucket.plan.table.id ^ self.curve::<true>(bucket).half_life.rotate_left(32);
                self.client(key, seed) ^ scope.wrapping_mul(MIX)
            }
        };
        let of_plan = self.has_weights().then(|| self.handicaps.get(key.source.request.plan)).flatten();
        Sharer { hash, handicap: of_plan.map_or(self.default_handicap, |handicap| *handicap) }
    }

    #[inline(always)]
    fn client(&self, key: &Key<'_>, seed: &StableHasher) -> u64 {
        let [own, address] = &self.key_parts;
        match (Key { parts: own, ..*key }).hash(seed) {
            Some(hash) => hash,
            None => Key { parts: address, ..*key }.hash(seed).unwrap_or(0),
        }
    }

    /// Gives `out` the request's client in a stored form: which kind of key it has, if any, and that [key](Key::write).
    #[cfg_attr(not(feature = "tokio"), allow(dead_code, reason = "only waiting and a shared store need it"))]
    pub(crate) fn write_client(&self, key: &Key<'_>, seed: &StableHasher, mut out: impl FnMut(&[u8])) {
        let mut keys = (0..).zip(&self.key_parts).map(|(kind, parts)| (kind, Key { parts, ..*key }));
        if let Some((kind, key)) = keys.find(|(_, key)| key.hash(seed).is_some()) {
            out(&[kind]);
            key.write(out);
        }
    }

    /// The curve of the limit that holds for `key`, or of what the `LOCAL` table enforces of that.
    #[inline(always)]
    pub(crate) fn curve<const LOCAL: bool>(&self, key: &RuleKey<'_>) -> Cow<'_, Curve> {
        match std::ptr::eq(&*key.limit, &key.rule.plans[0].limit) {
            true => Cow::Borrowed(&self.curves[usize::from(LOCAL)]),
            false => {
                Cow::Owned(Curve::new(if LOCAL { &key.limit.local_quota } else { &key.limit.quota }, self.max_weight))
            }
        }
    }
}

impl<'a> RuleKey<'a> {
    /// The entry that changes the client's count, if the rule is fair and the client is known.
    pub(super) fn share(&self, op: Op, cost: u64) -> Option<Entry<'a>> {
        let fair = self.rule.fair.as_ref()?;
        let mut entry = self.clone().share_of(fair, self.sharer?, op, cost);
        entry.claim.set_limit(fair.curve::<true>(self).unlimited());
        Some(entry)
    }

    /// The entry of a client's count. The store is yet to [`ration`] it.
    #[inline(always)]
    pub(super) fn share_of(self, fair: &'a Fair, sharer: Sharer, op: Op, cost: u64) -> Entry<'a> {
        let mut claim = fair.table.limiter.claim(&sharer.hash, cost).uncharged_if(matches!(op, Op::Probe));
        claim.is_share = true;
        Entry::new(RuleKey { sharer: Some(sharer), ..self }, Role::Share, op, claim)
    }
}

/// Gives a client's `share` the limit that follows from its rule's `count` in this process's table.
#[inline(always)]
pub(super) fn ration(count: &Entry<'_>, share: &mut Entry<'_>) {
    if let (Some(fair), Some(sharer)) = (&share.rule().fair, share.key.sharer) {
        share.claim.set_limit(fair.curve::<true>(&count.key).ration(&count.claim, sharer.handicap));
    }
}

/// Leaves the denial of a client's `share`, if it has one, in its rule's `count`.
#[inline(always)]
pub(super) fn fold(count: &mut Entry<'_>, share: &Entry<'_>) {
    if let (Some(fair), Some(denied)) = (&count.rule().fair, share.denied()) {
        count.claim.answer =
            Some(Err(fair.curve::<false>(&count.key).denial(count.denied(), denied, count.claim.asked())));
    }
}

impl<'a, const N: usize> Entries<'a, N> {
    /// [Rations](ration) every share of a check or a peek.
    #[inline(always)]
    pub(crate) fn ration_shares(&mut self) {
        if self.has_shares {
            self.each_share(|count, share| ration(count, share));
        }
    }

    /// Visits each share with its rule's count.
    #[inline(always)]
    pub(super) fn each_share(&mut self, visit: impl Fn(&mut Entry<'a>, &mut Entry<'a>)) {
        let list = &mut self.list[..];
        for place in 1..list.len() {
            if let [count, share @ Entry { role: Role::Share, .. }] = &mut list[place - 1..=place] {
                visit(count, share);
            }
        }
    }
}
