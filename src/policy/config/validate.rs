//! Checks a [`Config`] and puts it in the form that requests are matched against.
//! No table is allocated here.

use std::collections::HashSet;

use super::description::Config;
use super::rule::Rule;
use crate::memory::ensure_available;
use crate::policy::counts::Tally;
use crate::policy::error::{Error, Setting, quoted};
use crate::policy::matching::{By, Client, Exempt, Networks, Pattern, Route, Routes, networks};
use crate::policy::verdict::Name;
use crate::{Algorithm, Builder, Limiter, Quota, WhenFull};

const DEFAULT_MAX_KEYS: usize = 100_000;

pub(crate) struct ValidConfig<'a> {
    pub(crate) client: Client,
    pub(crate) exempt: Exempt,
    pub(crate) routes: Routes<Route>,
    pub(crate) needs_path: bool,
    pub(crate) rules: Vec<ValidRule<'a>>,
}

pub(crate) struct ValidRule<'a> {
    pub(crate) source: &'a Rule,
    pub(crate) name: Name,
    /// Sorted, so that their order in the file does not change a key.
    pub(crate) by: Vec<By>,
    /// In upper case. Empty for every method.
    pub(crate) methods: Vec<String>,
    pub(crate) patterns: Vec<Pattern>,
    /// Sorted by plan, so the rule's own limit comes first.
    pub(crate) buckets: Vec<ValidLimit<'a>>,
    pub(crate) size: Size,
}

pub(crate) struct ValidLimit<'a> {
    pub(crate) plan: Option<&'a str>,
    pub(crate) quota: Quota,
    /// What the table enforces: `quota`, unless that is kept elsewhere.
    pub(crate) local_quota: Quota,
    pub(crate) memory: usize,
}

impl ValidRule<'_> {
    pub(crate) fn memory(&self) -> usize {
        self.buckets.iter().map(|bucket| bucket.memory).fold(Tally::memory(), usize::saturating_add)
    }
}

/// What a table is built with, and keeps for life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size {
    pub(crate) max_keys: usize,
    pub(crate) when_full: WhenFull,
}

impl Size {
    pub(crate) fn builder(self, quota: Quota) -> Builder<u64> {
        Limiter::builder(quota).max_keys(self.max_keys).when_full(self.when_full)
    }
}

impl<'a> ValidConfig<'a> {
    pub(crate) fn new(config: &'a Config) -> Result<Self, Error> {
        let client = client(config)?;
        let exempt = Setting::top("exempt");
        let networks = each(&config.exempt_networks, exempt.key("networks"), |n| networks::parse(n))?;
        let users = each(&config.exempt_users, exempt.key("users"), |user| filled(user, "a user"))?;
        let paths = each(&config.exempt_paths, exempt.key("paths"), |p| Pattern::parse(p))?;
        let rules = rules(config)?;

        let mut routes = Vec::new();
        for Pattern { segments, closing_slash } in paths {
            routes.push((segments, Route::Exempt { closing_slash }));
        }
        for (index, rule) in rules.iter().enumerate() {
            let patterns = rule.patterns.iter().enumerate();
            routes.extend(patterns.map(|(i, p)| (p.segments.clone(), Route::Rule(index as u32, i as u32))));
        }
        Ok(Self {
            client,
            exempt: Exempt {
                networks: Networks::new(&networks),
                users: users.into_iter().map(|user| user.as_bytes().into()).collect(),
            },
            needs_path: !routes.is_empty() || rules.iter().any(|rule| rule.by.contains(&By::Endpoint)),
            routes: Routes::new(routes),
            rules,
        })
    }
}

impl Config {
    /// The client settings that the policy will have.
    ///
    /// # Errors
    ///
    /// If they have a mistake.
    pub fn client(&self) -> Result<Client, Error> {
        client(self)
    }

    /// The bytes that the policy's tables and counters will take, found without taking them.
    ///
    /// A sliding log counts with its whole budget.
    ///
    /// # Errors
    ///
    /// If there is a mistake, or the machine has less memory available than that.
    pub fn memory(&self) -> Result<usize, Error> {
        let rules = ValidConfig::new(self)?.rules;
        ensure_room(rules.iter().map(|rule| (rule, rule.memory())))
    }

    /// Each rule with its share of the [`memory`](Self::memory), whether or not the machine has it.
    pub fn memory_by_rule(&self) -> Result<Vec<(&Rule, usize)>, Error> {
        let shares = ValidConfig::new(self)?.rules.into_iter().map(|rule| rule.memory());
        Ok(self.rules.iter().zip(shares).collect())
    }
}

fn client(config: &Config) -> Result<Client, Error> {
    let at = Setting::top("client");
    let header = |key, name: &Option<String>| {
        let name = name.as_deref().map(header_name).transpose();
        name.map_err(|why| at.key(key).error(why))
    };
    let default = Client::default();
    let proxies = each(&config.trusted_proxies, at.key("trusted_proxies"), |n| networks::parse(n))?;
    Ok(Client {
        trusted_proxies: Networks::new(&proxies),
        ipv6_prefix: match config.ipv6_prefix {
            None => default.ipv6_prefix,
            Some(bits @ 1..=128) => bits as u8,
            Some(bits) => {
                let why = format!("ipv6_prefix is from 1 to 128 bits, not {bits}");
                return Err(at.key("ipv6_prefix").error(why));
            }
        },
        address_header: header("address_header", &config.address_header)?.unwrap_or(default.address_header),
        user_header: header("user_header", &config.user_header)?,
        plan_header: header("plan_header", &config.plan_header)?,
    })
}

fn rules(config: &Config) -> Result<Vec<ValidRule<'_>>, Error> {
    if config.rules.is_empty() {
        return Err(Error::new("the policy has no rule; add a [[rule]] with name, by and limit"));
    }
    let mut names = HashSet::new();
    let check = |(index, source)| {
        let at = Setting::top("rule").index(index);
        let rule = rule(source, &at)?;
        let name = source.name.trim();
        match names.insert(name) {
            true => Ok(rule),
            false => Err(at
                .key("name")
                .error(format!("duplicate name: an earlier rule is also called {name:?}; give each its own"))),
        }
    };
    config.rules.iter().enumerate().map(check).collect()
}

fn rule<'a>(source: &'a Rule, at: &Setting) -> Result<ValidRule<'a>, Error> {
    let name = Name::new(source.name.trim()).map_err(|why| at.key("name").error(why))?;
    let mut by = each(&source.by, at.key("by"), |part| match part {
        By::Header(name) => header_name(name).map(By::Header),
        other => Ok(other.clone()),
    })?;
    by.sort();
    by.dedup();
    let methods = each(scope(&source.methods, "methods", at)?, at.key("methods"), |m| method(m))?;
    let patterns = each(scope(&source.paths, "paths", at)?, at.key("paths"), |p| Pattern::parse(p))?;

    let default_keys = if by.is_empty() { 1 } else { DEFAULT_MAX_KEYS };
    let size = Size { max_keys: source.max_keys.unwrap_or(default_keys), when_full: source.when_full };
    let buckets = buckets(source, size, at)?;

    if source.lease && source.local {
        return Err(at.key("lease").error("a local rule takes nothing from Redis; remove lease or local"));
    }
    if source.lease && buckets.iter().any(|bucket| bucket.quota.algorithm() == Algorithm::LeakyBucket) {
        return Err(at.key("lease").error("a leaky bucket cannot be leased, since it times each request"));
    }
    Ok(ValidRule { source, name, by, methods, patterns, buckets, size })
}

fn buckets<'a>(rule: &'a Rule, size: Size, at: &Setting) -> Result<Vec<ValidLimit<'a>>, Error> {
    let bucket = |plan, quota: Quota, limit: Setting| {
        // A quota that even the smallest table refuses is at fault itself.
        let smallest = Size { max_keys: 1, ..size };
        smallest.builder(quota).memory().map_err(|why| limit.error(why))?;
        let memory = size.builder(quota).memory().map_err(|why| at.key("max_keys").error(why))?;
        Ok(ValidLimit { plan, quota, local_quota: quota, memory })
    };
    let mut buckets = vec![bucket(None, rule.quota, at.key("limit"))?];
    let mut plans = HashSet::new();
    for (plan, quota) in &rule.plans {
        let here = || at.key("plans").key(plan);
        let plan = filled(plan, "a plan's name").map_err(|why| here().error(why))?;
        if !plans.insert(plan) {
            return Err(here().error(format!("the plan {} is given twice", quoted(plan))));
        }
        buckets.push(bucket(Some(plan), *quota, here())?);
    }
    buckets.sort_by_key(|bucket| bucket.plan);
    Ok(buckets)
}

/// Adds up what the rules need, and refuses tables that fit one by one but not together.
pub(crate) fn ensure_room<'a>(needs: impl Iterator<Item = (&'a ValidRule<'a>, usize)> + Clone) -> Result<usize, Error> {
    let total = needs.clone().map(|(_, bytes)| bytes).fold(0, usize::saturating_add);
    match (ensure_available(total), needs.max_by_key(|(_, bytes)| *bytes)) {
        (Err(why), Some((rule, bytes))) => Err(Error::new(format!(
            "the policy is too large: {why}, first in the rule {:?}, which takes {} MiB",
            rule.name,
            bytes.div_ceil(1 << 20)
        ))),
        _ => Ok(total),
    }
}

/// Converts each item of a list, or points at the one that is wrong.
fn each<'a, T, U>(
    items: &'a [T],
    list: Setting,
    convert: impl Fn(&'a T) -> Result<U, String>,
) -> Result<Vec<U>, Error> {
    (items.iter().enumerate()).map(|(index, item)| convert(item).map_err(|why| list.index(index).error(why))).collect()
}

/// An empty list could mean all requests or none, so it is refused.
fn scope<'a>(list: &'a Option<Vec<String>>, key: &str, rule: &Setting) -> Result<&'a [String], Error> {
    match list.as_deref() {
        Some([]) => Err(rule.key(key).error(format!("{key} is empty; leave it out to apply the rule to all {key}"))),
        list => Ok(list.unwrap_or_default()),
    }
}

fn filled<'a>(text: &'a str, what: &str) -> Result<&'a str, String> {
    match text.trim() {
        "" => Err(format!("{what} cannot be empty")),
        text => Ok(text),
    }
}

/// Whether `text` is a token of HTTP (RFC 9110), as methods and header names are.
fn is_token(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    !text.is_empty() && text.bytes().all(allowed)
}

fn header_name(text: &str) -> Result<String, String> {
    match text.trim() {
        name if is_token(name) => Ok(name.to_ascii_lowercase()),
        name => Err(format!("{} is no header name; write one such as \"x-api-key\"", quoted(name))),
    }
}

fn method(text: &str) -> Result<String, String> {
    match text.trim().to_ascii_uppercase() {
        all if matches!(all.as_str(), "*" | "ALL" | "ANY") => {
            Err("leave methods out to apply the rule to all methods".into())
        }
        method if is_token(&method) && !method.contains('|') => Ok(method),
        _ => Err(format!("{} is no method; list them one by one, as in [\"GET\", \"POST\"]", quoted(text))),
    }
}
