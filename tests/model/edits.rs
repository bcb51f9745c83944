//! What an edit of the policy does to usage, from `docs/policies.md`.

use super::ledger::Meter;
use super::model::{BucketId, Model, Store};
use super::script::*;

impl Model {
    pub fn reload(&mut self, policy: &Policy, is_restart: bool) {
        if is_restart && self.store == Store::Redis {
            self.buckets.retain(|id, _| id.owner.server.is_none());
            self.histories.retain(|id, _| id.owner.server.is_none());
            self.lockouts.retain(|owner, _| owner.server.is_none());
            self.denials.clear();
            let charges = self.admissions.iter_mut().flat_map(|admission| &mut admission.charges);
            charges.for_each(|charge| charge.is_lost |= charge.claim.id.owner.server.is_some());
        }
        self.counts.retain(|(rule, _), _| (rule.is_empty() || policy.rule(rule).is_some()) && !is_restart);
        self.shapes.extend(self.policy.rules.iter().map(|rule| (rule.name, rule.is_adjustable())));
        self.policy = policy.clone();

        // Nothing is ever deleted, so a rule that comes back finds its usage.
        for id in Vec::from_iter(self.buckets.keys().cloned()) {
            let is_local = |rule: &Rule| rule.local && self.store == Store::Redis;
            let is_its =
                |it: &&Rule| (it.by, it.algorithm(), is_local(it)) == (id.owner.by, id.kind, id.owner.server.is_some());
            let Some(rule) = policy.rule(id.owner.rule).filter(is_its) else { continue };
            let Some(limit) = rule.limit_of(id.plan.unwrap_or("")) else { continue };
            self.history(&id).limits.extend(id.plan.map(|_| limit));
            if rule.is_adjustable() == id.plan.is_none() {
                self.change_limit(&id, Meter { limit, adjustable: id.plan.is_none() });
            }
        }
    }

    /// Each key keeps what it has used, and earns it back at the new rate.
    fn change_limit(&mut self, id: &BucketId, meter: Meter) {
        let (now, is_in_redis) = (self.now, self.is_in_redis(&id.owner));
        let bucket = self.buckets.get_mut(id).expect("it was listed");
        let before = bucket.ledger.at(now);
        let is_longer = meter.limit.span() > before.meter.limit.span();
        // "When a window's period changes, what a key has used is carried into the new windows."
        let moved = |window| match meter.limit.kind {
            Kind::SlidingWindow | Kind::Concurrent if is_longer && window + 1 >= before.meter.window(now) => {
                meter.window(window * before.meter.limit.period).max(before.shifted(meter, window))
            }
            _ => before.shifted(meter, window),
        };
        // Redis holds no time of the change. It reads what it last wrote as if the new limit had been in force since.
        bucket.ledger = match is_in_redis {
            true => bucket.written.under(meter, |window| bucket.written.shifted(meter, window)),
            false => before.under(meter, moved),
        };
        let charges = self.admissions.iter_mut().flat_map(|admission| &mut admission.charges);
        for charge in charges.filter(|charge| charge.claim.id == *id) {
            charge.mark.window = moved(charge.mark.window);
        }
        // An adjustable window has another table for a shorter period, and in a directory for any other.
        let has_new_period = !meter.is_bucket() && meter.limit.span() != before.meter.limit.span();
        let has_new_table = has_new_period && meter.adjustable && (self.store == Store::Files || !is_longer);
        self.history(id).limits.extend(has_new_period.then_some(meter.limit));
        self.history(id).has_moved |= has_new_table && !is_in_redis;
    }
}
