//! Whom a ban is for, and what is refused as a mistake.

use std::fmt;
use std::time::Duration;

use ipnet::IpNet;

use crate::policy::error::{Error, ErrorKind};
use crate::policy::matching::{Client, networks};

/// The shortest prefixes. No provider has more than such a network.
const WIDEST_IPV4: u8 = 8;
const WIDEST_IPV6: u8 = 16;
const LONGEST_NAME: usize = 256;
const LONGEST_DAYS: u64 = 366;

/// Whom to [ban](crate::policy::Policy::ban).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BanTarget {
    /// A network such as `203.0.113.0/24`, or an address, which stands for its [client](Client::group).
    Ip(String),
    /// A user, compared byte for byte.
    User(String),
}

impl BanTarget {
    /// An address or a network, as text or as anything that displays as one.
    pub fn ip(ip: impl ToString) -> Self {
        Self::Ip(ip.to_string())
    }

    /// The user of this name.
    pub fn user(user: impl Into<String>) -> Self {
        Self::User(user.into())
    }
}

/// A ban that is in force.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ban {
    /// Whom it blocks. Give this to [`unban`](crate::policy::Policy::unban).
    pub target: BanTarget,
    /// The time that it has left.
    pub ends_in: Duration,
}

/// A [`BanTarget`] in the one form that the journal has for it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    Network(IpNet),
    User(Box<str>),
}

impl Target {
    fn new(target: &BanTarget, client: &Client) -> Result<Self, String> {
        let text = match target {
            BanTarget::User(name) if (1..=LONGEST_NAME).contains(&name.len()) => {
                return Ok(Self::User((**name).into()));
            }
            BanTarget::User(name) => {
                return Err(format!("a banned user's name must have 1 to {LONGEST_NAME} bytes, not {}", name.len()));
            }
            BanTarget::Ip(text) => text,
        };
        let mut network = networks::parse(text)?.trunc();
        if !text.contains('/') {
            let group = client.group(network.addr());
            network =
                IpNet::new_assert(group, if group.is_ipv4() { client.ipv4_prefix() } else { client.ipv6_prefix() });
        }
        match if network.addr().is_ipv4() { WIDEST_IPV4 } else { WIDEST_IPV6 } {
            widest if network.prefix_len() < widest => {
                Err(format!("{network} is wider than a /{widest}, the most that one ban covers; check its prefix"))
            }
            _ => Ok(Self::Network(network)),
        }
    }

    /// An address goes without its prefix only where `client` would read it back so.
    pub(super) fn ban(&self, ends_in: Duration, client: &Client) -> Ban {
        let target = match self {
            Self::Network(IpNet::V4(network)) if network.prefix_len().min(client.ipv4_prefix()) == 32 => {
                BanTarget::ip(network.addr())
            }
            Self::Network(network) => BanTarget::ip(network),
            Self::User(name) => BanTarget::user(&**name),
        };
        Ban { target, ends_in }
    }
}

/// A name is escaped, since this goes to the log.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(network) => network.fmt(f),
            Self::User(name) => write!(f, "user {name:?}"),
        }
    }
}

/// A ban, or with no duration its lifting.
pub(crate) struct Edit {
    pub(super) target: Target,
    pub(crate) duration: Option<Duration>,
}

impl Edit {
    pub(crate) fn new(target: &BanTarget, duration: Option<Duration>, client: &Client) -> Result<Self, Error> {
        if duration.is_some_and(|duration| duration.is_zero() || duration > Duration::from_secs(LONGEST_DAYS * 86_400))
        {
            return Err(ErrorKind::BadRequest.error(format_args!(
                "a ban must last for more than no time, and at most {LONGEST_DAYS} days; use [deny] to block for good"
            )));
        }
        Ok(Self { target: Target::new(target, client).map_err(|why| ErrorKind::BadRequest.error(why))?, duration })
    }

    /// Logs that it has been stored.
    pub(crate) fn log(&self) {
        match self.duration {
            Some(duration) => tracing::info!("banned {} for {duration:?}", self.target),
            None => tracing::info!("lifted the ban of {}", self.target),
        }
    }

    pub(crate) fn ban(&self, client: &Client) -> Ban {
        self.target.ban(self.duration.unwrap_or_default(), client)
    }
}
