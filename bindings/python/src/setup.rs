//! What a policy is made from: its rules, and where they are counted.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use weirgate::Quota;
use weirgate::policy::{By, Config, Rule};

use crate::clock::ManualClock;
use crate::error;
use crate::redis::Redis;

/// The header under which a view's rule finds its key. The gate replaces any that a client sends.
pub const VIEW_KEY: &str = "weirgate-key";

#[derive(Clone)]
pub enum Place {
    Memory,
    Directory(PathBuf),
    Redis(Arc<Redis>),
}

#[pyclass(frozen, module = "weirgate._native")]
#[derive(Clone)]
pub struct Setup {
    pub config: Config,
    pub place: Place,
    pub clock: Option<weirgate::ManualClock>,
    /// Whether it is that of a limit on a view.
    pub is_view: bool,
    #[pyo3(get)]
    has_rules: bool,
    trusted_proxies: Vec<String>,
    /// The first policy file. Absolute, since a server may change its directory before a reload.
    file: Option<PathBuf>,
}

#[pymethods]
impl Setup {
    #[new]
    #[pyo3(signature = (*, state=None, redis=None, clock=None, trusted_proxies=Vec::new(), **settings))]
    fn new(
        py: Python<'_>,
        state: Option<PathBuf>,
        redis: Option<&str>,
        clock: Option<&ManualClock>,
        trusted_proxies: Vec<String>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let clock = clock.map(|clock| clock.0.clone());
        let place = match (state, Redis::new(py, redis, settings, clock.as_ref())?) {
            (None, None) => Place::Memory,
            // A policy refuses a URL by name.
            (Some(url), None) if url.to_string_lossy().contains(":/") => Place::Directory(url),
            // Absolute, since a view opens its own only at its first request.
            (Some(directory), None) => Place::Directory(std::path::absolute(&directory).unwrap_or(directory)),
            (None, Some(redis)) => Place::Redis(redis),
            (Some(_), Some(_)) => return Err(error::bad_setting("give `state` or `redis`, not both")),
        };
        let config = Config::new().trusted_proxies(&trusted_proxies);
        Ok(Self { config, place, clock, is_view: false, has_rules: false, trusted_proxies, file: None })
    }

    /// With the rules of `file` or `text`, or with neither those that the first file has now.
    fn reading(&self, file: Option<PathBuf>, text: Option<&str>) -> PyResult<Self> {
        let config = match (file.as_ref().or(self.file.as_ref().filter(|_| text.is_none())), text) {
            (Some(file), None) => Config::load(file),
            (None, Some(text)) => text.parse(),
            _ => return Err(error::bad_setting("give either the policy's `file` or its `text`")),
        };
        let config = config.map_err(error::of_policy)?.trusted_proxies(&self.trusted_proxies);
        let file = if self.has_rules { self.file.clone() } else { file.map(std::path::absolute).transpose()? };
        Ok(Self { config, file, has_rules: true, ..self.clone() })
    }

    /// The same rules in the directory `state`, or else in memory.
    #[pyo3(signature = (*, state=None, clock=None))]
    fn moved(&self, state: Option<PathBuf>, clock: Option<&ManualClock>) -> Self {
        let clock = clock.map(|clock| clock.0.clone());
        Self { place: state.map_or(Place::Memory, Place::Directory), clock, ..self.clone() }
    }

    /// A rule for each of a view's `limits`, with this policy's clients, blocks and exemptions.
    fn for_view(&self, name: &str, limits: Vec<String>) -> PyResult<Self> {
        let mut config = self.config.clone().without_rules();
        for (number, limit) in (1..).zip(&limits) {
            let name = if number == 1 { name.to_owned() } else { format!("{name}+{number}") };
            config = config.rule(Rule::new(name, [By::Header(VIEW_KEY.into())], quota(limit)?));
        }
        let place = match &self.place {
            Place::Directory(directory) => Place::Directory(directory.join("views").join(name)),
            other => other.clone(),
        };
        Ok(Self { config, place, is_view: true, has_rules: true, ..self.clone() })
    }

    #[getter]
    fn is_in_memory(&self) -> bool {
        matches!(self.place, Place::Memory)
    }

    /// Whether the rules need users or plans that only the application can name.
    #[getter]
    fn lacks_users(&self) -> bool {
        self.config.warnings().len() > self.config.warnings_in_application().len()
    }
}

fn quota(limit: &str) -> PyResult<Quota> {
    limit.parse().map_err(error::of_limiter)
}

/// Finds a mistake in a view's limit when its module is imported, and not at its first request.
#[pyfunction]
pub fn check_limit(limit: &str) -> PyResult<()> {
    quota(limit).map(drop)
}
