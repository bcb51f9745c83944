//! A call that `Policy.acquire` has admitted.

use std::sync::Arc;

use pyo3::prelude::*;
use weirgate::policy;

use crate::answer::Decision;
use crate::arguments::{self, count};
use crate::call::{self, Nothing, Reply};
use crate::fields::Fields;
use crate::policy::Live;
use crate::process::Runtime;
use crate::{error, log};

#[pyclass(module = "weirgate")]
pub struct Acquired {
    live: Arc<Live>,
    /// Its permit, and what has been reported of its end. `None` once it is settled.
    open: Option<Fields>,
    decision: policy::Decision,
}

impl Acquired {
    pub fn new(live: Arc<Live>, decision: policy::Decision) -> Self {
        let mut fields = Fields::default();
        fields.permit = decision.permit().cloned();
        Self { live, open: Some(fields), decision }
    }

    fn open(&mut self) -> PyResult<&mut Fields> {
        self.open.as_mut().ok_or_else(|| error::bad_request("the call is settled: report inside its `with` block"))
    }

    fn update(&mut self, unit: &str, update: impl Fn(u64) -> u64) -> PyResult<()> {
        if !self.live.limits.policy().snapshot().has_unit(unit) {
            return Err(error::unknown_unit(format_args!("no rule has the unit {unit:?}")));
        }
        let used = &mut self.open()?.used;
        match used.iter_mut().find(|(name, _)| name == unit) {
            Some((_, total)) => *total = update(*total),
            None => used.push((unit.into(), update(0))),
        }
        Ok(())
    }
}

#[pymethods]
impl Acquired {
    #[getter]
    fn decision(&self) -> Decision {
        Decision(Box::new(self.decision.clone()))
    }

    fn add(&mut self, unit: &str, #[pyo3(from_py_with = count)] amount: u64) -> PyResult<()> {
        self.update(unit, |total| total.saturating_add(amount))
    }

    fn set(&mut self, unit: &str, #[pyo3(from_py_with = count)] total: u64) -> PyResult<()> {
        self.update(unit, |_| total)
    }

    #[pyo3(name = "set_status")]
    fn state_status(&mut self, status: &Bound<'_, PyAny>) -> PyResult<()> {
        self.open()?.status = Some(arguments::status(status)?);
        Ok(())
    }

    /// A failure is logged: raising it would lose the result of a call that has been paid for.
    fn _settle(&mut self, py: Python<'_>, status: Option<&Bound<'_, PyAny>>) -> Reply {
        let status = status.map(arguments::status).transpose()?;
        let Some(mut fields) = self.open.take().filter(|fields| fields.permit.is_some()) else { return Ok(py.None()) };
        fields.status = fields.status.or(status);
        let live = Arc::clone(&self.live);
        let settling = async move {
            let lists = fields.lists();
            if let Err(error) = live.limits.settle(&fields.request(&lists), &fields.settlement(&lists)).await {
                tracing::error!("a call could not be settled, and stays charged: {error}");
            }
        };
        if self.live.is_local() {
            call::at_once(settling);
            return log::flush(py).map(|()| py.None());
        }
        // A task of its own goes on if the caller is cancelled.
        let task = Runtime::get(py)?.tokio.spawn(settling);
        call::run(py, true, async {
            _ = task.await;
            Ok(Nothing)
        })
    }
}
