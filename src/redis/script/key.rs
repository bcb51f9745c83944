//! The names of keys in Redis. They are a stored format: see `docs/redis-format.md`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest::{SHA256, digest};

use super::quota::{Kind, ScriptQuota};
use crate::Error;
use crate::policy::runtime::entry::Role;

const VERSION: &str = "v1";
const LONGEST_TEXT: usize = 64;
/// 128 bits of SHA-256, so that nobody can find a key that shares another's bucket.
const DIGEST_BYTES: usize = 16;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A limit that is kept in Redis, and one key of it.
#[derive(Clone, Copy)]
pub(in crate::redis) struct SharedKey<'a> {
    pub name: &'a str,
    pub limit: ScriptQuota,
    pub lease: bool,
    pub identity: Identity<'a>,
    /// What the key goes by in this server's cache. It differs between limits, and between quotas
    /// of one limit unless that is adjustable.
    pub id: u64,
}

/// What tells a key from the others of its limit.
#[derive(Clone, Copy, Hash)]
pub(in crate::redis) enum Identity<'a> {
    Bytes(&'a [u8]),
    /// The digest of such bytes.
    Digest(u128),
    /// What is kept beside the bucket of this digest, in its slot: its settled failures, or its record of permits.
    Failures(u128),
    Permits(u128),
    /// Likewise, the count of the client that has this name.
    Share(u128, u64),
    /// Not a key of the limit, but the marker of the shape that has this name.
    Shape(&'a str),
}

impl Identity<'_> {
    /// That of a rule's key in any role but a share.
    pub fn of(role: Role, digest: u128) -> Self {
        if role == Role::Failures { Self::Failures(digest) } else { Self::Digest(digest) }
    }
}

/// What every key of a store begins with.
pub(in crate::redis) fn stem(prefix: &str) -> Result<String, Error> {
    if prefix.contains(['{', '}']) {
        return Err(Error::new("the Redis prefix cannot hold braces: Cluster would put every key on one shard"));
    }
    if prefix.contains(|c: char| c.is_control() || c.is_whitespace()) {
        return Err(Error::new("the Redis prefix cannot hold spaces or control characters"));
    }
    check_length("the Redis prefix", prefix)?;
    Ok(format!("{prefix}:{VERSION}:"))
}

pub(in crate::redis) fn check_length(what: &str, text: &str) -> Result<(), Error> {
    match text.len() {
        1..=LONGEST_TEXT => Ok(()),
        length => Err(Error::new(format!("{what} must have 1 to {LONGEST_TEXT} bytes, not {length}"))),
    }
}

/// The key in Redis. Hashing keeps its length fixed,
/// API keys out of Redis, and a client's braces out of Cluster's routing.
pub(in crate::redis) fn key(stem: &str, &SharedKey { name, limit, identity, .. }: &SharedKey<'_>) -> Vec<u8> {
    let mut key = Vec::with_capacity(stem.len() + name.len() + 4 + 2 * DIGEST_BYTES);
    let digest_of = |bytes| *digest(&SHA256, bytes).as_ref().first_chunk().expect("it has 32 bytes");
    let (beside, digest) = match identity {
        Identity::Bytes(bytes) => (None, digest_of(bytes)),
        Identity::Shape(name) => (None, digest_of(name.as_bytes())),
        Identity::Digest(digest) => (None, digest.to_be_bytes()),
        Identity::Failures(digest) => (Some("failures:{"), digest.to_be_bytes()),
        Identity::Permits(digest) => (Some("permits:{"), digest.to_be_bytes()),
        Identity::Share(digest, _) => (Some(":{"), digest.to_be_bytes()),
    };
    if let Some(what) = beside {
        key.extend_from_slice(stem.as_bytes());
        if let Identity::Share(_, client) = identity {
            key.extend_from_slice(b"share:");
            key.extend(hex(&client.to_be_bytes()));
        }
        key.extend_from_slice(what.as_bytes());
    }
    key.extend_from_slice(stem.as_bytes());
    if let Identity::Shape(_) = identity {
        key.extend_from_slice(b"~shape:");
    }
    for text in utf8_percent_encode(name, ESCAPED) {
        key.extend_from_slice(text.as_bytes());
    }
    key.extend_from_slice(match limit.kind {
        Kind::Bucket | Kind::Fading if limit.adjustable => b":at:",
        Kind::Leaky if limit.adjustable => b":al:",
        Kind::Bucket | Kind::Fading => b":tb:",
        Kind::Leaky => b":lb:",
        Kind::Fixed => b":fw:",
        Kind::Sliding => b":sw:",
        Kind::Log => b":sl:",
        Kind::Concurrent => b":cc:",
        Kind::Lockout | Kind::Permits => b":lo:",
    });
    key.extend(hex(&digest));
    key.extend(beside.map(|_| b'}'));
    key
}

/// What `key` has in common with the other keys of its limit.
pub(in crate::redis) fn without_digest(mut key: Vec<u8>) -> Vec<u8> {
    key.truncate(key.len() - 2 * DIGEST_BYTES);
    key
}

fn hex(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.iter().flat_map(|byte| [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]))
}
