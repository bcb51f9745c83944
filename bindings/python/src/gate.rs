//! The tower layer's decisions, for the ASGI and WSGI middleware.

use std::net::IpAddr;

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName, Method, Response};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use weirgate::http::LimitHeaders;

use crate::fields::{Identity, address};
use crate::policy::Policy;
use crate::usage::Usage;
use crate::wire::{Head, Protocol, read_header};
use crate::{arguments, error, log};

const NO_PEER: &str = "the server gives no IP address for this request's peer, as on a Unix socket or under a test \
    client, and the policy needs one. Give the middleware `default_peer=\"127.0.0.1\"`, and name that address in \
    `trusted_proxies` if the peer is your proxy. Or give the client's address with `Identity(ip=...)`";

#[pyclass(frozen, module = "weirgate._native")]
pub struct Gate {
    gate: weirgate::http::Gate,
    policy: weirgate::policy::Policy,
    protocol: Protocol,
    default_peer: Option<IpAddr>,
}

fn limit_headers(name: &str) -> PyResult<LimitHeaders> {
    match name {
        "all" => Ok(LimitHeaders::ALL),
        "ietf" => Ok(LimitHeaders::IETF),
        "x-ratelimit" => Ok(LimitHeaders::X_LIMIT | LimitHeaders::X_REMAINING | LimitHeaders::X_RESET),
        "none" => Ok(LimitHeaders::NONE),
        _ => Err(error::bad_setting(format!(r#"`headers` is "all", "ietf", "x-ratelimit" or "none", not {name:?}"#))),
    }
}

impl Gate {
    fn needs_address(&self) -> bool {
        let rules = self.policy.snapshot();
        rules.needs_address() || rules.client().has_trusted_proxies()
    }

    fn refusal(&self, py: Python<'_>, response: Response<impl AsRef<[u8]>>, with_body: bool) -> PyResult<Py<PyAny>> {
        let (mut head, body) = response.into_parts();
        head.headers.insert(CONTENT_LENGTH, body.as_ref().len().into());
        let headers = head.headers.iter().map(|(name, value)| self.protocol.header(py, name, value));
        Refusal {
            status: head.status.as_u16(),
            phrase: head.status.canonical_reason().unwrap_or_default(),
            headers: PyList::new(py, headers.collect::<PyResult<Vec<_>>>()?)?.unbind(),
            body: PyBytes::new(py, if with_body { body.as_ref() } else { &[] }).unbind(),
        }
        .into_py_any(py)
    }
}

#[pymethods]
impl Gate {
    #[new]
    #[pyo3(signature = (policy, *, wsgi, headers, default_peer))]
    fn new(policy: &Policy, wsgi: bool, headers: &str, default_peer: Option<&str>) -> PyResult<Self> {
        Ok(Self {
            gate: weirgate::http::Gate::new(policy.policy.clone()).headers(limit_headers(headers)?),
            policy: policy.policy.clone(),
            protocol: if wsgi { Protocol::Wsgi } else { Protocol::Asgi },
            default_peer: default_peer.map(|text| address("default_peer", text)).transpose()?,
        })
    }

    /// Gives an [`Admission`] or a [`Refusal`].
    fn admit(&self, request: &Bound<'_, PyDict>, identity: Option<&Bound<'_, Identity>>) -> PyResult<Py<PyAny>> {
        let (py, identity, nobody) = (request.py(), identity.map(Bound::get), weirgate::http::Identity::new());
        let Head { parts, peer } = self.protocol.read(request)?;
        let parts = match parts {
            Ok(parts) => parts,
            Err(problem) => return self.refusal(py, problem.into_response(), true),
        };
        let peer = peer.or(self.default_peer);
        // The gate would refuse this too, with advice for Rust's servers.
        if peer.is_none() && !identity.is_some_and(|identity| identity.has_address) && self.needs_address() {
            return Err(error::no_address(NO_PEER));
        }

        let admitted = self.gate.admit(&parts, peer, identity.map_or(&nobody, |identity| &identity.identity));
        log::flush(py)?;
        match admitted {
            Ok(admission) => Admission {
                delay: admission.delay().as_secs_f64(),
                needs_settling: self.policy.snapshot().needs_settling(),
                open: Some(admission),
                policy: self.policy.clone(),
                protocol: self.protocol,
            }
            .into_py_any(py),
            Err(response) => self.refusal(py, response, parts.method != Method::HEAD),
        }
    }
}

#[pyclass(frozen, get_all, module = "weirgate._native")]
pub struct Refusal {
    status: u16,
    phrase: &'static str,
    headers: Py<PyList>,
    body: Py<PyBytes>,
}

#[pyclass(module = "weirgate._native")]
pub struct Admission {
    /// `None` once the request is settled.
    open: Option<weirgate::http::Admission>,
    policy: weirgate::policy::Policy,
    protocol: Protocol,
    #[pyo3(get)]
    delay: f64,
    #[pyo3(get)]
    needs_settling: bool,
}

#[pymethods]
impl Admission {
    fn usage(&self, outer: Option<&Bound<'_, Usage>>) -> Usage {
        let account = self.open.as_ref().map(weirgate::http::Admission::usage).unwrap_or_default();
        Usage::new(self.policy.clone(), account, outer.map(Bound::get))
    }

    /// The application's own pairs keep their order and spelling, but for those that the limit replaces.
    fn respond<'py>(&mut self, status: &Bound<'py, PyAny>, pairs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        let (py, status) = (pairs.py(), arguments::status(status)?);
        let (mut theirs, mut before) = (Vec::new(), HeaderMap::new());
        for pair in pairs.try_iter()? {
            let pair = pair?;
            let header = read_header(&pair)?;
            theirs.push((header.as_ref().map(|(name, _)| name.clone()), pair));
            if let Some((name, value)) = header {
                _ = before.try_append(name, value);
            }
        }
        let mut after = before.clone();
        if let Some(admission) = &mut self.open {
            admission.respond(status, &mut after);
        }

        let is_changed = |name: &HeaderName| before.get_all(name) != after.get_all(name);
        let kept = theirs.into_iter().filter(|(name, _)| !name.as_ref().is_some_and(is_changed));
        let ours = after.iter().filter(|(name, _)| is_changed(name));
        let all = kept.map(|(_, pair)| Ok(pair)).chain(ours.map(|(name, value)| self.protocol.header(py, name, value)));
        PyList::new(py, all.collect::<PyResult<Vec<_>>>()?)
    }

    fn settle(&mut self, py: Python<'_>) -> PyResult<()> {
        self.open = None;
        log::flush(py)
    }
}
