//! The description of a policy.

use super::rule::{Rule, extend};
use crate::Quota;
use crate::policy::matching::By;

/// What a policy file says: rules, exemptions and client settings. It holds no buckets.
///
/// Read one with [`load`](Self::load) or `parse`, which report mistakes by line, or build
/// one in code, where they are reported by [`Policy::new`](crate::policy::Policy::new).
///
/// ```
/// use weirgate::Quota;
/// use weirgate::policy::{By, Config, Policy, Rule};
///
/// let config = Config::new()
///     .exempt_paths(["/healthz"])
///     .rule(Rule::new("per-ip", [By::Ip], Quota::per_second(20).burst(40)))
///     .rule(Rule::new("per-user", [By::User], Quota::per_minute(60))
///         .plan("pro", Quota::per_minute(600)));
/// let policy = Policy::new(config)?;
/// # Ok::<(), weirgate::policy::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    pub(crate) ignore_path_case: Option<bool>,
    pub(crate) trusted_proxies: Vec<String>,
    pub(crate) ipv4_prefix: Option<u64>,
    pub(crate) ipv6_prefix: Option<u64>,
    pub(crate) address_header: Option<String>,
    pub(crate) user_header: Option<String>,
    pub(crate) plan_header: Option<String>,
    pub(crate) path_header: Option<String>,
    pub(crate) method_header: Option<String>,
    pub(crate) deny_networks: Vec<String>,
    pub(crate) deny_users: Vec<String>,
    pub(crate) exempt_networks: Vec<String>,
    pub(crate) exempt_users: Vec<String>,
    pub(crate) exempt_paths: Vec<String>,
    pub(crate) exempt_methods: Vec<String>,
    pub(crate) rules: Vec<Rule>,
}

impl Config {
    /// An empty description. It needs at least one rule.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same clients, blocks and exemptions, for a policy of other rules.
    pub fn without_rules(self) -> Self {
        Self { rules: Vec::new(), ..self }
    }

    /// Adds a rule.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Whether letter case is ignored in all paths, or in none. By default, a rule's paths match in any case,
    /// while exemptions and the `endpoint` of a rule without paths heed it.
    pub fn ignore_path_case(mut self, ignore: bool) -> Self {
        self.ignore_path_case = Some(ignore);
        self
    }

    /// Adds addresses or networks, such as `10.0.0.0/8`, whose forwarded and identity headers count.
    pub fn trusted_proxies(mut self, networks: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(&mut self.trusted_proxies, networks);
        self
    }

    /// How many leading bits of an IPv4 address make one client, from 1 to 32. The default is 32.
    pub fn ipv4_prefix(mut self, bits: u8) -> Self {
        self.ipv4_prefix = Some(bits.into());
        self
    }

    /// How many leading bits of an IPv6 address make one client, from 1 to 128. The default is 64.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.ipv6_prefix = Some(bits.into());
        self
    }

    /// The header in which trusted proxies give the client's address: `x-forwarded-for`
    /// (the default), `forwarded` or any other.
    pub fn address_header(mut self, name: impl Into<String>) -> Self {
        self.address_header = Some(name.into());
        self
    }

    /// The header in which trusted proxies give the user. They must overwrite what clients send.
    pub fn user_header(mut self, name: impl Into<String>) -> Self {
        self.user_header = Some(name.into());
        self
    }

    /// The header in which trusted proxies give the plan. They must overwrite what clients send.
    pub fn plan_header(mut self, name: impl Into<String>) -> Self {
        self.plan_header = Some(name.into());
        self
    }

    /// The header in which a proxy tells `weirgate serve` the path. The default is `x-forwarded-uri`.
    pub fn path_header(mut self, name: impl Into<String>) -> Self {
        self.path_header = Some(name.into());
        self
    }

    /// The header in which a proxy tells `weirgate serve` the method. The default is `x-forwarded-method`.
    pub fn method_header(mut self, name: impl Into<String>) -> Self {
        self.method_header = Some(name.into());
        self
    }

    /// Adds addresses or networks whose requests are all blocked, even if they are exempt.
    pub fn deny_networks(mut self, networks: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(&mut self.deny_networks, networks);
        self
    }

    /// Adds users whose requests are all blocked, even if they are exempt.
    pub fn deny_users(mut self, users: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(&mut self.deny_users, users);
        self
    }

    /// Adds addresses or networks that skip every rule.
    pub fn exempt_networks(mut self, networks: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(&mut self.exempt_networks, networks);
        self
    }

    /// Adds users that skip every rule.
    pub fn exempt_users(mut self, users: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(&mut self.exempt_users, users);
        self
    }

    /// Adds methods, such as `OPTIONS`, that skip every rule.
    pub fn exempt_methods(mut self, methods: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(&mut self.exempt_methods, methods);
        self
    }

    /// Adds patterns of paths that skip every rule, if they were sent clean.
    pub fn exempt_paths(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        extend(&mut self.exempt_paths, patterns);
        self
    }
}

/// One rule, named `default`, that gives each address the quota.
impl From<Quota> for Config {
    fn from(quota: Quota) -> Self {
        Self::new().rule(Rule::new("default", [By::Ip], quota))
    }
}
