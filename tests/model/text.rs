//! A script as text: policy files for the library, and steps that a person can replay.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::script::*;

/// As a value in a policy file.
impl Display for Limit {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { count, capacity, .. } = self;
        let seconds = self.period / SECOND;
        match self.kind {
            Kind::Concurrent => write!(f, "{count}"),
            Kind::Month => write!(f, "'{count}/month'"),
            Kind::TokenBucket if capacity != count => write!(f, "'{count}/{seconds}s burst {capacity}'"),
            Kind::LeakyBucket => write!(f, "'{count}/{seconds}s queue {}'", capacity - 1),
            _ => write!(f, "'{count}/{seconds}s'"),
        }
    }
}

/// As an inline table.
impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let table = |limits: &[(Name, Limit)]| {
            limits.iter().map(|(name, limit)| format!("{name} = {limit}")).collect::<Vec<_>>().join(", ")
        };
        let Limit { kind, period, .. } = self.limit;
        let keys = [
            (true, format!("name = {:?}, by = {:?}", self.name, self.by)),
            (kind == Kind::Concurrent, format!("concurrent = {}, hold = '{}s'", self.limit, period / SECOND)),
            (kind != Kind::Concurrent, format!("limit = {}", self.limit)),
            (kind == Kind::FixedWindow, "algorithm = 'fixed-window'".into()),
            (kind == Kind::SlidingWindow, "algorithm = 'sliding-window'".into()),
            (kind == Kind::SlidingLog, "algorithm = 'sliding-log'".into()),
            (!self.plans.is_empty(), format!("plans = {{ {} }}", table(&self.plans))),
            (!self.overrides.is_empty(), format!("overrides = {{ {} }}", table(&self.overrides))),
            (self.adjustable, "adjustable = true".into()),
            (!self.methods.is_empty(), format!("methods = {:?}", self.methods)),
            (!self.paths.is_empty(), format!("paths = {:?}", self.paths)),
            (self.has_networks, format!("networks = {:?}", NETWORK.1)),
            (self.cost != 1, format!("cost = {}", self.cost)),
            (self.unit.is_some(), format!("unit = {:?}", self.unit.unwrap_or_default())),
            (!self.count_status.is_empty(), format!("count_status = {:?}", self.count_status)),
            (!self.reset_status.is_empty(), format!("reset_status = {:?}", self.reset_status)),
            (self.lockout.is_some(), format!("lockout = '{}s'", self.lockout.unwrap_or(0) / SECOND)),
            (self.shadow, "shadow = true".into()),
            (self.local, "local = true".into()),
            (self.lease, "lease = true".into()),
            (!self.fair_by.is_empty(), format!("fair_by = {:?}", self.fair_by)),
            (self.sheds, "status = 503".into()),
            (!self.inert.is_empty(), self.inert.join(", ")),
        ];
        write!(f, "{{ {} }}", given(keys))
    }
}

/// As a policy file.
impl Display for Policy {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(ignore) = self.ignore_path_case {
            writeln!(f, "    ignore_path_case = {ignore}")?;
        }
        if self.wide_prefixes {
            writeln!(f, "    client = {{ ipv4_prefix = 24, ipv6_prefix = 48 }}")?;
        }
        if self.has_deny {
            writeln!(f, "    deny = {{ networks = {:?}, users = {:?} }}", DENIED.1, DENIED.2)?;
        }
        if self.has_exempt {
            let clients = format!("networks = {:?}, users = {:?}", EXEMPT.1, EXEMPT.2);
            writeln!(f, "    exempt = {{ {clients}, paths = {EXEMPT_PATH:?}, methods = {EXEMPT_METHOD:?} }}")?;
        }
        let rules: Vec<_> = self.rules.iter().map(Rule::to_string).collect();
        write!(f, "    rule = [{}]", rules.join(",\n            "))
    }
}

impl Display for Request {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let text = |name: &str, text: &str| (!text.is_empty(), format!("{name} {text}"));
        let limits: Vec<_> = self.limits.iter().map(|(rule, limit)| format!("{rule} = {limit}")).collect();
        f.write_str(&given([
            text("ip", self.ip),
            text("user", self.user),
            text("plan", self.plan),
            text("method", self.method),
            text("path", &self.target()),
            text("x-key", self.header),
            text("limits", &limits.join(" ")),
            text("rules", &self.rules.join(" ")),
            (self.cost != 1, format!("cost {}", self.cost)),
            (!self.costs.is_empty(), format!("costs {:?}", self.costs)),
            (self.max_delay.is_some(), format!("max_delay {:?}", Duration::from_nanos(self.max_delay.unwrap_or(0)))),
            (!self.can_settle, "without settling".into()),
        ]))
    }
}

impl Display for Verb {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::TryCheck(request) => write!(f, "try_check {request}"),
            Self::Check(request) => write!(f, "check {request}"),
            Self::Peek(request) => write!(f, "peek {request}"),
            Self::Reset(request) => write!(f, "reset {request}"),
            Self::Refund(request) => write!(f, "refund {request}"),
            Self::Settle(Settlement { back, proof, status, used }) => {
                write!(
                    f,
                    "settle the permit {back} back from the latest, by {proof:?}: status {status:?}, used {used:?}"
                )
            }
            Self::Acquire(request, waits) => write!(f, "acquire {request}{}", if *waits { ", and wait" } else { "" }),
            Self::Pause(request, nanos) => write!(f, "pause {request} for {:?}", Duration::from_nanos(*nanos)),
            Self::Ban(target, nanos) => write!(f, "ban {target} for {:?}", Duration::from_nanos(*nanos)),
            Self::Unban(target) => write!(f, "unban {target}"),
            Self::Wait(nanos) => write!(f, "wait {:?}", Duration::from_nanos(*nanos)),
            Self::Reload(policy) => write!(f, "reload\n{policy}"),
            Self::Restart(policy) => write!(f, "restart with\n{policy}"),
        }
    }
}

/// Joins the parts that are given.
fn given(parts: impl IntoIterator<Item = (bool, String)>) -> String {
    parts.into_iter().filter_map(|(is_given, text)| is_given.then_some(text)).collect::<Vec<_>>().join(", ")
}
