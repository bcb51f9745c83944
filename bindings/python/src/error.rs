//! Errors as the exceptions of `weirgate/_errors.py`.

use std::fmt::Display;

use pyo3::PyTypeInfo;
use pyo3::prelude::*;
use weirgate::{ErrorKind, policy};

pyo3::import_exception!(weirgate._errors, ConfigError);
pyo3::import_exception!(weirgate._errors, Denied);
pyo3::import_exception!(weirgate._errors, RequestError);
pyo3::import_exception!(weirgate._errors, StorageError);

fn exception<T: PyTypeInfo>(kind: &'static str, message: impl Display) -> PyErr {
    with(PyErr::new::<T, _>(message.to_string()), "kind", kind)
}

fn with(error: PyErr, name: &str, value: impl for<'py> IntoPyObject<'py>) -> PyErr {
    Python::attach(|py| error.value(py).setattr(name, value).err()).unwrap_or(error)
}

pub fn bad_setting(message: impl Display) -> PyErr {
    exception::<ConfigError>("invalid_setting", message)
}

pub fn bad_request(message: impl Display) -> PyErr {
    exception::<RequestError>("bad_request", message)
}

pub fn bad_limit(message: impl Display) -> PyErr {
    exception::<RequestError>("bad_limit", message)
}

pub fn unknown_unit(message: impl Display) -> PyErr {
    exception::<RequestError>("unknown_unit", message)
}

pub fn no_address(message: impl Display) -> PyErr {
    exception::<RequestError>("no_address", message)
}

pub fn denied(denied: weirgate::Denied) -> PyErr {
    let error = exception::<Denied>(denied.reason().as_str(), denied);
    with(error, "retry_after", denied.retry_after().map(|time| time.as_secs_f64()))
}

pub fn of_limiter(error: weirgate::Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidLimit => exception::<ConfigError>("invalid_limit", error),
        ErrorKind::OutOfRange => exception::<ConfigError>("out_of_range", error),
        ErrorKind::Mismatch => exception::<ConfigError>("mismatch", error),
        ErrorKind::OutOfMemory => exception::<StorageError>("memory", error),
        ErrorKind::Storage => exception::<StorageError>("io", error),
        ErrorKind::Unavailable => exception::<StorageError>("unavailable", error),
        _ => bad_setting(error),
    }
}

pub fn of_policy(error: policy::Error) -> PyErr {
    match error.kind() {
        kind @ policy::ErrorKind::Config => exception::<ConfigError>(kind.as_str(), format_args!("{error:#}")),
        kind if kind.is_bad_request() => exception::<RequestError>(kind.as_str(), error),
        kind => exception::<StorageError>(kind.as_str(), error),
    }
}
