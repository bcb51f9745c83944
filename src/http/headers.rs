//! The headers that tell a client where it stands. Their syntax lives here and nowhere else.

use std::ops::BitOr;
use std::time::Duration;

use http::header::{Entry, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use smallvec::SmallVec;

use crate::Quota;
use crate::policy::Verdict;

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// The largest integer of a structured field (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// A choice of limit headers, joined with `|`. A denial carries `Retry-After` whatever the choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimitHeaders(u8);

impl LimitHeaders {
    /// No limit header.
    pub const NONE: Self = Self(0);
    /// `RateLimit-Policy` and `RateLimit`, as the IETF draft defines them.
    pub const IETF: Self = Self(1);
    /// `X-RateLimit-Limit`: the capacity.
    pub const X_LIMIT: Self = Self(2);
    /// `X-RateLimit-Remaining`: what remains of the capacity.
    pub const X_REMAINING: Self = Self(4);
    /// `X-RateLimit-Reset`: seconds until the whole capacity is back.
    pub const X_RESET: Self = Self(8);
    /// All five headers, which is the layer's default.
    pub const ALL: Self = Self(15);

    /// Writes the headers of the rule that decided `verdict`. An exempt request gets none, and
    /// nor does one to which no rule applied.
    ///
    /// If the request was allowed and `headers` already tell of a tighter limit, such as that of
    /// an inner layer, they stay as they are.
    pub fn write(self, headers: &mut HeaderMap, verdict: &Verdict) {
        let Some(answer) = verdict.answer() else { return };
        let (capacity, remaining, reset) = match answer {
            Ok(allowed) => (allowed.capacity(), allowed.remaining(), allowed.reset_after()),
            Err(denied) => (denied.capacity(), denied.remaining(), denied.reset_after()),
        };
        let retry_after = answer.err().and_then(|denied| denied.retry_after()).map(retry_seconds);

        if self.has(Self::X_REMAINING) {
            match headers.entry(REMAINING) {
                Entry::Vacant(entry) => _ = entry.insert(number(remaining)),
                Entry::Occupied(entry) if answer.is_ok() && at_most(entry.get(), remaining) => return,
                Entry::Occupied(mut entry) => _ = entry.insert(number(remaining)),
            }
        }
        if self.has(Self::X_LIMIT) {
            headers.insert(LIMIT, number(capacity));
        }
        if self.has(Self::X_RESET) {
            headers.insert(RESET, number(seconds(reset)));
        }
        if self.has(Self::IETF)
            && let (Some(rule), Some(quota)) = (verdict.rule(), verdict.quota())
        {
            let more = answer.map_or(retry_after, |allowed| Some(seconds(allowed.refill_after())));
            let (count, window) = per_whole_seconds(quota);
            headers.insert(POLICY, item(rule, [(b'q', Some(count)), (b'w', Some(window))]));
            headers.insert(STATE, item(rule, [(b'r', Some(remaining)), (b't', more)]));
        }
        if let Some(wait) = retry_after {
            headers.insert(RETRY_AFTER, number(wait));
        }
    }

    fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for LimitHeaders {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Whether `name` says where one client stood at one moment.
pub(super) fn is_limit_header(name: &HeaderName) -> bool {
    [POLICY, STATE, LIMIT, REMAINING, RESET, RETRY_AFTER].contains(name)
}

fn seconds(duration: Duration) -> u64 {
    duration.as_secs().saturating_add(u64::from(duration.subsec_nanos() > 0))
}

/// A wait as `Retry-After` states it: never early, and never an invitation to retry at once.
pub(super) fn retry_seconds(wait: Duration) -> u64 {
    seconds(wait).max(1)
}

fn number(value: u64) -> HeaderValue {
    value.into()
}

fn at_most(value: &HeaderValue, bound: u64) -> bool {
    value.to_str().is_ok_and(|text| text.parse().is_ok_and(|value: u64| value <= bound))
}

/// The same rate over the fewest whole periods that make whole seconds: `5/500ms` is 10 in 1 s.
fn per_whole_seconds(quota: Quota) -> (u64, u64) {
    const SECOND: u32 = 1_000_000_000;
    let (mut divisor, mut rest) = (SECOND, quota.period().subsec_nanos());
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    let periods = SECOND / divisor;
    (quota.count().saturating_mul(periods.into()), quota.period().saturating_mul(periods).as_secs())
}

/// A structured-field item: `"rule";a=1;b=2`. A policy allows no name that would need escapes.
fn item(rule: &str, parameters: [(u8, Option<u64>); 2]) -> HeaderValue {
    let mut text = SmallVec::<[u8; 128]>::new();
    text.push(b'"');
    text.extend_from_slice(rule.as_bytes());
    text.push(b'"');
    for (name, value) in parameters {
        if let Some(value) = value {
            text.extend_from_slice(&[b';', name, b'=']);
            text.extend_from_slice(itoa::Buffer::new().format(value.min(MAX_INTEGER)).as_bytes());
        }
    }
    HeaderValue::from_bytes(&text).expect("rule names are printable ASCII")
}
