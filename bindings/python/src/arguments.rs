//! Python values as the crate takes them.

use std::borrow::Cow;
use std::time::Duration;

use http::StatusCode;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyInt, PyString};
use weirgate::Quota;

use crate::error;

/// The policy file's default for how long a place is held.
pub const HOLD: Duration = Duration::from_secs(600);

/// A key or a name: bytes as they are, text as UTF-8, and an integer as its decimal digits.
#[inline]
pub fn key<'a>(value: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
    match value.cast_exact::<PyString>().map(|text| text.to_str()) {
        Ok(Ok(text)) => Ok(text.as_bytes().into()),
        _ => other_key(value),
    }
}

fn other_key<'a>(value: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
    if let Ok(bytes) = value.cast::<PyBytes>() {
        Ok(bytes.as_bytes().into())
    } else if value.is_instance_of::<PyString>() {
        // A client can put a lone surrogate in JSON, and it must be limited like any other text.
        Ok(value.call_method1("encode", ("utf-8", "surrogatepass"))?.cast::<PyBytes>()?.as_bytes().to_vec().into())
    } else if value.is_instance_of::<PyInt>() && !value.is_instance_of::<PyBool>() {
        Ok(value.call_method1("__format__", ("d",))?.extract::<String>()?.into_bytes().into())
    } else {
        Err(wrong_type("str, bytes or int", value))
    }
}

pub fn wrong_type(expected: &str, value: &Bound<'_, PyAny>) -> PyErr {
    match value.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("expected {expected}, not {name}")),
        Err(error) => error,
    }
}

/// A cost, or another number of units.
pub fn count(value: &Bound<'_, PyAny>) -> PyResult<u64> {
    value.extract().map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(value.py()) {
            error::bad_request(format_args!("a cost or count must be from 0 to {}, not {value}", u64::MAX))
        } else {
            error
        }
    })
}

/// Infinity is the longest duration.
pub fn seconds(name: &str, seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(error::bad_setting(format_args!("`{name}` must be zero or more seconds, not {seconds}")))
    }
}

pub fn patience(max_wait: Option<f64>) -> PyResult<Duration> {
    max_wait.map_or(Ok(Duration::MAX), |time| seconds("max_wait", time))
}

pub fn status(value: &Bound<'_, PyAny>) -> PyResult<StatusCode> {
    let status = u16::try_from(value.extract::<i64>()?).ok().and_then(|number| StatusCode::from_u16(number).ok());
    status.ok_or_else(|| error::bad_request(format_args!("{value} is no HTTP status")))
}

/// The text of a limit, or a number of places that are held for `hold`.
pub fn limit(value: &Bound<'_, PyAny>, hold: Duration) -> PyResult<Result<Quota, weirgate::Error>> {
    if let Ok(text) = value.cast::<PyString>() {
        Ok(text.to_str()?.parse())
    } else if value.is_instance_of::<PyInt>() {
        Ok(Ok(Quota::concurrent(count(value)?, hold)))
    } else {
        Err(wrong_type(r#"a limit such as "100/min", or a number of places"#, value))
    }
}
