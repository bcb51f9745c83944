//! What checks answer. Each figure is worked out only when it is read.

use std::time::Duration;

use http::HeaderMap;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use weirgate::http::{LimitHeaders, Problem};
use weirgate::policy::{self, Permit};
use weirgate::{Allowed, Denied};

use crate::wire::header_dict;

type Outcome = Result<Allowed, Denied>;

fn seconds(time: Option<Duration>) -> Option<f64> {
    time.map(|time| time.as_secs_f64())
}

fn reason(outcome: Option<Outcome>) -> Option<&'static str> {
    Some(outcome?.err()?.reason().as_str())
}

fn describe(object: &Bound<'_, PyAny>, attributes: &[&str]) -> PyResult<String> {
    let show = |name: &&str| Ok(format!("{name}={}", object.getattr(*name)?.repr()?));
    let attributes = attributes.iter().map(show).collect::<PyResult<Vec<_>>>()?;
    Ok(format!("{}({})", object.get_type().name()?, attributes.join(", ")))
}

#[pyclass(frozen, module = "weirgate")]
pub struct Answer(pub Outcome);

#[pymethods]
impl Answer {
    fn __bool__(&self) -> bool {
        self.0.is_ok()
    }

    #[getter]
    fn allowed(&self) -> bool {
        self.0.is_ok()
    }

    #[getter]
    fn remaining(&self) -> u64 {
        self.0.as_ref().map_or_else(Denied::remaining, Allowed::remaining)
    }

    #[getter]
    fn capacity(&self) -> u64 {
        self.0.as_ref().map_or_else(Denied::capacity, Allowed::capacity)
    }

    #[getter]
    fn overdrawn(&self) -> u64 {
        self.0.as_ref().map_or_else(Denied::overdrawn, Allowed::overdrawn)
    }

    #[getter]
    fn retry_after(&self) -> Option<f64> {
        seconds(self.0.err()?.retry_after())
    }

    #[getter]
    fn reset_after(&self) -> f64 {
        self.0.as_ref().map_or_else(Denied::reset_after, Allowed::reset_after).as_secs_f64()
    }

    #[getter]
    fn delay(&self) -> f64 {
        self.0.map_or(0.0, |allowed| allowed.delay().as_secs_f64())
    }

    #[getter]
    fn reason(&self) -> Option<&'static str> {
        reason(Some(self.0))
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        describe(this.as_any(), &["allowed", "remaining", "retry_after", "reason"])
    }
}

#[pyclass(frozen, module = "weirgate")]
pub struct Decision(pub Box<policy::Decision>);

#[pymethods]
impl Decision {
    fn __bool__(&self) -> bool {
        self.allowed()
    }

    #[getter]
    fn allowed(&self) -> bool {
        self.0.verdict().is_allowed()
    }

    #[getter]
    fn remaining(&self) -> Option<u64> {
        let verdict = self.0.verdict();
        verdict.rule().and(verdict.answer()).map(|outcome| Answer(outcome).remaining())
    }

    #[getter]
    fn retry_after(&self) -> Option<f64> {
        seconds(self.0.verdict().denied()?.retry_after())
    }

    #[getter]
    fn delay(&self) -> f64 {
        self.0.verdict().delay().as_secs_f64()
    }

    #[getter]
    fn rule(&self) -> Option<String> {
        self.0.verdict().rule().map(str::to_owned)
    }

    #[getter]
    fn reason(&self) -> Option<&'static str> {
        reason(self.0.verdict().denied().map(Err))
    }

    #[getter]
    fn rules(&self) -> Vec<RuleAnswer> {
        self.0.rules().iter().copied().map(RuleAnswer).collect()
    }

    #[getter]
    fn shadow_denied(&self) -> Vec<&str> {
        self.0.shadow_denied().collect()
    }

    #[getter]
    fn status(&self) -> u16 {
        Problem::denied(&self.0.verdict()).map_or(200, |problem| problem.status().as_u16())
    }

    #[getter]
    fn outage(&self) -> bool {
        self.0.verdict().is_outage()
    }

    #[getter]
    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let mut headers = HeaderMap::new();
        LimitHeaders::ALL.write(&mut headers, &self.0.verdict());
        header_dict(py, &headers)
    }

    #[getter]
    fn permit(&self) -> Option<String> {
        self.0.permit().map(Permit::to_string)
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        describe(this.as_any(), &["allowed", "rule", "remaining", "retry_after", "reason"])
    }
}

#[pyclass(frozen, module = "weirgate")]
pub struct RuleAnswer(policy::RuleAnswer);

#[pymethods]
impl RuleAnswer {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn limit(&self) -> String {
        self.0.quota().to_string()
    }

    #[getter]
    fn shadow(&self) -> bool {
        self.0.is_shadow()
    }

    #[getter]
    fn allowed(&self) -> Option<bool> {
        self.0.is_allowed()
    }

    #[getter]
    fn remaining(&self) -> Option<u64> {
        self.0.remaining()
    }

    #[getter]
    fn overdrawn(&self) -> Option<u64> {
        self.0.overdrawn()
    }

    #[getter]
    fn retry_after(&self) -> Option<f64> {
        seconds(self.0.retry_after())
    }

    #[getter]
    fn reset_after(&self) -> Option<f64> {
        seconds(self.0.reset_after())
    }

    #[getter]
    fn reason(&self) -> Option<&'static str> {
        reason(self.0.answer())
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        describe(this.as_any(), &["name", "allowed", "remaining", "retry_after"])
    }
}
