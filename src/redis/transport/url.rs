//! The URL of a store. No message here quotes the URL, since any part of a mistyped one may be a
//! password.

use std::fmt;

use percent_encoding::percent_decode_str;
use redis::{RedisConnectionInfo, RedisError};

use crate::Error;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::redis) struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Another server, as this one names it: no host means the same host.
    pub fn peer(&self, host: &str, port: u16) -> Self {
        let host = if host.is_empty() { &self.host } else { host.trim_matches(['[', ']']) };
        Self { host: host.to_owned(), port }
    }

    /// The server and the slot, if `error` is this server's MOVED or ASK.
    pub fn redirect(&self, error: &RedisError) -> Option<(Self, u16)> {
        let (node, slot) = error.redirect_node()?;
        let (host, port) = node.rsplit_once(':')?;
        Some((self.peer(host, port.parse().ok()?), slot))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

#[derive(Debug)]
pub(in crate::redis) enum Layout {
    Single,
    Cluster,
    /// One endpoint that passes each call on to the shard of its keys.
    Sharded,
    Sentinel {
        service: String,
        login: RedisConnectionInfo,
    },
}

impl Layout {
    /// Whether the keys of one script must share a slot.
    pub fn is_sharded(&self) -> bool {
        matches!(self, Self::Cluster | Self::Sharded)
    }
}

/// The contents of the PEM files that a URL names.
pub(in crate::redis) struct TlsOptions {
    pub ca: Option<Vec<u8>>,
    /// The client's certificate and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub name: Option<String>,
}

/// Everything that a URL says.
pub(in crate::redis) struct Target {
    pub layout: Layout,
    pub seeds: Vec<Address>,
    pub login: RedisConnectionInfo,
    pub tls: Option<TlsOptions>,
}

impl Target {
    /// The `url` crate cannot take this apart, because it allows only one host.
    pub fn parse(url: &str) -> Result<Self, Error> {
        const SCHEME: &str =
            "it must start with redis:// or rediss://, or one of those with +cluster, +sentinel or +sharded";
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(|| bad(SCHEME))?;
        let scheme = scheme.to_ascii_lowercase();
        let (transport, layout) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let secure = match transport {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(bad(SCHEME)),
        };

        let (userinfo, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if userinfo.split_once('?').is_some_and(|(_, tail)| tail.contains('=')) {
            return Err(bad("write @ as %40 and ? as %3F in passwords and parameters"));
        }
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let mut path = path.split('/').filter(|part| !part.is_empty());
        let mut options = Options::parse(query)?;

        let (layout, port) = match layout {
            "" => (Layout::Single, REDIS_PORT),
            "cluster" => (Layout::Cluster, REDIS_PORT),
            "sharded" => (Layout::Sharded, REDIS_PORT),
            "sentinel" => {
                let service = path
                    .next()
                    .ok_or_else(|| bad("name the master after the hosts, as in redis+sentinel://a,b,c/mymaster"))?;
                let service = decode(service)?;
                let login = login(options.sentinel_username.take(), options.sentinel_password.take());
                (Layout::Sentinel { service, login }, SENTINEL_PORT)
            }
            _ => return Err(bad(SCHEME)),
        };
        if options.sentinel_username.is_some() || options.sentinel_password.is_some() {
            return Err(bad("sentinel_username and sentinel_password need +sentinel"));
        }

        let seeds = hosts.split(',').map(|host| address(host.trim(), port));
        let seeds = seeds.collect::<Result<Vec<_>, _>>()?;
        if seeds.len() > 1 && matches!(layout, Layout::Single | Layout::Sharded) {
            return Err(bad("several hosts need +cluster or +sentinel after the scheme"));
        }

        let database = match (path.next().map(str::parse::<u32>), path.next()) {
            (None, _) => 0,
            (Some(Ok(number)), None) => number,
            _ => return Err(bad("the database must be a number, as in redis://host/2")),
        };
        // As for redis-cli, a lone word before the @ is the password.
        let (username, password) = userinfo.split_once(':').unwrap_or(("", userinfo));
        let login = login(Some(decode(username)?), Some(decode(password)?)).set_db(database.into());

        Ok(Self { layout, seeds, login, tls: options.certificates(secure)? })
    }

    /// `text` without any password, for what a server says may quote the command it was sent.
    pub fn scrub(&self, mut text: String) -> String {
        // Redis cuts the arguments that it quotes, and the front of a password would match nothing.
        text.truncate(text.find(", with args beginning with").unwrap_or(text.len()));
        let sentinel = match &self.layout {
            Layout::Sentinel { login, .. } => login.password(),
            _ => None,
        };
        let passwords = [self.login.password(), sentinel].into_iter().flatten().filter(|text| !text.is_empty());
        passwords.fold(text, |text, password| text.replace(password, "***"))
    }
}

#[derive(Default)]
struct Options {
    sentinel_username: Option<String>,
    sentinel_password: Option<String>,
    ca: Option<String>,
    cert: Option<String>,
    key: Option<String>,
    tls_name: Option<String>,
}

impl Options {
    fn parse(query: &str) -> Result<Self, Error> {
        let mut options = Self::default();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or(("", pair));
            let option = match name {
                "sentinel_username" => &mut options.sentinel_username,
                "sentinel_password" => &mut options.sentinel_password,
                "ca" => &mut options.ca,
                "cert" => &mut options.cert,
                "key" => &mut options.key,
                "tls_name" => &mut options.tls_name,
                _ => {
                    return Err(bad(
                        "the parameters are ca, cert, key, tls_name, sentinel_username and sentinel_password",
                    ));
                }
            };
            *option = Some(decode(value)?);
        }
        Ok(options)
    }

    fn certificates(self, secure: bool) -> Result<Option<TlsOptions>, Error> {
        if !secure {
            return match self.ca.or(self.cert).or(self.key).or(self.tls_name) {
                Some(_) => Err(bad("ca, cert, key and tls_name need TLS, which is rediss://")),
                None => Ok(None),
            };
        }
        let read = |name: &str, path: String| {
            std::fs::read(path).map_err(|error| bad(&format!("cannot read the {name} file: {error}")))
        };
        let identity = match (self.cert, self.key) {
            (None, None) => None,
            (Some(cert), Some(key)) => Some((read("cert", cert)?, read("key", key)?)),
            _ => return Err(bad("a client certificate needs both cert and key")),
        };
        let ca = self.ca.map(|path| read("ca", path)).transpose()?;
        Ok(Some(TlsOptions { ca, identity, name: self.tls_name }))
    }
}

fn bad(cause: &str) -> Error {
    Error::new(format!("bad Redis URL: {cause}"))
}

fn decode(text: &str) -> Result<String, Error> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(bad("an escape is not UTF-8; write a plain % as %25")),
    }
}

fn login(username: Option<String>, password: Option<String>) -> RedisConnectionInfo {
    let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
    if let Some(username) = username.filter(|text| !text.is_empty()) {
        // A user with no password must log in all the same, or the default user would be used.
        login = login.set_username(username).set_password("");
    }
    if let Some(password) = password.filter(|text| !text.is_empty()) {
        login = login.set_password(password);
    }
    login
}

fn address(text: &str, default_port: u16) -> Result<Address, Error> {
    let parsed = redis::parse_redis_url(&format!("redis://{text}"));
    let address = parsed.filter(|url| url.fragment().is_none()).and_then(|url| {
        let host = url.host_str()?.trim_matches(['[', ']']).to_owned();
        Some(Address { host, port: url.port().unwrap_or(default_port) })
    });
    address.ok_or_else(|| bad("write each host as NAME, NAME:PORT or [IPV6]:PORT"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seeds(target: &Target) -> Vec<String> {
        target.seeds.iter().map(Address::to_string).collect()
    }

    #[test]
    fn hosts_get_the_default_port_of_their_layout() {
        let target = Target::parse(" REDIS+cluster://a:7000, b,[::1]:7002/\n").unwrap();
        assert_eq!(seeds(&target), ["a:7000", "b:6379", "[::1]:7002"]);

        let target = Target::parse("rediss+sentinel://u:p@a,b:1/main/3?sentinel_password=s%26").unwrap();
        assert_eq!(seeds(&target), ["a:26379", "b:1"]);
        assert_eq!((target.login.username(), target.login.db()), (Some("u"), 3));
        assert!(target.tls.is_some());
        let Layout::Sentinel { service, login } = target.layout else { panic!("not Sentinel") };
        assert_eq!((&*service, login.password(), login.db()), ("main", Some("s&"), 0));
    }

    #[test]
    fn passwords_work_escaped_or_as_typed() {
        for (userinfo, password) in [
            (":p%40ss", "p@ss"),
            (":p@ss", "p@ss"),
            (":a/b+c==", "a/b+c=="),
            ("me:a:b,c#d?", "a:b,c#d?"),
            (":100%", "100%"),
            ("alone", "alone"),
        ] {
            let target = Target::parse(&format!("redis://{userinfo}@host/1")).unwrap();
            assert_eq!(target.login.password(), Some(password));
            assert_eq!(seeds(&target), ["host:6379"]);
        }
    }

    #[test]
    fn mistakes_are_named_and_never_quoted() {
        for (url, cause) in [
            ("hunter2", "must start with"),
            ("http://:hunter2@host", "must start with"),
            ("redis+hunter2://host", "must start with"),
            ("redis://:hunter2", "each host"),
            ("redis://user:hunter2", "each host"),
            ("redis://:hunter2@", "each host"),
            ("redis://:hunter2@host:99999", "each host"),
            ("redis://:hunter2@a,b", "+cluster"),
            ("redis://host/hunter2", "database"),
            ("redis://host?password=hunter2", "parameters are"),
            ("redis://host?sentinel_password=hunter2", "need +sentinel"),
            ("redis://:hunter2@host?ca=x", "rediss://"),
            ("rediss://:hunter2@host?cert=x", "both"),
            ("rediss://host?ca=/hunter2", "cannot read the ca file"),
            ("redis+sentinel://:hunter2@host", "name the master"),
            ("redis+sentinel://host/m?sentinel_password=a@hunter2", "%40"),
            ("redis://:hunter2%ff@host", "%25"),
        ] {
            let message = Target::parse(url).err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{url}: {message}");
        }
    }
}
