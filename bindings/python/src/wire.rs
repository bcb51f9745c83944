//! ASGI's scope and WSGI's environ as the head of an HTTP request, and headers in the form of each.

use std::borrow::Cow;
use std::net::IpAddr;

use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};
use weirgate::http::{Problem, parse_address};

use crate::arguments::wrong_type;

/// The bytes that are escaped in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What a server says of a request.
pub struct Head {
    /// An error if HTTP does not allow the request. To drop the faulty part would skip its rules.
    pub parts: Result<Parts, Problem<'static>>,
    pub peer: Option<IpAddr>,
}

#[derive(Clone, Copy)]
pub enum Protocol {
    /// Headers are bytes.
    Asgi,
    /// Headers are text, with one character for each byte.
    Wsgi,
}

impl Protocol {
    pub fn read(self, request: &Bound<'_, PyDict>) -> PyResult<Head> {
        match self {
            Self::Asgi => read_scope(request),
            Self::Wsgi => read_environ(request),
        }
    }

    pub fn header<'py>(self, py: Python<'py>, name: &HeaderName, value: &HeaderValue) -> PyResult<Bound<'py, PyAny>> {
        let convert = |bytes: &[u8]| match self {
            Self::Asgi => PyBytes::new(py, bytes).into_any(),
            Self::Wsgi => PyString::new(py, &bytes.iter().copied().map(char::from).collect::<String>()).into_any(),
        };
        Ok(PyTuple::new(py, [name.as_ref(), value.as_bytes()].map(convert))?.into_any())
    }
}

/// The bytes of a header's name or value, in either protocol.
fn octets<'a>(value: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    let text = value.cast::<PyString>().map_err(|_| wrong_type("str or bytes", value))?.to_str()?;
    let latin1 = if text.is_ascii() { None } else { text.chars().map(|char| u8::try_from(char).ok()).collect() };
    Ok(latin1.map_or(text.as_bytes().into(), Cow::Owned))
}

fn header(name: &[u8], value: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    HeaderName::from_bytes(name).ok().zip(HeaderValue::from_bytes(value).ok())
}

/// Reads a pair of name and value. It is `None` if HTTP does not allow it.
pub fn read_header(pair: &Bound<'_, PyAny>) -> PyResult<Option<(HeaderName, HeaderValue)>> {
    Ok(header(&octets(&pair.get_item(0)?)?, &octets(&pair.get_item(1)?)?))
}

fn append(headers: Option<HeaderMap>, header: Option<(HeaderName, HeaderValue)>) -> Option<HeaderMap> {
    let (mut headers, (name, value)) = headers.zip(header)?;
    headers.try_append(name, value).ok().map(|_| headers)
}

/// `path` is decoded, as the application routes on it. Rules decode once, so it is escaped again.
fn parts(method: &[u8], path: &[u8], headers: Option<HeaderMap>) -> Result<Parts, Problem<'static>> {
    let unreadable = |what| Problem::new(StatusCode::BAD_REQUEST, format!("Cannot read the request's {what}."));
    let escaped = format!("/{}", percent_encode(path.strip_prefix(b"/").unwrap_or(path), ESCAPED));
    let path = PathAndQuery::try_from(escaped);
    let (mut parts, ()) = http::Request::new(()).into_parts();
    parts.uri = path.map_err(|_| Problem::new(StatusCode::URI_TOO_LONG, "The request's path is too long."))?.into();
    parts.method = Method::from_bytes(method).map_err(|_| unreadable("method"))?;
    parts.headers = headers.ok_or_else(|| unreadable("headers"))?;
    Ok(parts)
}

fn read_scope(scope: &Bound<'_, PyDict>) -> PyResult<Head> {
    let py = scope.py();
    let mut headers = Some(HeaderMap::with_capacity(12));
    for pair in scope.as_any().get_item(intern!(py, "headers"))?.try_iter()? {
        headers = append(headers, read_header(&pair?)?);
    }
    // A WebSocket's scope has no method.
    let method = scope.get_item(intern!(py, "method"))?;
    let method = method.as_ref().map_or(Ok(Cow::Borrowed(&b"GET"[..])), octets)?;
    let path = scope.as_any().get_item(intern!(py, "path"))?;
    let peer = match scope.get_item(intern!(py, "client"))?.filter(|client| !client.is_none()) {
        Some(client) => parse_address(octets(&client.get_item(0)?)?),
        None => None,
    };
    Ok(Head { parts: parts(&method, &crate::arguments::key(&path)?, headers), peer })
}

fn read_environ(environ: &Bound<'_, PyDict>) -> PyResult<Head> {
    let mut headers = Some(HeaderMap::with_capacity(12));
    let [mut method, mut script, mut path, mut peer] = [const { Vec::new() }; 4];
    for (key, value) in environ {
        let key = key.cast::<PyString>()?.to_str()?;
        let name = match key {
            "CONTENT_TYPE" | "CONTENT_LENGTH" => Some(key),
            _ => key.strip_prefix("HTTP_"),
        };
        let variable = match (name, key) {
            (Some(name), _) => {
                headers = append(headers, header(name.replace('_', "-").as_bytes(), &octets(&value)?));
                continue;
            }
            (_, "REQUEST_METHOD") => &mut method,
            (_, "SCRIPT_NAME") => &mut script,
            (_, "PATH_INFO") => &mut path,
            (_, "REMOTE_ADDR") if !value.is_none() => &mut peer,
            _ => continue,
        };
        *variable = octets(&value)?.into_owned();
    }
    Ok(Head { parts: parts(&method, &[script, path].concat(), headers), peer: parse_address(peer) })
}
