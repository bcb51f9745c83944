//! What two requests must have in common to be given the same response.

use std::net::IpAddr;

use bytes::Bytes;
use http::Uri;
use http::header::{HOST, HeaderName, HeaderValue};
use http::request::Parts;

use crate::http::caller::{Caller, sent_uri};

/// Request headers that neither identify a caller nor choose a representation. Any other header is
/// part of the key, so that one we have never heard of costs a miss and cannot cause a leak.
const IMPERSONAL: &[&str] = &[
    // The connection and the client's own cache.
    "cache-control",
    "connection",
    "if-modified-since",
    "if-none-match",
    "keep-alive",
    "pragma",
    "priority",
    "te",
    "via",
    // The browser.
    "dnt",
    "referer",
    "upgrade-insecure-requests",
    "user-agent",
    // Tracing.
    "b3",
    "cf-ray",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "x-amz-cf-id",
    "x-amzn-trace-id",
    "x-azure-ref",
    "x-cloud-trace-context",
    "x-correlation-id",
    "x-request-id",
    "x-request-start",
];
const IMPERSONAL_PREFIXES: &[&str] = &["sec-ch-", "sec-fetch-", "x-b3-"];

/// These count as part of the address, since the service may believe one that the layer does not.
const ADDRESSES: [&str; 4] = ["cf-connecting-ip", "true-client-ip", "x-forwarded-for", "x-real-ip"];

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key {
    audience: Audience,
    /// Fields in full, each behind its length: no collision or respelling can join two callers.
    request: Bytes,
}

#[derive(PartialEq, Eq, Hash)]
enum Audience {
    Public,
    /// The client as the layer sees it, and the fields of the [`ADDRESSES`] headers.
    Address(Option<IpAddr>, Box<[u8]>),
}

impl Key {
    pub(super) fn new(request: &Parts, caller: &Caller<'_>, ignored: &[HeaderName]) -> Self {
        let (mut fields, mut claims) = (Vec::with_capacity(256), Vec::new());
        let push = |fields: &mut Vec<u8>, field: &[u8]| {
            fields.extend_from_slice(&field.len().to_ne_bytes());
            fields.extend_from_slice(field);
        };

        let uri = sent_uri(request);
        for field in [
            uri.scheme_str(),
            uri.authority().map(|authority| authority.as_str()),
            uri.path_and_query().map(|target| target.as_str()),
        ] {
            push(&mut fields, field.unwrap_or_default().as_bytes());
        }
        push(&mut fields, caller.user);
        push(&mut fields, caller.plan);

        let mut headers: Vec<_> = (request.headers.iter())
            .filter(|(name, _)| !is_impersonal(name.as_str()) && !ignored.contains(name))
            .collect();
        headers.sort_by_key(|(name, _)| name.as_str());
        for (name, value) in headers {
            let part = if ADDRESSES.contains(&name.as_str()) { &mut claims } else { &mut fields };
            push(part, name.as_ref());
            push(part, value.as_bytes());
        }

        let request = fields.into_boxed_slice().into();
        Self { audience: Audience::Address(caller.address, claims.into()), request }
    }

    /// The key of the same request from any address.
    pub(super) fn public(&self) -> Self {
        Self { audience: Audience::Public, request: self.request.clone() }
    }

    pub(super) fn len(&self) -> usize {
        match &self.audience {
            Audience::Public => self.request.len(),
            Audience::Address(_, claims) => self.request.len() + claims.len(),
        }
    }
}

/// The target of a request, whoever sent it and by whichever version of HTTP.
#[derive(Hash)]
pub(super) struct Url {
    host: String,
    path_and_query: String,
}

impl Url {
    pub(super) fn of(request: &Parts) -> Self {
        let host = request.headers.get(HOST).and_then(|host| host.to_str().ok());
        Self::new(sent_uri(request), host.unwrap_or_default())
    }

    /// The URL in a `Location` header, unless it is on another host.
    pub(super) fn on_same_host(&self, location: &HeaderValue) -> Option<Self> {
        let uri = Uri::try_from(location.as_bytes()).ok()?;
        Some(Self::new(&uri, &self.host)).filter(|other| other.host == self.host)
    }

    fn new(uri: &Uri, host: &str) -> Self {
        let host = uri.authority().map_or(host, |authority| authority.as_str());
        let host = host.strip_suffix(":80").or_else(|| host.strip_suffix(":443")).unwrap_or(host);
        let path_and_query = uri.path_and_query().map_or("/", |target| target.as_str());
        Self { host: host.to_ascii_lowercase(), path_and_query: path_and_query.into() }
    }
}

fn is_impersonal(name: &str) -> bool {
    IMPERSONAL.contains(&name) || IMPERSONAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
