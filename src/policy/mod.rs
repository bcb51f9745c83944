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

#[cfg(feature = "tokio")]
pub(crate) mod acquire;
pub(crate) mod bans;
mod config;
mod counts;
mod decision;
mod error;
mod matching;
pub(crate) mod permit;
mod request;
pub(crate) mod runtime;
mod snapshot;
mod verdict;

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use arc_swap::ArcSwap;

#[cfg(feature = "tokio")]
pub use self::acquire::AcquireError;
pub use self::bans::{Ban, BanTarget};
pub use self::config::{Config, OnOutage, Rule};
pub use self::counts::Counts;
pub use self::decision::{Decision, RuleAnswer};
pub use self::error::{Error, ErrorKind};
pub use self::matching::{By, Client};
pub use self::permit::{Permit, Settlement};
pub use self::request::{Headers, Request};
pub use self::runtime::change::{Change, Reload};
pub use self::runtime::stats::{RuleStats, Stats};
pub use self::snapshot::Snapshot;
pub use self::verdict::Verdict;
pub use crate::quota::parse_duration;

use self::runtime::fork::ProcessLock;
use self::runtime::reload;
use self::runtime::rules::Rules;
use self::runtime::table::{LocalQuota, OnSlower, TableFactory};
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
    /// Puts reloads in order. Checks never take it.
    reloading: ProcessLock,
    #[cfg(feature = "tokio")]
    marks: acquire::LocalMarks,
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
        Self::with_factory(config, TableFactory::in_memory(clock.into(), None))
    }

    fn with_factory(config: Config, factory: TableFactory) -> Result<Self, Error> {
        #[cfg_attr(not(feature = "file"), allow(unused_mut))]
        let (mut rules, _) = reload::build(&config, &Arc::new(factory), None)?;
        rules.tend_retired();
        #[cfg(feature = "file")]
        rules.compare_with_stored(&rules.sweep_directory());
        Ok(Self {
            shared: Arc::new(Shared {
                rules: ArcSwap::from_pointee(rules),
                reloading: ProcessLock::default(),
                #[cfg(feature = "tokio")]
                marks: Default::default(),
            }),
        })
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
    /// and at most 16 rules, lockouts and patterns match. A thread's first check registers the thread.
    ///
    /// A request that names an unknown rule or unit, or gives a limit that does not fit, is denied
    /// with [`Reason::Invalid`](crate::Reason::Invalid). Use [`try_check`](Self::try_check) to learn why.
    #[inline]
    pub fn check(&self, request: &Request<'_>) -> Verdict {
        self.shared.rules.load().verdict(request)
    }

    /// As [`check`](Self::check), with every rule's answer.
    ///
    /// It allocates nothing while at most 8 rules apply, of which at most 4 have to be settled.
    ///
    /// # Errors
    ///
    /// If the request names an unknown rule or unit, or gives a limit that its rule cannot take.
    /// Nothing is charged then.
    pub fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.snapshot().try_check(request)
    }

    /// What a check would answer, with every rule's standing before the request's cost. It charges
    /// and counts nothing, and starts no lockout.
    ///
    /// # Errors
    ///
    /// As for [`try_check`](Self::try_check).
    pub fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.snapshot().peek(request)
    }

    /// Ends an admitted request: corrects its costs, applies its status and gives its place back.
    ///
    /// The check's [permit](Verdict::permit) is enough, beside an empty request, and a repeat with it changes
    /// nothing. Without one, pass the request that was checked, at most once.
    ///
    /// A request that is never settled stays charged. A refund is dropped if its window has ended, or its key
    /// has been reset. Use beyond the estimate is always charged, even into debt.
    ///
    /// # Errors
    ///
    /// As for [`try_check`](Self::try_check), or if a `concurrent` rule applies and the permit is
    /// missing; nothing is changed then. Also if a rule's table has no room for the key, in which
    /// case the other rules are settled.
    pub fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        self.snapshot().settle(request, settlement)
    }

    /// Clears the key's usage and lockout under the [rules](Request::rules) that the request names,
    /// whatever their paths, methods and networks. The request needs only their keys and the plan.
    ///
    /// # Errors
    ///
    /// If the request names no rule or an unknown one, or lacks a part of a key. Nothing is cleared then.
    pub fn reset(&self, request: &Request<'_>) -> Result<(), Error> {
        self.snapshot().reset(request)
    }

    /// Gives the request's plain cost back under every rule that applies and needs no settling.
    ///
    /// # Errors
    ///
    /// As for [`try_check`](Self::try_check).
    pub fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        self.snapshot().refund(request)
    }

    /// The rules and client settings in force now, unaffected by later reloads.
    #[inline]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.shared.rules.load())
    }

    /// Replaces the rules without stalling checks, and reports what each rule kept.
    ///
    /// A rule keeps its usage if its name, `by` and algorithm stay, and its counters as long as its name stays.
    /// The usage of a rule that is removed or starts fresh is kept until it has refilled, so going back finds it.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old rules then stay in force, untouched.
    pub fn reload(&self, config: Config) -> Result<Reload, Error> {
        let Shared { rules, reloading, .. } = &*self.shared;
        let _lock = reloading.lock();
        let old = rules.load_full();
        let (next, report) = reload::build(&config, &old.factory, Some(&old))?;
        let next = Arc::new(next);
        rules.store(Arc::clone(&next));
        drop(old);
        next.tend_retired();
        #[cfg(feature = "file")]
        next.sweep_directory();
        for (rule, change) in &report.rules {
            match (change, &next.factory.on_slower, next.named(rule)) {
                (Change::Removed | Change::Fresh(_), ..) => tracing::warn!("rule {rule:?} {change}"),
                (Change::KeptUntilExpiry | Change::Restored, Some(on_slower), Some(rule)) if rule.is_shared => {
                    on_slower(rule)
                }
                _ => {}
            }
        }
        Ok(report)
    }

    /// Each rule's counters and the state of its tables.
    ///
    /// Counting the keys in debt reads every table: call this for a report, not for each request.
    pub fn stats(&self) -> Stats {
        let rules = self.shared.rules.load_full();
        rules.tend_retired();
        Stats::of(&rules)
    }
}

#[cfg(feature = "file")]
impl Policy {
    /// Puts `config` in force on the tables in `directory`, which it creates if it is missing. All processes
    /// that open that directory share the limits, their usage and their permits, and these outlive them.
    ///
    /// Give each policy a directory of its own. The [guide](crate::guide::processes) says more.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new), for a rule with a sliding log, and with the kind [`ErrorKind::Io`] if the
    /// directory or a file in it cannot be used. Nothing that is stored is changed then.
    pub fn open(config: Config, directory: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_on(config, directory.as_ref(), None)
    }

    /// Like [`open`](Self::open), for a test. Every policy on the directory must have this clock.
    pub fn open_with_clock(
        config: Config,
        directory: impl AsRef<Path>,
        clock: crate::ManualClock,
    ) -> Result<Self, Error> {
        Self::open_on(config, directory.as_ref(), Some(clock.into()))
    }

    fn open_on(config: Config, directory: &Path, clock: Option<Clock>) -> Result<Self, Error> {
        config::ValidConfig::new(&config)?;
        let directory = runtime::directory::Directory::open(directory, clock);
        Self::with_factory(
            config,
            TableFactory::in_directory(directory.map_err(|why| reload::error_of(&why, why.to_string()))?),
        )
    }

    /// A sentence for each rule that started fresh at [`open`](Self::open) or whose files keep another `max_keys`, for
    /// each file that [forgot its usage](crate::Limiter::state_warning) when this version of the policy opened it, and
    /// for each file that [has been removed](Stats::lost_files). It looks at every file: call it after `open` and
    /// [`reload`](Self::reload) and from a health check, not for each request.
    pub fn state_warnings(&self) -> Vec<String> {
        let rules = self.shared.rules.load_full();
        let cleared = rules.all_tables().filter_map(|table| table.limiter.state_warning());
        rules.warnings.iter().cloned().chain(cleared).chain(rules.lost_files().map(|error| error.to_string())).collect()
    }
}

#[allow(dead_code, reason = "for the layer and for a shared store, which a build may lack")]
impl Policy {
    /// A policy beside a shared store. Its tables hold `local_quota` of each limit, but for rules that are `local`.
    pub(crate) fn with_local_quota(
        config: Config,
        clock: Clock,
        local_quota: LocalQuota,
        on_slower: OnSlower,
        bans: Arc<bans::Bans>,
    ) -> Result<Self, Error> {
        Self::with_factory(
            config,
            TableFactory { on_slower: Some(on_slower), bans, ..TableFactory::in_memory(clock, Some(local_quota)) },
        )
    }

    /// Counts a denial that was left uncounted until its fate was known.
    pub(crate) fn count_denial(&self, verdict: &Verdict, degraded: bool) {
        if let Some(rule) = self.shared.rules.load().decider(verdict) {
            rule.tally.add(if degraded { counts::Outcome::Degraded } else { counts::Outcome::Denied });
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_moves_a_rule_only_beside_a_shared_store() {
        let config = |local| format!("rule = [{{ name = 'r', by = [], limit = '5/h', local = {local} }}]").parse();
        let change = |policy: Policy| policy.reload(config(true).unwrap()).unwrap().rules.remove(0).1;
        let shared = Policy::with_local_quota(
            config(false).unwrap(),
            Clock::default(),
            Box::new(|quota| Ok(*quota)),
            Box::new(|_| ()),
            bans::Bans::in_memory(Clock::default()),
        );
        assert_eq!(change(shared.unwrap()), Change::Fresh("its `local` changed".into()));
        assert_eq!(change(Policy::new(config(false).unwrap()).unwrap()), Change::Kept);
    }
}
