//! ASGI's scope and WSGI's environ as the head of an HTTP request, and headers in the form of each.

use std::borrow::Cow;
use std::net::IpAddr;

use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyInt, PyString, PyTuple};
use weirgate::http::{Problem, parse_address};

use crate::arguments::{key, wrong_type};

/// The bytes that are escaped in a path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What a server says of a request.
pub struct Head {
    /// An error if HTTP does not allow the request. To drop the faulty part would skip its rules.
    pub parts: Result<Parts, Problem<'static>>,
    pub peer: Option<IpAddr>,
    pub mount: Option<Mount>,
}

/// What stands in front of the path that the application routes on.
pub struct Mount {
    pub prefix: String,
    /// Whether no client can have chosen it.
    pub is_trusted: bool,
}

#[derive(Clone, Copy)]
pub enum Protocol {
    /// Headers are bytes.
    Asgi,
    /// Headers are text, with one character for each byte.
    Wsgi,
}

impl Protocol {
    /// `path` replaces that of an environ, for Django, which decodes it in place.
    pub fn read(self, request: &Bound<'_, PyDict>, path: Option<&Bound<'_, PyAny>>) -> PyResult<Head> {
        match self {
            Self::Asgi => read_scope(request),
            Self::Wsgi => read_environ(request, path),
        }
    }

    pub fn header<'py>(self, py: Python<'py>, name: &HeaderName, value: &HeaderValue) -> PyResult<Bound<'py, PyAny>> {
        let convert = |bytes: &[u8]| match self {
            Self::Asgi => PyBytes::new(py, bytes).into_any(),
            Self::Wsgi => PyString::new(py, &latin1(bytes)).into_any(),
        };
        Ok(PyTuple::new(py, [name.as_ref(), value.as_bytes()].map(convert))?.into_any())
    }
}

fn latin1(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

pub fn header_dict<'py>(py: Python<'py>, headers: &HeaderMap) -> PyResult<Bound<'py, PyDict>> {
    headers.iter().map(|(name, value)| (name.as_str(), latin1(value.as_bytes()))).into_py_dict(py)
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
fn escape(path: &[u8]) -> String {
    format!("/{}", percent_encode(path.strip_prefix(b"/").unwrap_or(path), ESCAPED))
}

fn without_closing_slash(prefix: &[u8]) -> &[u8] {
    prefix.strip_suffix(b"/").unwrap_or(prefix)
}

fn mount(prefix: &[u8], is_trusted: impl FnOnce(&[u8]) -> bool) -> Option<Mount> {
    let prefix = without_closing_slash(prefix);
    (!prefix.is_empty()).then(|| Mount { prefix: escape(prefix), is_trusted: is_trusted(prefix) })
}

fn parts(method: &[u8], path: &[u8], headers: Option<HeaderMap>) -> Result<Parts, Problem<'static>> {
    let unreadable = |what| Problem::new(StatusCode::BAD_REQUEST, format!("Cannot read the request's {what}."));
    let path = PathAndQuery::try_from(escape(path));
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
    let root = scope.get_item(intern!(py, "root_path"))?.filter(|root| !root.is_none());
    let (path, root) = (key(&path)?, root.as_ref().map(key).transpose()?.unwrap_or_default());
    // Applications take the prefix off if it is there, and otherwise route the path as it is.
    let routed = path.strip_prefix(&*root).filter(|rest| matches!(rest, [] | [b'/', ..])).unwrap_or(&path);
    Ok(Head { parts: parts(&method, routed, headers), peer, mount: mount(&root, |_| true) })
}

fn read_environ(environ: &Bound<'_, PyDict>, routed: Option<&Bound<'_, PyAny>>) -> PyResult<Head> {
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
                // A test client puts a number here as it was given.
                let value = if value.is_instance_of::<PyInt>() { value.str()?.into_any() } else { value };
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
    // gunicorn and Werkzeug's ProxyFix each take the prefix from a header of the request.
    let is_in_no_header = |prefix: &[u8]| {
        let values =
            headers.iter().flat_map(HeaderMap::values).flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
        values.map(|value| without_closing_slash(value.trim_ascii())).all(|value| value != prefix)
    };
    let mount = mount(&script, is_in_no_header);
    let path = routed.map(key).transpose()?.unwrap_or(path.into());
    Ok(Head { parts: parts(&method, &path, headers), peer: parse_address(peer), mount })
}
