//! The handle on Redis, and its settings.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::bans::{Follower, Journal};
use super::cache::keys::Cache;
use super::cache::table::LocalCache;
use super::decision::check::{Decider, FAILED_UPDATES, OUTAGE_ANSWERS, OVERLOAD_ANSWERS, REDIS_CHECKS};
use super::script::key;
use super::script::quota::ScriptQuota;
use super::script::runner::Runner;
use super::script::wire::SCRIPT;
use super::transport::connect::Connector;
use super::transport::router::Router;
use super::transport::url::Target;
use crate::counter::Counters;
use crate::policy::OnOutage;
use crate::{Algorithm, Clock, Error, ManualClock, Quota};

const LONGEST_DEADLINE: Duration = Duration::from_secs(60);
/// Two gibibytes of entries.
const MOST_CACHED_KEYS: usize = 1 << 24;

/// Connections to Redis or Valkey, for any number of limiters and policies. Clones share them.
///
/// It connects in the background, and again after every failure, on the tokio runtime in which it
/// was built.
#[derive(Clone)]
pub struct Store {
    pub(super) decider: Arc<Decider>,
    follower: Arc<OnceLock<Follower>>,
    /// The part of each limit that this server enforces in an outage.
    share: f64,
}

impl Store {
    /// A store with the default settings. See [`StoreBuilder::build`].
    pub fn new(url: &str) -> Result<Self, Error> {
        Self::builder(url).build()
    }

    /// Starts on the settings of the store at `url`.
    ///
    /// | Layout | URL |
    /// |---|---|
    /// | one server | `redis://user:password@host:6379/0` |
    /// | Cluster | `redis+cluster://host,host` |
    /// | sharded, behind one endpoint | `redis+sharded://host` |
    /// | Sentinel | `redis+sentinel://host,host/master/0?sentinel_password=secret` |
    /// | any, over TLS | `rediss` for `redis`, and optionally `?ca=FILE&cert=FILE&key=FILE&tls_name=NAME` |
    pub fn builder(url: &str) -> StoreBuilder {
        StoreBuilder {
            url: url.to_owned(),
            prefix: "weirgate".to_owned(),
            deadline: Duration::from_millis(50),
            on_outage: OnOutage::default(),
            share: 1.0,
            cached_keys: 32_768,
            max_pending: 16_384,
            clock: None,
        }
    }

    /// Waits until every shard answers, so that the first checks need not race the connection.
    ///
    /// # Errors
    ///
    /// With the cause, if that takes longer than `timeout`. The store goes on trying, and can be used.
    pub async fn connected(&self, timeout: Duration) -> Result<(), Error> {
        let router = &self.runner().router;
        let up = async {
            while !router.is_up() {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::time::timeout(timeout, up).await.map_err(|_| self.runner().unavailable())
    }

    /// Waits until this server holds no leased tokens, which takes half a second and one call at
    /// most once its checks have ended. A process that exits sooner leaves those tokens charged.
    pub async fn drain(&self) {
        self.runner().errands.closed().await;
    }

    /// The store's state and counts.
    pub fn stats(&self) -> StoreStats {
        StoreStats {
            up: self.runner().router.is_up(),
            redis_checks: self.decider.counters.sum(REDIS_CHECKS),
            outage_answers: self.decider.counters.sum(OUTAGE_ANSWERS),
            overload_answers: self.decider.counters.sum(OVERLOAD_ANSWERS),
            failed_updates: self.decider.counters.sum(FAILED_UPDATES),
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let connector = &self.runner().router.connector;
        f.debug_struct("Store")
            .field("hosts", &connector.target.seeds)
            .field("deadline", &connector.deadline)
            .field("on_outage", &self.decider.on_outage)
            .finish_non_exhaustive()
    }
}

impl Store {
    pub(super) fn runner(&self) -> &Arc<Runner> {
        &self.decider.runner
    }

    /// The first call starts to follow it.
    pub(super) fn journal(&self) -> &Journal {
        &self.follower.get_or_init(|| Follower::start(self.runner())).journal
    }

    pub(super) fn with_whole_share(&self) -> Self {
        Self { share: 1.0, ..self.clone() }
    }

    /// What this server enforces of `quota` in an outage. Refuses a quota that Redis cannot hold.
    pub(super) fn outage_quota(&self, quota: &Quota) -> Result<Quota, Error> {
        ScriptQuota::validate(quota)?;
        if quota.count() == 0 || self.share == 1.0 {
            return Ok(*quota);
        }
        // The nudge keeps 0.29 of 100 from coming out as 28.
        let part = |whole: u64| ((whole as f64 * self.share + 1e-6) as u64).max(1);
        let count = part(quota.count());
        let share = Quota::new(count, quota.period()).with_algorithm(quota.algorithm());
        Ok(match quota.algorithm() {
            Algorithm::TokenBucket => share.burst(part(quota.capacity())),
            Algorithm::LeakyBucket => share.queue(part(quota.capacity()) - 1),
            Algorithm::Concurrent => Quota::concurrent(count, quota.period()),
            _ if quota.is_monthly() => Quota::per_month(count),
            _ => share,
        })
    }
}

/// What [`Store::stats`] reports. The counts are of requests, however many rules each one met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStats {
    /// Whether checks can be decided in Redis: every slot has a shard, and every shard answers.
    pub up: bool,
    /// Checks that Redis answered. Those that a lease or a cached denial settled are not among them.
    pub redis_checks: u64,
    /// Checks that the outage setting answered, in whole or in part.
    pub outage_answers: u64,
    /// Those of `outage_answers` that Redis was not asked about, because too many checks were waiting
    /// on this server. See [`StoreBuilder::max_pending`].
    pub overload_answers: u64,
    /// Settlements, charges, refunds and resets that Redis did not confirm, and that may be lost.
    pub failed_updates: u64,
}

/// The settings of a [`Store`].
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder {
    url: String,
    prefix: String,
    deadline: Duration,
    on_outage: OnOutage,
    share: f64,
    cached_keys: usize,
    max_pending: usize,
    clock: Option<ManualClock>,
}

impl StoreBuilder {
    /// What every key begins with: up to 64 bytes, without braces or spaces. The default is `weirgate`.
    pub fn prefix(mut self, prefix: &str) -> Self {
        prefix.clone_into(&mut self.prefix);
        self
    }

    /// How long a call waits for its reply before the outage setting answers: from 1 ms to a minute.
    /// The default is 50 ms.
    ///
    /// It runs from when the call is sent. Calls that are held up behind a late reply wait for two
    /// deadlines at most, after which Redis counts as down.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// What to answer while Redis does not. The default is [`OnOutage::Local`].
    pub fn on_outage(mut self, on_outage: OnOutage) -> Self {
        self.on_outage = on_outage;
        self
    }

    /// The part of each limit that this server enforces under [`OnOutage::Local`]: 0.1 for one of
    /// ten. The count and the capacity are rounded down, but to no less than 1. The default is 1.
    pub fn outage_share(mut self, share: f64) -> Self {
        self.share = share;
        self
    }

    /// How many denials and leases this server remembers, at 128 bytes each, rounded up to a power
    /// of two. The default is 32,768.
    pub fn cached_keys(mut self, keys: usize) -> Self {
        self.cached_keys = keys;
        self
    }

    /// How many checks may wait for their turn to be sent to one Redis server. The default is 16,384.
    ///
    /// Further checks get the outage setting's answer at once. So does one that has waited for a
    /// second, or for two deadlines if that is longer. [`StoreStats::overload_answers`] counts both.
    /// Settlements, refunds and resets wait for as long as it takes, up to twice this many.
    pub fn max_pending(mut self, checks: usize) -> Self {
        self.max_pending = checks;
        self
    }

    /// For tests: takes the time from `clock` instead of from Redis. Keys then expire an hour late.
    pub fn clock(mut self, clock: ManualClock) -> Self {
        self.clock = Some(clock);
        self
    }

    /// Starts to connect and returns at once, whether or not Redis is up.
    ///
    /// For a `rediss` URL it makes ring the process's rustls provider, unless one is installed.
    ///
    /// # Errors
    ///
    /// If the URL or a setting is wrong, or if it is called outside a tokio runtime.
    pub fn build(self) -> Result<Store, Error> {
        let (target, stem) = (Target::parse(&self.url)?, key::stem(&self.prefix)?);
        if !(Duration::from_millis(1)..=LONGEST_DEADLINE).contains(&self.deadline) {
            return Err(Error::new(format!(
                "the Redis deadline must be from 1 ms to a minute, not {:?}",
                self.deadline
            )));
        }
        if !(self.share > 0.0 && self.share <= 1.0) {
            return Err(Error::new(format!("the outage share must be above 0 and at most 1, not {}", self.share)));
        }
        if self.cached_keys > MOST_CACHED_KEYS {
            return Err(Error::new(format!("cached_keys can be at most {MOST_CACHED_KEYS}")));
        }
        if self.max_pending == 0 {
            return Err(Error::new("max_pending must be at least 1, or no check would reach Redis"));
        }
        let runtime = Handle::try_current().map_err(|_| {
            Error::new("a Redis store must be built inside a tokio runtime, which runs its connections")
        })?;
        let router = Router::start(Connector::new(target, stem, self.deadline, self.max_pending, &SCRIPT)?, runtime);
        let clock = self.clock.map_or_else(Clock::default, Clock::from);
        let cache = Cache { table: LocalCache::new(self.cached_keys), clock: clock.clone(), seed: Default::default() };
        let decider = Decider {
            runner: Arc::new(Runner { router, clock, errands: watch::Sender::new(()) }),
            cache: Arc::new(cache),
            earmarks: Default::default(),
            on_outage: self.on_outage,
            counters: Counters::new(),
        };
        Ok(Store { decider: Arc::new(decider), follower: Arc::default(), share: self.share })
    }
}

/// Leaves out the URL, which may hold a password.
impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
