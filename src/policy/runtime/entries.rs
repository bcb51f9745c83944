//! Lists the entries of a check, a peek, a refund or a reset.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::entry::{Entry, Op, Role, RuleKey};
use super::rules::{ActiveRule, Rules};
use crate::Reason;
use crate::policy::counts::{Outcome, Tally};
use crate::policy::error::{Error, ErrorKind};
use crate::policy::matching::Key;
use crate::policy::permit::Ticket;
use crate::policy::request::{Request, named};
use crate::policy::verdict::Notes;

/// What one call has a store do. It holds `N` entries without allocating.
pub(crate) struct Entries<'a, const N: usize> {
    pub(crate) rules: &'a Rules,
    /// In a check, those of shadow rules come last.
    pub(crate) list: SmallVec<[Entry<'a>; N]>,
    /// The longest that the caller can wait in a queue, in nanoseconds.
    pub(crate) max_delay: u64,
    /// Whether an admission comes with a permit.
    pub(crate) has_tickets: bool,
    /// What is known of the verdict without any store.
    pub(super) notes: Notes,
}

impl<'a, const N: usize> Entries<'a, N> {
    /// An empty list. It is large, so it is filled where it lies.
    #[inline(always)]
    pub(crate) fn new(rules: &'a Rules) -> Self {
        Self { rules, list: SmallVec::new(), max_delay: u64::MAX, has_tickets: false, notes: Notes::NONE }
    }

    /// Lists a check, and counts the outcomes that no entry will tell.
    #[inline(always)]
    pub(crate) fn check(&mut self, request: &Request<'_>) -> Result<(), Error> {
        self.decision::<true>(request)?;
        if self.rules.needs.shadow_names {
            self.put_shadows_last();
        }
        Ok(())
    }

    /// Lists a peek: the entries of a check, which the store is only to decide.
    pub(crate) fn peek(&mut self, request: &Request<'_>) -> Result<(), Error> {
        self.decision::<false>(request)
    }

    #[inline(always)]
    fn decision<const CHECK: bool>(&mut self, request: &Request<'_>) -> Result<(), Error> {
        let rules = self.rules;
        if request.has_names() {
            rules.validate(request)?;
        }
        let count = |tally: &Tally, outcome| {
            if CHECK {
                tally.add(outcome);
            }
        };
        if rules.blocks(request) {
            count(&rules.unmatched, Outcome::Blocked);
            self.notes.refused = Some(Reason::Blocked);
            return Ok(());
        }
        self.max_delay = request.max_delay;
        let mut applied = false;
        rules.with_facts(
            request,
            #[inline(always)]
            |facts| {
                self.notes.exempt = facts.exempt;
                rules.select(
                    facts,
                    #[inline(always)]
                    |rule, key, hash| {
                        if facts.exempt {
                            applied = true;
                            count(&rule.tally, Outcome::Exempt);
                        } else if rule.settles && rule.skips(request) {
                            self.notes.skipped = true;
                            count(&rule.tally, Outcome::Skipped);
                        } else {
                            applied = true;
                            self.add_decision::<CHECK>(rule, request, key, hash);
                        }
                    },
                );
            },
        );
        if !applied {
            count(&rules.unmatched, if self.notes.exempt { Outcome::Exempt } else { Outcome::Allowed });
        }
        Ok(())
    }

    /// Adds a rule's entries, and starts to fetch their keys from memory.
    #[inline(always)]
    fn add_decision<const CHECK: bool>(
        &mut self,
        rule: &'a ActiveRule,
        request: &Request<'_>,
        key: &Key<'_>,
        hash: u64,
    ) {
        let (cost, charges) = rule.cost_of(request);
        let entry = rule.key(request, hash).entry(Role::Count, if charges { Op::Take } else { Op::Probe }, cost);
        entry.claim.prefetch();
        self.list.push(entry);
        if rule.has_extras {
            self.add_extras(request, key, CHECK && request.can_settle);
        }
    }

    /// Completes the last entry, whose rule has more than a limit for each plan.
    #[inline(never)]
    fn add_extras(&mut self, request: &Request<'_>, key: &Key<'_>, gives_permit: bool) {
        let Some(count) = self.list.last_mut() else { return };
        self.rules.complete(&mut count.key, request, key);
        count.claim = count.key.claim(Role::Count, count.op, count.claim.cost());
        if gives_permit && count.rule().settles {
            (count.ticket, self.has_tickets) = (Some(Ticket::default()), true);
        }
        if count.rule().lockout.is_some() {
            let lockout = count.key.clone().entry(Role::Lockout, Op::Probe, 1);
            lockout.claim.prefetch();
            self.list.push(lockout);
        }
    }

    #[inline(never)]
    fn put_shadows_last(&mut self) {
        self.list.sort_by_key(|entry| entry.rule().shadow);
    }

    /// Lists a refund of the plain cost, under the rules that need no settling.
    pub(crate) fn refund(&mut self, request: &Request<'_>) -> Result<(), Error> {
        let rules = self.rules;
        rules.validate(request)?;
        rules.each_key(request, |key| {
            if let (false, (cost @ 1.., _)) = (key.rule.settles, key.rule.cost_of(request)) {
                self.list.push(key.entry(Role::Count, Op::Refund(None), cost));
            }
        });
        Ok(())
    }

    /// Lists a reset of the rules that the request names.
    pub(crate) fn reset(&mut self, request: &Request<'_>) -> Result<(), Error> {
        let rules = self.rules;
        let names = request.rules.ok_or_else(|| ErrorKind::BadRequest.error("a reset must name its rules"))?;
        rules.validate(request)?;
        rules.with_facts(request, |facts| {
            names.iter().filter_map(|name| rules.named(name)).try_for_each(|rule| {
                let key = facts.key_under(rule);
                let hash = key.hash(&rules.seed).ok_or_else(|| rules.missing_key(rule, &key))?;
                let mut found = rule.key(request, hash);
                rules.complete(&mut found, request, &key);
                self.add_reset(found, None);
                Ok(())
            })
        })
    }

    /// The count goes first. The other way round, a request in between would start a new lockout.
    pub(super) fn add_reset(&mut self, key: RuleKey<'a>, ticket: Option<Ticket>) {
        let others = [(Role::Failures, key.plan.failures.is_some()), (Role::Lockout, key.rule.lockout.is_some())];
        self.list.push(Entry { ticket, ..key.clone().entry(Role::Count, Op::Reset, 0) });
        for (role, _) in others.into_iter().filter(|(_, kept)| *kept) {
            self.list.push(key.clone().entry(role, Op::Reset, 0));
        }
    }
}

impl Rules {
    /// Visits the request's key under each rule that applies, unless the request is exempt.
    pub(super) fn each_key<'a>(&'a self, request: &Request<'_>, mut visit: impl FnMut(RuleKey<'a>)) {
        self.with_facts(request, |facts| {
            self.select(facts, |rule, key, hash| {
                if !(facts.exempt || rule.settles && rule.skips(request)) {
                    let mut found = rule.key(request, hash);
                    self.complete(&mut found, request, key);
                    visit(found);
                }
            });
        });
    }

    /// Gives a key the limit that replaces its plan's, if any does, and its names outside this process.
    #[inline(always)]
    fn complete<'a>(&self, found: &mut RuleKey<'a>, request: &Request<'_>, key: &Key<'_>) {
        let rule = found.rule;
        if !request.limits.is_empty()
            && let Some(Ok(given)) = named(request.limits, rule.name.as_str()).map(|quota| self.limit(rule, quota))
        {
            found.limit = Cow::Owned(given);
        } else if let Some(own) = rule.overrides.get(request.user) {
            found.limit = Cow::Borrowed(own);
        }
        if rule.settles || rule.is_shared {
            found.name_stably(key);
        }
    }
}

impl ActiveRule {
    /// The key that has this `hash`, under its plan's limit. [`Rules::complete`] adds the rest.
    #[inline(always)]
    fn key(&self, request: &Request<'_>, hash: u64) -> RuleKey<'_> {
        let plan = self.plan(request.plan);
        RuleKey { rule: self, plan, limit: Cow::Borrowed(&plan.limit), hash, fingerprint: 0, digests: None }
    }

    /// What has to fit for `request` to pass, and whether that is charged. With no cost in the rule's unit,
    /// it passes while anything remains.
    #[inline(always)]
    pub(super) fn cost_of(&self, request: &Request<'_>) -> (u64, bool) {
        if !self.settles {
            return (request.cost.saturating_mul(self.cost), true);
        }
        match self.unit.as_deref().map(|unit| named(request.costs, unit)) {
            Some(None | Some(0)) => (1, false),
            Some(Some(cost)) => (cost.saturating_mul(self.cost), true),
            None if self.is_concurrent() => (1, true),
            None => (request.cost.saturating_mul(self.cost), true),
        }
    }

    /// Whether the rule, which has to be settled, leaves `request` alone because its caller cannot do that.
    fn skips(&self, request: &Request<'_>) -> bool {
        !request.can_settle && (!request.reports_usage || self.needs_ending())
    }
}
