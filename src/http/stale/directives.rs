//! What a message's headers say about caching it (RFC 9111 and RFC 9213).

use std::time::Duration;

use http::header::{self, HeaderMap, HeaderName};

/// `Cache-Control` directives by which a response forbids being kept, or being served stale.
pub(super) const FORBIDDING: [&str; 5] = ["private", "no-store", "no-cache", "must-revalidate", "proxy-revalidate"];

/// The items of a header that is a list, over all its lines.
pub(super) fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    (headers.get_all(name).into_iter())
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

/// The argument of each `Cache-Control` directive called `name`. It is empty if there is none.
fn arguments<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    items(headers, header::CACHE_CONTROL).filter_map(|item| {
        let mut parts = item.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        parts.next()?.eq_ignore_ascii_case(name.as_bytes()).then(|| parts.next().unwrap_or_default())
    })
}

pub(super) fn has_directive(headers: &HeaderMap, names: &[&str]) -> bool {
    names.iter().any(|name| arguments(headers, name).next().is_some())
}

/// The age from which a shared cache may no longer serve the response, even as stale: its
/// `s-maxage`. One that cannot be read counts as zero.
pub(super) fn shared_max_age(headers: &HeaderMap) -> Option<Duration> {
    arguments(headers, "s-maxage").map(|text| seconds(text).unwrap_or_default()).min()
}

/// How long the response has already spent in other caches.
pub(super) fn age(headers: &HeaderMap) -> Duration {
    items(headers, header::AGE).next().and_then(seconds).unwrap_or_default()
}

fn seconds(text: &[u8]) -> Option<Duration> {
    let digits = str::from_utf8(text).ok()?.trim_matches('"');
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| Duration::from_secs(digits.parse().unwrap_or(u32::MAX).into()))
}

/// Whether some cache takes from this header how long it may keep a response. A CDN obeys its own
/// field, such as `CDN-Cache-Control`, in place of `Cache-Control`, and nginx obeys `X-Accel-Expires`.
pub(super) fn instructs_caches(name: &HeaderName) -> bool {
    let name = name.as_str();
    name.ends_with("cache-control")
        || matches!(name, "expires" | "surrogate-control" | "edge-control" | "x-accel-expires")
}
