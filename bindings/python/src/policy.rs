//! Named rules, with the verbs of the server's JSON routes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use prometheus_client::encoding::text;
use prometheus_client::registry::Registry;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use weirgate::http::Limits;
use weirgate::policy::{self, AcquireError, By, Config};
use weirgate::redis::SharedPolicy;

use crate::acquired::Acquired;
use crate::answer::Decision;
use crate::arguments::{self, patience};
use crate::ban::{self, Ban};
use crate::call::{self, Failure, Nothing, Reply, failing};
use crate::fields::{Fields, REQUEST, SETTLEMENT};
use crate::process::PerProcess;
use crate::redis::{Connection, Redis};
use crate::setup::{Place, Setup};
use crate::{error, log};

#[pyclass(frozen, subclass, module = "weirgate._native")]
#[derive(Clone)]
pub struct Policy {
    store: Store,
    pub is_view: bool,
    /// Whether a verb returns a `Call` where it would wait.
    deferred: bool,
}

#[derive(Clone)]
enum Store {
    Local(Arc<Live>),
    Shared(Arc<Shared>),
}

struct Shared {
    redis: Arc<Redis>,
    /// The rules in force, for a forked process to start from.
    config: Mutex<Config>,
    live: PerProcess<Live>,
}

/// A policy as this process uses it.
pub struct Live {
    pub limits: Limits,
    redis: Option<(SharedPolicy, Arc<Connection>)>,
    /// Whether its rules have been compared with those that Redis knows. It guards no data.
    is_compared: AtomicBool,
}

impl Live {
    pub fn is_local(&self) -> bool {
        self.redis.is_none()
    }

    /// The limits, once a call need not race the first connection.
    pub async fn ready(&self) -> &Limits {
        if let Some((policy, connection)) = &self.redis {
            connection.ready().await;
            if !self.is_compared.swap(true, Relaxed) {
                Box::pin(policy.state_warnings()).await.iter().for_each(|warning| tracing::warn!("{warning}"));
            }
        }
        &self.limits
    }
}

/// Calls a verb that a local policy answers at once, and one on Redis after a round trip.
macro_rules! verb {
    ($this:ident, $py:ident, $fields:ident, $resolve:ident, |$rules:ident, $lists:ident| $call:expr, $finish:expr) => {
        match &$this.store {
            Store::Local(live) => {
                let $rules = live.limits.policy().snapshot();
                $fields.$resolve(&$rules)?;
                let $lists = $fields.lists();
                let result = $call;
                log::flush($py)?;
                result.map($finish).map_err(error::of_policy)?.into_py_any($py)
            }
            Store::Shared(_) => {
                let live = $this.live($py)?;
                $fields.$resolve(&live.limits.policy().snapshot())?;
                call::run($py, $this.deferred, async move {
                    let ($rules, $lists) = (live.ready().await, $fields.lists());
                    $call.await.map($finish).map_err(failing(error::of_policy))
                })
            }
        }
    };
}

impl Policy {
    pub fn live(&self, py: Python<'_>) -> PyResult<Arc<Live>> {
        let shared = match &self.store {
            Store::Local(live) => return Ok(Arc::clone(live)),
            Store::Shared(shared) => shared,
        };
        let connection = shared.redis.connection(py)?;
        shared.live.get(py, || {
            let config = shared.config.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let policy = SharedPolicy::new(&connection.store, config).map_err(error::of_policy)?;
            Ok(Live { limits: policy.clone().into(), redis: Some((policy, connection)), is_compared: false.into() })
        })
    }

    /// A view's policy would only repeat what the application's own has said of its settings.
    fn warn(&self, py: Python<'_>, config: &Config) -> PyResult<()> {
        let of_config = if self.is_view { Vec::new() } else { config.warnings_in_application() };
        for warning in of_config.into_iter().chain(self.state_warnings(py)?) {
            tracing::warn!("{warning}");
        }
        log::flush(py)
    }
}

fn decision(decision: policy::Decision) -> Decision {
    Decision(Box::new(decision))
}

#[pymethods]
impl Policy {
    #[new]
    fn new(py: Python<'_>, setup: &Setup) -> PyResult<Self> {
        let (config, clock) = (setup.config.clone(), setup.clock.clone());
        let local = |policy: Result<policy::Policy, _>| {
            policy.map(|policy| {
                Store::Local(Arc::new(Live { limits: policy.into(), redis: None, is_compared: true.into() }))
            })
        };
        let store = py.detach(|| match (&setup.place, clock) {
            (Place::Memory, None) => local(policy::Policy::new(config)),
            (Place::Memory, Some(clock)) => local(policy::Policy::with_clock(config, clock)),
            (Place::Directory(path), None) => local(policy::Policy::open(config, path)),
            (Place::Directory(path), Some(clock)) => local(policy::Policy::open_with_clock(config, path, clock)),
            (Place::Redis(redis), _) => {
                let shared = Shared { redis: Arc::clone(redis), config: Mutex::new(config), live: PerProcess::new() };
                Ok(Store::Shared(Arc::new(shared)))
            }
        });
        let this = Self { store: store.map_err(error::of_policy)?, is_view: setup.is_view, deferred: false };
        this.warn(py, &setup.config)?;
        Ok(this)
    }

    fn _deferred(&self) -> Self {
        Self { deferred: true, ..self.clone() }
    }

    #[pyo3(signature = (**fields))]
    fn check(&self, py: Python<'_>, fields: Option<&Bound<'_, PyDict>>) -> Reply {
        let mut fields = Fields::parse(fields, REQUEST)?;
        verb!(self, py, fields, require_address, |rules, lists| rules.try_check(&fields.request(&lists)), decision)
    }

    #[pyo3(signature = (**fields))]
    fn peek(&self, py: Python<'_>, fields: Option<&Bound<'_, PyDict>>) -> Reply {
        let mut fields = Fields::parse(fields, REQUEST)?;
        verb!(self, py, fields, require_address, |rules, lists| rules.peek(&fields.request(&lists)), decision)
    }

    #[pyo3(signature = (**fields))]
    fn settle(&self, py: Python<'_>, fields: Option<&Bound<'_, PyDict>>) -> Reply {
        let mut fields = Fields::parse(fields, SETTLEMENT)?;
        verb!(
            self,
            py,
            fields,
            require_address,
            |rules, lists| rules.settle(&fields.request(&lists), &fields.settlement(&lists)),
            |()| Nothing
        )
    }

    #[pyo3(signature = (**fields))]
    fn reset(&self, py: Python<'_>, fields: Option<&Bound<'_, PyDict>>) -> Reply {
        let mut fields = Fields::parse(fields, REQUEST)?;
        verb!(self, py, fields, find_address, |rules, lists| rules.reset(&fields.request(&lists)), |()| Nothing)
    }

    #[pyo3(signature = (seconds, **fields))]
    fn pause(&self, py: Python<'_>, seconds: f64, fields: Option<&Bound<'_, PyDict>>) -> Reply {
        let (live, mut fields) = (self.live(py)?, Fields::parse(fields, REQUEST)?);
        let duration = arguments::seconds("seconds", seconds)?;
        fields.find_address(&live.limits.policy().snapshot())?;
        call::run(py, self.deferred, async move {
            let paused = live.ready().await.pause(&fields.request(&fields.lists()), duration).await;
            paused.map(|()| Nothing).map_err(failing(error::of_policy))
        })
    }

    #[pyo3(signature = (*, seconds, ip = None, user = None))]
    fn ban(&self, py: Python<'_>, seconds: f64, ip: Option<&Bound<'_, PyAny>>, user: Option<ban::User>) -> Reply {
        let (live, target, duration) =
            (self.live(py)?, ban::target(ip, user)?, arguments::seconds("seconds", seconds)?);
        call::run(py, false, async move {
            live.ready().await.ban(&target, duration).await.map(Ban::from).map_err(failing(error::of_policy))
        })
    }

    #[pyo3(signature = (*, ip = None, user = None))]
    fn unban(&self, py: Python<'_>, ip: Option<&Bound<'_, PyAny>>, user: Option<ban::User>) -> Reply {
        let (live, target) = (self.live(py)?, ban::target(ip, user)?);
        call::run(py, false, async move { live.ready().await.unban(&target).await.map_err(failing(error::of_policy)) })
    }

    fn bans(&self, py: Python<'_>) -> Reply {
        let live = self.live(py)?;
        call::run(py, false, async move {
            let bans = live.ready().await.bans().await.map_err(failing(error::of_policy))?;
            Ok(Vec::from_iter(bans.into_iter().map(Ban::from)))
        })
    }

    #[pyo3(signature = (max_wait, /, **fields))]
    fn _acquire(&self, py: Python<'_>, max_wait: Option<f64>, fields: Option<&Bound<'_, PyDict>>) -> Reply {
        let (live, max_wait, mut fields) = (self.live(py)?, patience(max_wait)?, Fields::parse(fields, REQUEST)?);
        fields.require_address(&live.limits.policy().snapshot())?;
        call::run(py, true, async move {
            let acquired = live.ready().await.acquire(&fields.request(&fields.lists()), max_wait).await;
            acquired.map(|decision| Acquired::new(live, decision)).map_err(not_acquired)
        })
    }

    fn _reload(&self, py: Python<'_>, setup: &Setup) -> PyResult<String> {
        let live = self.live(py)?;
        let report = py.detach(|| match &live.redis {
            Some((policy, _)) => policy.reload(setup.config.clone()),
            None => live.limits.policy().reload(setup.config.clone()),
        });
        let report = report.map_err(error::of_policy)?;
        if let Store::Shared(shared) = &self.store {
            *shared.config.lock().unwrap_or_else(PoisonError::into_inner) = setup.config.clone();
        }
        self.warn(py, &setup.config)?;
        Ok(report.to_string())
    }

    /// Each rule's name, whether it is by user, and the seconds of its period or its lockout.
    fn _rules(&self, py: Python<'_>) -> PyResult<Vec<(String, bool, f64)>> {
        let describe = |rule: policy::RuleStats| {
            let lasts = rule.quota.period().max(rule.lockout.unwrap_or_default());
            (rule.name, rule.by.contains(&By::User), lasts.as_secs_f64())
        };
        Ok(self.rule_stats(py)?.into_iter().map(describe).collect())
    }

    fn state_warnings(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(self.live(py)?.limits.policy().state_warnings())
    }

    fn stats(&self, py: Python<'_>) -> PyResult<BTreeMap<String, BTreeMap<&'static str, u64>>> {
        let figures = |rule: policy::RuleStats| {
            let figures = [
                ("allowed", rule.counts.allowed),
                ("denied", rule.counts.denied),
                ("shadow_denied", rule.counts.shadow_denied),
                ("exempt", rule.counts.exempt),
                ("unrecorded", rule.counts.unrecorded),
                ("max_keys", rule.max_keys as u64),
                ("keys_in_debt", rule.keys_in_debt as u64),
                ("evictions", rule.evictions),
                ("table_full", rule.table_full),
                ("log_merges", rule.log_merges),
                ("lockouts_dropped", rule.lockouts_dropped),
            ];
            (rule.name, figures.into())
        };
        Ok(self.rule_stats(py)?.into_iter().map(figures).collect())
    }
}

impl Policy {
    fn rule_stats(&self, py: Python<'_>) -> PyResult<Vec<policy::RuleStats>> {
        let live = self.live(py)?;
        Ok(py.detach(|| live.limits.policy().stats()).rules)
    }
}

fn not_acquired(error: AcquireError) -> Failure {
    match error {
        AcquireError::Denied(denied) => failing(error::denied)(denied),
        AcquireError::Failed(error) => failing(error::of_policy)(error),
    }
}

/// The series of `policies`, which are on one store, each with `labels`.
#[pyfunction]
pub fn metrics(py: Python<'_>, policies: Vec<Bound<'_, Policy>>, labels: BTreeMap<String, String>) -> PyResult<String> {
    for (name, value) in &labels {
        let is_word = name.chars().all(|char| char.is_ascii_alphanumeric() || char == '_');
        let is_free = name.starts_with(|char: char| char.is_ascii_alphabetic()) && name != "rule" && name != "outcome";
        if !is_word || !is_free || value.contains(['"', '\\', '\n']) {
            return Err(error::bad_setting(format_args!("{name:?} = {value:?} cannot be a label of these series")));
        }
    }
    let lives = policies.iter().map(|policy| policy.get().live(py)).collect::<PyResult<Vec<_>>>()?;
    Ok(py.detach(|| {
        let mut registry =
            Registry::with_labels(labels.into_iter().map(|(name, value)| (Cow::from(name), value.into())));
        weirgate::metrics::register(
            &lives.iter().map(|live| live.limits.policy().clone()).collect::<Vec<_>>(),
            &mut registry,
        );
        if let Some((policy, _)) = lives.first().and_then(|live| live.redis.as_ref()) {
            weirgate::metrics::register(policy.store(), &mut registry);
        }
        let mut body = String::new();
        text::encode(&mut body, &registry).expect("writing to a String cannot fail");
        body
    }))
}
