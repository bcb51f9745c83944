//! The journal's lines, and the bans that they add up to. `docs/file-format.md` has the format.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use ahash::{HashMap, RandomState};
use ipnet::IpNet;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::target::Target;
use crate::policy::matching::networks::embedded_ipv4;
use crate::policy::request::Request;
use crate::stable_hash::random_words;

/// A new version of the list copies only the shards that change.
const SHARDS: usize = 256;

/// Whether to compact is asked once in this many lines.
const LINES_A_LOOK: usize = 256;

/// A place in the journal. If `last_line` no longer ends there, the journal has been replaced.
#[derive(Clone, Default)]
pub(crate) struct Cursor {
    /// In the store's own unit.
    pub(crate) position: u64,
    pub(crate) last_line: Vec<u8>,
}

/// Whole lines of the journal, up to its end.
#[derive(Default)]
pub(crate) struct Page {
    /// Whether they replace all that was read before.
    pub(crate) restarts: bool,
    pub(crate) text: Vec<u8>,
    /// Where they end.
    pub(crate) position: u64,
}

impl Page {
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub(crate) fn is_news(&self) -> bool {
        self.restarts || !self.text.is_empty()
    }
}

/// The line that bans `target` until `end`. An end of zero lifts the ban. A random word sets it apart from all others.
pub(super) fn line(target: &Target, end: u64) -> String {
    line_with(target, end, random_words::<1>()[0])
}

fn line_with(target: &Target, end: u64, word: u64) -> String {
    match target {
        Target::Network(network) => format!("ip {network} {end} {word:x}\n"),
        Target::User(name) => format!("user {} {end} {word:x}\n", utf8_percent_encode(name, NON_ALPHANUMERIC)),
    }
}

fn parse(line: &[u8]) -> Option<(Target, u64)> {
    let mut words = str::from_utf8(line).ok()?.split(' ');
    let target = match (words.next()?, words.next()?) {
        ("ip", network) => Target::Network(network.parse().ok().filter(|network: &IpNet| network.prefix_len() > 0)?),
        ("user", name) => Target::User(percent_decode_str(name).decode_utf8().ok()?.into()),
        _ => return None,
    };
    Some((target, words.next()?.parse().ok()?))
}

/// Each ban with its end, by a secret hash of its target. Bans that have ended stay until the journal is compacted.
#[derive(Clone, Default)]
pub(super) struct List {
    hasher: RandomState,
    shards: Vec<Arc<HashMap<u64, (Target, u64)>>>,
    /// For IPv4 and IPv6, a bit for each length of prefix that has been banned, from 1.
    prefixes: [u128; 2],
    lines: usize,
    pub(super) last_end: u64,
    pub(super) cursor: Cursor,
}

impl List {
    /// Applies `page`, and shows each new ban to `added`.
    pub(super) fn read(&mut self, page: &Page, now: u64, added: impl Fn(&Target)) {
        self.shards.resize_with(SHARDS, Arc::default);
        let (mut unreadable, mut last_has_gone) = (0, false);
        let lines = page.text.split_inclusive(|&byte| byte == b'\n');
        for line in lines.clone() {
            self.lines += 1;
            let Some((target, end)) = parse(line) else {
                unreadable += 1;
                continue;
            };
            let id = self.id_of(&target);
            let shard = Arc::make_mut(&mut self.shards[id as usize % SHARDS]);
            let old = if end > now {
                if let Target::Network(network) = target {
                    self.prefixes[usize::from(network.addr().is_ipv6())] |= 1 << (network.prefix_len() - 1);
                }
                added(&target);
                self.last_end = self.last_end.max(end);
                shard.insert(id, (target, end))
            } else {
                shard.remove(&id)
            };
            last_has_gone |= old.is_some_and(|(_, end)| end == self.last_end);
        }
        if last_has_gone {
            self.last_end = self.bans().map(|(_, end)| end).max().unwrap_or(0);
        }
        if unreadable > 0 {
            tracing::warn!("{unreadable} lines of the stored bans cannot be read, and are skipped");
        }
        self.cursor.position = page.position;
        lines.rev().take(1).for_each(|line| self.cursor.last_line = line.into());
    }

    fn id(&self, key: impl Hash) -> u64 {
        self.hasher.hash_one(key)
    }

    fn id_of(&self, target: &Target) -> u64 {
        match target {
            Target::Network(network) => self.id((0_u8, network)),
            Target::User(name) => self.id((1_u8, name.as_bytes())),
        }
    }

    fn end(&self, id: u64) -> Option<u64> {
        self.shards.get(id as usize % SHARDS)?.get(&id).map(|(_, end)| *end)
    }

    pub(super) fn end_of(&self, target: &Target) -> Option<u64> {
        self.end(self.id_of(target))
    }

    /// The latest end of the bans that cover `request`. As under `[deny]`, no spelling of an address escapes.
    pub(super) fn end_for(&self, request: &Request<'_>) -> Option<u64> {
        let mut end = self.end(self.id((1_u8, request.user)));
        let ip = request.ip.map(|ip| ip.to_canonical());
        let embedded = if let Some(IpAddr::V6(ip)) = &ip { embedded_ipv4(ip) } else { None };
        for ip in ip.into_iter().chain(embedded.map(IpAddr::V4)) {
            let mut prefixes = self.prefixes[usize::from(ip.is_ipv6())];
            while prefixes != 0 {
                let network = IpNet::new_assert(ip, prefixes.trailing_zeros() as u8 + 1).trunc();
                end = end.max(self.end(self.id((0_u8, &network))));
                prefixes &= prefixes - 1;
            }
        }
        end
    }

    pub(super) fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.len()).sum()
    }

    pub(super) fn bans(&self) -> impl Iterator<Item = (&Target, u64)> {
        self.shards.iter().flat_map(|shard| shard.values()).map(|(target, end)| (target, *end))
    }

    pub(super) fn in_force(&self, now: u64) -> impl Iterator<Item = (&Target, u64)> {
        self.bans().filter(move |(_, end)| *end > now)
    }

    /// The lines of the bans in force, once those are under half of the journal.
    pub(super) fn compacted(&self, now: u64) -> Option<String> {
        let is_due = self.lines.is_multiple_of(LINES_A_LOOK) && 2 * self.in_force(now).count() < self.lines;
        is_due.then(|| {
            let [word] = random_words();
            self.in_force(now).map(|(target, end)| line_with(target, end, word)).collect()
        })
    }
}
