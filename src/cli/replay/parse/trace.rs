//! JSON Lines: `{"time": 0.5, "key": "a", "cost": 2}`.

use std::borrow::Cow;
use std::time::Duration;
use std::{fmt, str};

use serde::Deserialize;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Field, Request, Unreadable, micros, peer, timestamp_micros};

const NAMES: [&str; 8] = ["time", "key", "cost", "ip", "user", "plan", "method", "path"];

pub fn parse(line: &[u8]) -> Result<Request<'_>, Unreadable> {
    let line = str::from_utf8(line).map_err(|_| Unreadable::NotUtf8)?;
    let object: Object = serde_json::from_str(line).map_err(|_| Unreadable::NotJson)?;
    if let Some(name) = object.repeated {
        return Err(Unreadable::Repeated(name));
    }
    let mut texts: [Option<Cow<str>>; NAMES.len()] = Default::default();
    for ((text, value), name) in texts.iter_mut().zip(object.values).zip(NAMES) {
        if let Some(value) = value.filter(|value| value.get() != "null") {
            *text = Some(scalar(value.get()).ok_or(Unreadable::NotText(name))?);
        }
    }
    let [time, key, cost, ip, user, plan, method, path] = texts;
    let ip = field(ip).map(|ip| peer(&ip).ok_or(Unreadable::Ip));
    Ok(Request {
        time: parse_time(time.ok_or(Unreadable::NoTime)?.trim())?,
        cost: cost.map_or(Ok(1), |cost| parse_cost(cost.trim()))?,
        key: field(key),
        ip: ip.transpose()?,
        user: field(user),
        plan: field(plan),
        method: field(method),
        path: field(path),
        unknown: object.unknown,
    })
}

/// The text of a string or a number, so that `"7"` and `7` mean the same in every field.
fn scalar(json: &str) -> Option<Cow<'_, str>> {
    match json.as_bytes() {
        [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => Some(json[1..=inner.len()].into()),
        [b'"', ..] => serde_json::from_str(json).ok().map(Cow::Owned),
        [b'-' | b'0'..=b'9', ..] => Some(json.into()),
        _ => None,
    }
}

fn field(text: Option<Cow<'_, str>>) -> Field<'_> {
    Some(match text.filter(|text| !text.is_empty())? {
        Cow::Borrowed(text) => Cow::Borrowed(text.as_bytes()),
        Cow::Owned(text) => Cow::Owned(text.into_bytes()),
    })
}

fn parse_time(text: &str) -> Result<u64, Unreadable> {
    match text.parse::<f64>() {
        Ok(seconds) if seconds < 0.0 => Err(Unreadable::TooEarly),
        Ok(seconds) if seconds.is_finite() => {
            micros(Duration::try_from_secs_f64(seconds).map_err(|_| Unreadable::TooLate)?)
        }
        _ => timestamp_micros(text.parse().map_err(|_| Unreadable::TraceTime)?),
    }
}

fn parse_cost(text: &str) -> Result<u64, Unreadable> {
    // Data tools write 2 as 2.0. From 2^53 up, a float no longer says which integer it was.
    const EXACT: f64 = (1u64 << 53) as f64;
    text.parse().or_else(|_| match text.parse::<f64>() {
        Ok(cost) if cost.fract() == 0.0 && (0.0..EXACT).contains(&cost) => Ok(cost as u64),
        _ => Err(Unreadable::Cost),
    })
}

/// The fields of one line, still as JSON, in the order of [`NAMES`].
#[derive(Default)]
struct Object<'a> {
    values: [Option<&'a RawValue>; NAMES.len()],
    unknown: Vec<Cow<'a, str>>,
    repeated: Option<&'static str>,
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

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
        while let Some((Name(name), value)) = map.next_entry()? {
            let bare = name.trim_ascii();
            match NAMES.iter().position(|n| n.eq_ignore_ascii_case(bare)) {
                Some(at) if self.values[at].is_some() => self.repeated = Some(NAMES[at]),
                Some(at) => self.values[at] = Some(value),
                None => self.unknown.push(name),
            }
        }
        Ok(self)
    }
}
