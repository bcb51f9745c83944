//! What a shared store needs to answer a verb: the entries, and their keys as stable bytes.

#![allow(dead_code, reason = "only a shared store calls this, and a build may have none")]

use std::time::Duration;

use smallvec::SmallVec;

use super::conclude;
use super::entry::{Entry, write_identity};
use super::plan::Verb;
use super::rules::Rules;
use crate::Quota;
use crate::policy::config::OnOutage;
use crate::policy::decision::Decision;
use crate::policy::error::Error;
use crate::policy::permit::Permit;
use crate::policy::request::Request;
use crate::policy::verdict::Verdict;

/// One verb's entries. The store leaves its answers in them, and then the commit is concluded.
pub(crate) struct Commit<'a> {
    pub(crate) entries: SmallVec<[Entry<'a>; 4]>,
    pub(crate) identities: Identities,
    rules: &'a Rules,
    planned: Verdict,
}

/// The keys of a commit's shared entries.
pub(crate) struct Identities(Vec<u8>);

impl Identities {
    /// The bytes that name the entry's bucket within its rule, on every server and in every release.
    pub(crate) fn of(&self, entry: &Entry<'_>) -> &[u8] {
        &self.0[entry.identity.0..entry.identity.1]
    }

    /// The same for the key's lockout, which holds whatever the plan.
    pub(crate) fn of_lockout(&self, entry: &Entry<'_>) -> &[u8] {
        let plan = if entry.rule.adjustable { 0 } else { entry.plan.name.len() };
        &self.of(entry)[size_of::<u64>() + plan..]
    }
}

impl<'a> Commit<'a> {
    pub(crate) fn new(rules: &'a Rules, verb: Verb<'_>, request: &Request<'_>) -> Result<Self, Error> {
        let (mut entries, mut bytes) = (SmallVec::<[_; 4]>::new(), Vec::with_capacity(256));
        let planned = rules.plan(verb, request, &mut entries, |entry, key| {
            let start = bytes.len();
            if entry.is_shared {
                write_identity(entry.rule, entry.plan, key, |part| bytes.extend_from_slice(part));
            }
            entry.identity = (start, bytes.len());
        })?;
        Ok(Self { entries, identities: Identities(bytes), rules, planned })
    }

    /// Concludes a check, and leaves a denial for the caller to count.
    pub(crate) fn admit(&mut self, permit: &mut Option<Permit>) -> Verdict {
        let verdict = conclude::verdict(self.planned, &mut self.entries);
        *permit = conclude::permit(&verdict, &self.entries);
        verdict
    }

    /// Concludes a check or a peek, with every rule's answer.
    pub(crate) fn decision(&mut self, verb: Verb<'_>) -> Decision {
        self.rules.conclude_in_full(verb, self.planned, &mut self.entries)
    }

    /// Concludes a settlement, a refund or a reset.
    pub(crate) fn stored(&self) -> Result<(), Error> {
        conclude::stored(&self.entries)
    }
}

impl<'a> Entry<'a> {
    /// Whether the rule stays in this process.
    pub(crate) fn is_local(&self) -> bool {
        !self.is_shared
    }

    pub(crate) fn is_leased(&self) -> bool {
        self.rule.lease
    }

    pub(crate) fn is_adjustable(&self) -> bool {
        self.rule.adjustable
    }

    /// The rule's own setting, in place of the store's.
    pub(crate) fn on_outage(&self) -> Option<OnOutage> {
        self.rule.on_outage
    }

    pub(crate) fn name(&self) -> &'a str {
        self.rule.name.as_str()
    }

    /// The limit that applies to this request.
    pub(crate) fn quota(&self) -> Quota {
        self.limit.quota
    }

    /// The longest that the caller can wait in a queue, in nanoseconds.
    pub(crate) fn max_delay(&self) -> u64 {
        self.max_delay
    }

    pub(crate) fn lockout(&self) -> Option<Duration> {
        self.rule.lockout.as_ref().map(|lockout| lockout.duration)
    }
}
