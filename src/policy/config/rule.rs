//! The description of one rule.

use std::fmt;

use crate::policy::matching::By;
use crate::{Quota, WhenFull};

/// A named limit and the requests that it applies to: one `[[rule]]` of a policy file.
///
/// Mistakes are reported when its [`Config`](crate::policy::Config) is put in force.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(crate) name: String,
    pub(crate) by: Vec<By>,
    pub(crate) quota: Quota,
    pub(crate) plans: Vec<(String, Quota)>,
    pub(crate) methods: Option<Vec<String>>,
    pub(crate) paths: Option<Vec<String>>,
    pub(crate) cost: u64,
    pub(crate) max_keys: Option<usize>,
    pub(crate) when_full: WhenFull,
    pub(crate) shadow: bool,
    pub(crate) local: bool,
    pub(crate) lease: bool,
}

impl Rule {
    /// A rule that gives `quota` to each distinct value of `by`. With no `by`, all share one bucket.
    pub fn new(name: impl Into<String>, by: impl IntoIterator<Item = By>, quota: Quota) -> Self {
        Self {
            name: name.into(),
            by: by.into_iter().collect(),
            quota,
            plans: Vec::new(),
            methods: None,
            paths: None,
            cost: 1,
            max_keys: None,
            when_full: WhenFull::Evict,
            shadow: false,
            local: false,
            lease: false,
        }
    }

    /// Gives requests on `plan` another quota, in buckets of their own.
    pub fn plan(mut self, plan: impl Into<String>, quota: Quota) -> Self {
        self.plans.push((plan.into(), quota));
        self
    }

    /// Applies the rule only to these methods.
    pub fn methods(mut self, methods: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(self.methods.get_or_insert_default(), methods);
        self
    }

    /// Applies the rule only to paths that match a pattern, such as `/login`,
    /// `/users/{id}` or `/api/{*rest}`.
    pub fn paths(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(self.paths.get_or_insert_default(), patterns);
        self
    }

    /// Multiplies each request's cost. The default is 1.
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = cost;
        self
    }

    /// How many keys can be in debt at one time, for each plan.
    ///
    /// The default is 100,000, or 1 for a rule without `by`.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.max_keys = Some(max_keys);
        self
    }

    /// What happens to new keys beyond `max_keys`. The default is [`WhenFull::Evict`].
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.when_full = when_full;
        self
    }

    /// Whether the rule is only counted and reported, never enforced.
    pub fn shadow(mut self, shadow: bool) -> Self {
        self.shadow = shadow;
        self
    }

    /// Whether the rule stays in this process when the policy is shared through Redis.
    pub fn local(mut self, local: bool) -> Self {
        self.local = local;
        self
    }

    /// Whether each server takes this rule's tokens from Redis in batches.
    pub fn lease(mut self, lease: bool) -> Self {
        self.lease = lease;
        self
    }
}

pub(crate) fn extend(list: &mut Vec<String>, items: impl IntoIterator<Item: Into<String>>) {
    list.extend(items.into_iter().map(Into::into));
}

/// One line for people, such as `login: 5/min by ip, on POST /login`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quota = self.quota;
        write!(f, "{}: {quota} ({})", self.name.trim(), quota.algorithm())?;
        let by: Vec<_> = self.by.iter().map(By::to_string).collect();
        match by.is_empty() {
            true => f.write_str(" shared by all")?,
            false => write!(f, " by {}", by.join(" + "))?,
        }
        let scope = self.methods.iter().chain(&self.paths).flatten();
        for (i, word) in scope.enumerate() {
            let lead = if i == 0 { ", on" } else { "" };
            write!(f, "{lead} {}", word.trim().escape_debug())?;
        }
        for (plan, quota) in &self.plans {
            write!(f, ", plan {} {quota}", plan.trim().escape_debug())?;
        }
        if self.cost != 1 {
            write!(f, ", cost {}", self.cost)?;
        }
        [(self.shadow, ", shadow"), (self.local, ", local"), (self.lease, ", lease")]
            .iter()
            .filter(|(set, _)| *set)
            .try_for_each(|(_, flag)| f.write_str(flag))
    }
}
