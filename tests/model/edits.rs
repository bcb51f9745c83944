//! What an edit of the policy does to usage, from `docs/policies.md`. It is all done at once, for every key.

use std::collections::BTreeSet;

use super::ledger::{Ledger, Meter};
use super::model::{Bucket, BucketId, Model, Open, Store, algorithm};
use super::script::*;

impl Model {
    pub fn reload(&mut self, policy: &Policy, is_restart: bool) -> Result<(), Open> {
        let has_moved = |rule: &Rule| self.versions.iter().any(|old| old.name == rule.name && old.local != rule.local);
        if self.store == Store::Redis && policy.rules.iter().any(has_moved) {
            return Err(Open::Local);
        }
        if is_restart && self.store == Store::Redis {
            self.buckets.retain(|id, _| id.owner.server.is_none());
            self.lockouts.retain(|owner, _| owner.server.is_none());
            self.denials.clear();
            self.admissions.iter_mut().for_each(|admission| admission.outlived_its_server = true);
        }
        self.counts.retain(|(rule, _), _| policy.rule(rule).is_some() && !is_restart);
        self.policy = policy.clone();

        // Nothing is ever deleted, so a rule that comes back finds its usage.
        for rule in &policy.rules {
            let identity = |rule: &Rule| (rule.name, rule.by, algorithm(rule));
            let before = self.versions.iter().rfind(|old| identity(old) == identity(rule));
            let changes_shape = before.is_some_and(|old| old.is_adjustable() != rule.is_adjustable());
            self.versions.push(rule.clone());

            let is_its = |id: &&BucketId| (id.owner.rule, id.owner.by, id.kind) == identity(rule);
            let ids: Vec<_> = self.buckets.keys().filter(is_its).cloned().collect();
            for id in &ids {
                if let Err(open) = self.change_limit(id, rule) {
                    self.open.insert(id.owner.clone(), open);
                }
            }
            let shared = ids.iter().map(|id| BucketId { plan: None, ..id.clone() });
            for id in shared.filter(|_| changes_shape).collect::<BTreeSet<_>>() {
                if let Err(open) = self.change_shape(&id, rule) {
                    self.open.insert(id.owner, open);
                }
            }
        }
        Ok(())
    }

    /// Each key keeps what it has used, and earns it back at the new rate.
    fn change_limit(&mut self, id: &BucketId, rule: &Rule) -> Result<(), Open> {
        let Some(limit) = rule.limit_of(id.plan.unwrap_or("")) else { return Ok(()) };
        self.note_rate(id, limit)?;
        let bucket = self.buckets.get_mut(id).expect("it was listed");
        let (was, meter) = (bucket.meter, Meter { limit, ..bucket.meter });
        let is_in_redis = self.store == Store::Redis && id.owner.server.is_none();
        bucket.meter = meter;
        match meter.is_bucket() {
            // On a manual clock, Redis keeps a key that has refilled.
            _ if bucket.ledger.is_empty() && !is_in_redis => bucket.ledger.clear(),
            _ if (was.limit.count == 0) != (limit.count == 0) => return Err(Open::ZeroLimit),
            true if is_in_redis && !meter.refills_like(was) => return Err(Open::RateChanged),
            false if !meter.reads_like(was) => return Err(Open::PeriodChanged),
            false if was != meter && bucket.ledger.was_overdrawn => return Err(Open::Overdraft),
            _ => {}
        }
        Ok(())
    }

    /// When plans come to share the bucket `shared`, what each has used is summed. Going back, each starts from that.
    fn change_shape(&mut self, shared: &BucketId, rule: &Rule) -> Result<(), Open> {
        let family = || self.buckets.iter().filter(|(id, it)| id.is_beside(shared) && !it.ledger.is_empty());
        let is_lost = |id: &BucketId| id.plan.is_some_and(|plan| rule.limit_of(plan).is_none());
        if family().any(|(id, bucket)| is_lost(id) || bucket.ledger.was_overdrawn || bucket.is_unread_sum) {
            return Err(Open::Carry);
        }
        let whole = Meter { limit: rule.limit, adjustable: true };
        let in_whole = |bucket: &Bucket| bucket.ledger.converted(bucket.meter, whole);
        let base = self.buckets.get(shared).map_or(Ledger::new(whole, self.now), in_whole);
        let plans = family().filter(|(id, _)| id.plan.is_some() && rule.is_adjustable());
        let added: Vec<_> = plans.map(|(_, it)| in_whole(it).beyond(&base)).filter(|it| !it.is_empty()).collect();
        let sum = added.iter().fold(base, Ledger::plus);

        if !sum.is_empty() {
            self.rates.entry(BucketId { of_failures: false, ..shared.clone() }).or_default().1 = true;
            self.note_rate(shared, rule.limit)?;
        }
        // Buckets that refill side by side have no one sum, and a log's units are carried at the time of its newest.
        if (whole.is_bucket() && added.len() > 1) || (shared.kind == Kind::SlidingLog && sum.entries() > 1) {
            return Err(Open::Carry);
        }
        let own = [("", rule.limit)].into_iter().chain(rule.plans.iter().copied());
        let plans = own.map(|(plan, limit)| (Some(plan), Meter { limit, adjustable: false }));
        for (plan, meter) in if rule.is_adjustable() { vec![(None, whole)] } else { plans.collect() } {
            // A plain fixed window takes over no more than its count, since the rest would be an overdraft.
            if plan.is_some() && shared.kind == Kind::FixedWindow && sum.used(whole) > meter.limit.count {
                return Err(Open::Carry);
            }
            let bucket = Bucket { is_unread_sum: added.len() > 1, ..Bucket::new(sum.converted(whole, meter), meter) };
            self.buckets.insert(BucketId { plan, ..shared.clone() }, bucket);
        }
        Ok(())
    }

    /// Usage that has been carried has one meaning only if all the key's limits refill alike.
    pub fn note_rate(&mut self, id: &BucketId, limit: Limit) -> Result<(), Open> {
        let shared = BucketId { plan: None, of_failures: false, ..id.clone() };
        let (rates, was_carried) = self.rates.entry(shared).or_default();
        let is_bucket = Meter { limit, adjustable: true }.is_bucket();
        rates.insert((limit.kind, if is_bucket { limit.period.checked_div(limit.count) } else { Some(limit.period) }));
        if *was_carried && rates.len() > 1 { Err(Open::Carry) } else { Ok(()) }
    }
}
