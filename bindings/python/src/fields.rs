//! The keyword arguments that describe a request. They are the fields of the server's JSON routes.

use std::net::IpAddr;

use http::StatusCode;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use weirgate::Quota;
use weirgate::http::{forwarded_client, parse_address};
use weirgate::policy::{Permit, Request, Settlement, Snapshot};

use crate::arguments::{self, HOLD, count};
use crate::error;

const CALLER: &[&str] = &["ip", "user", "plan", "cost", "costs", "limits", "rules"];
const HEAD: &[&str] = &["method", "path", "headers"];
const OUTCOME: &[&str] = &["status", "used", "permit"];

pub const REQUEST: &[&[&str]] = &[CALLER, HEAD];
pub const SETTLEMENT: &[&[&str]] = &[CALLER, HEAD, OUTCOME];

#[derive(Default)]
pub struct Fields {
    ip: Option<String>,
    /// The client that `ip` names, once the policy has said which proxies it trusts.
    address: Option<IpAddr>,
    user: Option<Vec<u8>>,
    plan: Option<Vec<u8>>,
    cost: Option<u64>,
    costs: Vec<(String, u64)>,
    limits: Vec<(String, Quota)>,
    rules: Option<Vec<String>>,
    method: Vec<u8>,
    path: Vec<u8>,
    headers: Vec<(String, Vec<u8>)>,
    pub status: Option<StatusCode>,
    pub used: Vec<(String, u64)>,
    pub permit: Option<Permit>,
}

/// The lists of [`Fields`] in the form that a request borrows.
pub struct Lists<'a> {
    costs: Vec<(&'a str, u64)>,
    limits: Vec<(&'a str, Quota)>,
    rules: Vec<&'a str>,
    used: Vec<(&'a str, u64)>,
}

impl Fields {
    /// An unknown keyword is an error, because a misspelt `user` would silently skip its rules.
    pub fn parse(keywords: Option<&Bound<'_, PyDict>>, known: &[&[&str]]) -> PyResult<Self> {
        let mut fields = Self::default();
        for (name, value) in keywords.into_iter().flatten() {
            let name = name.cast::<PyString>()?.to_str()?;
            if !known.iter().any(|names| names.contains(&name)) {
                let known = known.concat().join(", ");
                return Err(PyTypeError::new_err(format!("unexpected keyword argument {name:?}; use {known}")));
            }
            if !value.is_none() {
                fields.set(name, &value).map_err(|error| naming(value.py(), name, error))?;
            }
        }
        Ok(fields)
    }

    fn set(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        match name {
            // `str` also takes the objects of `ipaddress`.
            "ip" => self.ip = Some(value.str()?.to_string_lossy().into_owned()).filter(|text| !text.is_empty()),
            "user" => self.user = Some(bytes(value)?),
            "plan" => self.plan = Some(bytes(value)?),
            "cost" => self.cost = Some(count(value)?),
            "costs" => self.costs = members(value, count)?,
            // A rule's own `hold` replaces this one.
            "limits" => self.limits = members(value, |limit| arguments::limit(limit, HOLD)?.map_err(error::bad_limit))?,
            "rules" if value.is_instance_of::<PyString>() => return Err(arguments::wrong_type("a list", value)),
            "rules" => self.rules = Some(value.try_iter()?.map(|rule| rule?.extract()).collect::<PyResult<_>>()?),
            "method" => self.method = bytes(value)?,
            "path" => self.path = bytes(value)?,
            "headers" => self.headers = members(value, bytes)?,
            "status" => self.status = Some(arguments::status(value)?),
            "used" => self.used = members(value, count)?,
            _ => self.permit = Some(value.cast::<PyString>()?.to_str()?.parse().map_err(error::of_policy)?),
        }
        Ok(())
    }

    pub fn find_address(&mut self, rules: &Snapshot) -> PyResult<()> {
        if let Some(text) = &self.ip {
            let address = forwarded_client(text.trim(), |hop| rules.client().trusts(hop));
            self.address = Some(address.map_err(|_| not_an_address("ip", text))?);
        }
        Ok(())
    }

    /// For a verb for which a missing address would silently skip rules.
    pub fn require_address(&mut self, rules: &Snapshot) -> PyResult<()> {
        let is_needed = self.permit.as_ref().is_none_or(Permit::needs_request) && rules.needs_address();
        if is_needed && self.ip.is_none() && rules.lacks_address(&self.request(&self.lists())) {
            return Err(error::no_address("the policy needs the client's address in `ip`"));
        }
        self.find_address(rules)
    }

    #[inline]
    pub fn lists(&self) -> Lists<'_> {
        let rules = self.rules.iter().flatten().map(String::as_str).collect();
        Lists { costs: borrowed(&self.costs), limits: borrowed(&self.limits), rules, used: borrowed(&self.used) }
    }

    #[inline]
    pub fn request<'a>(&'a self, lists: &'a Lists<'a>) -> Request<'a> {
        let request = Request::new()
            .user(self.user.as_deref().unwrap_or_default())
            .plan(self.plan.as_deref().unwrap_or_default())
            .cost(self.cost.unwrap_or(1))
            .method(&self.method)
            .path(&self.path)
            .headers(&self.headers)
            .costs(&lists.costs)
            .limits(&lists.limits);
        let request = if self.rules.is_some() { request.rules(&lists.rules) } else { request };
        self.address.map_or(request, |address| request.ip(address))
    }

    pub fn settlement<'a>(&'a self, lists: &'a Lists<'a>) -> Settlement<'a> {
        let settlement = Settlement::new().used(&lists.used);
        let settlement = self.status.map_or(settlement, |status| settlement.status(status.as_u16()));
        self.permit.as_ref().map_or(settlement, |permit| settlement.permit(permit))
    }
}

#[pyclass(frozen, module = "weirgate")]
#[derive(Default)]
pub struct Identity {
    pub identity: weirgate::http::Identity<'static>,
    pub ip: Option<IpAddr>,
    pub user: Option<Vec<u8>>,
    keywords: Option<Py<PyDict>>,
}

#[pymethods]
impl Identity {
    #[new]
    #[pyo3(signature = (**fields))]
    fn new(fields: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let Fields { ip, user, plan, cost, costs, limits, rules, .. } = Fields::parse(fields, &[CALLER])?;
        let ip = ip.map(|ip| address("ip", &ip)).transpose()?;
        // A client can post a name that is no text, and it must be limited like any other.
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut identity = weirgate::http::Identity::new().cost(cost.unwrap_or(1));
        if let Some(ip) = ip {
            identity = identity.ip(ip);
        }
        if let Some(user) = &user {
            identity = identity.user(text(user));
        }
        if let Some(plan) = &plan {
            identity = identity.plan(text(plan));
        }
        if let Some(rules) = rules {
            identity = identity.rules(rules);
        }
        identity = costs.into_iter().fold(identity, |identity, (unit, cost)| identity.unit_cost(unit, cost));
        identity = limits.into_iter().fold(identity, |identity, (rule, limit)| identity.limit(rule, limit));
        Ok(Self { identity, ip, user, keywords: fields.map(|fields| fields.clone().unbind()) })
    }

    /// The keywords that it was made with.
    #[getter]
    fn _fields<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.keywords.as_ref().map_or_else(|| Ok(PyDict::new(py)), |keywords| keywords.bind(py).copy())
    }
}

pub fn address(name: &str, text: &str) -> PyResult<IpAddr> {
    parse_address(text).ok_or_else(|| not_an_address(name, text))
}

fn not_an_address(name: &str, text: &str) -> PyErr {
    let excerpt: String = text.chars().take(60).collect();
    error::no_address(format_args!("`{name}` is not an IP address: {excerpt:?}"))
}

/// Adds the field's name to a `TypeError`.
fn naming(py: Python<'_>, field: &str, error: PyErr) -> PyErr {
    if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(format!("`{field}`: {}", error.value(py)))
    } else {
        error
    }
}

fn bytes(value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    Ok(arguments::key(value)?.into_owned())
}

/// The items of a dict, or of a framework's headers, which need not be a `Mapping`.
fn members<T>(
    mapping: &Bound<'_, PyAny>,
    convert: impl Fn(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<(String, T)>> {
    let items = mapping.getattr("items").map_err(|_| arguments::wrong_type("a mapping", mapping))?.call0()?;
    let member = |item: PyResult<Bound<'_, PyAny>>| {
        let item = item?;
        Ok((item.get_item(0)?.extract()?, convert(&item.get_item(1)?)?))
    };
    items.try_iter()?.map(member).collect()
}

fn borrowed<T: Copy>(members: &[(String, T)]) -> Vec<(&str, T)> {
    members.iter().map(|(name, value)| (name.as_str(), *value)).collect()
}
