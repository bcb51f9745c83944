//! The last good response, kept for a client that is over its limit.

mod directives;
mod entries;
mod key;
mod validity;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Response, StatusCode};

use self::directives::{FORBIDDING, has_directive, instructs_caches, items};
use self::entries::{Entries, Entry};
use self::key::{Key, Url};
use self::validity::{Validities, Validity};
use super::caller::Caller;
use super::response::headers::{DEGRADED, is_limit_header};

/// What an entry, and each header of it, takes beyond its text: nodes, slots and allocator slack.
const ENTRY_OVERHEAD: usize = 576;
const HEADER_OVERHEAD: usize = 160;

/// Settings of the cache that answers a limited `GET` with the last good response.
///
/// A response goes only to a request with the same URL, user, plan and headers as the one that it
/// was made for, so credentials under any header name keep users apart. It also goes only to the
/// same address, unless it says `Cache-Control: public`. Headers that name no one, such as
/// `Referer` and `X-Request-Id`, may differ, unless the response has them in `Vary`.
///
/// Only a 200 is kept, and not if it sets a cookie, says `private`, `no-store`, `no-cache`,
/// `must-revalidate` or `proxy-revalidate`, or has a body that is large or of unknown length. It
/// is not served past its `s-maxage`, nor after a successful `POST`, `PUT`, `DELETE` or other unsafe
/// request to its URL.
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

pub(super) struct Cache {
    settings: StaleCache,
    entries: Mutex<Entries>,
    validities: Arc<Validities>,
}

impl Cache {
    pub(super) fn new(settings: StaleCache) -> Self {
        Self { entries: Mutex::new(Entries::new(settings.max_bytes)), validities: Arc::default(), settings }
    }

    /// What this request has to do with the cache, if anything.
    pub(super) fn access(
        self: &Arc<Self>,
        request: &Parts,
        has_body: bool,
        caller: &Caller<'_>,
    ) -> Option<Box<Access>> {
        let headers = &request.headers;
        // A body could say who is asking, or for what, and the cache cannot see it.
        let is_plain_get = request.method == Method::GET
            && !has_body
            && !headers.contains_key(header::RANGE)
            && !headers.contains_key(header::UPGRADE)
            && !has_directive(headers, &["no-store"]);
        (is_plain_get || !request.method.is_safe()).then(|| {
            let get = is_plain_get
                .then(|| Get { key: Key::new(request, caller, &self.settings.ignored), headers: headers.clone() });
            Box::new(Access { cache: Arc::clone(self), url: Url::of(request), get })
        })
    }

    /// Removes the entry under `key`, and any that is still on its way there.
    fn remove(&self, key: &Key) {
        self.validities.revoke(key);
        self.lock().remove(key);
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The keys hold credentials.
        self.settings.fmt(f)
    }
}

/// An undecided request that concerns the cache: a plain `GET`, or one that may change its URL.
pub(super) struct Access {
    cache: Arc<Cache>,
    url: Url,
    get: Option<Get>,
}

struct Get {
    key: Key,
    headers: HeaderMap,
}

impl Access {
    /// The newest response that this request may be given, now that it is denied.
    pub(super) fn stale(&self) -> Option<Response<Bytes>> {
        let Get { key, headers } = self.get.as_ref()?;
        let found = {
            let mut entries = self.cache.lock();
            [key, &key.public()].map(|key| entries.get(key))
        };
        let suitable = found.into_iter().flatten().filter(|entry| entry.suits(headers));
        Some(suitable.max_by_key(|entry| entry.requested)?.response())
    }

    /// Call it before the admitted request goes to the service.
    pub(super) fn admitted(self) -> Exchange {
        let Self { cache, url, get } = self;
        let Some(get) = get else { return Exchange::Write(Write { cache, urls: vec![url] }) };
        let validities = &cache.validities;
        let validities = [validities.hold(&url), validities.hold(&get.key), validities.hold(get.key.public())];
        Exchange::Read(Read { cache, get, requested: Instant::now(), validities })
    }
}

/// An admitted request whose response the cache has yet to see.
#[allow(clippy::large_enum_variant, reason = "there is one for each request, and it is boxed")]
pub(super) enum Exchange {
    Read(Read),
    Write(Write),
}

impl Exchange {
    /// Acts on the head of the response, whose body is `length` bytes. If that is to be kept, the
    /// recording needs to be shown it.
    pub(super) fn respond(self, status: StatusCode, headers: &HeaderMap, length: Option<u64>) -> Option<Recording> {
        match self {
            Self::Read(read) => read.record(status, headers, length),
            Self::Write(mut write) => {
                if status.is_client_error() || status.is_server_error() {
                    write.urls.clear();
                } else {
                    let locations = [header::LOCATION, header::CONTENT_LOCATION];
                    let others = locations.map(|name| write.urls[0].on_same_host(headers.get(name)?));
                    write.urls.extend(others.into_iter().flatten());
                }
                None
            }
        }
    }
}

/// An unsafe request. Dropping it invalidates its URLs (RFC 9111, section 4.4), so that a change
/// counts even if its client hangs up before the response.
pub(super) struct Write {
    cache: Arc<Cache>,
    urls: Vec<Url>,
}

impl Drop for Write {
    fn drop(&mut self) {
        self.urls.iter().for_each(|url| self.cache.validities.revoke(url));
    }
}

pub(super) struct Read {
    cache: Arc<Cache>,
    get: Get,
    requested: Instant,
    /// Of the URL, of the caller's own key and of the public key.
    validities: [Arc<Validity>; 3],
}

impl Read {
    fn record(self, status: StatusCode, headers: &HeaderMap, length: Option<u64>) -> Option<Recording> {
        // These say nothing about the resource, so its last good response stands.
        if status.is_server_error()
            || matches!(status, StatusCode::NOT_MODIFIED | StatusCode::TOO_MANY_REQUESTS)
            || headers.contains_key(DEGRADED)
        {
            return None;
        }
        let is_public = has_directive(headers, &["public"]);
        let entry = self.entry(headers, is_public, length).filter(|_| status == StatusCode::OK);
        let Self { cache, get: Get { key, .. }, .. } = self;
        if entry.is_none() || !is_public {
            cache.remove(&key.public());
        }
        let Some((entry, length)) = entry else {
            // The resource is gone, withheld or no longer fit to keep; so is what we had of it.
            cache.remove(&key);
            return None;
        };
        let key = if is_public {
            // The older response must not come back when this one expires or makes room.
            cache.remove(&key);
            key.public()
        } else {
            key
        };
        // Nobody polls an empty body, so it has to be stored now.
        Recording { cache, key, entry, body: Vec::with_capacity(length), length }.append(&[])
    }

    /// An entry that lacks only its body, and the length of that.
    fn entry(&self, headers: &HeaderMap, is_public: bool, length: Option<u64>) -> Option<(Entry, usize)> {
        let settings = &self.cache.settings;
        let length = usize::try_from(length?).ok().filter(|&length| length <= settings.max_body)?;
        if headers.contains_key(header::SET_COOKIE)
            || headers.contains_key(header::TRAILER)
            || has_directive(headers, &FORBIDDING)
        {
            return None;
        }

        let mut bytes = ENTRY_OVERHEAD + self.get.key.len();
        // A copy, since the original may be a slice that keeps a whole read buffer alive.
        let mut keep = |name: &HeaderName, value: &HeaderValue| {
            bytes += HEADER_OVERHEAD + name.as_str().len() + value.len();
            HeaderValue::from_bytes(value.as_bytes()).expect("it was a header value")
        };
        let varies = items(headers, header::VARY)
            .map(|name| {
                let name = HeaderName::from_bytes(name).ok().filter(|name| name != "*")?;
                let lines = self.get.headers.get_all(&name).iter();
                let lines = lines.map(|line| keep(&name, line)).collect();
                Some((name, lines))
            })
            .collect::<Option<Vec<_>>>()?;
        let kept = (headers.iter().filter(|(name, _)| !is_limit_header(name) && !instructs_caches(name)))
            .map(|(name, value)| (name.clone(), keep(name, value)))
            .collect();
        let bytes = (bytes + varies.len() * HEADER_OVERHEAD).checked_add(length)?;

        let prior_age = directives::age(headers);
        let allowed = directives::shared_max_age(headers).map_or(Duration::MAX, |age| age.saturating_sub(prior_age));
        let [url, own, public] = &self.validities;
        let entry = Entry {
            headers: kept,
            body: Bytes::new(),
            varies,
            requested: self.requested,
            prior_age,
            lifetime: allowed.min(settings.max_age),
            validities: [url, if is_public { public } else { own }].map(Arc::clone),
            bytes,
        };
        (bytes <= settings.max_bytes && !allowed.is_zero()).then_some((entry, length))
    }
}

/// A response on its way to the client, copied as it passes and stored once it is whole.
pub(super) struct Recording {
    cache: Arc<Cache>,
    key: Key,
    entry: Entry,
    body: Vec<u8>,
    length: usize,
}

impl Recording {
    /// Gives the recording back while it needs more.
    pub(super) fn append(mut self, data: &[u8]) -> Option<Self> {
        let missing = (self.length - self.body.len()).checked_sub(data.len())?;
        self.body.extend_from_slice(data);
        if missing > 0 {
            return Some(self);
        }
        self.cache.lock().insert(self.key, Entry { body: self.body.into(), ..self.entry });
        None
    }
}
