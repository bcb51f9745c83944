//! One limit for each key. A check keeps the GIL, since it is quicker than releasing it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use weirgate::{Algorithm, Claim, Quota, Receipt, StableHasher, WhenFull, WithQuota};

use crate::answer::Answer;
use crate::arguments::{self, HOLD, count, seconds};
use crate::{error, log};

type Value<'a, 'py> = &'a Bound<'py, PyAny>;

#[pyclass(frozen, subclass, module = "weirgate._native")]
pub struct Limiter(weirgate::Limiter<[u8], StableHasher>);

/// Calls a method that a limiter has with and without a limit for the key.
macro_rules! under {
    ($this:ident, $limit:ident, $method:ident($key:ident $(, $argument:expr)*)) => {
        match $limit {
            None => $this.0.$method(&arguments::key($key)? $(, $argument)*),
            Some(limit) => $this.with_limit(limit)?.$method(&arguments::key($key)? $(, $argument)*),
        }
    };
}

impl Limiter {
    /// `limit` under this limiter's algorithm.
    fn quota(&self, limit: Value<'_, '_>) -> PyResult<Result<Quota, weirgate::Error>> {
        let own = self.0.quota();
        let quota = arguments::limit(limit, own.period())?;
        let counts_places = |quota: &Quota| quota.algorithm() == Algorithm::Concurrent;
        // A rate and a number of places stay what they are, so that the limiter reports the mismatch.
        Ok(quota.map(|quota| {
            if counts_places(&quota) || counts_places(&own) { quota } else { quota.with_algorithm(own.algorithm()) }
        }))
    }

    fn with_limit(&self, limit: Value<'_, '_>) -> PyResult<WithQuota<'_, [u8], StableHasher>> {
        self.quota(limit)?.and_then(|quota| self.0.with_quota(quota)).map_err(error::bad_limit)
    }
}

#[pymethods]
impl Limiter {
    #[new]
    #[pyo3(signature = (
        limit=None, *, path=None, algorithm=None, concurrent=None, hold=None, lockout=None,
        adjustable=false, max_keys=100_000, when_full=None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        limit: Option<&str>,
        path: Option<PathBuf>,
        algorithm: Option<&str>,
        concurrent: Option<Value<'_, '_>>,
        hold: Option<f64>,
        lockout: Option<f64>,
        adjustable: bool,
        #[pyo3(from_py_with = count)] max_keys: u64,
        when_full: Option<&str>,
    ) -> PyResult<Self> {
        type Keyed = weirgate::Limiter<[u8]>;
        let mut builder = match (limit, algorithm, concurrent, hold, lockout) {
            (Some(limit), _, None, None, None) => {
                let quota: Quota = limit.parse().map_err(error::of_limiter)?;
                let algorithm = algorithm.map(str::parse).transpose().map_err(error::of_limiter)?;
                Keyed::builder(algorithm.map_or(quota, |algorithm| quota.with_algorithm(algorithm)))
            }
            (None, None, Some(places), _, None) => {
                let hold = hold.map_or(Ok(HOLD), |hold| seconds("hold", hold))?;
                Keyed::builder(Quota::concurrent(count(places)?, hold))
            }
            (None, None, None, None, Some(lockout)) => Keyed::lockout(seconds("lockout", lockout)?),
            _ => {
                return Err(error::bad_setting(
                    "give one of `limit` (with any `algorithm`), `concurrent` (with any `hold`) and `lockout`",
                ));
            }
        };
        let max_keys = usize::try_from(max_keys).unwrap_or(usize::MAX);
        builder = builder.max_keys(max_keys);
        if adjustable {
            builder = builder.adjustable();
        }
        builder = match when_full {
            None => builder,
            Some("evict") => builder.when_full(WhenFull::Evict),
            Some("deny") => builder.when_full(WhenFull::Deny),
            Some(other) => {
                return Err(error::bad_setting(format!(r#"`when_full` is "evict" or "deny", not {other:?}"#)));
            }
        };

        let limiter = py.detach(|| match &path {
            Some(path) => builder.open(path),
            None => builder.hasher(StableHasher::default()).build(),
        });
        let limiter = limiter.map_err(error::of_limiter)?;
        if let Some(path) = path.filter(|_| limiter.max_keys() != max_keys) {
            let kept = limiter.max_keys();
            tracing::warn!(
                "{path:?} keeps max_keys = {kept}, which it was created with; use a new path for {max_keys}"
            );
        }
        log::flush(py)?;
        Ok(Self(limiter))
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn check(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<Answer> {
        Ok(Answer(under!(self, limit, check_n(key, cost))))
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn peek(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<Answer> {
        Ok(Answer(under!(self, limit, peek(key, cost))))
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn charge(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<Answer> {
        Ok(Answer(Ok(under!(self, limit, charge(key, cost)).map_err(error::denied)?)))
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn refund(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<()> {
        under!(self, limit, refund(key, cost));
        Ok(())
    }

    fn reset(&self, key: Value<'_, '_>) -> PyResult<()> {
        self.0.reset(&arguments::key(key)?);
        Ok(())
    }

    #[pyo3(signature = (key, cost=1, *, limit=None))]
    fn check_with_receipt(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<(Answer, Option<(u64, u64)>)> {
        Ok(match under!(self, limit, check_with_receipt(key, cost)) {
            Ok((allowed, receipt)) => (Answer(Ok(allowed)), Some(receipt.to_words().into())),
            Err(denied) => (Answer(Err(denied)), None),
        })
    }

    #[pyo3(signature = (key, receipt, used, *, limit=None))]
    fn settle(
        &self,
        key: Value<'_, '_>,
        receipt: [u64; 2],
        #[pyo3(from_py_with = count)] used: u64,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<Answer> {
        let settled = under!(self, limit, settle(key, Receipt::from_words(receipt), used));
        Ok(Answer(Ok(settled.map_err(error::denied)?)))
    }

    #[pyo3(signature = (key, cost=1, *, max_wait=None, limit=None))]
    fn reserve(
        &self,
        key: Value<'_, '_>,
        #[pyo3(from_py_with = count)] cost: u64,
        max_wait: Option<f64>,
        limit: Option<Value<'_, '_>>,
    ) -> PyResult<Reservation> {
        let max_wait = max_wait.map_or(Ok(Duration::MAX), |time| seconds("max_wait", time))?;
        let claim: Claim<'_> = under!(self, limit, claim(key, cost));
        let turn = weirgate::reserve_all(&mut [claim], max_wait).map_err(|refusal| error::denied(refusal.into()))?;
        Ok(Reservation { delay: turn.delay().as_secs_f64(), turn: Some(turn) })
    }

    #[getter]
    fn limit(&self) -> String {
        self.0.quota().to_string()
    }

    #[pyo3(name = "set_limit")]
    fn change_limit(&self, py: Python<'_>, limit: Value<'_, '_>) -> PyResult<()> {
        self.quota(limit)?.and_then(|quota| py.detach(|| self.0.set_quota(quota))).map_err(error::of_limiter)
    }

    fn verify_file(&self) -> PyResult<()> {
        self.0.verify_file().map_err(error::of_limiter)
    }

    fn stats(&self, py: Python<'_>) -> BTreeMap<&'static str, u64> {
        let stats = self.0.stats();
        BTreeMap::from([
            ("max_keys", self.0.max_keys() as u64),
            ("keys_in_debt", py.detach(|| self.0.keys_in_debt()) as u64),
            ("evictions", stats.evictions),
            ("table_full", stats.table_full),
            ("log_merges", stats.log_merges),
        ])
    }

    fn __repr__(&self) -> String {
        format!("<weirgate.Limiter {}>", self.0.quota())
    }
}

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
