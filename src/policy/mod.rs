//! Named rules, checked together: by address, user, endpoint or header.
//!
//! A [`Config`] describes the rules, in code or in TOML. A [`Policy`] holds their
//! state and gives a [`Verdict`] on each [`Request`].
//!
//! ```
//! use weirgate::policy::{Policy, Request};
//!
//! let policy: Policy = r#"
//!     [[rule]]
//!     name = "login"
//!     by = ["ip"]
//!     paths = ["/login"]
//!     limit = "1/min"
//! "#.parse()?;
//!
//! let client = Request::new().ip([203, 0, 113, 7]);
//! assert!(policy.check(&client.path("/login")).is_allowed());
//!
//! let again = policy.check(&client.path("/a/../login?x=1"));
//! assert!(!again.is_allowed());
//! assert_eq!(again.rule(), Some("login"));
//! # Ok::<(), weirgate::policy::Error>(())
//! ```

mod config;
mod counts;
mod error;
mod matching;
mod request;
mod runtime;
mod verdict;

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};

use arc_swap::{ArcSwap, Guard};

pub use self::config::Config;
pub use self::counts::Counts;
pub use self::error::Error;
pub use self::matching::Client;
pub use self::request::{Headers, Request};
pub use self::runtime::reload::{Change, Reload};
pub use self::runtime::stats::{RuleStats, Stats};
pub use self::verdict::Verdict;
pub use self::{config::Rule, matching::By};

use self::runtime::reload::{self, Tables};
#[cfg(any(feature = "tower", feature = "redis"))]
pub(crate) use self::runtime::select::Match;
pub(crate) use self::runtime::select::Rules;
#[cfg(feature = "redis")]
pub(crate) use self::{matching::Key, runtime::shared::settle};
use crate::{Clock, Quota};

/// Rules in force, with their buckets and counters.
///
/// Clones are cheap, and share both the state and every [`reload`](Self::reload).
#[derive(Clone)]
pub struct Policy {
    shared: Arc<Shared>,
}

struct Shared {
    rules: ArcSwap<Rules>,
    tables: Tables,
    /// Puts reloads in order. Checks never take it.
    reloading: Mutex<()>,
}

impl Policy {
    /// Puts `config` in force, taking all of its [memory](Config::memory) now.
    ///
    /// # Errors
    ///
    /// If `config` has a mistake or needs more memory than the machine has available.
    pub fn new(config: Config) -> Result<Self, Error> {
        Self::with_clock(config, Clock::default())
    }

    /// Like [`new`](Self::new), on a clock of your choice, such as a
    /// [`ManualClock`](crate::ManualClock).
    pub fn with_clock(config: Config, clock: impl Into<Clock>) -> Result<Self, Error> {
        Self::with_tables(config, Tables { clock: clock.into(), local_quota: None })
    }

    /// A policy whose tables hold `local_quota` of each limit, but for rules that are `local`.
    #[cfg(feature = "redis")]
    pub(crate) fn with_local_quota(config: Config, clock: Clock, quota: reload::LocalQuota) -> Result<Self, Error> {
        Self::with_tables(config, Tables { clock, local_quota: Some(quota) })
    }

    fn with_tables(config: Config, tables: Tables) -> Result<Self, Error> {
        let (rules, _) = reload::build(&config, &tables, None)?;
        let shared = Shared { rules: ArcSwap::from_pointee(rules), tables, reloading: Mutex::new(()) };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// Reads a policy file and puts it in force.
    pub fn load(file: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(Config::load(file)?)
    }

    /// A policy of one rule, named `default`, that gives each address `quota`.
    pub fn from_quota(quota: Quota) -> Result<Self, Error> {
        Self::new(quota.into())
    }

    /// Charges every rule that applies to `request`, or none of them.
    ///
    /// It allocates nothing while the path has at most 256 bytes or needs no cleaning,
    /// and at most 16 rules and patterns match. A thread's first check registers the thread.
    #[inline]
    pub fn check(&self, request: &Request<'_>) -> Verdict {
        self.shared.rules.load().check(request)
    }

    /// The rules and client settings in force now, unaffected by later reloads.
    #[inline]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.shared.rules.load())
    }

    /// Replaces the rules without stalling checks, and reports what each rule kept.
    ///
    /// A rule keeps its buckets if its name, `by` and algorithm stay and its new limit
    /// fits. It keeps its counters as long as its name stays.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old rules then stay in force, untouched.
    pub fn reload(&self, config: Config) -> Result<Reload, Error> {
        let Shared { rules, tables, reloading } = &*self.shared;
        let _turn = reloading.lock().unwrap_or_else(PoisonError::into_inner);
        let (next, report) = reload::build(&config, tables, Some(&rules.load_full()))?;
        rules.store(Arc::new(next));
        Ok(report)
    }

    /// Each rule's counters and the state of its tables.
    ///
    /// Counting the keys in debt reads every table: call this for a report, not for each request.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.shared.rules.load_full())
    }

    /// Counts a denial that was left uncounted until its fate was known.
    #[cfg_attr(not(any(feature = "tower", feature = "redis")), allow(dead_code))]
    pub(crate) fn count_denial(&self, verdict: &Verdict, degraded: bool) {
        self.shared.rules.load().count_denial(verdict, degraded);
    }
}

/// Parses the text of a policy file and puts it in force.
impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::new(text.parse()?)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Policy").field(self.snapshot().rules()).finish()
    }
}

/// One version of a [`Policy`], so that a request is identified and decided by the same settings.
///
/// Take one for each request: while it lives, so do the tables of rules that a reload has dropped.
#[derive(Debug)]
pub struct Snapshot(Guard<Arc<Rules>>);

impl Snapshot {
    /// How clients are identified.
    #[inline]
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// Whether any rule or exemption looks at the client's address.
    #[inline]
    pub fn needs_address(&self) -> bool {
        self.0.needs_address
    }

    /// [`Policy::check`], by this version's rules.
    #[inline]
    pub fn check(&self, request: &Request<'_>) -> Verdict {
        self.0.check(request)
    }

    /// What the rule that decided `verdict` keeps its buckets by; nothing if no rule did.
    pub fn by(&self, verdict: &Verdict) -> &[By] {
        self.0.decider(verdict).map_or(&[], |rule| &rule.by)
    }

    pub(crate) fn rules(&self) -> &Arc<Rules> {
        &self.0
    }
}

#[cfg(all(test, feature = "redis"))]
mod tests {
    use super::*;

    #[test]
    fn local_moves_a_rule_only_beside_a_shared_store() {
        let config = |local| format!("rule = [{{ name = 'r', by = [], limit = '5/h', local = {local} }}]").parse();
        let change = |policy: Policy| policy.reload(config(true).unwrap()).unwrap().rules.remove(0).1;
        let shared = Policy::with_local_quota(config(false).unwrap(), Clock::default(), Box::new(|quota| Ok(*quota)));
        assert_eq!(change(shared.unwrap()), Change::Fresh("its `local` changed".into()));
        assert_eq!(change(Policy::new(config(false).unwrap()).unwrap()), Change::Kept);
    }
}
