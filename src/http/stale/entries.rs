//! The kept responses, within a budget of bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Response;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use lru::LruCache;

use super::key::Key;
use super::validity::Validity;
use crate::http::response::headers::mark_degraded;

pub(super) struct Entry {
    pub(super) headers: Vec<(HeaderName, HeaderValue)>,
    pub(super) body: Bytes,
    /// The request headers that `Vary` names, with the lines that the request had for each.
    pub(super) varies: Vec<(HeaderName, Vec<HeaderValue>)>,
    /// When the service was asked. The time that it took counts towards the age.
    pub(super) requested: Instant,
    /// The `Age` that it came with.
    pub(super) prior_age: Duration,
    /// For how long after `requested` it may be served.
    pub(super) lifetime: Duration,
    /// Of its URL and of its key.
    pub(super) validities: [Arc<Validity>; 2],
    pub(super) bytes: usize,
}

impl Entry {
    fn is_usable(&self) -> bool {
        self.requested.elapsed() < self.lifetime && !self.validities.iter().any(|validity| validity.is_revoked())
    }

    pub(super) fn suits(&self, request_headers: &HeaderMap) -> bool {
        self.is_usable() && self.varies.iter().all(|(name, lines)| request_headers.get_all(name).iter().eq(lines))
    }

    pub(super) fn response(&self) -> Response<Bytes> {
        let mut response = Response::new(self.body.clone());
        let headers = response.headers_mut();
        headers.extend(self.headers.iter().cloned());
        headers.insert(header::AGE, self.requested.elapsed().saturating_add(self.prior_age).as_secs().into());
        mark_degraded(headers, "stale");
        response
    }
}

pub(super) struct Entries {
    by_key: LruCache<Key, Arc<Entry>>,
    bytes: usize,
    max_bytes: usize,
}

impl Entries {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { by_key: LruCache::unbounded(), bytes: 0, max_bytes }
    }

    pub(super) fn get(&mut self, key: &Key) -> Option<Arc<Entry>> {
        self.by_key.get(key).cloned()
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.bytes -= self.by_key.pop(key).map_or(0, |entry| entry.bytes);
    }

    pub(super) fn insert(&mut self, key: Key, entry: Entry) {
        // A slow reader's response can end after a newer one.
        if self.by_key.peek(&key).is_some_and(|kept| kept.requested > entry.requested) {
            return;
        }
        self.remove(&key);
        if !entry.is_usable() {
            return;
        }
        self.bytes += entry.bytes;
        self.by_key.put(key, Arc::new(entry));
        while self.bytes > self.max_bytes
            && let Some((_, oldest)) = self.by_key.pop_lru()
        {
            self.bytes -= oldest.bytes;
        }
    }
}
