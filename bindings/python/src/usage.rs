//! Where a handler reports what its request has used.

use pyo3::prelude::*;
use weirgate::policy::Policy;

use crate::arguments::{self, count};
use crate::log;

/// One account for each middleware that the request has passed, the innermost first.
#[pyclass(frozen, module = "weirgate")]
pub struct Usage(Vec<(Policy, weirgate::http::Usage)>);

impl Usage {
    pub fn new(policy: Policy, account: weirgate::http::Usage, outer: Option<&Self>) -> Self {
        Self([(policy, account)].into_iter().chain(outer.into_iter().flat_map(|outer| outer.0.clone())).collect())
    }

    /// Reports to the policies that count `unit`. If none does, all are told, so that they log the mistake.
    fn report(&self, py: Python<'_>, unit: &str, report: impl Fn(&weirgate::http::Usage)) -> PyResult<()> {
        let counts = |policy: &Policy| policy.snapshot().has_unit(unit);
        let is_known = self.0.iter().any(|(policy, _)| counts(policy));
        self.0.iter().filter(|(policy, _)| !is_known || counts(policy)).for_each(|(_, account)| report(account));
        log::flush(py)
    }
}

#[pymethods]
impl Usage {
    fn add(&self, py: Python<'_>, unit: &str, #[pyo3(from_py_with = count)] amount: u64) -> PyResult<()> {
        self.report(py, unit, |account| account.add(unit, amount))
    }

    fn set(&self, py: Python<'_>, unit: &str, #[pyo3(from_py_with = count)] total: u64) -> PyResult<()> {
        self.report(py, unit, |account| account.set(unit, total))
    }

    #[pyo3(name = "set_status")]
    fn state_status(&self, status: &Bound<'_, PyAny>) -> PyResult<()> {
        let status = arguments::status(status)?;
        self.0.iter().for_each(|(_, account)| account.set_status(status));
        Ok(())
    }
}
