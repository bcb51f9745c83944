//! JSON Lines: `{"time": 0.5, "key": "a", "cost": 2}`.

use std::borrow::Cow;
use std::{fmt, str};

use serde::Deserialize;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;
use weirgate::http::parse_address;

use super::json::{Key, scalar};
use super::request::{Field, Request, Unreadable, parse_cost, parse_status};
use super::time::trace_time;

const NAMES: [&str; 8] = ["time", "key", "cost", "ip", "user", "plan", "method", "path"];

/// The fields of one line, still as JSON.
#[derive(Default)]
pub struct Object<'a> {
    /// In the order of [`NAMES`].
    values: [Option<&'a RawValue>; NAMES.len()],
    /// Apart from the others, since a value that is no HTTP status is ignored and not refused.
    status: Option<u16>,
    unknown: Vec<Cow<'a, str>>,
    repeated: Option<&'static str>,
}

impl<'a> Object<'a> {
    pub fn read(line: &'a [u8]) -> Result<Self, Unreadable> {
        let line = str::from_utf8(line).map_err(|_| Unreadable::NotUtf8)?;
        serde_json::from_str(line).map_err(|_| Unreadable::NotJson)
    }

    pub fn has_only_trace_fields(&self) -> bool {
        self.unknown.is_empty()
    }

    /// Whether it names its client as a trace does. Servers have a `user` too, beside their own fields.
    pub fn has_trace_client(&self) -> bool {
        let [_, key, _, ip, user, ..] = self.values;
        key.is_some() || ip.is_some() || (user.is_some() && !self.has_any(&["request", "request_uri", "uri", "url"]))
    }

    /// No server's format has these.
    pub fn has_key_or_cost(&self) -> bool {
        let [_, key, cost, ..] = self.values;
        key.is_some() || cost.is_some()
    }

    /// Whether it looks like a message that a server logs between its requests.
    pub fn is_message(&self) -> bool {
        self.has_any(&["level"]) && self.has_any(&["msg", "message", "error"])
    }

    fn has_any(&self, names: &[&str]) -> bool {
        self.unknown.iter().any(|name| names.contains(&&**name))
    }

    pub fn into_request(self) -> Result<Request<'a>, Unreadable> {
        if let Some(name) = self.repeated {
            return Err(Unreadable::Repeated(name));
        }
        let mut texts: [Field; NAMES.len()] = Default::default();
        for ((text, value), name) in texts.iter_mut().zip(self.values).zip(NAMES) {
            if let Some(value) = value.filter(|value| value.get() != "null") {
                *text = Some(scalar(value.get().as_bytes()).ok_or(Unreadable::NotText(name))?);
            }
        }
        let [time, key, cost, ip, user, plan, method, path] = texts;
        let filled = |text: Field<'a>| text.filter(|text| !text.is_empty());
        let ip = filled(ip).map(|ip| parse_address(&ip).ok_or(Unreadable::Ip));
        Ok(Request {
            time: trace_time(trimmed(&time.ok_or(Unreadable::Missing("time"))?))?,
            cost: cost.map_or(Ok(1), |cost| parse_cost(trimmed(&cost)))?,
            key: filled(key),
            ip: ip.transpose()?,
            lacks_address: false,
            user: filled(user),
            plan: filled(plan),
            method: filled(method),
            path: filled(path),
            status: self.status,
            unknown: self.unknown,
        })
    }
}

fn trimmed(text: &[u8]) -> &str {
    str::from_utf8(text).unwrap_or_default().trim()
}

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: serde::Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Object::default())
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Key(name), value)) = map.next_entry::<_, &RawValue>()? {
            let bare = name.trim_ascii();
            let status = || scalar(value.get().as_bytes()).and_then(|text| parse_status(&text));
            match NAMES.iter().position(|n| n.eq_ignore_ascii_case(bare)) {
                Some(at) if self.values[at].is_some() => self.repeated = Some(NAMES[at]),
                Some(at) => self.values[at] = Some(value),
                None if bare.eq_ignore_ascii_case("status") && status().is_some() => self.status = status(),
                None => self.unknown.push(name),
            }
        }
        Ok(self)
    }
}
