//! The native half of the Python package. `weirgate/_native.pyi` has its types and documentation.

mod acquired;
mod answer;
mod arguments;
mod ban;
mod call;
mod clock;
mod doorbell;
mod error;
mod fields;
mod gate;
mod limiter;
mod log;
mod policy;
mod process;
mod redis;
mod setup;
mod usage;
mod wire;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    log::install();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("METRICS_CONTENT_TYPE", weirgate::metrics::CONTENT_TYPE)?;
    module.add_function(wrap_pyfunction!(policy::metrics, module)?)?;
    module.add_function(wrap_pyfunction!(setup::check_limit, module)?)?;
    module.add_class::<acquired::Acquired>()?;
    module.add_class::<answer::Answer>()?;
    module.add_class::<answer::Decision>()?;
    module.add_class::<answer::RuleAnswer>()?;
    module.add_class::<call::Call>()?;
    module.add_class::<clock::ManualClock>()?;
    module.add_class::<doorbell::Doorbell>()?;
    module.add_class::<fields::Identity>()?;
    module.add_class::<gate::Admission>()?;
    module.add_class::<gate::Gate>()?;
    module.add_class::<limiter::Limiter>()?;
    module.add_class::<limiter::Receipt>()?;
    module.add_class::<limiter::Reservation>()?;
    module.add_class::<policy::Policy>()?;
    module.add_class::<setup::Setup>()?;
    module.add_class::<usage::Usage>()
}
