//! Finds every mistake of a request or a settlement, before anything is charged.

use super::rules::{ActiveRule, Limit, Rules};
use crate::Quota;
use crate::policy::config::TableSettings;
use crate::policy::error::{Error, ErrorKind, quoted, suggest};
use crate::policy::matching::{By, Key, KeyParts};
use crate::policy::permit::Settlement;
use crate::policy::request::{Request, named};

impl Rules {
    /// Refuses a request that names what the policy does not have, whichever rules apply to it.
    #[inline(never)]
    pub(crate) fn validate(&self, request: &Request<'_>) -> Result<(), Error> {
        if request.rules.is_some_and(<[_]>::is_empty) {
            return Err(ErrorKind::BadRequest.error("rules is empty; name at least one, or leave it out for all"));
        }
        for name in request.rules.into_iter().flatten() {
            let rule = self.rule(name)?;
            let lacks_method = request.method.is_empty() && !rule.methods.is_empty();
            if (request.path.is_empty() || lacks_method) && rule.by.contains(&By::Endpoint) {
                return Err(self.with_facts(request, |facts| self.missing_key(rule, &facts.key_under(rule))));
            }
        }
        each_once(request.limits, |name, quota| self.limit(self.rule(name)?, quota).map(drop))?;
        each_once(request.costs, |unit, _| self.validate_unit(unit))
    }

    /// A permit's request was valid when it was checked, and what a reload has removed since is no mistake.
    pub(super) fn validate_settlement(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        if settlement.permit.is_none() {
            self.validate(request)?;
        }
        if let Some(status) = settlement.status.filter(|status| !(100..=999).contains(status)) {
            return Err(ErrorKind::BadRequest.error(format!("{status} is no HTTP status")));
        }
        let was_known = |unit: &str| settlement.permit.is_some_and(|permit| permit.may_know_unit(unit));
        each_once(settlement.used, |unit, _| if was_known(unit) { Ok(()) } else { self.validate_unit(unit) })
    }

    /// `quota` as the limit of one key under `rule`.
    pub(super) fn limit(&self, rule: &ActiveRule, quota: &Quota) -> Result<Limit, Error> {
        let refusal = |why: &dyn std::fmt::Display| ErrorKind::BadLimit.error(format!("rule {:?}: {why}", rule.name));
        if !rule.adjustable {
            return Err(refusal(&"a request cannot give it a limit; set adjustable = true in the policy"));
        }
        let quota = TableSettings::adapt(quota, rule.quota());
        let local_quota = quota.validate().and_then(|()| self.factory.local_quota(&quota, rule.local));
        let local_quota = local_quota.map_err(|why| refusal(&why))?;
        let local = rule.plans[0].table.limiter.key_limit(&local_quota).map_err(|why| refusal(&why))?;
        Ok(Limit { quota, local_quota, local })
    }

    pub(super) fn missing_key(&self, rule: &ActiveRule, key: &Key<'_>) -> Error {
        let lacks = |by: &&[By]| Key { parts: &KeyParts::new(by), ..*key }.hash(&self.seed).is_none();
        let lacking = rule.by.chunks(1).filter(lacks).map(|by| match &by[0] {
            By::Endpoint => "endpoint (a method, and a path that the rule matches)".to_owned(),
            by => by.to_string(),
        });
        let lacking = lacking.collect::<Vec<_>>().join(" and ");
        ErrorKind::MissingKey.error(format!("the request lacks the {lacking} that the rule {:?} is by", rule.name))
    }

    fn validate_unit(&self, unit: &str) -> Result<(), Error> {
        if self.units.contains(unit) {
            return Ok(());
        }
        let mut known: Vec<&str> = self.units.iter().map(|unit| &**unit).collect();
        known.sort_unstable();
        let advice = if known.is_empty() { "no rule has a unit".into() } else { suggest(unit, &known) };
        Err(ErrorKind::UnknownUnit.error(format!("unknown unit {}; {advice}", quoted(unit))))
    }

    fn rule(&self, name: &str) -> Result<&ActiveRule, Error> {
        self.named(name).ok_or_else(|| {
            let known: Vec<_> = self.rules.iter().map(|rule| rule.name.as_str()).collect();
            ErrorKind::UnknownRule.error(format!("unknown rule {}; {}", quoted(name), suggest(name, &known)))
        })
    }
}

/// Checks each item of a list, and that no name comes twice.
fn each_once<T>(list: &[(&str, T)], check: impl Fn(&str, &T) -> Result<(), Error>) -> Result<(), Error> {
    list.iter().enumerate().try_for_each(|(place, (name, value))| match named(&list[..place], name) {
        Some(_) => Err(ErrorKind::BadRequest.error(format!("{} is given twice", quoted(name)))),
        None => check(name, value),
    })
}
