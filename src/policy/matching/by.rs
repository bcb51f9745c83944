//! What a rule keeps its buckets by.

use std::fmt;

use crate::policy::error::{quoted, suggest};

/// One part of a bucket's key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum By {
    /// The client's address, [grouped](crate::policy::Client::group).
    Ip,
    /// The user.
    User,
    /// The method and the rule's most specific matching pattern or, in a rule
    /// without patterns, the clean path.
    Endpoint,
    /// The first value of this header.
    Header(String),
}

impl By {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        match lower.split_once(':') {
            Some((kind, name)) if kind.trim() == "header" => Ok(Self::Header(name.into())),
            _ => match lower.as_str() {
                "ip" => Ok(Self::Ip),
                "user" => Ok(Self::User),
                "endpoint" => Ok(Self::Endpoint),
                _ => Err(format!(
                    "cannot limit by {}; {}",
                    quoted(text),
                    suggest(&lower, &["ip", "user", "endpoint", "header:NAME"])
                )),
            },
        }
    }
}

/// As in a policy file: `ip`, `user`, `endpoint` or `header:NAME`.
impl fmt::Display for By {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::User => f.write_str("user"),
            Self::Endpoint => f.write_str("endpoint"),
            Self::Header(name) => write!(f, "header:{name}"),
        }
    }
}
