//! A script: a policy and what is done to it. It prints as text that a person can replay.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

pub const SECOND: u64 = 1_000_000_000;
pub const MINUTE: u64 = 60 * SECOND;
pub const HOUR: u64 = 60 * MINUTE;
pub const DAY: u64 = 24 * HOUR;

/// The Unix time at which scripts start: 31 January 2028, at 23:00.
pub const START: u64 = 21_214 * DAY + 23 * HOUR;

/// What lists of networks and users hold. Each network is the addresses that start with its first text.
pub const DENIED: (&str, &str, &str) = ("198.51.100.", "198.51.100.0/24", "mallory");
pub const EXEMPT: (&str, &str, &str) = ("10.", "10.0.0.0/8", "cron");
pub const NETWORK: (&str, &str) = ("192.0.2.", "192.0.2.0/24");
pub const EXEMPT_PATH: &str = "/b";
pub const EXEMPT_METHOD: &str = "PUT";

pub type Name = &'static str;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    Month,
    SlidingWindow,
    SlidingLog,
    Concurrent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub kind: Kind,
    pub count: u64,
    /// In nanoseconds. For requests in flight it is the `hold`.
    pub period: u64,
    /// The burst, the queue and one, or the count.
    pub capacity: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: Name,
    pub by: &'static [Name],
    pub limit: Limit,
    pub plans: Vec<(Name, Limit)>,
    pub overrides: Vec<(Name, Limit)>,
    pub adjustable: bool,
    pub methods: &'static [Name],
    pub paths: Vec<Name>,
    pub has_networks: bool,
    pub cost: u64,
    pub unit: Option<Name>,
    pub count_status: &'static [u16],
    pub reset_status: &'static [u16],
    pub lockout: Option<u64>,
    pub shadow: bool,
    pub local: bool,
    pub lease: bool,
    /// Lines that change no answer while tables have room and Redis is up.
    pub inert: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub ignore_path_case: Option<bool>,
    /// Whether a client is an IPv4 /24 or an IPv6 /48.
    pub wide_prefixes: bool,
    pub has_deny: bool,
    pub has_exempt: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spelling {
    Plain,
    Query,
    Capitals,
    /// With needless escapes and a closing slash.
    Escaped,
    /// With an ending that some router ignores: as it is sent, and decoded.
    Ending(Name, Name),
}

/// Empty text is lacking.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub ip: Name,
    pub user: Name,
    pub plan: Name,
    pub method: Name,
    pub path: Name,
    pub spelling: Spelling,
    /// The value of `x-key`.
    pub header: Name,
    pub cost: u64,
    pub costs: Vec<(Name, u64)>,
    pub limits: Vec<(Name, Limit)>,
    pub rules: Vec<Name>,
    pub max_delay: Option<u64>,
    pub can_settle: bool,
}

/// What a settlement sends besides its status and use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Proof {
    PermitAndRequest,
    Permit,
    Request,
    /// The request, with the costs that were last settled, and `usage_only`.
    Correction,
}

#[derive(Clone, Debug)]
pub struct Settlement {
    /// Which of the checks that gave a permit, counted back from the latest.
    pub back: usize,
    pub proof: Proof,
    pub status: Option<u16>,
    pub used: Vec<(Name, u64)>,
}

#[derive(Clone, Debug)]
pub enum Verb {
    TryCheck(Request),
    Check(Request),
    Peek(Request),
    Settle(Settlement),
    Reset(Request),
    Refund(Request),
    Wait(u64),
    /// Every server reloads.
    Reload(Policy),
    /// Every server stops, and starts with this policy. In memory it is a reload.
    Restart(Policy),
}

pub struct Script {
    pub policy: Policy,
    /// Each verb, with which of two servers is asked.
    pub steps: Vec<(usize, Verb)>,
}

impl Rule {
    pub fn is_adjustable(&self) -> bool {
        self.adjustable || !self.overrides.is_empty()
    }

    /// The limit of a plan that the rule has, or its own for the empty name.
    pub fn limit_of(&self, plan: &str) -> Option<Limit> {
        if plan.is_empty() { Some(self.limit) } else { named(&self.plans, plan) }
    }

    pub fn needs_settling(&self) -> bool {
        let has_statuses = !self.count_status.is_empty() || !self.reset_status.is_empty();
        has_statuses || self.unit.is_some() || self.limit.kind == Kind::Concurrent
    }
}

impl Request {
    pub const NONE: Self = Self {
        ip: "",
        user: "",
        plan: "",
        method: "",
        path: "",
        spelling: Spelling::Plain,
        header: "",
        cost: 1,
        costs: Vec::new(),
        limits: Vec::new(),
        rules: Vec::new(),
        max_delay: None,
        can_settle: true,
    };

    /// The path as it is sent.
    pub fn target(&self) -> String {
        match self.spelling {
            _ if self.path.is_empty() => String::new(),
            Spelling::Plain => self.path.into(),
            Spelling::Query => format!("{}?to=/a", self.path),
            Spelling::Capitals => self.path.to_uppercase(),
            Spelling::Escaped => self.path.replace('a', "%61").replace('b', "%62") + "/",
            Spelling::Ending(sent, _) => format!("{}{sent}", self.path),
        }
    }
}

/// The value that `list` gives for `name`.
pub fn named<T: Copy>(list: &[(Name, T)], name: &str) -> Option<T> {
    list.iter().find(|(given, _)| *given == name).map(|(_, value)| *value)
}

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
            (true, self.inert.join(", ")),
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
