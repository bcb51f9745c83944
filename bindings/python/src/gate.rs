//! The tower layer's decisions, for the middleware and the frameworks.

use std::net::IpAddr;
use std::sync::{Arc, Once};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use weirgate::http::{AsyncGate, LimitHeaders, forwarded_address};
use weirgate::policy::Client;

use crate::call::{self, Nothing, Reply};
use crate::fields::{Identity, address};
use crate::policy::{Live, Policy};
use crate::process::PerProcess;
use crate::setup::VIEW_KEY;
use crate::usage::Usage;
use crate::wire::{Head, Protocol, header_dict, read_header};
use crate::{arguments, error, log};

const NO_PEER: &str = "the server gives no IP address for this request's peer, as on a Unix socket or under a test \
    client, and the limit needs one. Give weirgate `default_peer=\"127.0.0.1\"`, and name that address in \
    `trusted_proxies` if the peer is your proxy. Or give the client's address with `Identity(ip=...)`";

#[pyclass(frozen, module = "weirgate._native")]
pub struct Gate {
    policy: Policy,
    gate: Made,
    headers: LimitHeaders,
    protocol: Protocol,
    default_peer: Option<IpAddr>,
    header_dropped: Once,
}

enum Made {
    Local(Arc<AsyncGate>),
    Shared(PerProcess<AsyncGate>),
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
    fn gate(&self, py: Python<'_>, live: &Live) -> PyResult<Arc<AsyncGate>> {
        match &self.gate {
            Made::Local(gate) => Ok(Arc::clone(gate)),
            Made::Shared(gate) => gate.get(py, || Ok(AsyncGate::new(live.limits.clone()).headers(self.headers))),
        }
    }

    /// Whether waitress has removed the header of a trusted proxy, which the gate would blame on that proxy.
    fn lost_header(&self, request: &Bound<'_, PyDict>, parts: &Parts, peer: IpAddr, client: &Client) -> PyResult<bool> {
        let header = client.address_header();
        let is_lost = client.trusts(peer)
            && matches!(header, "x-forwarded-for" | "forwarded")
            && !parts.headers.contains_key(header)
            && request.contains("waitress.client_disconnected")?;
        if is_lost {
            self.header_dropped.call_once(|| {
                tracing::warn!(
                    "a request has no {header} header, so it counts as that of {peer} itself: waitress removes the \
                     header unless it is started with --no-clear-untrusted-proxy-headers"
                );
            });
        }
        Ok(is_lost)
    }
}

/// Whom a view's limit counts: `key`, or else the user, or else the address.
fn view_key(key: &[u8], identity: &Identity, parts: &Parts, peer: Option<IpAddr>, client: &Client) -> Option<String> {
    let is_proxy = peer.is_some_and(|peer| client.trusts(peer));
    let named_by_proxy = || parts.headers.get_all(client.user_header().filter(|_| is_proxy)?).iter().next_back();
    let user = identity.user.as_deref().or_else(|| named_by_proxy().map(HeaderValue::as_bytes)).unwrap_or_default();
    if let Some((kind, name)) = [("key", key), ("user", user)].into_iter().find(|(_, name)| !name.is_empty()) {
        return Some(format!("{kind}:{}", percent_encode(name, NON_ALPHANUMERIC)));
    }
    let forwarded = || forwarded_address(&parts.headers, client.address_header(), |hop| client.trusts(hop)).ok();
    let address = identity.ip.or_else(|| is_proxy.then(forwarded).flatten()).or(peer)?;
    Some(format!("ip:{}", client.group(address)))
}

#[pymethods]
impl Gate {
    #[new]
    #[pyo3(signature = (policy, *, wsgi, headers, peer))]
    fn new(py: Python<'_>, policy: &Policy, wsgi: bool, headers: &str, peer: Option<&str>) -> PyResult<Self> {
        let (live, headers) = (policy.live(py)?, limit_headers(headers)?);
        let gate = match live.is_local() {
            true => Made::Local(Arc::new(AsyncGate::new(live.limits.clone()).headers(headers))),
            false => Made::Shared(PerProcess::new()),
        };
        Ok(Self {
            policy: policy.clone(),
            gate,
            headers,
            protocol: if wsgi { Protocol::Wsgi } else { Protocol::Asgi },
            default_peer: peer.map(|text| address("default_peer", text)).transpose()?,
            header_dropped: Once::new(),
        })
    }

    /// Gives an [`Admission`], or the status, headers and body of a refusal. `path` replaces the request's.
    fn admit(
        &self,
        request: &Bound<'_, PyDict>,
        identity: Option<&Identity>,
        skip: Vec<String>,
        path: Option<&Bound<'_, PyAny>>,
        key: Option<&Bound<'_, PyAny>>,
    ) -> Reply {
        let (py, nobody) = (request.py(), Identity::default());
        let (live, stated) = (self.policy.live(py)?, identity.unwrap_or(&nobody));
        let Head { parts, peer, mount } = self.protocol.read(request, path)?;
        let mut parts = match parts {
            Ok(parts) => parts,
            Err(problem) => return Outcome::Refused(problem.into_response()).into_py_any(py),
        };

        let (peer, rules) = (peer.or(self.default_peer), live.limits.policy().snapshot());
        // The gate would refuse this too, with advice for Rust's servers.
        if peer.or(stated.ip).is_none() && (rules.needs_address() || rules.client().has_trusted_proxies()) {
            return Err(error::no_address(NO_PEER));
        }
        if self.policy.is_view {
            let key = key.map(arguments::key).transpose()?.unwrap_or_default();
            let key = view_key(&key, stated, &parts, peer, rules.client()).ok_or_else(|| error::no_address(NO_PEER))?;
            let key = HeaderValue::try_from(key).expect("the key is escaped");
            parts.headers.try_insert(VIEW_KEY, key).map_err(error::bad_request)?;
        }
        let mut identity = stated.identity.clone();
        if let Some(peer) = peer.filter(|_| stated.ip.is_none())
            && self.lost_header(request, &parts, peer, rules.client())?
        {
            identity = identity.ip(peer);
        }
        if let Some(mount) = mount {
            identity = identity.mount(mount.prefix, mount.is_trusted);
        }
        if !skip.is_empty() {
            identity = identity.except_rules(skip);
        }

        let (gate, protocol, needs_settling) = (self.gate(py, &live)?, self.protocol, rules.needs_settling());
        let is_local = live.is_local();
        let admitting = async move {
            live.ready().await;
            match gate.admit(&parts, peer, &identity).await {
                Ok(admission) => Outcome::Admitted(Admission {
                    delay: admission.delay().as_secs_f64(),
                    needs_settling,
                    open: Some(admission),
                    has_status: false,
                    live,
                    protocol,
                }),
                Err(response) => Outcome::Refused(response),
            }
        };
        if !is_local {
            return call::run(py, true, async { Ok(admitting.await) });
        }
        let outcome = call::at_once(admitting);
        log::flush(py)?;
        outcome.into_py_any(py)
    }
}

#[allow(clippy::large_enum_variant, reason = "it is converted at once")]
enum Outcome {
    Admitted(Admission),
    Refused(Response<Bytes>),
}

impl<'py> IntoPyObject<'py> for Outcome {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::Admitted(admission) => admission.into_bound_py_any(py),
            Self::Refused(response) => {
                (response.status().as_u16(), header_dict(py, response.headers())?, &response.body()[..])
                    .into_bound_py_any(py)
            }
        }
    }
}

#[pyclass(module = "weirgate._native")]
pub struct Admission {
    /// `None` once the request is settled.
    open: Option<weirgate::http::Admission>,
    has_status: bool,
    live: Arc<Live>,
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
        Usage::new(self.live.limits.policy().clone(), account, outer.map(Bound::get))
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
            self.has_status = true;
        }

        let is_changed = |name: &HeaderName| before.get_all(name) != after.get_all(name);
        let kept = theirs.into_iter().filter(|(name, _)| !name.as_ref().is_some_and(is_changed));
        let ours = after.iter().filter(|(name, _)| is_changed(name));
        let all = kept.map(|(_, pair)| Ok(pair)).chain(ours.map(|(name, value)| self.protocol.header(py, name, value)));
        PyList::new(py, all.collect::<PyResult<Vec<_>>>()?)
    }

    /// Gives the request `status`, unless it has a response.
    fn fail(&mut self, status: &Bound<'_, PyAny>) -> PyResult<()> {
        if let Some(admission) = self.open.as_mut().filter(|_| !self.has_status) {
            admission.respond(arguments::status(status)?, &mut HeaderMap::new());
        }
        Ok(())
    }

    fn settle(this: &Bound<'_, Self>) -> Reply {
        let (py, mut admission) = (this.py(), this.try_borrow_mut()?);
        let (open, waits) = (admission.open.take(), admission.needs_settling && !admission.live.is_local());
        // Logging lets other threads run, which may settle too.
        drop(admission);
        match open.map(weirgate::http::Admission::settle).filter(|_| waits) {
            Some(settling) => call::run(py, true, async {
                settling.await;
                Ok(Nothing)
            }),
            None => log::flush(py).map(|()| py.None()),
        }
    }
}
