//! Asking Sentinel or Cluster which server holds which keys.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use redis::{ErrorKind, RedisError, RedisResult, Value};

use super::connect::Connector;
use super::connection::Connection;
use super::url::{Address, Layout};

pub(in crate::redis) const SLOTS: u16 = 16384;

/// A run of slots and its master. Outside Cluster, one shard has them all.
pub(in crate::redis) type Shard = (RangeInclusive<u16>, Address);

pub(in crate::redis) fn whole(master: Address) -> Vec<Shard> {
    vec![(0..=SLOTS - 1, master)]
}

pub(in crate::redis) fn slot(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(hashed_part(key)) % SLOTS
}

/// What decides a key's slot: its hash tag, which in ours comes last, or else all of it.
pub(in crate::redis) fn hashed_part(key: &[u8]) -> &[u8] {
    key.strip_suffix(b"}").and_then(|key| key.rsplit(|byte| *byte == b'{').next()).unwrap_or(key)
}

/// Takes turns among the servers that know the layout.
pub(in crate::redis) struct TopologyPoller {
    /// The URL's hosts, then the other members that a cluster last listed.
    sources: Vec<Address>,
    turn: usize,
    connection: Option<Connection>,
}

impl TopologyPoller {
    pub fn new(connector: &Connector) -> Self {
        Self { sources: connector.target.seeds.clone(), turn: 0, connection: None }
    }

    /// Has the next source asked from now on, in case the present one is cut off from the rest.
    pub fn move_on(&mut self) {
        self.turn += 1;
        self.connection = None;
    }

    /// The layout according to the first source that answers.
    pub async fn survey(&mut self, connector: &Connector) -> Option<Vec<Shard>> {
        let mut fault = None;
        for _ in 0..self.sources.len() {
            let source = self.sources[self.turn % self.sources.len()].clone();
            match self.ask(connector, &source).await {
                Ok(shards) => return Some(shards),
                Err(error) => fault = Some((source, error)),
            }
            self.move_on();
        }
        let (source, error) = fault?;
        connector.report(&source, &error);
        None
    }

    async fn ask(&mut self, connector: &Connector, source: &Address) -> RedisResult<Vec<Shard>> {
        let target = &connector.target;
        let (login, service) = match &target.layout {
            Layout::Sentinel { service, login } => (login, Some(service)),
            _ => (&target.login, None),
        };
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(connector.connect(source, login).await?),
        };

        if let Some(service) = service {
            let mut command = redis::pipe();
            command.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service);
            let master: Option<(String, u16)> = connector.query(connection, &command).await?;
            let (host, port) = master.ok_or_else(|| unusable("Sentinel knows no master of that name"))?;
            return Ok(whole(source.peer(&host, port)));
        }

        let runs: Vec<Vec<Value>> = match connector.query(connection, redis::pipe().cmd("CLUSTER").arg("SLOTS")).await {
            Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => {
                let cure = "CLUSTER SLOTS is refused; a sharded Redis behind one endpoint needs +sharded in the URL, \
                            in place of +cluster";
                return Err((ErrorKind::InvalidClientConfig, cure, error.to_string()).into());
            }
            runs => runs?,
        };
        let mut host_names = HashMap::new();
        let mut sources = target.seeds.clone();
        let mut shards = Vec::new();
        for run in &runs {
            let [Value::Int(first), Value::Int(last), members @ ..] = &run[..] else { continue };
            let (Ok(first), Ok(last)) = (u16::try_from(*first), u16::try_from(*last)) else { continue };
            host_names.extend(members.iter().filter_map(|value| member(source, value).zip(host_name(value))));
            let members: Vec<_> = members.iter().map_while(|value| member(source, value)).collect();
            if let Some(master) = members.first().filter(|_| first <= last && last < SLOTS) {
                shards.push((first..=last, master.clone()));
            }
            for member in members {
                if !sources.contains(&member) {
                    sources.push(member);
                }
            }
        }
        if shards.is_empty() {
            return Err(unusable("the cluster has no slots assigned"));
        }
        self.turn = sources.iter().position(|known| known == source).unwrap_or(0);
        self.sources = sources;
        if let Some(tls) = &connector.tls {
            tls.announced.store(host_names.into());
        }
        Ok(shards)
    }
}

/// The `hostname` in a member's metadata, which follows its address, port and id.
fn host_name(value: &Value) -> Option<String> {
    let mut metadata: HashMap<String, String> = redis::from_redis_value_ref(value.as_sequence()?.get(3)?).ok()?;
    metadata.remove("hostname")
}

fn member(source: &Address, value: &Value) -> Option<Address> {
    let [host, Value::Int(port), ..] = value.as_sequence()? else { return None };
    let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
    Some(source.peer(&host.unwrap_or_default(), u16::try_from(*port).ok()?))
}

fn unusable(cause: &'static str) -> RedisError {
    (ErrorKind::InvalidClientConfig, cause).into()
}
