//! The last good response, kept for a client that is over its limit.

mod key;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Response, StatusCode};
use lru::LruCache;

use self::key::Key;
use super::caller::Caller;
use super::degrade;
use super::headers::is_limit_header;

/// `Cache-Control` directives by which a response forbids being kept, or being served stale.
const FORBIDDING: [&str; 5] = ["private", "no-store", "no-cache", "must-revalidate", "proxy-revalidate"];

/// What an entry, and each header of it, takes beyond its text: nodes, slots and allocator slack.
const ENTRY_OVERHEAD: usize = 384;
const HEADER_OVERHEAD: usize = 160;

/// Settings of the cache that answers a limited `GET` with the last good response.
///
/// A response goes only to a request with the same URL, user, plan and headers as the one that it
/// was made for, so credentials under any header name keep users apart. It also goes only to the
/// same address, unless it says `Cache-Control: public`. Headers that name no one, such as
/// `Referer` and `X-Request-Id`, may differ, unless the response has them in `Vary`.
///
/// Only a 200 is kept, and not if it sets a cookie, says `private`, `no-store`, `no-cache`,
/// `must-revalidate` or `proxy-revalidate`, or has a body that is large or of unknown length.
#[derive(Clone, Debug)]
pub struct StaleCache {
    max_bytes: usize,
    max_body: usize,
    max_age: Duration,
    ignored: Vec<HeaderName>,
}

impl StaleCache {
    /// A cache of at most `max_bytes`, counting bodies, headers, keys and bookkeeping. The
    /// responses that were used longest ago make room.
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, max_body: 256 * 1024, max_age: Duration::from_secs(300), ignored: Vec::new() }
    }

    /// The largest body to keep. The default is 256 KiB.
    #[must_use]
    pub fn max_body(mut self, bytes: usize) -> Self {
        self.max_body = bytes;
        self
    }

    /// How old a response may be and still be served. The default is five minutes.
    #[must_use]
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = age;
        self
    }

    /// Lets requests differ in this header: a tracing id of your own, say. Never name a header
    /// that says who the caller is.
    #[must_use]
    pub fn ignore_header(mut self, name: HeaderName) -> Self {
        self.ignored.push(name);
        self
    }
}

pub(super) struct Store {
    settings: StaleCache,
    entries: Mutex<Entries>,
}

struct Entries {
    by_key: LruCache<Key, Arc<Entry>>,
    bytes: usize,
}

struct Entry {
    headers: Vec<(HeaderName, HeaderValue)>,
    body: Bytes,
    /// The request headers that `Vary` names, with the lines that the request had for each.
    varies: Vec<(HeaderName, Vec<HeaderValue>)>,
    received: Instant,
    /// The `Age` that it came with.
    prior_age: Duration,
    bytes: usize,
}

impl Store {
    pub(super) fn new(settings: StaleCache) -> Self {
        let entries = Entries { by_key: LruCache::unbounded(), bytes: 0 };
        Self { settings, entries: Mutex::new(entries) }
    }

    /// This request's place in the cache, if it is of a kind that has one.
    pub(super) fn slot(self: &Arc<Self>, request: &Parts, caller: &Caller<'_>) -> Option<Box<Slot>> {
        let headers = &request.headers;
        let cacheable = request.method == Method::GET
            && !headers.contains_key(header::RANGE)
            && !headers.contains_key(header::UPGRADE)
            && !has_directive(headers, &["no-store"]);
        cacheable.then(|| {
            Box::new(Slot {
                store: Arc::clone(self),
                key: Key::new(request, caller, &self.settings.ignored),
                request_headers: headers.clone(),
            })
        })
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The keys hold credentials.
        self.settings.fmt(f)
    }
}

impl Entries {
    fn remove(&mut self, key: &Key) {
        self.bytes -= self.by_key.pop(key).map_or(0, |entry| entry.bytes);
    }

    fn insert(&mut self, key: Key, entry: Entry, max_bytes: usize) {
        // A slow reader's response can end after a newer one.
        if self.by_key.peek(&key).is_some_and(|kept| kept.received > entry.received) {
            return;
        }
        self.remove(&key);
        self.bytes += entry.bytes;
        self.by_key.put(key, Arc::new(entry));
        while self.bytes > max_bytes
            && let Some((_, oldest)) = self.by_key.pop_lru()
        {
            self.bytes -= oldest.bytes;
        }
    }
}

/// One request's place in the cache: read if it is denied, written if it is allowed.
pub(super) struct Slot {
    store: Arc<Store>,
    key: Key,
    request_headers: HeaderMap,
}

impl Slot {
    /// The newest response that this request may be given.
    pub(super) fn stale(&self) -> Option<Response<Bytes>> {
        let found = {
            let by_key = &mut self.store.lock().by_key;
            [&self.key, &self.key.public()].map(|key| by_key.get(key).cloned())
        };
        let entry = (found.into_iter().flatten())
            .filter(|entry| entry.suits(&self.request_headers))
            .max_by_key(|entry| entry.received)?;
        let age = entry.received.elapsed();
        (age <= self.store.settings.max_age).then(|| entry.response(age))
    }

    /// Starts to keep `response`, whose body is `length` bytes, if it may be kept.
    pub(super) fn record<B>(self, response: &Response<B>, length: Option<u64>) -> Option<Box<Recording>> {
        let status = response.status();
        // These say nothing about the resource, so its last good response stands.
        if status.is_server_error()
            || matches!(status, StatusCode::NOT_MODIFIED | StatusCode::TOO_MANY_REQUESTS)
            || response.headers().contains_key(degrade::DEGRADED)
        {
            return None;
        }
        let Some((entry, length)) = self.entry(response, length) else {
            // The resource is gone, withheld or no longer fit to keep; so is what we had of it.
            let mut entries = self.store.lock();
            entries.remove(&self.key);
            entries.remove(&self.key.public());
            return None;
        };
        let is_public = has_directive(response.headers(), &["public"]);
        if !is_public {
            self.store.lock().remove(&self.key.public());
        }
        let recording = Box::new(Recording {
            key: if is_public { self.key.public() } else { self.key },
            store: self.store,
            entry,
            body: Vec::with_capacity(length),
            length,
        });
        // Nobody polls an empty body, so it has to be stored now.
        recording.append(&[])
    }

    /// An entry that lacks only its body, and the length of that.
    fn entry<B>(&self, response: &Response<B>, length: Option<u64>) -> Option<(Entry, usize)> {
        let (settings, headers) = (&self.store.settings, response.headers());
        let length = usize::try_from(length?).ok().filter(|&length| length <= settings.max_body)?;
        if response.status() != StatusCode::OK
            || headers.contains_key(header::SET_COOKIE)
            || headers.contains_key(header::TRAILER)
            || has_directive(headers, &FORBIDDING)
        {
            return None;
        }

        let mut bytes = ENTRY_OVERHEAD + self.key.len();
        // A copy, since the original may be a slice that keeps a whole read buffer alive.
        let mut keep = |name: &HeaderName, value: &HeaderValue| {
            bytes += HEADER_OVERHEAD + name.as_str().len() + value.len();
            HeaderValue::from_bytes(value.as_bytes()).expect("it was a header value")
        };
        let varies = items(headers, header::VARY)
            .map(|name| {
                let name = HeaderName::from_bytes(name).ok().filter(|name| name != "*")?;
                let lines = self.request_headers.get_all(&name).iter();
                let lines = lines.map(|line| keep(&name, line)).collect();
                Some((name, lines))
            })
            .collect::<Option<Vec<_>>>()?;
        let kept = (headers.iter().filter(|(name, _)| !is_limit_header(name)))
            .map(|(name, value)| (name.clone(), keep(name, value)))
            .collect();
        let bytes = (bytes + varies.len() * HEADER_OVERHEAD).checked_add(length)?;

        let age = headers.get(header::AGE).and_then(|age| age.to_str().ok()?.parse().ok());
        let entry = Entry {
            headers: kept,
            body: Bytes::new(),
            varies,
            received: Instant::now(),
            prior_age: Duration::from_secs(age.unwrap_or(0)),
            bytes,
        };
        (bytes <= settings.max_bytes).then_some((entry, length))
    }
}

impl Entry {
    fn suits(&self, request_headers: &HeaderMap) -> bool {
        self.varies.iter().all(|(name, lines)| request_headers.get_all(name).iter().eq(lines))
    }

    fn response(&self, age: Duration) -> Response<Bytes> {
        let mut response = Response::new(self.body.clone());
        let headers = response.headers_mut();
        headers.extend(self.headers.iter().cloned());
        headers.insert(header::AGE, age.saturating_add(self.prior_age).as_secs().into());
        headers.remove(header::CACHE_CONTROL);
        degrade::mark(headers, "stale");
        response
    }
}

/// A response on its way to the client, copied as it passes and stored once it is whole.
pub(super) struct Recording {
    store: Arc<Store>,
    key: Key,
    entry: Entry,
    body: Vec<u8>,
    length: usize,
}

impl Recording {
    /// Gives the recording back while it needs more.
    pub(super) fn append(mut self: Box<Self>, data: &[u8]) -> Option<Box<Self>> {
        let missing = (self.length - self.body.len()).checked_sub(data.len())?;
        self.body.extend_from_slice(data);
        if missing > 0 {
            return Some(self);
        }
        let Self { store, key, entry, body, .. } = *self;
        let entry = Entry { body: body.into(), ..entry };
        store.lock().insert(key, entry, store.settings.max_bytes);
        None
    }
}

/// The items of a header that is a list, over all its lines.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    (headers.get_all(name).into_iter())
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

fn has_directive(headers: &HeaderMap, directives: &[&str]) -> bool {
    items(headers, header::CACHE_CONTROL).any(|item| {
        let name = item.split(|&byte| byte == b'=').next().unwrap_or(item).trim_ascii();
        directives.iter().any(|directive| name.eq_ignore_ascii_case(directive.as_bytes()))
    })
}
