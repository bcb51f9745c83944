//! The description of one rule.

use std::fmt;
use std::time::Duration;

use super::outage::OnOutage;
use crate::limiter::share::Curve;
use crate::policy::matching::By;
use crate::quota::Period;
use crate::{Algorithm, Quota, WhenFull};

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
    pub(crate) overrides: Vec<(String, Quota)>,
    pub(crate) adjustable: Option<bool>,
    pub(crate) fair_by: Option<Vec<By>>,
    pub(crate) weights: Vec<(String, u32)>,
    pub(crate) status: u16,
    pub(crate) methods: Option<Vec<String>>,
    pub(crate) paths: Option<Vec<String>>,
    pub(crate) cost: u64,
    pub(crate) networks: Option<Vec<String>>,
    pub(crate) unit: Option<String>,
    pub(crate) count_status: Option<Vec<u16>>,
    pub(crate) reset_status: Option<Vec<u16>>,
    pub(crate) lockout: Option<Duration>,
    pub(crate) log_budget: Option<usize>,
    pub(crate) max_keys: Option<usize>,
    pub(crate) when_full: Option<WhenFull>,
    pub(crate) shadow: bool,
    pub(crate) local: bool,
    pub(crate) lease: bool,
    pub(crate) on_outage: Option<OnOutage>,
    /// The first limit or time that a file wrote with the unit `M`, which is minutes and may be meant as months.
    pub(crate) capital_m: Option<String>,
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
            when_full: None,
            shadow: false,
            local: false,
            lease: false,
            adjustable: None,
            fair_by: None,
            weights: Vec::new(),
            status: 429,
            networks: None,
            unit: None,
            count_status: None,
            reset_status: None,
            lockout: None,
            log_budget: None,
            on_outage: None,
            capital_m: None,
            overrides: Vec::new(),
        }
    }

    /// Gives requests on `plan` another quota. Unless the rule is [`adjustable`](Self::adjustable),
    /// they have buckets of their own.
    pub fn plan(mut self, plan: impl Into<String>, quota: Quota) -> Self {
        self.plans.push((plan.into(), quota));
        self
    }

    /// Gives one user another quota, in place of the plan's or the rule's. It makes the rule
    /// [`adjustable`](Self::adjustable).
    pub fn override_for(mut self, user: impl Into<String>, quota: Quota) -> Self {
        self.overrides.push((user.into(), quota));
        self
    }

    /// Whether each key has one bucket, whichever limit applies to it. That limit is the first of
    /// these: the one [given with the request](crate::policy::Request::limits), the user's override,
    /// the plan's, the rule's.
    pub fn adjustable(mut self, adjustable: bool) -> Self {
        self.adjustable = Some(adjustable);
        self
    }

    /// Shares each bucket fairly among the distinct values of `by`, as a [`FairLimiter`](crate::FairLimiter) does.
    /// A request that lacks this key goes by its address, and those with neither count as one client.
    pub fn fair_by(mut self, by: impl IntoIterator<Item = By>) -> Self {
        self.fair_by.get_or_insert_default().extend(by);
        self
    }

    /// Gives each client on `plan` this many [fair shares](Self::fair_by), from 1 to 10,000. The others have one.
    pub fn weight(mut self, plan: impl Into<String>, weight: u32) -> Self {
        self.weights.push((plan.into(), weight));
        self
    }

    /// The HTTP status of the rule's denials: 429, the default, or 503.
    pub fn status(mut self, status: u16) -> Self {
        self.status = status;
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

    /// Applies the rule only to clients in these networks, such as `203.0.113.0/24`.
    pub fn networks(mut self, networks: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(self.networks.get_or_insert_default(), networks);
        self
    }

    /// Charges the request's [cost of this name](crate::policy::Request::costs), and not its plain cost.
    pub fn unit(mut self, unit: impl Into<String>) -> Self {
        self.unit = Some(unit.into());
        self
    }

    /// Counts only the requests that end with one of these statuses. Each request is charged
    /// first, and refunded when it is settled with another status.
    pub fn count_status(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.count_status.get_or_insert_default().extend(statuses);
        self
    }

    /// Clears the key and its lockout when a request is settled with one of these statuses.
    pub fn reset_status(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.reset_status.get_or_insert_default().extend(statuses);
        self
    }

    /// Denies a key for this long from the rule's first denial of it as too fast. Later requests do
    /// not extend the lockout.
    pub fn lockout(mut self, duration: Duration) -> Self {
        self.lockout = Some(duration);
        self
    }

    /// Multiplies each request's cost. The default is 1.
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = cost;
        self
    }

    /// Fixes how many keys can be in debt at one time, for each plan. A reload can raise it.
    ///
    /// Without it the rule's tables [grow](crate::guide::embedding#sizing) as keys need it.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.max_keys = Some(max_keys);
        self
    }

    /// What happens to new keys when a table is full. By default a calendar month denies them, and other limits evict.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.when_full = Some(when_full);
        self
    }

    /// The [memory budget](crate::Builder::log_budget) of a sliding log, for each plan. The default is 64 MiB.
    pub fn log_budget(mut self, bytes: usize) -> Self {
        self.log_budget = Some(bytes);
        self
    }

    /// Whether the rule is only counted and reported, never enforced.
    pub fn shadow(mut self, shadow: bool) -> Self {
        self.shadow = shadow;
        self
    }

    /// Whether the rule stays in this process when the policy has a shared store.
    pub fn local(mut self, local: bool) -> Self {
        self.local = local;
        self
    }

    /// Whether each server takes this rule's tokens from the shared store in batches.
    pub fn lease(mut self, lease: bool) -> Self {
        self.lease = lease;
        self
    }

    /// What this rule answers while the shared store does not, in place of the store's setting.
    pub fn on_outage(mut self, on_outage: OnOutage) -> Self {
        self.on_outage = Some(on_outage);
        self
    }

    pub(crate) fn is_adjustable(&self) -> bool {
        self.adjustable.unwrap_or(!self.overrides.is_empty())
    }

    /// The plans' quotas, the overrides' and the rule's own.
    pub(crate) fn quotas(&self) -> impl Iterator<Item = &Quota> {
        self.plans.iter().chain(&self.overrides).map(|(_, quota)| quota).chain([&self.quota])
    }

    pub(crate) fn is_concurrent(&self) -> bool {
        self.quota.algorithm() == Algorithm::Concurrent
    }

    pub(crate) fn needs_settling(&self) -> bool {
        self.unit.is_some() || self.count_status.is_some() || self.reset_status.is_some() || self.is_concurrent()
    }

    /// A key that contradicts another, and why.
    pub(crate) fn contradiction(&self) -> Option<(&'static str, String)> {
        let first = |keys: &[(&'static str, bool)]| keys.iter().find(|(_, set)| *set).map(|(key, _)| *key);
        let uses = |algorithm| self.quotas().any(|quota| quota.algorithm() == algorithm);
        let needs_a_rate = first(&[
            ("unit", self.unit.is_some()),
            ("count_status", self.count_status.is_some()),
            ("reset_status", self.reset_status.is_some()),
            ("lockout", self.lockout.is_some()),
        ]);
        let unleasable =
            needs_a_rate.or(first(&[("concurrent", self.is_concurrent()), ("adjustable", self.is_adjustable())]));
        let counts = |status: &&u16| self.count_status.iter().flatten().any(|counted| counted == *status);
        let unfair = first(&[
            ("lockout", self.lockout.is_some()),
            ("lease", self.lease),
            ("count_status", self.count_status.is_some()),
            ("reset_status", self.reset_status.is_some()),
        ]);

        Some(if let Some(key) = unfair.filter(|_| self.fair_by.is_some()) {
            (key, format!("a rule with fair_by shares out a capacity, so it takes no {key}; use a second rule"))
        } else if let Some(why) =
            self.fair_by.as_ref().and(self.quotas().find_map(|quota| Curve::validate(quota).err()))
        {
            ("fair_by", format!("fair_by does not go with this algorithm: {why}"))
        } else if self.fair_by.is_none() && !self.weights.is_empty() {
            ("weights", "weights are for a rule with fair_by; add that, or give the plans limits with plans".into())
        } else if !matches!(self.status, 429 | 503) {
            (
                "status",
                format!("status is 429 or 503, not {}; to count only some responses, use count_status", self.status),
            )
        } else if let Some(key) = needs_a_rate.or(first(&[("cost", self.cost != 1)])).filter(|_| self.is_concurrent()) {
            (
                key,
                format!("a rule with concurrent gives each request one place, so it takes no {key}; use a second rule"),
            )
        } else if self.quotas().any(|quota| (quota.algorithm() == Algorithm::Concurrent) != self.is_concurrent()) {
            ("plans", "a rule limits either requests in flight or their rate, in all of its plans".into())
        } else if let Some(status) = self.reset_status.iter().flatten().find(counts) {
            ("reset_status", format!("{status} is in count_status too; a status either counts or clears the count"))
        } else if self.adjustable == Some(false) && !self.overrides.is_empty() {
            ("adjustable", "overrides make a rule adjustable; remove adjustable = false or the overrides".into())
        } else if self.lockout.is_some_and(|lockout| lockout.is_zero()) {
            ("lockout", "a lockout must last longer than zero; leave it out for none".into())
        } else if self.log_budget.is_some() && !uses(Algorithm::SlidingLog) {
            ("log_budget_mib", "only a sliding log has a budget; remove it, or set algorithm = \"sliding-log\"".into())
        } else if self.local && self.on_outage.is_some() {
            ("on_outage", "a local rule has no shared store that could fail; remove on_outage or local".into())
        } else if self.lease && self.local {
            ("lease", "a local rule takes nothing from a shared store; remove lease or local".into())
        } else if self.lease && uses(Algorithm::LeakyBucket) {
            ("lease", "a leaky bucket cannot be leased, since it times each request".into())
        } else if let Some(key) = unleasable.filter(|_| self.lease) {
            (
                "lease",
                format!("a rule with {key} cannot be leased, since the store must see each request; remove lease"),
            )
        } else {
            return None;
        })
    }
}

pub(crate) fn extend(list: &mut Vec<String>, items: impl IntoIterator<Item: Into<String>>) {
    list.extend(items.into_iter().map(Into::into));
}

/// One line for people, such as `login: 5/min by ip, on POST /login`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quota = self.quota;
        write!(f, "{}: {quota} ", self.name.trim())?;
        match quota.algorithm() {
            Algorithm::Concurrent => write!(f, "(hold {})", Period(quota.period()))?,
            algorithm => write!(f, "({algorithm})")?,
        }
        if let Some(unit) = &self.unit {
            write!(f, " of {}", unit.trim().escape_debug())?;
        }
        let by: Vec<_> = self.by.iter().map(By::to_string).collect();
        match by.is_empty() {
            true => f.write_str(" shared by all")?,
            false => write!(f, " by {}", by.join(" + "))?,
        }
        if let Some(by) = &self.fair_by {
            write!(f, ", fair by {}", Vec::from_iter(by.iter().map(By::to_string)).join(" + "))?;
        }
        let scope = self.methods.iter().chain(&self.paths).flatten();
        for (i, word) in scope.enumerate() {
            let lead = if i == 0 { ", on" } else { "" };
            write!(f, "{lead} {}", word.trim().escape_debug())?;
        }
        for (i, network) in self.networks.iter().flatten().enumerate() {
            let lead = if i == 0 { ", from" } else { "" };
            write!(f, "{lead} {}", network.trim().escape_debug())?;
        }
        for (plan, quota) in &self.plans {
            write!(f, ", plan {} {quota}", plan.trim().escape_debug())?;
        }
        for (plan, weight) in &self.weights {
            write!(f, ", plan {} weighs {weight}", plan.trim().escape_debug())?;
        }
        match self.overrides.len() {
            0 => {}
            1 => f.write_str(", 1 override")?,
            count => write!(f, ", {count} overrides")?,
        }
        for (verb, statuses) in [("counts", &self.count_status), ("reset by", &self.reset_status)] {
            statuses.iter().try_for_each(|statuses| write!(f, ", {verb} {statuses:?}"))?;
        }
        self.lockout.iter().try_for_each(|lockout| write!(f, ", lockout {}", Period(*lockout)))?;
        self.on_outage.iter().try_for_each(|setting| write!(f, ", on outage {}", setting.as_str()))?;
        if self.cost != 1 {
            write!(f, ", cost {}", self.cost)?;
        }
        [
            (self.is_adjustable(), ", adjustable"),
            (self.status == 503, ", status 503"),
            (self.shadow, ", shadow"),
            (self.local, ", local"),
            (self.lease, ", lease"),
        ]
        .iter()
        .filter(|(set, _)| *set)
        .try_for_each(|(_, flag)| f.write_str(flag))
    }
}
