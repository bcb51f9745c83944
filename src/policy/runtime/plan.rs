//! Turns a verb and a request into entries. Every mistake of the request is found here, before
//! anything is charged.

use std::borrow::Cow;

use smallvec::{Array, SmallVec};

use super::entry::{Charged, Entry, Op, write_identity};
use super::rules::{ActiveRule, Limit, Rules};
use crate::policy::config::TableSettings;
use crate::policy::counts::{Outcome, Tally};
use crate::policy::error::{Error, ErrorKind, quoted, suggest};
use crate::policy::matching::{By, Key, KeyParts};
use crate::policy::permit::{SHARED_STORE, Settlement, Stub, extend_fingerprint, fingerprint};
use crate::policy::request::{Request, named};
use crate::policy::verdict::Verdict;
use crate::{Quota, Receipt};

/// What a caller asks of a policy.
#[derive(Clone, Copy)]
pub(crate) enum Verb<'a> {
    Check,
    Peek,
    Settle(&'a Settlement<'a>),
    Refund,
    Reset,
}

impl Rules {
    /// Adds an entry for each rule that `verb` has work for, and shows it to `added` with its key.
    ///
    /// Returns what is known of the verdict so far, which is all of it if there is no entry. For a
    /// check, it also counts the outcomes that no entry will tell.
    pub(super) fn plan<'a, A: Array<Item = Entry<'a>>>(
        &'a self,
        verb: Verb<'_>,
        request: &Request<'_>,
        entries: &mut SmallVec<A>,
        mut added: impl FnMut(&mut Entry<'a>, &Key<'_>),
    ) -> Result<Verdict, Error> {
        if request.has_names() {
            self.validate(request)?;
        }
        let count = |tally: &Tally, outcome| {
            if let Verb::Check = verb {
                tally.add(outcome);
            }
        };
        match verb {
            Verb::Reset => return self.plan_reset(request, entries, added),
            Verb::Settle(settlement) => self.validate_settlement(settlement)?,
            Verb::Check | Verb::Peek if self.blocks(request) => {
                count(&self.unmatched, Outcome::Blocked);
                return Ok(Verdict::BLOCKED);
            }
            Verb::Check | Verb::Peek | Verb::Refund => {}
        }

        self.with_facts(request, |facts| {
            let (mut verdict, mut applied) = (Verdict { exempt: facts.exempt, ..Verdict::UNLIMITED }, false);
            let mut mistake = None;
            self.select(facts, |rule, key, hash| {
                if request.rules.is_some() && !request.selects(rule.name.as_str()) {
                    return;
                }
                if facts.exempt {
                    applied = true;
                    return count(&rule.tally, Outcome::Exempt);
                }
                if rule.needs_settling() && !request.can_settle && (!request.reports_usage || rule.needs_ending()) {
                    verdict.skipped = true;
                    return count(&rule.tally, Outcome::Skipped);
                }
                applied = true;
                let has_work = self.add_entry(rule, request, key, hash, entries).and_then(|entry| {
                    added(entry, key);
                    assign(entry, verb)
                });
                match has_work {
                    Ok(true) => {}
                    Ok(false) => entries.truncate(entries.len() - 1),
                    Err(error) => mistake = Some(error),
                }
            });
            if !applied {
                count(&self.unmatched, if facts.exempt { Outcome::Exempt } else { Outcome::Allowed });
            }
            mistake.map_or(Ok(verdict), Err)
        })
    }

    fn plan_reset<'a, A: Array<Item = Entry<'a>>>(
        &'a self,
        request: &Request<'_>,
        entries: &mut SmallVec<A>,
        mut added: impl FnMut(&mut Entry<'a>, &Key<'_>),
    ) -> Result<Verdict, Error> {
        let names = request.rules.ok_or_else(|| ErrorKind::BadRequest.error("a reset must name its rules"))?;
        self.with_facts(request, |facts| {
            for name in names {
                let rule = self.rule(name)?;
                let key = facts.key_under(rule);
                let hash = key.hash(&self.seed).ok_or_else(|| self.missing_key(rule, &key))?;
                let entry = self.add_entry(rule, request, &key, hash, entries)?;
                (entry.op, entry.cost) = (Op::Reset, 0);
                added(entry, &key);
            }
            Ok(Verdict::UNLIMITED)
        })
    }

    fn missing_key(&self, rule: &ActiveRule, key: &Key<'_>) -> Error {
        let lacks = |by: &&[By]| Key { parts: &KeyParts::new(by), ..*key }.hash(&self.seed).is_none();
        let lacking = rule.by.chunks(1).filter(lacks).map(|by| match &by[0] {
            By::Endpoint => "endpoint (a method, and a path that the rule matches)".to_owned(),
            by => by.to_string(),
        });
        let lacking = lacking.collect::<Vec<_>>().join(" and ");
        ErrorKind::MissingKey.error(format!("the request lacks the {lacking} that the rule {:?} is by", rule.name))
    }

    /// Adds the entry of a check under `rule`. Entries are large, so each is written once, in its place.
    #[inline(never)]
    fn add_entry<'a, 'e, A: Array<Item = Entry<'a>>>(
        &self,
        rule: &'a ActiveRule,
        request: &Request<'_>,
        key: &Key<'_>,
        hash: u64,
        entries: &'e mut SmallVec<A>,
    ) -> Result<&'e mut Entry<'a>, Error> {
        let plan = rule.plan(request.plan);
        let limit = rule.overrides.get(request.user).unwrap_or(&plan.limit);
        let (op, cost) = match rule.unit.as_deref().map(|unit| named(request.costs, unit)) {
            Some(None | Some(0)) => (Op::Probe, 1),
            Some(Some(cost)) => (Op::Take, cost.saturating_mul(rule.cost)),
            None if rule.is_concurrent() => (Op::Take, 1),
            None => (Op::Take, request.cost.saturating_mul(rule.cost)),
        };
        let mut stable = 0;
        if rule.needs_settling() {
            stable = fingerprint(rule.name.as_str().bytes().chain([0]).chain(limit.quota.algorithm().name().bytes()));
            write_identity(rule, plan, key, |bytes| stable = bytes.iter().copied().fold(stable, extend_fingerprint));
        }
        let place = entries.len();
        entries.push(Entry {
            rule,
            plan,
            limit: Cow::Borrowed(limit),
            key: hash,
            fingerprint: stable,
            max_delay: request.max_delay,
            is_shared: self.storage.shares(rule.local),
            identity: (0, 0),
            op,
            cost,
            answer: None,
            charged: None,
            outage: false,
        });
        let entry = &mut entries[place];
        if !request.limits.is_empty()
            && let Some(quota) = named(request.limits, rule.name.as_str())
        {
            entry.limit = Cow::Owned(self.given_limit(rule, quota)?);
        }
        Ok(entry)
    }

    fn given_limit(&self, rule: &ActiveRule, quota: &Quota) -> Result<Limit, Error> {
        let refusal = |why: &dyn std::fmt::Display| ErrorKind::BadLimit.error(format!("rule {:?}: {why}", rule.name));
        if !rule.adjustable {
            return Err(refusal(&"a request cannot give it a limit; set adjustable = true in the policy"));
        }
        let quota = TableSettings::adapt(quota, rule.quota());
        let local = (quota.validate())
            .and_then(|()| self.storage.local_quota(&quota, rule.local))
            .and_then(|local| rule.plans[0].table.limiter.key_limit(&local));
        Ok(Limit { quota, local: local.map_err(|why| refusal(&why))? })
    }

    /// Refuses a request that names what the policy does not have, whichever rules apply to it.
    fn validate(&self, request: &Request<'_>) -> Result<(), Error> {
        if request.rules.is_some_and(<[_]>::is_empty) {
            return Err(ErrorKind::BadRequest.error("rules is empty; name at least one, or leave it out for all"));
        }
        request.rules.into_iter().flatten().try_for_each(|name| self.rule(name).map(drop))?;
        each_once(request.limits, |name, quota| self.given_limit(self.rule(name)?, quota).map(drop))?;
        each_once(request.costs, |unit, _| self.validate_unit(unit))
    }

    fn validate_settlement(&self, settlement: &Settlement<'_>) -> Result<(), Error> {
        if let Some(status) = settlement.status.filter(|status| !(100..=999).contains(status)) {
            return Err(ErrorKind::BadRequest.error(format!("{status} is no HTTP status")));
        }
        each_once(settlement.used, |unit, _| self.validate_unit(unit))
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

/// Turns the entry of a check into that of `verb`, and tells whether `verb` has work for its rule.
#[inline]
fn assign(entry: &mut Entry<'_>, verb: Verb<'_>) -> Result<bool, Error> {
    let work = match verb {
        Verb::Check | Verb::Reset => return Ok(true),
        Verb::Peek => Some((Op::Peek, entry.cost)),
        Verb::Refund => (!entry.rule.needs_settling() && entry.cost > 0).then_some((Op::Refund(None), entry.cost)),
        Verb::Settle(settlement) => settle(entry, settlement)?,
    };
    let Some(work) = work else { return Ok(false) };
    (entry.op, entry.cost) = work;
    Ok(true)
}

/// The operation and cost that settle the check whose entry is `checked`.
fn settle(checked: &Entry<'_>, settlement: &Settlement<'_>) -> Result<Option<(Op, u64)>, Error> {
    let rule = checked.rule;
    if !rule.needs_settling() || (settlement.usage_only && rule.unit.is_none()) {
        return Ok(None);
    }
    if rule.is_concurrent() && settlement.permit.is_none() {
        let why = format!("the rule {:?} limits requests in flight, so it needs the check's permit", rule.name);
        return if rule.shadow { Ok(None) } else { Err(ErrorKind::BadPermit.error(why)) };
    }
    if settlement.status.is_some_and(|status| rule.reset_status.contains(&status)) {
        return Ok(Some((Op::Reset, 0)));
    }

    let stub = settlement.permit.and_then(|permit| permit.0.iter().find(|stub| stub.bucket == checked.fingerprint));
    let paid = match (stub, checked.op) {
        (Some(stub), _) if !settlement.usage_only => stub.cost,
        (_, Op::Probe) => 0,
        _ => checked.cost,
    };
    let counts = |status| rule.count_status.is_empty() || rule.count_status.contains(&status);
    let due = match rule.unit.as_deref().and_then(|unit| named(settlement.used, unit)) {
        _ if rule.is_concurrent() || !settlement.status.is_none_or(counts) => 0,
        Some(used) => used.saturating_mul(rule.cost),
        None => paid,
    };
    if due >= paid {
        return Ok((due > paid).then_some((Op::Charge, due - paid)));
    }
    let charged = match stub {
        _ if settlement.permit.is_none() => None,
        Some(&Stub { table, receipt, .. }) if table == checked.plan.table.id => {
            Some(Charged::Local(Receipt::from_words(receipt)))
        }
        Some(&Stub { table: SHARED_STORE, receipt, .. }) if checked.is_shared => Some(Charged::Shared(receipt)),
        // The rule has started fresh, or the charge is in another server's table.
        _ => return Ok(None),
    };
    Ok(Some((Op::Refund(charged), paid - due)))
}
