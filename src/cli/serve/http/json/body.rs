//! The JSON that describes a request.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::time::Duration;

use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Number, Value};
use weirgate::Quota;
use weirgate::http::forwarded_client;
use weirgate::policy::{Client, Permit};

use crate::serve::server::{Cause, ServerRefusal, trusts};

/// An unknown field is an error, because a misspelt `user` would silently skip its rules.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"ip": "192.0.2.1"}"#)]
pub struct Body {
    ip: Option<String>,
    /// A string or an integer.
    user: Option<Value>,
    pub plan: Option<String>,
    pub method: Option<String>,
    pub path: Option<String>,
    #[serde(default, deserialize_with = "optional")]
    pub cost: Option<u64>,
    headers: Option<BTreeMap<String, String>>,
    costs: Option<Members<Whole<u64>>>,
    /// The text of a limit, or an integer for a `concurrent` rule.
    limits: Option<Members<Value>>,
    rules: Option<Vec<String>>,

    #[serde(default, deserialize_with = "optional")]
    status: Option<u16>,
    used: Option<Members<Whole<u64>>>,
    permit: Option<String>,
}

/// Reads the JSON of `what`.
pub fn parse<T: DeserializeOwned>(text: &[u8], what: &str) -> Result<T, ServerRefusal> {
    // .NET and PowerShell begin UTF-8 with a byte-order mark.
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    serde_json::from_slice(text)
        .map_err(|error| ServerRefusal::new(Cause::Malformed, format!("the body is not the JSON of {what}: {error}")))
}

pub fn user_name(user: &Value) -> Result<String, ServerRefusal> {
    match user {
        Value::String(name) => Ok(name.clone()),
        id => Whole::<i128>::deserialize(id)
            .map(|id| id.0.to_string())
            .map_err(|_| ServerRefusal::new(Cause::Malformed, "`user` is neither a string nor a 64-bit integer")),
    }
}

impl Body {
    /// One of the fields that only a settlement has, if any is present.
    pub fn settlement_field(&self) -> Option<&'static str> {
        let fields =
            [("status", self.status.is_some()), ("used", self.used.is_some()), ("permit", self.permit.is_some())];
        fields.into_iter().find_map(|(name, present)| present.then_some(name))
    }

    /// Read as a forwarded address is, since frameworks give theirs with ports and brackets.
    pub fn ip(&self, client: &Client) -> Result<Option<IpAddr>, ServerRefusal> {
        let text = self.ip.as_deref().filter(|text| !text.is_empty());
        let ip = text.map(|text| forwarded_client(text.trim(), |hop| trusts(client, hop)));
        ip.transpose().map_err(|_| ServerRefusal::new(Cause::NoAddress, "`ip` is not an IP address"))
    }

    pub fn user(&self) -> Result<String, ServerRefusal> {
        self.user.as_ref().map_or(Ok(String::new()), user_name)
    }

    pub fn headers(&self) -> Vec<(&String, &String)> {
        self.headers.iter().flatten().collect()
    }

    pub fn costs(&self) -> Vec<(&str, u64)> {
        members(&self.costs).map(|(unit, cost)| (unit, cost.0)).collect()
    }

    pub fn used(&self) -> Vec<(&str, u64)> {
        members(&self.used).map(|(unit, used)| (unit, used.0)).collect()
    }

    pub fn limits(&self) -> Result<Vec<(&str, Quota)>, ServerRefusal> {
        let quota = |limit: &Value| match (limit.as_str(), Whole::deserialize(limit)) {
            (Some(text), _) => text.parse().map_err(|error: weirgate::Error| error.to_string()),
            // The rule's own `hold` replaces this one.
            (_, Ok(Whole(places))) => Ok(Quota::concurrent(places, Duration::from_secs(600))),
            _ => Err(r#"expected text such as "100/min", or a whole number for a concurrent rule"#.to_owned()),
        };
        let named = members(&self.limits).map(|(rule, limit)| match quota(limit) {
            Ok(quota) => Ok((rule, quota)),
            Err(error) => Err(ServerRefusal::new(Cause::Invalid, format!("the limit for rule {rule:?}: {error}"))),
        });
        named.collect()
    }

    pub fn rules(&self) -> Option<Vec<&str>> {
        self.rules.as_ref().map(|rules| rules.iter().map(String::as_str).collect())
    }

    pub fn status(&self) -> Result<Option<u16>, ServerRefusal> {
        match self.status {
            None | Some(100..=999) => Ok(self.status),
            Some(other) => {
                Err(ServerRefusal::new(Cause::Invalid, format!("`status` is {other}, which is no HTTP status")))
            }
        }
    }

    pub fn permit(&self) -> Result<Option<Permit>, ServerRefusal> {
        Ok(self.permit.as_deref().map(str::parse).transpose()?)
    }
}

/// An integer, which may be written as `1500.0`: many languages write every computed number so.
struct Whole<T>(T);

impl<'de, T: TryFrom<i128>> Deserialize<'de> for Whole<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = Number::deserialize(deserializer)?;
        // Beyond 2^53 a float stands for several integers.
        let exact = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() <= (1u64 << 53) as f64);
        let whole = number.as_i128().or(exact.map(|float| float as i128)).and_then(|whole| whole.try_into().ok());
        whole.map(Self).ok_or_else(|| serde::de::Error::custom(format!("{number} is not a whole number in range")))
    }
}

fn optional<'de, T: TryFrom<i128>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(Option::<Whole<T>>::deserialize(deserializer)?.map(|whole| whole.0))
}

/// An object's members. A map would drop one of two with the same name, which the policy refuses.
struct Members<V>(Vec<(String, V)>);

fn members<V>(object: &Option<Members<V>>) -> impl Iterator<Item = (&str, &V)> {
    object.iter().flat_map(|object| &object.0).map(|(name, value)| (name.as_str(), value))
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Members<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Object<V>(PhantomData<V>);

        impl<'de, V: Deserialize<'de>> Visitor<'de> for Object<V> {
            type Value = Members<V>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Members<V>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Members)
            }
        }

        deserializer.deserialize_map(Object(PhantomData))
    }
}
