//! A policy in memory or in a directory, as a waiter sees it.

use std::sync::OnceLock;
use std::time::Duration;

use super::marks::{Mark, Marks, QUOTA};
use super::{Verbs, WaitKey};
use crate::operation::Answer;
use crate::policy::runtime::entry::write_plan;
use crate::policy::runtime::reload::error_of;
use crate::policy::{Decision, Error, Policy, Request};
use crate::{Limiter, Quota, WhenFull, stable_hash::StableHasher};

type MarkTable = Limiter<[u8], StableHasher>;

/// The table of marks, which is built when somebody first waits or pauses.
#[derive(Default)]
pub(in crate::policy) struct LocalMarks(OnceLock<MarkTable>);

impl Policy {
    pub(super) fn marks(&self) -> Result<&MarkTable, Error> {
        let LocalMarks(marks) = &self.shared.marks;
        if let Some(table) = marks.get() {
            return Ok(table);
        }
        let builder = Limiter::builder(QUOTA).adjustable().when_full(WhenFull::Deny);
        let table = self.shared.rules.load().factory.side_table(super::marks::NAME, builder);
        let table = table.map_err(|why| error_of(&why, why.to_string()))?;
        Ok(marks.get_or_init(|| table))
    }

    /// The request's key under each enforced rule that applies to it.
    pub(super) fn keys_of(&self, request: &Request<'_>) -> Result<Vec<WaitKey>, Error> {
        let (rules, mut keys) = (self.shared.rules.load(), Vec::new());
        rules.validate(request)?;
        rules.with_facts(request, |facts| {
            rules.select(facts, |rule, key, _| {
                if !facts.exempt && !rule.shadow {
                    let mut stored = Vec::new();
                    key.write(|part| stored.extend_from_slice(part));
                    let mut client = Vec::new();
                    let plan = (!rule.adjustable).then_some(&*rule.plan(request.plan).name);
                    write_plan(plan, |part| client.extend_from_slice(part));
                    if let Some(fair) = &rule.fair {
                        fair.write_client(key, &rules.seed, |part| client.extend_from_slice(part));
                    }
                    keys.push(WaitKey::new(rule.name.as_str(), &stored, &client));
                }
            });
        });
        Ok(keys)
    }
}

impl Verbs for Policy {
    fn local(&self) -> &Policy {
        self
    }

    async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        Policy::peek(self, request)
    }

    async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        Policy::try_check(self, request)
    }
}

impl Marks for MarkTable {
    fn now(&self) -> Duration {
        self.elapsed()
    }

    async fn times_left(&self, marks: Vec<&Mark>) -> Vec<Duration> {
        marks.into_iter().map(|mark| self.peek(mark, 0).map_or(Duration::ZERO, |it| it.reset_after())).collect()
    }

    async fn take(&self, mark: &Mark, quota: Quota, cost: u64) -> Result<(Answer, bool), crate::Error> {
        Ok((self.with_quota(quota)?.check_n(mark, cost), true))
    }

    fn clear(&self, mark: &Mark) {
        self.reset(mark);
    }
}
