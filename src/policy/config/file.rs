//! Reads the TOML of a policy file into a [`Config`], and finds the line of each mistake.
//!
//! This knows the keys and their types. What the values mean is checked by the
//! [`ValidConfig`], for files and code alike.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::description::Config;
use super::rule::Rule;
use super::validate::ValidConfig;
use crate::policy::error::{Accessor, Error, ErrorKind, Setting, quoted, suggest};
use crate::policy::matching::By;
use crate::quota::parse_duration;
use crate::{Algorithm, Quota, WhenFull};

/// The largest policy file, in bytes: room for some 30,000 rules.
pub(crate) const LARGEST: usize = 4 << 20;

/// A kind of table: its heading and its keys.
type Section = (&'static str, &'static [&'static str]);

const TOP: Section = ("the top of the file", &["client", "deny", "exempt", "rule", "ignore_path_case"]);
const CLIENT: Section = (
    "[client]",
    &[
        "trusted_proxies",
        "ipv4_prefix",
        "ipv6_prefix",
        "address_header",
        "user_header",
        "plan_header",
        "path_header",
        "method_header",
    ],
);
const DENY: Section = ("[deny]", &["networks", "users"]);
const EXEMPT: Section = ("[exempt]", &["networks", "users", "paths", "methods"]);
#[rustfmt::skip]
const RULE: Section = ("[[rule]]", &[
    "name", "by", "limit", "algorithm", "concurrent", "hold", "plans", "overrides", "adjustable",
    "fair_by", "weights", "status",
    "methods", "paths", "networks", "cost", "unit", "count_status", "reset_status", "lockout",
    "max_keys", "when_full", "log_budget_mib", "shadow", "local", "lease", "on_outage",
]);

const DEFAULT_HOLD: Duration = Duration::from_secs(600);

impl Config {
    /// Reads a policy file of at most 4 MiB.
    ///
    /// # Errors
    ///
    /// If it cannot be read or has a mistake. The error names the file and the line.
    pub fn load(file: impl AsRef<Path>) -> Result<Self, Error> {
        let path = file.as_ref();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LARGEST as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| ErrorKind::Io.error(format!("cannot read the policy: {cause}")))
            .and_then(|_| read(&bytes))
            .map_err(|error| error.in_file(path))
    }
}

/// Parses the text of a policy file.
impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        read(text.as_bytes())
    }
}

fn read(bytes: &[u8]) -> Result<Config, Error> {
    if bytes.len() > LARGEST {
        return Err(Error::new(format!("a policy file is at most {} MiB", LARGEST >> 20)));
    }
    let text = str::from_utf8(bytes).map_err(|cause| {
        let at = cause.valid_up_to();
        Error::new("this is not UTF-8 text; save the file as UTF-8").at(bytes, at..at + 1)
    })?;
    let table = DeTable::parse(text).map_err(|cause| {
        let error = |why| Error::new(format!("this is not valid TOML: {why}"));
        match cause.span() {
            Some(span) => error(lookalike(text, span.start).unwrap_or(cause.message())).at(bytes, span),
            None => error(cause.message()),
        }
    })?;
    let document = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
    let config = config(Value { text, key: "the policy", value: &document })?;
    match ValidConfig::new(&config) {
        Ok(_) => Ok(config),
        Err(error) => Err(match locate(&document, error.setting()) {
            Some(span) => error.at(bytes, span),
            None => error,
        }),
    }
}

/// Text that is copied from a page or a word processor looks right and is not, so the parser's own
/// message about the line around `at` would mislead.
fn lookalike(text: &str, at: usize) -> Option<&'static str> {
    let start = text.get(..at)?.rfind('\n').map_or(0, |newline| newline + 1);
    text[start..].chars().take_while(|c| !matches!(c, '\n' | '#')).find_map(|c| match c {
        '“' | '”' | '„' | '‘' | '’' => Some("the line has curly quotes; type straight ones (\")"),
        '`' if text[start..].starts_with("```") => Some("the line is a Markdown fence; remove it"),
        _ if c == '\u{200b}' || (c.is_whitespace() && !c.is_ascii()) => {
            Some("the line has a no-break or other special space; type an ordinary one")
        }
        _ => None,
    })
}

/// Where `setting` stands or, if the file leaves it out, the table that would hold it.
fn locate(document: &Spanned<DeValue<'_>>, setting: &Setting) -> Option<Range<usize>> {
    let values = setting.0.iter().scan(document, |value, step| {
        *value = match step {
            Accessor::Key(key) => value.get_ref().get(key.as_str())?,
            Accessor::Index(index) => value.get_ref().get(*index)?,
        };
        Some(value.span())
    });
    values.last()
}

fn config(document: Value<'_>) -> Result<Config, Error> {
    let top = document.section(TOP)?;
    let mut config = Config::new();
    config.ignore_path_case = top.read("ignore_path_case", Value::boolean)?;
    if let Some(client) = top.read("client", |value| value.section(CLIENT))? {
        config.trusted_proxies = client.list("trusted_proxies")?;
        config.ipv4_prefix = client.read("ipv4_prefix", Value::number)?;
        config.ipv6_prefix = client.read("ipv6_prefix", Value::number)?;
        config.address_header = client.read("address_header", Value::string)?;
        config.user_header = client.read("user_header", Value::string)?;
        config.plan_header = client.read("plan_header", Value::string)?;
        config.path_header = client.read("path_header", Value::string)?;
        config.method_header = client.read("method_header", Value::string)?;
    }
    if let Some(deny) = top.read("deny", |value| value.section(DENY))? {
        config.deny_networks = deny.list("networks")?;
        config.deny_users = deny.list("users")?;
    }
    if let Some(exempt) = top.read("exempt", |value| value.section(EXEMPT))? {
        config.exempt_networks = exempt.list("networks")?;
        config.exempt_users = exempt.list("users")?;
        config.exempt_paths = exempt.list("paths")?;
        config.exempt_methods = exempt.list("methods")?;
    }
    if let Some(rules) = top.get("rule") {
        if !rules.value.get_ref().is_array() {
            return Err(rules.error("start each rule with [[rule]], in double brackets"));
        }
        config.rules = rules.items().map(rule).collect::<Result<_, _>>()?;
    }
    Ok(config)
}

fn rule(table: Value<'_>) -> Result<Rule, Error> {
    let table = table.section(RULE)?;
    let required = |key, example| {
        let missing = || format!("this rule has no {key}; add a line such as {key} = {example}");
        table.get(key).ok_or_else(|| table.error(missing()))
    };
    let name = required("name", "\"per-ip\"")?.string()?;
    let by = required("by", "[\"ip\"], or by = [] for one shared bucket")?.key_parts()?;
    let algorithm = table.read("algorithm", |value| value.parse(str::parse::<Algorithm>))?;
    let quota = match concurrent(table)? {
        Some(quota) => quota,
        None => required("limit", "\"100/min\"")?.quota(algorithm)?,
    };

    let mut rule = Rule::new(name, by, quota);
    rule.capital_m = ["limit", "lockout", "hold"].into_iter().find_map(|key| table.get(key)?.with_capital_m());
    // A limit with a queue makes the rule a leaky bucket without `algorithm` saying so.
    let algorithm = algorithm.or(Some(quota.algorithm()).filter(|a| *a != Algorithm::TokenBucket));
    for (key, limits) in [("plans", &mut rule.plans), ("overrides", &mut rule.overrides)] {
        for (name, limit) in table.read(key, Value::entries)?.unwrap_or_default() {
            if limit.value.get_ref().is_table() {
                return Err(
                    limit.error(format!("a name with a dot needs quotes in {key}, as in \"jo.doe\" = \"100/min\""))
                );
            }
            let quota = match quota.algorithm() {
                Algorithm::Concurrent => Quota::concurrent(limit.number()?, quota.period()),
                _ => limit.quota(algorithm)?,
            };
            limits.push((name.into(), quota));
            rule.capital_m = rule.capital_m.or_else(|| limit.with_capital_m());
        }
    }
    rule.adjustable = table.read("adjustable", Value::boolean)?;
    rule.fair_by = table.read("fair_by", Value::key_parts)?;
    for (plan, weight) in table.read("weights", Value::entries)?.unwrap_or_default() {
        rule.weights.push((plan.into(), weight.number()?));
    }
    rule.status = table.read("status", Value::number)?.unwrap_or(rule.status);
    rule.networks = table.read("networks", Value::strings)?;
    rule.unit = table.read("unit", Value::string)?;
    rule.count_status = table.read("count_status", Value::numbers)?;
    rule.reset_status = table.read("reset_status", Value::numbers)?;
    rule.lockout = table.read("lockout", Value::duration)?;
    rule.log_budget = table.read("log_budget_mib", Value::number::<usize>)?.map(|mib| mib.saturating_mul(1 << 20));
    rule.on_outage = table.read("on_outage", |value| value.parse(str::parse))?;
    rule.methods = table.read("methods", Value::strings)?;
    rule.paths = table.read("paths", Value::strings)?;
    rule.cost = table.read("cost", Value::number)?.unwrap_or(rule.cost);
    rule.max_keys = table.read("max_keys", Value::number)?;
    rule.when_full = table.read("when_full", |value| value.parse(when_full))?;
    rule.shadow = table.flag("shadow")?;
    rule.local = table.flag("local")?;
    rule.lease = table.flag("lease")?;
    Ok(rule)
}

/// The quota of a rule that limits requests in flight, if this is one.
fn concurrent(rule: Value<'_>) -> Result<Option<Quota>, Error> {
    let Some(places) = rule.get("concurrent") else {
        let why = "hold is only for a rule with concurrent; to deny a key for a time, use lockout";
        return rule.get("hold").map_or(Ok(None), |hold| Err(hold.error(why)));
    };
    if let Some(other) = rule.get("limit").or(rule.get("algorithm")) {
        let why = format!("a rule with concurrent takes no {}; to limit the rate too, add a second rule", other.key);
        return Err(other.error(why));
    }
    Ok(Some(Quota::concurrent(places.number()?, rule.read("hold", Value::duration)?.unwrap_or(DEFAULT_HOLD))))
}

/// What to do about a `key` that `section` does not have. Some keys are in several sections, with
/// opposite effects, so the advice must say what each one does.
fn advice(key: &str, (heading, keys): Section) -> String {
    let advice = match key {
        "users" if heading == RULE.0 => {
            "to block users, list them in [deny]; to give one another limit, write overrides = { NAME = \"1/min\" }"
        }
        "paths" | "methods" if heading == DENY.0 => "to block these, put them in a [[rule]] with limit = \"0/s\"",
        "users" => "list users in [deny] to block them, or in [exempt] to free them of every limit",
        "networks" => {
            "list networks in [deny] to block them, in a [[rule]] to apply it only to them, \
             or in [exempt] to free them of every limit"
        }
        "paths" | "methods" => {
            "list these in a [[rule]] to apply it only to them, or in [exempt] to free them of every limit"
        }
        "ignore_path_case" => "it belongs at the top of the file, before the first heading",
        _ => match [RULE, CLIENT, TOP].into_iter().find(|(_, keys)| keys.contains(&key)) {
            Some((home, _)) => return format!("it belongs in {home}"),
            None => return suggest(key, keys),
        },
    };
    advice.into()
}

fn when_full(text: &str) -> Result<WhenFull, String> {
    match text.to_ascii_lowercase().as_str() {
        "evict" => Ok(WhenFull::Evict),
        "deny" => Ok(WhenFull::Deny),
        _ => Err(format!("when_full cannot be {}; {}", quoted(text), suggest(text, &["evict", "deny"]))),
    }
}

/// A value of the file, with what an error about it needs.
#[derive(Clone, Copy)]
struct Value<'a> {
    text: &'a str,
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Value<'a> {
    fn error(self, message: impl Display) -> Error {
        Error::new(message).at(self.text.as_bytes(), self.value.span())
    }

    fn expected(self, kind: &str) -> Error {
        let found = self.value.get_ref().type_str();
        self.error(format!("{} takes {kind}, not this {found}", self.key))
    }

    fn table(self) -> Result<&'a DeTable<'a>, Error> {
        let table = self.value.get_ref().as_table();
        table.ok_or_else(|| self.expected("a table of keys and values"))
    }

    /// Checks that this is a table with no key but those of `section`.
    fn section(self, (heading, keys): Section) -> Result<Self, Error> {
        let unknown = (self.table()?.keys())
            .filter(|key| !keys.contains(&key.get_ref().as_ref()))
            .min_by_key(|key| key.span().start);
        let Some(unknown) = unknown else {
            return Ok(self);
        };
        let key: &str = unknown.get_ref();
        let message = format!("unknown key {} in {heading}; {}", quoted(key), advice(key, (heading, keys)));
        Err(Error::new(message).at(self.text.as_bytes(), unknown.span()))
    }

    fn get(self, key: &'a str) -> Option<Self> {
        let value = self.value.get_ref().get(key)?;
        Some(Self { key, value, ..self })
    }

    fn read<T>(self, key: &'a str, read: impl FnOnce(Self) -> Result<T, Error>) -> Result<Option<T>, Error> {
        self.get(key).map(read).transpose()
    }

    fn list(self, key: &'a str) -> Result<Vec<String>, Error> {
        Ok(self.read(key, Self::strings)?.unwrap_or_default())
    }

    fn flag(self, key: &'a str) -> Result<bool, Error> {
        Ok(self.read(key, Self::boolean)?.unwrap_or(false))
    }

    fn boolean(self) -> Result<bool, Error> {
        self.value.get_ref().as_bool().ok_or_else(|| self.expected("true or false, without quotes"))
    }

    /// A table's keys and values, in the order of the file.
    fn entries(self) -> Result<Vec<(&'a str, Self)>, Error> {
        let mut entries: Vec<_> =
            (self.table()?.iter()).map(|(key, value)| (key.get_ref().as_ref(), Self { value, ..self })).collect();
        entries.sort_by_key(|(_, entry)| entry.value.span().start);
        Ok(entries)
    }

    /// The items of a list. A single value is a list of one.
    fn items(self) -> impl Iterator<Item = Self> {
        let items = match self.value.get_ref() {
            DeValue::Array(items) => &items[..],
            _ => std::slice::from_ref(self.value),
        };
        items.iter().map(move |value| Self { value, ..self })
    }

    fn string(self) -> Result<String, Error> {
        let text = self.value.get_ref().as_str();
        text.map(String::from).ok_or_else(|| self.expected("text in quotes"))
    }

    fn strings(self) -> Result<Vec<String>, Error> {
        self.items().map(Self::string).collect()
    }

    fn key_parts(self) -> Result<Vec<By>, Error> {
        self.items().map(|part| part.parse(By::parse)).collect()
    }

    fn parse<T, E: Display>(self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T, Error> {
        parse(self.string()?.trim()).map_err(|cause| self.error(cause))
    }

    fn number<T: TryFrom<u64>>(self) -> Result<T, Error> {
        let number = self.value.get_ref().as_integer();
        let number = number.ok_or_else(|| self.expected("a whole number without quotes"))?;
        let number = u64::from_str_radix(number.as_str(), number.radix()).ok();
        (number.and_then(|number| number.try_into().ok()))
            .ok_or_else(|| self.error(format!("{} is negative or too large", self.key)))
    }

    fn numbers<T: TryFrom<u64>>(self) -> Result<Vec<T>, Error> {
        self.items().map(Self::number).collect()
    }

    fn duration(self) -> Result<Duration, Error> {
        if !self.value.get_ref().is_str() {
            return Err(self.expected("a time in quotes, such as \"10min\""));
        }
        match self.parse(parse_duration)? {
            Duration::ZERO => Err(self.error(format!("{} must be longer than zero", self.key))),
            duration => Ok(duration),
        }
    }

    /// The text of a limit or a time that has the unit `M`.
    fn with_capital_m(self) -> Option<String> {
        let text = self.value.get_ref().as_str()?;
        text.split(|c: char| !c.is_alphabetic()).any(|word| word == "M").then(|| text.trim().into())
    }

    fn quota(self, algorithm: Option<Algorithm>) -> Result<Quota, Error> {
        if !self.value.get_ref().is_str() {
            return Err(self.expected("a count and a period in quotes, such as \"100/min\""));
        }
        let quota: Quota = self.parse(str::parse)?;
        Ok(algorithm.map_or(quota, |algorithm| quota.with_algorithm(algorithm)))
    }
}
