//! A script: a policy and what is done to it.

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
    pub fair_by: &'static [Name],
    /// Whether `status` is 503.
    pub sheds: bool,
    /// Lines that the model does not read: `weights`, and those for full tables and outages.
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
    /// With whether it waits for its turn.
    Acquire(Request, bool),
    Pause(Request, u64),
    /// Of a user, an address or a network.
    Ban(Name, u64),
    Unban(Name),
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

impl Limit {
    /// The period, or for a month its longest.
    pub fn span(&self) -> u64 {
        if self.kind == Kind::Month { 31 * DAY } else { self.period }
    }

    /// The time that a unit takes to come back.
    pub fn slowness(&self) -> u64 {
        self.span() / if matches!(self.kind, Kind::TokenBucket | Kind::LeakyBucket) { self.count.max(1) } else { 1 }
    }
}

impl Rule {
    pub fn is_adjustable(&self) -> bool {
        self.adjustable || !self.overrides.is_empty()
    }

    /// A calendar month is a fixed window.
    pub fn algorithm(&self) -> Kind {
        if self.limit.kind == Kind::Month { Kind::FixedWindow } else { self.limit.kind }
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
