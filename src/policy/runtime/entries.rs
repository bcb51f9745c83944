//! Lists the entries of a check, a peek, a refund or a reset.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::entry::{Entry, Op, Role, RuleKey};
use super::rules::{ActiveRule, Plan, Rules};
use super::select::Facts;
use crate::policy::counts::Outcome;
use crate::policy::error::{Error, ErrorKind};
use crate::policy::matching::Key;
use crate::policy::permit::Ticket;
use crate::policy::request::{Request, named};
use crate::policy::verdict::{Note, Notes};

/// What one call has a store do. It holds `N` entries without allocating.
pub(crate) struct Entries<'a, const N: usize> {
    pub(crate) rules: &'a Rules,
    pub(crate) list: SmallVec<[Entry<'a>; N]>,
    /// The longest that the caller can wait in a queue, in nanoseconds.
    pub(crate) max_delay: u64,
    /// Whether every entry is of a [plain](ActiveRule::is_plain) rule.
    pub(super) is_plain: bool,
    /// Whether an admission comes with a permit.
    pub(crate) has_tickets: bool,
    /// Whether a rule is fair.
    pub(super) has_shares: bool,
    /// Whether a check has a rule with [relatives](super::carry) in this process's tables.
    pub(crate) has_relatives: bool,
    /// Whether a denial may start a lockout.
    pub(crate) locks_out: bool,
    /// What is known of the verdict without any store.
    pub(super) notes: Notes,
}

impl<'a, const N: usize> Entries<'a, N> {
    /// An empty list. It is large, so it is filled where it lies.
    #[inline(always)]
    pub(crate) fn new(rules: &'a Rules) -> Self {
        Self {
            rules,
            list: SmallVec::new(),
            max_delay: u64::MAX,
            is_plain: true,
            has_tickets: false,
            has_shares: false,
            has_relatives: false,
            locks_out: false,
            notes: Notes::NONE,
        }
    }

    /// Lists a check, and counts the outcomes that no entry will tell.
    #[inline(always)]
    pub(crate) fn check(&mut self, request: &Request<'_>) -> Result<(), Error> {
        self.decision::<true>(request)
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
        if rules.blocks(request) {
            if CHECK {
                rules.unmatched.add(Outcome::Blocked);
            }
            self.notes.add(Note::Blocked, true);
            return Ok(());
        }
        rules.with_facts(request, |facts| self.add_all::<CHECK>(facts));
        Ok(())
    }

    /// Adds the entries of a request that is neither mistaken nor blocked.
    #[inline(always)]
    pub(super) fn add_all<const CHECK: bool>(&mut self, facts: &Facts<'_>) {
        if facts.exempt {
            return self.exempt::<CHECK>(facts);
        }
        self.rules.candidates(
            facts,
            #[inline(always)]
            |rule, endpoint| {
                // Or all that any rule might need of the request would be worked out ahead of the loop, and spilled.
                let (rules, facts) = (self.rules, std::hint::black_box(facts));
                if rule.fixed_methods & facts.quick_method != 0 {
                    let Some(hash) = facts.key(rule, endpoint).hash(&rules.seed) else { return };
                    self.push(rule.plain_entry(facts, hash));
                } else if rule.simple_methods & facts.quick_method != 0 {
                    self.add_simple(facts, rule, endpoint);
                } else {
                    self.add_any::<CHECK>(facts, rule, endpoint);
                }
            },
        );
    }

    #[inline(never)]
    fn exempt<const CHECK: bool>(&mut self, facts: &Facts<'_>) {
        self.notes.add(Note::Exempt, true);
        if CHECK {
            let mut unmatched = Some(&self.rules.unmatched);
            self.rules.select(facts, |rule, _, _| (unmatched, ()) = (None, rule.tally.add(Outcome::Exempt)));
            unmatched.into_iter().for_each(|tally| tally.add(Outcome::Exempt));
        }
    }

    /// As [`add_any`](Self::add_any), with only the steps that a [simple](ActiveRule::simple_methods) rule needs.
    #[inline(never)]
    fn add_simple(&mut self, facts: &Facts<'_>, rule: &'a ActiveRule, endpoint: &[u8]) {
        let (request, key, seed) = (facts.source.request, facts.key(rule, endpoint), &self.rules.seed);
        let Some(hash) = key.hash(seed) else { return };
        (self.is_plain, self.max_delay) = (self.is_plain & rule.is_plain, request.max_delay);
        let mut count = rule.plain_entry(facts, hash);
        let (plan, cost) = (count.key.plan, count.claim.asked());
        let limit = rule.overrides.get(request.user).unwrap_or(&plan.limit);
        (count.key.limit, count.claim) = (Cow::Borrowed(limit), count.claim.under(limit.local));
        self.push(count);
        if let Some(fair) = &rule.fair {
            let sharer = fair.sharer(&rule.key_of_plan(plan, hash), &key, seed);
            self.push(rule.key_of_plan(plan, hash).share_of(fair, sharer, Op::Take, cost));
            self.has_shares = true;
        }
    }

    /// Adds an entry, and starts to fetch its key from memory.
    #[inline(always)]
    fn push(&mut self, mut entry: Entry<'a>) {
        let prefetch = entry.claim.locate();
        self.list.push(entry);
        prefetch();
    }

    #[inline(never)]
    fn add_any<const CHECK: bool>(&mut self, facts: &Facts<'_>, rule: &'a ActiveRule, endpoint: &[u8]) {
        let Some(hash) = self.rules.hash(facts, rule, endpoint) else { return };
        let (request, key) = (facts.source.request, &facts.key(rule, endpoint));
        if rule.settles && rule.skips(request) {
            self.notes.add(Note::Skipped, true);
            return if CHECK {
                rule.tally.add(Outcome::Skipped)
            };
        }
        (self.is_plain, self.max_delay) = (self.is_plain & rule.is_plain, request.max_delay);
        let (cost, charges) = rule.cost_of(request);
        self.push(rule.key(request, hash).entry(Role::Count, if charges { Op::Take } else { Op::Probe }, cost));
        // The entry is large, so it is completed where it lies.
        let Some(count) = self.list.last_mut() else { return };
        self.rules.complete(&mut count.key, request, key);
        if rule.is_shared {
            count.claim = count.key.claim(Role::Count, count.op, count.claim.asked());
        }
        count.claim.set_limit(count.key.limit.local);
        if CHECK && request.can_settle && rule.settles {
            (count.ticket, self.has_tickets) = (Some(Ticket::default()), true);
        }
        self.has_relatives |= rule.relatives.iter().any(|relative| relative.retired.is_kept());
        if rule.lockout.is_some() {
            let key = count.key.clone();
            self.locks_out = !request.is_waiter;
            self.push(key.entry(Role::Lockout, Op::Probe, 1));
        } else if let (Some(fair), Some(sharer)) = (&rule.fair, count.key.sharer) {
            let share = count.key.clone().share_of(fair, sharer, count.op, count.claim.asked());
            self.push(share);
            self.has_shares = true;
        }
    }

    /// Lists a refund of the plain cost, under the rules that need no settling.
    pub(crate) fn refund(&mut self, request: &Request<'_>) -> Result<(), Error> {
        let rules = self.rules;
        rules.validate(request)?;
        rules.each_key(request, |key| {
            if let (false, (cost @ 1.., _)) = (key.rule.settles, key.rule.cost_of(request)) {
                let share = key.share(Op::Refund(None), cost);
                self.list.extend([key.entry(Role::Count, Op::Refund(None), cost)].into_iter().chain(share));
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
        self.list.extend(key.share(Op::Reset, 0));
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
        if let Some(fair) = &rule.fair {
            found.sharer = Some(fair.sharer(found, key, &self.seed));
        }
    }
}

impl ActiveRule {
    /// The entry of a check under a rule that needs no extras.
    #[inline(always)]
    pub(super) fn plain_entry<'a>(&'a self, facts: &Facts<'_>, hash: u64) -> Entry<'a> {
        let plan = self.plan(facts.source.request.plan);
        let claim = plan.table.limiter.claim(&hash, facts.source.request.cost.saturating_mul(self.cost));
        let key = self.key_of_plan(plan, hash);
        Entry::new(key, Role::Count, Op::Take, claim)
    }

    /// The key that has this `hash`, under its plan's limit. [`Rules::complete`] adds the rest.
    #[inline(always)]
    fn key(&self, request: &Request<'_>, hash: u64) -> RuleKey<'_> {
        self.key_of_plan(self.plan(request.plan), hash)
    }

    #[inline(always)]
    fn key_of_plan<'a>(&'a self, plan: &'a Plan, hash: u64) -> RuleKey<'a> {
        RuleKey {
            rule: self,
            plan,
            limit: Cow::Borrowed(&plan.limit),
            hash,
            fingerprint: 0,
            digests: None,
            sharer: None,
        }
    }

    /// What has to fit for `request` to pass, and whether that is charged. With no cost in the rule's unit,
    /// it passes while anything remains.
    #[inline(always)]
    pub(super) fn cost_of(&self, request: &Request<'_>) -> (u64, bool) {
        match self.unit.as_deref().map(|unit| named(request.costs, unit)) {
            Some(None | Some(0)) => (1, false),
            Some(Some(cost)) => (cost.saturating_mul(self.cost), true),
            None if self.settles && self.is_concurrent() => (1, true),
            None => (request.cost.saturating_mul(self.cost), true),
        }
    }

    /// Whether the rule, which has to be settled, leaves `request` alone because its caller cannot do that.
    fn skips(&self, request: &Request<'_>) -> bool {
        !request.can_settle && (!request.reports_usage || self.needs_ending())
    }
}
