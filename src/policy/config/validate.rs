//! Checks a [`Config`] and puts it in the form that requests are matched against.
//! No table is allocated here.

use std::collections::HashSet;

use super::description::Config;
use super::rule::Rule;
use super::table::{Contents, TableSettings, WantedTable};
use crate::Quota;
use crate::limiter::share::{Curve, MAX_WEIGHT};
use crate::memory::ensure_available;
use crate::policy::counts::Tally;
use crate::policy::error::{Error, ErrorKind, Setting, quoted};
use crate::policy::matching::{By, Client, Clients, Methods, Networks, Paths, Pattern, networks};
use crate::policy::verdict::Name;

pub(crate) struct ValidConfig<'a> {
    pub(crate) scope: Scope,
    pub(crate) rules: Vec<ValidRule<'a>>,
}

/// What a request is matched against, besides each rule's own settings.
pub(crate) struct Scope {
    pub(crate) client: Client,
    /// `None` if `[deny]` lists nobody.
    pub(crate) deny: Option<Clients>,
    /// `None` if `[exempt]` lists no network and no user.
    pub(crate) exempt: Option<Clients>,
    pub(crate) exempt_methods: Methods,
    pub(crate) paths: Paths,
    pub(crate) reads_path: bool,
}

pub(crate) struct ValidRule<'a> {
    pub(crate) source: &'a Rule,
    pub(crate) name: Name,
    /// Sorted, so that their order in the file does not change a key.
    pub(crate) by: Vec<By>,
    /// Likewise. Empty unless the rule is shared fairly.
    pub(crate) fair_by: Vec<By>,
    pub(crate) weights: Vec<(&'a str, u32)>,
    /// Empty for every method, as are the next two for every path and network.
    pub(crate) methods: Methods,
    pub(crate) patterns: Vec<Pattern>,
    pub(crate) networks: Networks,
    pub(crate) unit: Option<&'a str>,
    /// Sorted by name. The rule's own limit comes first, with the empty name.
    pub(crate) plans: Vec<ValidLimit<'a>>,
    pub(crate) overrides: Vec<ValidLimit<'a>>,
    pub(crate) table: TableSettings,
    /// Whether the policy's record of permits counts among its tables, as it does for the first rule to be settled.
    has_record: bool,
}

/// The limit of a plan or a user.
pub(crate) struct ValidLimit<'a> {
    pub(crate) name: &'a str,
    pub(crate) quota: Quota,
    /// What this process's table enforces: `quota`, unless that is kept in a shared store.
    pub(crate) local_quota: Quota,
}

impl ValidRule<'_> {
    /// Each table that the rule needs, once.
    pub(crate) fn tables(&self) -> Vec<WantedTable> {
        let (source, settings, mut tables) = (self.source, self.table, Vec::new());
        let mut add = |contents, settings, quota| tables.push(WantedTable { contents, settings, quota });
        for plan in self.plans.iter().take(if settings.adjustable { 1 } else { usize::MAX }) {
            add(Contents::Counts(self.table_of(plan)), settings, plan.local_quota);
            if source.count_status.is_some() && source.lockout.is_some() {
                add(Contents::Failures(self.table_of(plan)), settings, plan.local_quota);
            }
        }
        if let Some(duration) = source.lockout {
            add(Contents::Lockouts, settings, Quota::new(1, duration));
        }
        if !self.fair_by.is_empty() {
            let settings = TableSettings { max_keys: source.max_keys, adjustable: true, ..settings };
            add(Contents::Shares, settings, Curve::of_counts(&source.quota));
        }
        tables.extend(self.has_record.then(WantedTable::of_permits));
        tables
    }

    /// The name by which [`Contents`] know the tables of `plan`.
    pub(crate) fn table_of(&self, plan: &ValidLimit<'_>) -> Option<Box<str>> {
        (!self.table.adjustable).then(|| plan.name.into())
    }

    fn memory(&self, of_table: fn(&WantedTable) -> usize) -> usize {
        self.tables().iter().map(of_table).fold(Tally::memory(), usize::saturating_add)
    }
}

impl<'a> ValidConfig<'a> {
    pub(crate) fn new(config: &'a Config) -> Result<Self, Error> {
        let client = client(config)?;
        let deny = clients(&config.deny_networks, &config.deny_users, &Setting::top("deny"))?;
        let at = Setting::top("exempt");
        let exempt = clients(&config.exempt_networks, &config.exempt_users, &at)?;
        let paths = each(&config.exempt_paths, at.key("paths"), |p| Pattern::parse(p, config.folds_paths()))?;
        let exempt_methods = Methods::new(each(&config.exempt_methods, at.key("methods"), |m| exempt_method(m))?);
        let rules = rules(config)?;

        let reads_path = |rule: &ValidRule<'_>| {
            !rule.patterns.is_empty() || rule.by.contains(&By::Endpoint) || rule.fair_by.contains(&By::Endpoint)
        };
        let scope = Scope {
            client,
            deny,
            exempt,
            exempt_methods,
            reads_path: !paths.is_empty() || rules.iter().any(reads_path),
            paths: Paths::new(paths, rules.iter().map(|rule| &rule.patterns[..]), config.ignore_path_case),
        };
        Ok(Self { scope, rules })
    }
}

impl Config {
    /// Whether paths are in lower case in exemptions and in keys too.
    fn folds_paths(&self) -> bool {
        self.ignore_path_case == Some(true)
    }

    /// The client settings that the policy will have.
    ///
    /// # Errors
    ///
    /// If they have a mistake.
    pub fn client(&self) -> Result<Client, Error> {
        client(self)
    }

    /// The bytes that the policy's tables and counters will take at the start, found without taking them.
    ///
    /// A sliding log counts with its whole budget.
    ///
    /// # Errors
    ///
    /// If there is a mistake, or the machine has less memory available than that.
    pub fn memory(&self) -> Result<usize, Error> {
        let rules = ValidConfig::new(self)?.rules;
        ensure_room(rules.iter().map(|rule| (rule, rule.memory(WantedTable::memory))))
    }

    /// The [`memory`](Self::memory) once every table has grown as far as it can by itself, whether or not the
    /// machine has it. A table stops growing before it would take half of what is left.
    pub fn most_memory(&self) -> Result<usize, Error> {
        let most = |rule: &ValidRule<'_>| rule.memory(|table| table.builder().most_memory().unwrap_or(0));
        Ok(ValidConfig::new(self)?.rules.iter().map(most).fold(0, usize::saturating_add))
    }

    /// Each rule with its share of the [`memory`](Self::memory), whether or not the machine has it.
    pub fn memory_by_rule(&self) -> Result<Vec<(&Rule, usize)>, Error> {
        let shares = ValidConfig::new(self)?.rules.into_iter().map(|rule| rule.memory(WantedTable::memory));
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
    let prefix = |key, bits: Option<u64>, default: u8, most: u64| match bits {
        None => Ok(default),
        Some(bits) if (1..=most).contains(&bits) => Ok(bits as u8),
        Some(bits) => Err(at.key(key).error(format!("{key} is from 1 to {most} bits, not {bits}"))),
    };
    Ok(Client {
        trusted_proxies: network_set(&config.trusted_proxies, at.key("trusted_proxies"))?,
        ipv4_mask: u32::MAX << (32 - prefix("ipv4_prefix", config.ipv4_prefix, default.ipv4_prefix(), 32)?),
        ipv6_prefix: prefix("ipv6_prefix", config.ipv6_prefix, default.ipv6_prefix, 128)?,
        address_header: header("address_header", &config.address_header)?.unwrap_or(default.address_header),
        user_header: header("user_header", &config.user_header)?,
        plan_header: header("plan_header", &config.plan_header)?,
        path_header: header("path_header", &config.path_header)?.unwrap_or(default.path_header),
        method_header: header("method_header", &config.method_header)?.unwrap_or(default.method_header),
    })
}

fn clients(networks: &[String], users: &[String], at: &Setting) -> Result<Option<Clients>, Error> {
    let networks = network_set(networks, at.key("networks"))?;
    let users = each(users, at.key("users"), |user| filled(user, "a user"))?;
    let clients = Clients { networks, users: users.into_iter().map(|user| user.as_bytes().into()).collect() };
    Ok((!clients.is_empty()).then_some(clients))
}

fn network_set(list: &[String], at: Setting) -> Result<Networks, Error> {
    Ok(Networks::new(&each(list, at, |network| networks::parse(network))?))
}

fn rules(config: &Config) -> Result<Vec<ValidRule<'_>>, Error> {
    if config.rules.is_empty() {
        return Err(Error::new("the policy has no rule; add a [[rule]] with name, by and limit"));
    }
    let mut names = HashSet::new();
    let check = |(index, source)| {
        let at = Setting::top("rule").index(index);
        let rule = rule(source, config.folds_paths(), &at)?;
        let name = source.name.trim();
        match names.insert(name) {
            true => Ok(rule),
            false => Err(at
                .key("name")
                .error(format!("duplicate name: an earlier rule is also called {name:?}; give each its own"))),
        }
    };
    let mut rules: Vec<_> = config.rules.iter().enumerate().map(check).collect::<Result<_, _>>()?;
    if let Some(first) = rules.iter_mut().find(|rule| rule.source.needs_settling()) {
        first.has_record = true;
    }
    Ok(rules)
}

fn rule<'a>(source: &'a Rule, ignore_path_case: bool, at: &Setting) -> Result<ValidRule<'a>, Error> {
    let name = Name::new(source.name.trim()).map_err(|why| at.key("name").error(why))?;
    let by = key_parts(&source.by, at.key("by"))?;
    let fair_by = source.fair_by.as_ref().map_or(Ok(Vec::new()), |fair_by| sharers(fair_by, &by, at.key("fair_by")))?;
    let weights = weights(&source.weights, at.key("weights"))?;
    let methods = Methods::new(each(scope(&source.methods, "methods", at)?, at.key("methods"), |m| method(m))?);
    let patterns = each(scope(&source.paths, "paths", at)?, at.key("paths"), |p| Pattern::parse(p, ignore_path_case))?;
    let networks = network_set(scope(&source.networks, "networks", at)?, at.key("networks"))?;
    let unit = source.unit.as_deref().map(|unit| filled(unit, "a unit")).transpose();
    let unit = unit.map_err(|why| at.key("unit").error(why))?;
    statuses(&source.count_status, "count_status", at)?;
    statuses(&source.reset_status, "reset_status", at)?;
    if let Some((key, why)) = source.contradiction() {
        return Err(at.key(key).error(why));
    }

    let table = TableSettings {
        // The `max_keys` of a fair rule with one bucket is for its clients.
        max_keys: source.max_keys.filter(|_| fair_by.is_empty() || !by.is_empty()).or(by.is_empty().then_some(1)),
        when_full: source.when_full,
        log_budget: source.log_budget,
        adjustable: source.is_adjustable(),
    };
    let (plans, overrides) = limits(source, table, at)?;
    let rule = ValidRule {
        source,
        name,
        by,
        fair_by,
        weights,
        methods,
        patterns,
        networks,
        unit,
        plans,
        overrides,
        table,
        has_record: false,
    };
    for table in rule.tables() {
        table.builder().memory().map_err(|why| match table.contents {
            Contents::Lockouts => at.key("lockout").error(format!("a lockout cannot last this long: {why}")),
            _ => at.key("max_keys").error(why),
        })?;
    }
    Ok(rule)
}

fn key_parts(parts: &[By], at: Setting) -> Result<Vec<By>, Error> {
    let mut parts = each(parts, at, |part| match part {
        By::Header(name) => header_name(name).map(By::Header),
        other => Ok(other.clone()),
    })?;
    parts.sort();
    parts.dedup();
    Ok(parts)
}

fn sharers(fair_by: &[By], by: &[By], at: Setting) -> Result<Vec<By>, Error> {
    match key_parts(fair_by, at.clone())? {
        parts if parts.is_empty() => Err(at.error("fair_by is empty; say who shares the limit, as in [\"user\"]")),
        parts if parts.iter().all(|part| by.contains(part)) => Err(at.error(
            "fair_by names nothing that is not in by, so each bucket has one client; to share one limit, write by = []",
        )),
        parts => Ok(parts),
    }
}

fn weights(list: &[(String, u32)], at: Setting) -> Result<Vec<(&str, u32)>, Error> {
    let mut names = HashSet::new();
    let checked = list.iter().map(|(plan, weight)| {
        let checked = filled(plan, "a plan's name").and_then(|plan| match weight {
            _ if !names.insert(plan) => Err(format!("the plan {} is given twice", quoted(plan))),
            1..=MAX_WEIGHT => Ok((plan, *weight)),
            _ => Err(format!("weights are from 1 to {MAX_WEIGHT}, not {weight}")),
        });
        checked.map_err(|why| at.key(plan).error(why))
    });
    checked.collect()
}

fn statuses(list: &Option<Vec<u16>>, key: &str, rule: &Setting) -> Result<(), Error> {
    let check = |status: &u16| match status {
        100..=599 => Ok(()),
        _ => Err(format!("{status} is no HTTP status; write one from 100 to 599")),
    };
    match list.as_deref() {
        Some([]) => Err(rule.key(key).error(format!("{key} is empty; list statuses, as in [401], or leave it out"))),
        list => each(list.unwrap_or_default(), rule.key(key), check).map(drop),
    }
}

type Limits<'a> = Vec<ValidLimit<'a>>;

/// A rule's plans, with its own limit first, and its overrides.
fn limits<'a>(rule: &'a Rule, table: TableSettings, at: &Setting) -> Result<(Limits<'a>, Limits<'a>), Error> {
    let smallest = TableSettings { max_keys: Some(1), ..table };
    let with_table = |name, quota: Quota, here: Setting| {
        // A quota that even the smallest table refuses is at fault itself.
        smallest.builder(quota).memory().map_err(|why| here.error(why))?;
        Ok(ValidLimit { name, quota, local_quota: quota })
    };
    let own = with_table("", rule.quota, at.key(if rule.is_concurrent() { "concurrent" } else { "limit" }))?;

    let list = |key, what, list: &'a [(String, Quota)]| {
        let mut names = HashSet::new();
        let limit = |(name, quota): &'a (String, Quota)| {
            let here = at.key(key).key(name);
            let name = filled(name, &format!("a {what}'s name")).map_err(|why| here.clone().error(why))?;
            if !names.insert(name) {
                return Err(here.error(format!("the {what} {} is given twice", quoted(name))));
            }
            if !table.adjustable {
                return with_table(name, *quota, here);
            }
            let quota = TableSettings::adapt(quota, &rule.quota);
            smallest.builder(rule.quota).accepts(&quota).map_err(|why| here.error(why))?;
            Ok(ValidLimit { name, quota, local_quota: quota })
        };
        list.iter().map(limit).collect::<Result<Vec<_>, _>>()
    };
    let mut plans = list("plans", "plan", &rule.plans)?;
    plans.push(own);
    plans.sort_by_key(|plan| plan.name);
    Ok((plans, list("overrides", "user", &rule.overrides)?))
}

/// Adds up what the rules need, and refuses tables that fit one by one but not together.
pub(crate) fn ensure_room<'a>(needs: impl Iterator<Item = (&'a ValidRule<'a>, usize)> + Clone) -> Result<usize, Error> {
    let total = needs.clone().map(|(_, bytes)| bytes).fold(0, usize::saturating_add);
    match (ensure_available(total), needs.max_by_key(|(_, bytes)| *bytes)) {
        (Err(why), Some((rule, bytes))) => Err(ErrorKind::Memory.error(format!(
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

fn exempt_method(text: &str) -> Result<String, String> {
    method(text).map_err(|_| format!("{} is no method; list them one by one, as in [\"OPTIONS\"]", quoted(text)))
}
