//! Named rules, with the verbs of the server's JSON routes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use weirgate::policy::{self, Config, Request, Settlement, Snapshot};

use crate::answer::Decision;
use crate::fields::{Fields, REQUEST, SETTLEMENT};
use crate::{error, log};

#[pyclass(frozen, module = "weirgate")]
pub struct Policy {
    pub policy: policy::Policy,
    /// Absolute, since a server may change its directory before a reload.
    file: Option<PathBuf>,
}

fn read(file: Option<&PathBuf>, text: Option<&str>) -> PyResult<Config> {
    let config = match (file, text) {
        (Some(file), None) => Config::load(file),
        (None, Some(text)) => text.parse(),
        _ => return Err(error::bad_setting("give either the policy's `file` or its `text`")),
    };
    config.map_err(error::of_policy)
}

impl Policy {
    fn warn(&self, py: Python<'_>, of_config: Vec<String>) -> PyResult<()> {
        for warning in of_config.into_iter().chain(self.policy.state_warnings()) {
            tracing::warn!("{warning}");
        }
        log::flush(py)
    }

    /// Runs a verb for which a missing address would silently skip rules.
    fn run<T>(
        &self,
        fields: &Fields,
        verb: impl FnOnce(&Snapshot, &Request<'_>, &Settlement<'_>) -> Result<T, policy::Error>,
    ) -> PyResult<T> {
        let rules = self.policy.snapshot();
        fields.apply(&rules, |request, settlement| {
            if rules.lacks_address(request) {
                return Err(error::no_address("the policy needs the client's address in `ip`"));
            }
            verb(&rules, request, settlement).map_err(error::of_policy)
        })
    }
}

#[pymethods]
impl Policy {
    #[new]
    #[pyo3(signature = (file=None, *, state=None, text=None))]
    fn new(py: Python<'_>, file: Option<PathBuf>, state: Option<PathBuf>, text: Option<&str>) -> PyResult<Self> {
        let config = read(file.as_ref(), text)?;
        let warnings = config.warnings();
        let policy = py.detach(|| match state {
            Some(directory) => policy::Policy::open(config, directory),
            None => policy::Policy::new(config),
        });
        let this = Self { policy: policy.map_err(error::of_policy)?, file: file.map(std::path::absolute).transpose()? };
        this.warn(py, warnings)?;
        Ok(this)
    }

    #[pyo3(signature = (**fields))]
    fn check(&self, fields: Option<&Bound<'_, PyDict>>) -> PyResult<Decision> {
        self.run(&Fields::parse(fields, REQUEST)?, |rules, request, _| Ok(Decision(rules.try_check(request)?.into())))
    }

    #[pyo3(signature = (**fields))]
    fn peek(&self, fields: Option<&Bound<'_, PyDict>>) -> PyResult<Decision> {
        self.run(&Fields::parse(fields, REQUEST)?, |rules, request, _| Ok(Decision(rules.peek(request)?.into())))
    }

    #[pyo3(signature = (**fields))]
    fn settle(&self, fields: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        self.run(&Fields::parse(fields, SETTLEMENT)?, Snapshot::settle)
    }

    #[pyo3(signature = (**fields))]
    fn reset(&self, fields: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        let (fields, rules) = (Fields::parse(fields, REQUEST)?, self.policy.snapshot());
        fields.apply(&rules, |request, _| rules.reset(request).map_err(error::of_policy))
    }

    #[pyo3(signature = (file=None, *, text=None))]
    fn reload(&self, py: Python<'_>, file: Option<PathBuf>, text: Option<&str>) -> PyResult<String> {
        let config = read(file.as_ref().or(self.file.as_ref().filter(|_| text.is_none())), text)?;
        let warnings = config.warnings();
        let report = py.detach(|| self.policy.reload(config)).map_err(error::of_policy)?;
        self.warn(py, warnings)?;
        Ok(report.to_string())
    }

    fn state_warnings(&self) -> Vec<String> {
        self.policy.state_warnings()
    }

    fn stats(&self, py: Python<'_>) -> BTreeMap<String, BTreeMap<&'static str, u64>> {
        let figures = |rule: policy::RuleStats| {
            let figures = [
                ("allowed", rule.counts.allowed),
                ("denied", rule.counts.denied),
                ("shadow_denied", rule.counts.shadow_denied),
                ("exempt", rule.counts.exempt),
                ("max_keys", rule.max_keys as u64),
                ("keys_in_debt", rule.keys_in_debt as u64),
                ("evictions", rule.evictions),
                ("table_full", rule.table_full),
                ("log_merges", rule.log_merges),
                ("lockouts_dropped", rule.lockouts_dropped),
            ];
            (rule.name, figures.into())
        };
        py.detach(|| self.policy.stats()).rules.into_iter().map(figures).collect()
    }
}
