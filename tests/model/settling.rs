//! What a settlement, a refund and a reset do.

use weirgate::policy::ErrorKind;

use super::carry::Change;
use super::ledger::Mark;
use super::leeway::Leeway;
use super::model::{BucketId, Claim, Mistakes, Model};
use super::script::*;

/// A check that gave a permit.
#[derive(Clone, PartialEq)]
pub struct Admission {
    request: Request,
    time: u64,
    pub charges: Vec<Charge>,
    /// How many resets there had been.
    resets: usize,
    /// The units that the policy had.
    units: Vec<Name>,
}

/// One rule's part in a permit.
#[derive(Clone, PartialEq)]
pub struct Charge {
    pub claim: Claim,
    pub mark: Mark,
    /// Its place in the key's history.
    place: usize,
    is_settled: bool,
    /// Whether it was in the memory of a server that has stopped.
    pub is_lost: bool,
}

/// What a settlement can give back.
#[derive(Clone, Copy)]
enum Refund {
    Nothing,
    /// The charge with this mark and place, as far as it still counts, and whether a reset came over an hour ago.
    Marked(Mark, usize, bool),
    Newest,
}

impl Model {
    pub fn admit(&mut self, request: &Request, charges: Vec<(Claim, (Mark, usize))>) {
        let charge = |(claim, (mark, place))| Charge { claim, mark, place, is_settled: false, is_lost: false };
        self.admissions.push(Admission {
            request: request.clone(),
            time: self.now,
            charges: charges.into_iter().map(charge).collect(),
            resets: self.resets.len(),
            units: self.policy.rules.iter().filter_map(|rule| rule.unit).collect(),
        });
    }

    /// Notes that `server` gives a key something back.
    fn loosen(&mut self, claim: &Claim, server: usize) {
        self.denials.entry((claim.id.owner.clone(), 1 - server)).and_modify(|cached| cached.is_outdated = true);
    }

    fn give_back(&mut self, claim: &Claim, units: u64, charge: Option<(Mark, usize)>, server: usize) {
        self.loosen(claim, server);
        self.apply(claim, Change::Refund(units, charge.map(|(_, place)| place)), charge.map(|(mark, _)| mark));
    }

    fn clear(&mut self, claim: &Claim, server: usize) {
        self.loosen(claim, server);
        for claim in [claim].into_iter().chain(&failures(claim)) {
            self.apply(claim, Change::Clear, None);
        }
        self.resets.push((claim.id.clone(), self.now));
        if claim.rule.lockout.is_some() {
            self.lockouts.remove(&claim.id.owner);
        }
    }

    pub fn reset(&mut self, request: &Request, server: usize) -> Result<(), Mistakes> {
        let policy = self.policy.clone();
        self.validate(request, &[], |rule| policy.key(rule, request).is_none())?;
        for rule in policy.rules.iter().filter(|rule| request.rules.contains(&rule.name)) {
            let claim = self.claim(rule, policy.key(rule, request).expect("it is valid"), request, server);
            self.clear(&claim, server);
        }
        Ok(())
    }

    pub fn refund(&mut self, request: &Request, server: usize) -> Result<(), Mistakes> {
        let (claims, was_charged) = (self.claims(request, &[], server)?, !self.policy.exempts(request));
        for claim in claims.iter().filter(|claim| was_charged && !claim.rule.needs_settling()) {
            self.give_back(claim, claim.cost, None, server);
        }
        Ok(())
    }

    /// Which permit a settlement is for, counted from the first, and the request that it sends.
    pub fn to_settle(&self, settlement: &Settlement) -> Option<(usize, Request)> {
        let place = self.admissions.len().checked_sub(1)?.saturating_sub(settlement.back);
        let request = if settlement.proof == Proof::Permit { &Request::NONE } else { &self.admissions[place].request };
        Some((place, request.clone()))
    }

    pub fn settle(&mut self, settlement: &Settlement, server: usize) -> Result<(), Mistakes> {
        let Some((place, request)) = self.to_settle(settlement) else { return Ok(()) };
        if matches!(settlement.proof, Proof::Permit | Proof::PermitAndRequest) {
            return self.settle_permit(place, &request, settlement, server);
        }
        let is_settled = |rule: &Rule| match settlement.proof {
            Proof::Correction => rule.unit.is_some(),
            _ => rule.needs_settling(),
        };
        let mut claims = self.claims(&request, &settlement.used, server)?;
        claims.retain(|claim| !self.policy.exempts(&request) && is_settled(&claim.rule));
        if claims.iter().any(|claim| claim.id.kind == Kind::Concurrent && !claim.rule.shadow) {
            return Err(vec![ErrorKind::BadPermit]);
        }
        claims.retain(|claim| claim.id.kind != Kind::Concurrent);
        claims.iter().for_each(|claim| self.end(claim, settlement, Refund::Newest, server));
        Ok(())
    }

    /// The permit decides. It may name what the policy had at the check and has no longer.
    fn settle_permit(
        &mut self,
        place: usize,
        sent: &Request,
        settlement: &Settlement,
        server: usize,
    ) -> Result<(), Mistakes> {
        let Admission { request, time, charges, resets, units } = self.admissions[place].clone();
        let is_unit = |unit| units.contains(&unit) || self.policy.rules.iter().any(|it| it.unit == Some(unit));
        if !settlement.used.iter().all(|(unit, _)| is_unit(unit)) {
            return Err(vec![ErrorKind::UnknownUnit]);
        }
        for (number, Charge { claim: charged, mark, place: at, is_settled, is_lost }) in charges.into_iter().enumerate()
        {
            // A rule that is skipped stays unsettled, so a repeat after a rollback settles it.
            let is_same = |it: &&Rule| it.needs_settling() && (it.by, it.unit) == (charged.rule.by, charged.rule.unit);
            let Some(rule) = self.policy.rule(charged.rule.name).filter(is_same).cloned() else { continue };
            let key = &charged.id.owner.key;
            let plan = charged.id.plan.unwrap_or(named(&charged.rule.plans, request.plan).map_or("", |_| request.plan));
            // It brings the plan, and the limit that the request or an override gave.
            let own = named(&request.limits, rule.name).or(named(&charged.rule.overrides, request.user));
            let own = own.filter(|_| rule.algorithm() == charged.id.kind).map(|_| (rule.name, charged.meter.limit));
            let claim =
                self.claim(&rule, key.clone(), &Request { plan, limits: Vec::from_iter(own), ..Request::NONE }, server);
            let claim = Claim { cost: charged.cost, ..claim };
            // `guarantees.md`: "A permit that finds it full or out of reach has no guard." The record of a `local` rule
            // is on the server that checked, as the charge is. Elsewhere only the request gives the key.
            if is_lost || claim.id.owner != charged.id.owner {
                let claim = Claim { cost: charged.cost, ..self.claim(&rule, key.clone(), sent, server) };
                let applies = self.policy.applying(sent).contains(&(&rule, key.clone())) && !self.policy.exempts(sent);
                if applies && (claim.id.kind, claim.id.plan) == (charged.id.kind, charged.id.plan) {
                    self.end(&claim, settlement, Refund::Nothing, server);
                }
                continue;
            }
            self.look(&claim);
            if is_settled && self.now < time + HOUR {
                if self.is_in_redis(&claim.id.owner) {
                    self.fail(&claim, 0, server);
                }
                continue;
            }
            self.admissions[place].charges[number].is_settled = true;
            let covers =
                |id: &BucketId| id.is_beside(&charged.id) && id.plan.zip(charged.id.plan).is_none_or(|(a, b)| a == b);
            let refund = match self.resets[resets..].iter().rfind(|(id, _)| covers(id)) {
                _ if !covers(&claim.id) => Refund::Nothing,
                Some((_, time)) if self.now < time + HOUR => Refund::Nothing,
                reset => Refund::Marked(mark, at, reset.is_some()),
            };
            self.end(&claim, settlement, refund, server);
        }
        Ok(())
    }

    /// Settles one rule.
    fn end(&mut self, claim: &Claim, settlement: &Settlement, refund: Refund, server: usize) {
        let Claim { rule, cost, .. } = claim;
        if settlement.status.is_some_and(|status| rule.reset_status.contains(&status)) {
            return self.clear(claim, server);
        }
        let counts = settlement.status.is_none_or(|it| rule.count_status.is_empty() || rule.count_status.contains(&it));
        let used = match rule.unit.and_then(|unit| named(&settlement.used, unit)) {
            _ if !counts || claim.id.kind == Kind::Concurrent => 0,
            Some(used) => used * rule.cost,
            None => *cost,
        };
        match (used.checked_sub(*cost), refund) {
            (Some(0), _) => _ = self.look(claim),
            (Some(extra), _) => _ = self.apply(claim, Change::Charge(extra), None),
            (None, Refund::Nothing) => {}
            (None, Refund::Marked(.., true))
                if !self.look(claim)[1].is_empty() && !self.choices.take(Leeway::OldReset) => {}
            (None, Refund::Marked(mark, place, _)) => self.give_back(claim, cost - used, Some((mark, place)), server),
            (None, Refund::Newest) => self.give_back(claim, cost - used, None, server),
        }

        let failed = if settlement.proof == Proof::Correction { used.saturating_sub(*cost) } else { used };
        if failed > 0 {
            self.fail(claim, failed, server);
        }
    }

    /// A lockout starts when no further failure fits. A repeat has no `units`.
    fn fail(&mut self, claim: &Claim, units: u64, server: usize) {
        let Some((failures, duration)) = failures(claim).zip(claim.rule.lockout) else { return };
        self.apply(&failures, Change::Charge(units), None);
        let used = self.look(&failures).map(|ledger| ledger.used_after(0) + claim.rule.cost);
        if self.lockouts.contains_key(&claim.id.owner) {
            self.note_denial(claim, server);
        } else if self.choices.is_above(used, claim.meter.limit.capacity)
            && (units > 0 || self.choices.take(Leeway::RepeatLocksOut))
        {
            self.lockouts.insert(claim.id.owner.clone(), self.now + duration);
        }
    }
}

/// The same key's count of failures, if its rule keeps one.
fn failures(claim: &Claim) -> Option<Claim> {
    let keeps_one = claim.rule.lockout.is_some() && !claim.rule.count_status.is_empty();
    keeps_one.then(|| Claim { id: BucketId { of_failures: true, ..claim.id.clone() }, ..claim.clone() })
}
