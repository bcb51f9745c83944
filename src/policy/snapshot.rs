//! One version of a policy, and what it needs of its callers.

use std::sync::Arc;

use arc_swap::Guard;

use super::decision::Decision;
use super::error::Error;
use super::matching::{By, Client};
use super::permit::Settlement;
use super::request::Request;
use super::runtime::judge::Ruling;
use super::runtime::rules::{ActiveRule, Rules};
use super::verdict::Verdict;

/// One version of a [`Policy`](super::Policy), so that a request is identified and decided by the same settings.
///
/// Take one for each request: while it lives, so do the tables of rules that a reload has dropped.
#[derive(Debug)]
pub struct Snapshot(pub(super) Guard<Arc<Rules>>);

impl Snapshot {
    /// How clients are identified.
    #[inline]
    pub fn client(&self) -> &Client {
        &self.0.scope.client
    }

    /// Whether any rule, `[deny]` or `[exempt]` looks at the client's address.
    #[inline]
    pub fn needs_address(&self) -> bool {
        self.0.needs.address_for_rules || self.0.needs.address_for_lists
    }

    /// Whether `request` has no address, although `[deny]`, `[exempt]` or one of the
    /// [rules that it allows](Request::rules) looks at it.
    pub fn lacks_address(&self, request: &Request<'_>) -> bool {
        let is_needed = |name: &&str| self.0.named(name).is_some_and(ActiveRule::needs_address);
        let for_rules = request.rules.map_or(self.0.needs.address_for_rules, |names| names.iter().any(is_needed));
        request.ip.is_none() && (for_rules || self.0.needs.address_for_lists)
    }

    /// Whether some rule skips a request that has no path.
    #[inline]
    pub fn needs_path(&self) -> bool {
        self.0.needs.path
    }

    /// Whether some rule skips a request that has no method.
    #[inline]
    pub fn needs_method(&self) -> bool {
        self.0.needs.method
    }

    /// Whether some rule has to be settled.
    #[inline]
    pub fn needs_settling(&self) -> bool {
        self.0.needs.settling
    }

    /// The names of the rules that have a `unit`, `count_status`, `reset_status` or `concurrent`.
    pub fn rules_to_settle(&self) -> impl Iterator<Item = &str> {
        self.0.rules.iter().filter(|rule| rule.settles).map(|rule| rule.name.as_str())
    }

    /// Whether some rule is a shadow rule.
    #[inline]
    pub fn has_shadow_rules(&self) -> bool {
        self.0.needs.shadows
    }

    /// Whether some rule counts this unit.
    pub fn has_unit(&self, unit: &str) -> bool {
        self.0.units.contains(unit)
    }

    /// Whether a verdict can depend on the `user`, `plan`, `method` or `path` of a request, or for any
    /// other `name` on that header. It looks at every rule.
    pub fn reads(&self, name: &str) -> bool {
        let (scope, mut rules) = (&self.0.scope, self.0.rules.iter());
        match &*name.to_ascii_lowercase() {
            "user" => {
                [&scope.deny, &scope.exempt].into_iter().flatten().any(|list| !list.users.is_empty())
                    || self.0.bans.may_have_users()
                    || rules.any(|rule| rule.reads(&By::User) || !rule.overrides.is_empty())
            }
            "plan" => {
                rules.any(|rule| rule.plans.len() > 1 || rule.fair.as_ref().is_some_and(|fair| fair.has_weights()))
            }
            "method" => {
                !scope.exempt_methods.is_empty()
                    || rules.any(|rule| !rule.methods.is_empty() || rule.reads(&By::Endpoint))
            }
            "x-http-method-override" if self.needs_method() => true,
            "path" => scope.reads_path,
            header => rules
                .flat_map(|rule| rule.by.iter().chain(rule.fair_by()))
                .any(|by| matches!(by, By::Header(read) if read == header)),
        }
    }

    /// [`Policy::check`](super::Policy::check), by this version's rules.
    #[inline]
    pub fn check(&self, request: &Request<'_>) -> Verdict {
        self.0.verdict(request)
    }

    /// [`Policy::try_check`](super::Policy::try_check), by this version's rules.
    #[inline]
    pub fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.0.check(request, |ruling| Ok(ruling.counted().decision()), Err)
    }

    /// As [`try_check`](Self::try_check), in place of an earlier decision. That is large, and slow to move.
    #[doc(hidden)]
    pub fn try_check_into(&self, request: &Request<'_>, decision: &mut Decision) -> Result<(), Error> {
        let replace = |ruling: &Ruling<'_>| {
            decision.verdict = ruling.counted().verdict();
            decision.rules.clear();
            ruling.add_answers(decision);
            Ok(())
        };
        self.0.check(request, replace, Err)
    }

    /// [`Policy::peek`](super::Policy::peek), by this version's rules.
    #[inline]
    pub fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.0.peek(request, |ruling| ruling.decision())
    }

    /// [`Policy::settle`](super::Policy::settle), by this version's rules.
    #[inline]
    pub fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        self.0.change(|entries| entries.settle(request, settlement))
    }

    /// [`Policy::reset`](super::Policy::reset), by this version's rules.
    #[inline]
    pub fn reset(&self, request: &Request<'_>) -> Result<(), Error> {
        self.0.change(|entries| entries.reset(request))
    }

    /// [`Policy::refund`](super::Policy::refund), by this version's rules.
    #[inline]
    pub fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        self.0.change(|entries| entries.refund(request))
    }

    /// What the rule that decided `verdict` keeps its buckets by; nothing if no rule did.
    pub fn by(&self, verdict: &Verdict) -> &[By] {
        self.0.decider(verdict).map_or(&[], |rule| &rule.by)
    }

    pub(crate) fn rules(&self) -> &Rules {
        &self.0
    }
}
