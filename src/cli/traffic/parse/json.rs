//! Picks the fields of interest out of a JSON object, in one pass.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::fields::{ByRole, Choice, Description, Names, Role, Values, Vocabulary};

/// The names to look for, as a tree: `request.ip` is `ip` within `request`.
pub struct Picker {
    nodes: Vec<Node>,
    /// The preferred name of the client's field.
    peer: Option<&'static str>,
    /// The ranks of the fields after which the rest of a line can be skipped, as a bit set.
    sufficient: Option<u128>,
    /// The name of the forwarded field that such a line has further on.
    forwarded: &'static str,
}

struct Node {
    key: &'static str,
    /// What the field stands for. Of two fields with one role, the lower rank wins.
    uses: Vec<(Choice, usize)>,
    children: Vec<Node>,
}

impl Picker {
    pub fn new(vocabulary: Vocabulary, description: &Description) -> Self {
        let mut nodes = Vec::new();
        for (rank, choice) in description.names(vocabulary).filter(|c| description.wants(c.role)).enumerate() {
            insert(&mut nodes, choice.name, (choice, rank));
        }
        let peer = description.names(vocabulary).find(|choice| choice.role == Role::Peer).map(|choice| choice.name);
        Self { nodes, peer, sufficient: None, forwarded: "" }
    }

    /// From now on, stops reading a line once it has given what `found` had of the time and the client.
    pub fn expect_like(&mut self, found: &Found) {
        let arrival = if found.values[Role::Arrival].is_some() { Role::Arrival } else { Role::Duration };
        let roles = [Role::Time, arrival, Role::Date, Role::Peer, Role::Logger];
        let roles = roles.into_iter().filter(|&role| found.values[role].is_some());
        let ranks = roles.fold(0, |ranks, role| ranks | bit(found.ranks[role]));
        // After any other name, a later line could have the preferred one.
        self.sufficient = Some(ranks).filter(|_| self.peer == Some(found.names[Role::Peer]));
        self.forwarded = found.names[Role::Forwarded];
    }

    pub fn forget(&mut self) {
        self.sufficient = None;
    }

    /// `None` if `line` is no JSON object.
    #[inline]
    pub fn read<'a>(&self, line: &'a str) -> Option<Found<'a>> {
        let mut found = Found { missing: self.sufficient, ..Found::default() };
        let mut json = serde_json::Deserializer::from_str(line);
        let whole = Level { nodes: &self.nodes, found: &mut found }.deserialize(&mut json).and_then(|()| json.end());
        if found.missing == Some(0) {
            found.names[Role::Forwarded] = self.forwarded;
        }
        (whole.is_ok() || found.missing == Some(0)).then_some(found)
    }
}

/// A dot may mean nesting or be part of a key, so both are looked for.
fn insert(nodes: &mut Vec<Node>, path: &'static str, usage: (Choice, usize)) {
    node(nodes, path).uses.push(usage);
    if let Some((parent, rest)) = path.split_once('.') {
        insert(&mut node(nodes, parent).children, rest, usage);
    }
}

fn node<'n>(nodes: &'n mut Vec<Node>, key: &'static str) -> &'n mut Node {
    let place = place(nodes, key).unwrap_or_else(|place| {
        nodes.insert(place, Node { key, uses: Vec::new(), children: Vec::new() });
        place
    });
    &mut nodes[place]
}

/// Nodes are sorted by length first, which settles most comparisons.
#[inline]
fn place(nodes: &[Node], key: &str) -> Result<usize, usize> {
    nodes.binary_search_by(|node| node.key.len().cmp(&key.len()).then_with(|| node.key.bytes().cmp(key.bytes())))
}

#[derive(Default)]
pub struct Found<'a> {
    /// Still as JSON.
    pub values: Values<'a>,
    pub names: Names,
    ranks: ByRole<usize>,
    /// What is still missing of [`Picker::sufficient`].
    missing: Option<u128>,
}

fn bit(rank: usize) -> u128 {
    1 << rank.min(127)
}

/// A key, borrowed unless it has an escape.
#[derive(Deserialize)]
pub struct Key<'a>(#[serde(borrow)] pub Cow<'a, str>);

struct Level<'s, 'a> {
    nodes: &'s [Node],
    found: &'s mut Found<'a>,
}

impl<'a> DeserializeSeed<'a> for Level<'_, 'a> {
    type Value = ();

    fn deserialize<D: serde::Deserializer<'a>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for Level<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        let Self { nodes, found } = self;
        while let Some(Key(key)) = map.next_key()? {
            match place(nodes, &key).ok().map(|place| &nodes[place]) {
                None => drop(map.next_value::<IgnoredAny>()?),
                Some(node) if !node.children.is_empty() => {
                    map.next_value_seed(Level { nodes: &node.children, found })?;
                }
                Some(node) => {
                    let value = map.next_value::<&RawValue>()?.get().as_bytes();
                    for &(Choice { role, name, .. }, rank) in &node.uses {
                        if found.values[role].is_none() || rank < found.ranks[role] {
                            (found.values[role], found.names[role], found.ranks[role]) = (Some(value), name, rank);
                        }
                        found.missing = found.missing.map(|ranks| ranks & !bit(rank));
                    }
                }
            }
            if found.missing == Some(0) {
                // The deserializer then fails on the rest, which costs less than an error made here.
                break;
            }
        }
        Ok(())
    }
}

/// The text of a string or a number, so that `"7"` and `7` mean the same in every field.
#[inline]
pub fn scalar(json: &[u8]) -> Option<Cow<'_, [u8]>> {
    match json {
        [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => Some(inner.into()),
        [b'"', ..] => serde_json::from_slice(json).ok().map(|text: String| text.into_bytes().into()),
        [b'-' | b'0'..=b'9', ..] => Some(json.into()),
        _ => None,
    }
}

/// As [`scalar`], but an array of strings is the lines of one header. Anything else is empty.
pub fn text(json: &[u8]) -> Cow<'_, [u8]> {
    let lines = || serde_json::from_slice(json).ok().map(|lines: Vec<String>| lines.join(",").into_bytes().into());
    scalar(json).or_else(lines).unwrap_or_default()
}

/// Makes JSON of what nginx writes: bytes that are not UTF-8, and `\xHH` without `escape=json`.
/// Otherwise a client could hide its requests with one such byte in a header.
pub fn repair(line: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(line);
    (matches!(text, Cow::Owned(_)) || text.contains("\\x")).then(|| text.replace("\\x", "\\u00"))
}

/// The string that `json` starts with. What follows it is not read.
pub fn leading_string(json: &[u8]) -> Option<Cow<'_, str>> {
    Key::deserialize(&mut serde_json::Deserializer::from_slice(json)).ok().map(|Key(text)| text)
}

/// The line that Docker, Fluent Bit, Google Cloud, journald or CloudWatch has wrapped in an object.
pub fn unwrap(line: &[u8]) -> Option<Cow<'_, str>> {
    #[derive(Deserialize)]
    struct Wrapper<'a> {
        #[serde(borrow, alias = "textPayload", alias = "MESSAGE")]
        log: Cow<'a, str>,
        /// A trace may have a field of the same name.
        #[serde(alias = "ip", alias = "user", alias = "httpRequest")]
        key: Option<IgnoredAny>,
    }
    /// Many objects have a `message`, so it takes a second field to tell.
    #[derive(Deserialize)]
    struct Event<'a> {
        #[serde(borrow)]
        message: Cow<'a, str>,
        #[serde(rename = "ingestionTime")]
        _ingested: IgnoredAny,
    }
    match serde_json::from_slice::<Wrapper>(line) {
        Ok(wrapper) => wrapper.key.is_none().then_some(wrapper.log),
        Err(_) => serde_json::from_slice(line).ok().map(|event: Event| event.message),
    }
}
