//! A clock for tests.

use pyo3::prelude::*;

use crate::arguments::seconds;

#[pyclass(frozen, module = "weirgate")]
pub struct ManualClock(pub weirgate::ManualClock);

#[pymethods]
impl ManualClock {
    #[new]
    #[pyo3(signature = (now=0.0))]
    fn new(now: f64) -> PyResult<Self> {
        Ok(Self(weirgate::ManualClock::at(seconds("now", now)?)))
    }

    #[getter]
    fn now(&self) -> f64 {
        self.0.now().as_secs_f64()
    }

    fn advance(&self, by: f64) -> PyResult<()> {
        seconds("by", by).map(|by| self.0.advance(by))
    }

    fn set(&self, now: f64) -> PyResult<()> {
        seconds("now", now).map(|now| self.0.set(now))
    }

    fn __repr__(&self) -> String {
        format!("weirgate.ManualClock({:?})", self.now())
    }
}
