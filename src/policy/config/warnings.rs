//! Settings that are valid but may not do what was meant.

use super::description::Config;
use super::rule::Rule;
use crate::policy::matching::By;

impl Config {
    /// Settings that are valid but may not do what was meant, a sentence each.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.user_header.is_none() && !self.deny_users.is_empty() {
            let what = "[deny] lists users, but [client] has no user_header";
            warnings.push(format!("{what}: they are blocked only where the application names the user"));
        }
        for rule in &self.rules {
            self.warn_of(rule, |what| warnings.push(format!("rule {:?} {what}", rule.name.trim())));
        }
        warnings
    }

    /// As [`warnings`](Self::warnings), for an application that names its users and their plans itself.
    pub fn warnings_in_application(&self) -> Vec<String> {
        Self { user_header: Some(String::new()), plan_header: Some(String::new()), ..self.clone() }.warnings()
    }

    fn warn_of(&self, rule: &Rule, mut warn: impl FnMut(&str)) {
        let (by_user, by_address) = (rule.by.contains(&By::User), rule.by.contains(&By::Ip));
        let by_account = by_user || rule.by.iter().any(|by| matches!(by, By::Header(_)));
        if self.user_header.is_none() && by_user {
            warn("is by user, but [client] has no user_header: it applies only where the application names the user");
        }
        if self.plan_header.is_none() && !rule.plans.is_empty() {
            warn("has plans, but [client] has no plan_header: they apply only where the application names the plan");
        }
        if self.plan_header.is_none() && !rule.weights.is_empty() {
            warn("has weights, but [client] has no plan_header: they apply only where the application names the plan");
        }
        if self.user_header.is_none() && rule.fair_by.iter().flatten().any(|by| *by == By::User) {
            warn(
                "is fair by user, but [client] has no user_header: it goes by address unless the application names the user",
            );
        }
        let least = if rule.is_concurrent() { 2 } else { rule.cost.saturating_mul(10) };
        for quota in rule.quotas().filter(|quota| rule.fair_by.is_some() && (1..least).contains(&quota.capacity())) {
            warn(&format!(
                "has fair_by, but {quota} holds too few requests to share them evenly; give it room for {least}"
            ));
        }
        if !rule.overrides.is_empty() && !by_account {
            warn("has overrides, but is not by user: users with different limits will share a bucket");
        }
        for quota in rule.quotas().filter(|quota| (1..rule.cost).contains(&quota.capacity())) {
            warn(&format!("costs {}, which never fits in {quota}", rule.cost));
        }
        if let Some(limit) = &rule.capital_m {
            warn(&format!("has {limit:?}, in which M means minutes and not months; write the unit in full"));
        }
        if rule.reset_status.is_some() && !by_account {
            warn(
                "has reset_status, but is not by user: an attacker can clear the count by logging in to an account \
                 of their own; use by = [\"user\", \"ip\"], or remove reset_status",
            );
        }
        if rule.lockout.is_some() && !by_address {
            warn("has a lockout, but is not by ip: anyone can lock anyone out; use by = [\"user\", \"ip\"]");
        }
        let is_scoped = rule.methods.is_some() || rule.paths.is_some() || rule.networks.is_some();
        if !is_scoped && !rule.shadow && !rule.is_adjustable() && rule.quotas().all(|quota| quota.count() == 0) {
            warn(
                "has a limit of zero and applies to everyone, so it denies every request; \
                 narrow it with paths, methods or networks, or block clients in [deny]",
            );
        }
    }
}
