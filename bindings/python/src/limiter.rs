//! One limit for each key. A local check keeps the GIL, since it is quicker than releasing it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use weirgate::redis::{SharedLimiter, SharedReceipt};
use weirgate::{Algorithm, Claim, Quota, StableHasher, WhenFull};

use crate::answer::Answer;
use crate::arguments::{self, HOLD, count, patience, seconds};
use crate::call::{self, Failure, Nothing, Reply, failing};
use crate::clock::ManualClock;
use crate::process::PerProcess;
use crate::redis::Redis;
use crate::{error, log};

type Value<'a, 'py> = &'a Bound<'py, PyAny>;
type Local = weirgate::Limiter<[u8], StableHasher>;

#[pyclass(frozen, subclass, module = "weirgate._native")]
#[derive(Clone)]
pub struct Limiter {
    store: Store,
    /// The quota that it was made with, for what never changes: the algorithm, and how long a place is held.
    first_quota: Quota,
    /// Whether a verb returns a `Call` where it would wait.
    deferred: bool,
}

#[derive(Clone)]
enum Store {
    Local(Local),
    Shared(Arc<Shared>),
}

struct Shared {
    redis: Arc<Redis>,
    name: String,
    quota: Quota,
    adjustable: bool,
    lease: bool,
    max_keys: Option<usize>,
    limiter: PerProcess<SharedLimiter>,
}

impl Shared {
    fn limiter(&self, py: Python<'_>) -> PyResult<Arc<SharedLimiter>> {
        let connection = self.redis.connection(py)?;
        self.limiter.get(py, || {
            let mut builder = SharedLimiter::builder(&connection.store, &self.name, self.quota).lease(self.lease);
            if self.adjustable {
                builder = builder.adjustable();
            }
            if let Some(max_keys) = self.max_keys {
                builder = builder.max_keys(max_keys);
            }
            builder.build().map_err(error::of_limiter)
        })
    }
}

/// Evaluates `$here` with a local limiter, or waits for `$there` with one on Redis. Either is under the key's `$limit`.
macro_rules! verb {
    ($this:ident, $key:ident, $limit:ident, |$limiter:ident| $here:expr, $there:expr) => {{
        let (py, $key) = ($key.py(), arguments::key($key)?);
        let $key: &[u8] = &$key;
        let reply = match (&$this.store, $limit) {
            (Store::Local($limiter), None) => $here.into_py_any(py),
            (Store::Local(local), Some(limit)) => {
                let $limiter =
                    $this.quota(limit)?.and_then(|quota| local.with_quota(quota)).map_err(error::bad_limit)?;
                $here.into_py_any(py)
            }
            (Store::Shared(shared), limit) => {
                $this.in_redis(py, shared, $key, limit, async move |$limiter, $key| $there)
            }
        };
        // A table that is full says so from inside a check.
        log::flush(py).and(reply)
    }};
}

impl Limiter {
    /// `limit` under this limiter's algorithm.
    fn quota(&self, limit: Value<'_, '_>) -> PyResult<Result<Quota, weirgate::Error>> {
        let own = &self.first_quota;
        let quota = arguments::limit(limit, own.period())?;
        // A rate and a number of places stay what they are, so that the limiter reports the mismatch.
        Ok(quota.map(|quota| {
            if counts_places(&quota) || counts_places(own) { quota } else { quota.with_algorithm(own.algorithm()) }
        }))
    }

    #[inline(never)]
    fn in_redis<T: call::Value, F: Future<Output = Result<T, Failure>> + Send>(
        &self,
        py: Python<'_>,
        shared: &Shared,
        key: &[u8],
        limit: Option<Value<'_, '_>>,
        verb: impl FnOnce(SharedLimiter, Vec<u8>) -> F + Send + 'static,
    ) -> Reply {
        let (connection, limiter, key) = (shared.redis.connection(py)?, shared.limiter(py)?, key.to_vec());
        let limiter = match limit {
            None => SharedLimiter::clone(&limiter),
            Some(limit) => self.quota(limit)?.and_then(|quota| limiter.with_quota(quota)).map_err(error::bad_limit)?,
        };
        call::run(py, self.deferred, async move {
            connection.ready().await;
            verb(limiter, key).await
        })
    }

    /// The limiter, for a method that Redis does not have.
    fn local(&self, advice: &str) -> PyResult<&Local> {
        match &self.store {
            Store::Local(limiter) => Ok(limiter),
            Store::Shared(_) => Err(error::bad_request(format_args!("a limiter on Redis {advice}"))),
        }
    }

    fn reservation(
        &self,
        key: Value<'_, '_>,
        cost: u64,
        max_wait: Duration,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<weirgate::Reservation> {
        let (limiter, key) = (self.local("cannot `reserve` a turn; use `wait`")?, arguments::key(key)?);
        let claim: Claim<'_> = match limit {
            None => limiter.claim(&key, cost),
            Some(limit) => self
                .quota(limit)?
                .and_then(|quota| limiter.with_quota(quota))
                .map_err(error::bad_limit)?
                .claim(&key, cost),
        };
        weirgate::reserve_all(&mut [claim], max_wait).map_err(|refusal| error::denied(refusal.into()))
    }
}

fn counts_places(quota: &Quota) -> bool {
    quota.algorithm() == Algorithm::Concurrent
}

#[pymethods]
impl Limiter {
    #[new]
    #[pyo3(signature = (
        limit=None, *, path=None, redis=None, name=None, algorithm=None, concurrent=None, hold=None, lockout=None,
        adjustable=false, lease=false, max_keys=None, when_full=None, clock=None, **settings
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        limit: Option<&str>,
        path: Option<PathBuf>,
        redis: Option<&str>,
        name: Option<String>,
        algorithm: Option<&str>,
        concurrent: Option<Value<'_, '_>>,
        hold: Option<f64>,
        lockout: Option<f64>,
        adjustable: bool,
        lease: bool,
        max_keys: Option<Value<'_, '_>>,
        when_full: Option<&str>,
        clock: Option<&ManualClock>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        type Keyed = weirgate::Limiter<[u8]>;
        let quota = match (limit, algorithm, concurrent, hold, lockout) {
            (Some(limit), _, None, None, None) => {
                let quota: Quota = limit.parse().map_err(error::of_limiter)?;
                let algorithm = algorithm.map(str::parse).transpose().map_err(error::of_limiter)?;
                algorithm.map_or(quota, |algorithm| quota.with_algorithm(algorithm))
            }
            (None, None, Some(places), _, None) => {
                Quota::concurrent(count(places)?, hold.map_or(Ok(HOLD), |hold| seconds("hold", hold))?)
            }
            (None, None, None, None, Some(lockout)) => Quota::new(1, seconds("lockout", lockout)?),
            _ => {
                return Err(error::bad_setting(
                    "give one of `limit` (with any `algorithm`), `concurrent` (with any `hold`) and `lockout`",
                ));
            }
        };
        let max_keys = max_keys.map(count).transpose()?.map(|keys| usize::try_from(keys).unwrap_or(usize::MAX));
        let when_full = match when_full {
            None => None,
            Some("evict") => Some(WhenFull::Evict),
            Some("deny") => Some(WhenFull::Deny),
            Some(other) => {
                return Err(error::bad_setting(format!(r#"`when_full` is "evict" or "deny", not {other:?}"#)));
            }
        };
        let clock = clock.map(|clock| &clock.0);

        if let Some(redis) = Redis::new(py, redis, settings, clock)? {
            let (None, Some(name)) = (path, name) else {
                return Err(error::bad_setting(
                    "with `redis`, give a `name` in place of `path`: the limiters of one name share their limit",
                ));
            };
            let adjustable = adjustable || lockout.is_some();
            let shared = Shared { redis, name, quota, adjustable, lease, max_keys, limiter: PerProcess::new() };
            shared.limiter(py)?;
            return Ok(Self { store: Store::Shared(Arc::new(shared)), first_quota: quota, deferred: false });
        }

        let mut builder = if lockout.is_some() { Keyed::lockout(quota.period()) } else { Keyed::builder(quota) };
        if let Some(max_keys) = max_keys {
            builder = builder.max_keys(max_keys);
        }
        if let Some(when_full) = when_full {
            builder = builder.when_full(when_full);
        }
        if let Some(clock) = clock {
            builder = builder.clock(clock.clone());
        }
        if adjustable {
            builder = builder.adjustable();
        }
        let limiter = py.detach(|| match &path {
            Some(path) => builder.open(path),
            None => builder.hasher(StableHasher::default()).build(),
        });
        let limiter = limiter.map_err(error::of_limiter)?;
        limiter.state_warning().inspect(|warning| tracing::warn!("{warning}"));
        log::flush(py)?;
        Ok(Self { first_quota: limiter.quota(), store: Store::Local(limiter), deferred: false })
    }

    fn _deferred(&self) -> Self {
        Self { deferred: true, ..self.clone() }
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn check(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> Reply {
        verb!(self, key, limit, |it| Answer(it.check_n(key, cost)), Ok(Answer(it.check_n(key, cost).await.result())))
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn peek(&self, key: Value<'_, '_>, #[pyo3(from_py_with = count)] cost: u64, limit: Option<Value<'_, '_>>) -> Reply {
        verb!(self, key, limit, |it| Answer(it.peek(key, cost)), Ok(Answer(it.peek(key, cost).await.result())))
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn charge(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> Reply {
        verb!(
            self,
            key,
            limit,
            |it| Answer(Ok(it.charge(key, cost).map_err(error::denied)?)),
            Ok(Answer(Ok(it.charge(key, cost).await.map_err(failing(error::of_limiter))?)))
        )
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn refund(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> Reply {
        verb!(
            self,
            key,
            limit,
            |it| {
                it.refund(key, cost);
                Nothing
            },
            confirmed(it.refund(key, cost).await)
        )
    }

    fn reset(&self, key: Value<'_, '_>) -> Reply {
        let (py, key) = (key.py(), arguments::key(key)?);
        match &self.store {
            Store::Local(limiter) => {
                limiter.reset(&key);
                Ok(py.None())
            }
            Store::Shared(shared) => {
                self.in_redis(py, shared, &key, None, async |it, key| confirmed(it.reset(key).await))
            }
        }
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn check_with_receipt(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> Reply {
        verb!(
            self,
            key,
            limit,
            |it| match it.check_with_receipt(key, cost) {
                Ok((allowed, receipt)) => (Answer(Ok(allowed)), Some(<(u64, u64)>::from(receipt.to_words()))),
                Err(denied) => (Answer(Err(denied)), None),
            },
            {
                let (answer, receipt) = it.check_with_receipt(key, cost).await;
                Ok((Answer(answer.result()), answer.is_allowed().then_some(Receipt(receipt))))
            }
        )
    }

    #[pyo3(signature = (key, receipt, used, *, limit=None))]
    fn settle(
        &self,
        key: Value<'_, '_>,
        receipt: Value<'_, '_>,
        #[pyo3(from_py_with = count)] used: u64,
        limit: Option<Value<'_, '_>>,
    ) -> Reply {
        let shared = receipt.cast::<Receipt>().ok().map(|receipt| receipt.get().0);
        let local = || receipt.extract().map(weirgate::Receipt::from_words);
        verb!(self, key, limit, |it| Answer(Ok(it.settle(key, local()?, used).map_err(error::denied)?)), {
            let receipt =
                shared.ok_or("this is no receipt of a limiter on Redis").map_err(failing(error::bad_request))?;
            confirmed(it.settle(&key, receipt, used).await)?;
            Ok(Answer(it.peek(key, 0).await.result()))
        })
    }

    #[pyo3(signature = (key, cost=1, *, max_wait=None, limit=None))]
    fn reserve(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        max_wait: Option<f64>,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<Reservation> {
        let turn = self.reservation(key, cost, patience(max_wait)?, limit)?;
        Ok(Reservation { delay: turn.delay().as_secs_f64(), turn: Some(turn) })
    }

    fn _wait(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        max_wait: Option<f64>,
        limit: Option<Value<'_, '_>>,
    ) -> Reply {
        let (py, max_wait) = (key.py(), patience(max_wait)?);
        if counts_places(&self.first_quota) {
            return Err(error::bad_request(
                "a place that `wait` took could not be given back; wait for one with `Policy.acquire` and a \
                 `concurrent` rule, or take one with `check_with_receipt`",
            ));
        }
        if let Store::Shared(shared) = &self.store {
            return self._deferred().in_redis(py, shared, &arguments::key(key)?, limit, async move |it, key| {
                it.wait(key, cost, max_wait).await.result().map(|_| Nothing).map_err(failing(error::denied))
            });
        }
        let turn = self.reservation(key, cost, max_wait, limit)?;
        if turn.delay().is_zero() {
            return Ok(py.None());
        }
        let turn = turn.wait_async();
        call::run(py, true, async {
            turn.await;
            Ok(Nothing)
        })
    }

    #[getter]
    fn limit(&self) -> String {
        match &self.store {
            Store::Local(limiter) => limiter.quota().to_string(),
            Store::Shared(shared) => shared.quota.to_string(),
        }
    }

    #[pyo3(name = "set_limit")]
    fn change_limit(&self, py: Python<'_>, limit: Value<'_, '_>) -> PyResult<()> {
        let limiter = self.local("has no `set_limit`: make a new one of the same name, and keys keep their usage")?;
        self.quota(limit)?.and_then(|quota| py.detach(|| limiter.set_quota(quota))).map_err(error::of_limiter)
    }

    fn verify_file(&self) -> PyResult<()> {
        let Store::Local(limiter) = &self.store else { return Ok(()) };
        limiter.verify_file().map_err(error::of_limiter)
    }

    fn state_warnings(&self) -> Vec<String> {
        let Store::Local(limiter) = &self.store else { return Vec::new() };
        limiter.state_warning().into_iter().chain(limiter.verify_file().err().map(|error| error.to_string())).collect()
    }

    fn stats(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, u64>> {
        Ok(match &self.store {
            Store::Local(limiter) => {
                let stats = limiter.stats();
                BTreeMap::from([
                    ("max_keys", limiter.max_keys() as u64),
                    ("keys_in_debt", py.detach(|| limiter.keys_in_debt()) as u64),
                    ("evictions", stats.evictions),
                    ("table_full", stats.table_full),
                    ("log_merges", stats.log_merges),
                ])
            }
            Store::Shared(shared) => {
                let stats = shared.redis.connection(py)?.store.stats();
                BTreeMap::from([
                    ("redis_up", stats.up.into()),
                    ("redis_checks", stats.redis_checks),
                    ("outage_answers", stats.outage_answers),
                    ("overload_answers", stats.overload_answers),
                    ("failed_updates", stats.failed_updates),
                ])
            }
        })
    }

    fn __repr__(&self) -> String {
        format!("<weirgate.Limiter {}>", self.limit())
    }
}

fn confirmed(result: Result<(), weirgate::Error>) -> Result<Nothing, Failure> {
    result.map(|()| Nothing).map_err(failing(error::of_limiter))
}

/// What a limiter on Redis has charged.
#[pyclass(frozen, module = "weirgate._native")]
pub struct Receipt(SharedReceipt);

#[pyclass(module = "weirgate")]
pub struct Reservation {
    #[pyo3(get)]
    delay: f64,
    turn: Option<weirgate::Reservation>,
}

#[pymethods]
impl Reservation {
    fn cancel(&mut self) {
        if let Some(turn) = self.turn.take() {
            turn.cancel();
        }
    }
}
