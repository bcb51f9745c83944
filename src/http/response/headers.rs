//! The headers that tell a client where it stands. Their syntax lives here and nowhere else.

use std::ops::BitOr;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};

use crate::policy::Verdict;
use crate::policy::runtime::judge::Ruling;
use crate::{Algorithm, Allowed, Quota, Reason};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
pub(crate) const DEGRADED: HeaderName = HeaderName::from_static("weirgate-degraded");
const OUTAGE: HeaderName = HeaderName::from_static("weirgate-outage");

/// The largest integer of a structured field (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// A choice of limit headers, joined with `|`. A denial carries `Retry-After` whatever the choice.
///
/// With any but [`NONE`](Self::NONE), an [outage's](Verdict::is_outage) answer carries
/// `Weirgate-Outage: true`.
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
    /// nor does a blocked one or one to which no rule applied.
    ///
    /// If the request was allowed and `headers` already tell of a tighter limit, such as that of
    /// an inner layer, they stay as they are.
    pub fn write(self, headers: &mut HeaderMap, verdict: &Verdict) {
        let quota = verdict.quota();
        let rule = verdict.rule().map(str::as_bytes).zip(quota.as_ref());
        let denied = match (verdict.answer().transpose(), rule) {
            (Ok(allowed), _) => return self.pending(verdict.is_outage(), rule.zip(allowed.as_ref())).write(headers),
            (Err(_), None) => return,
            (Err(denied), Some(_)) => denied,
        };
        let wait = denied.retry_after().map(retry_seconds);
        // Where a limit could not be checked, nobody knows what remains of it.
        let chosen = if denied.reason() == Reason::Unavailable { Self::NONE } else { self };
        let rule = rule.filter(|_| chosen.has(Self::IETF));
        let mut pending = PendingHeaders {
            chosen,
            outage: verdict.is_outage() && self != Self::NONE,
            capacity: denied.capacity(),
            remaining: denied.remaining(),
            reset: seconds(denied.reset_after()),
            more: wait,
            policy: rule.map(|(rule, quota)| policy(rule, quota)),
        };
        // A denial replaces the headers of any other limit.
        if chosen.has(Self::X_REMAINING) {
            headers.remove(REMAINING);
        }
        pending.write(headers);
        if let Some(wait) = wait {
            headers.insert(RETRY_AFTER, number(wait));
        }
    }

    /// The headers of an allowed request, for a response that does not exist yet.
    #[inline(always)]
    pub(crate) fn of_ruling(self, ruling: &Ruling<'_>) -> PendingHeaders {
        let rule = ruling.deciding.map(|entry| (entry.rule().name.as_bytes(), &entry.key.limit.quota));
        self.pending(ruling.is_outage(), rule.zip(ruling.allowed()))
    }

    /// Times take a division each, so only those that will be sent are worked out.
    #[inline(always)]
    fn pending(self, outage: bool, deciding: Option<((&[u8], &Quota), &Allowed)>) -> PendingHeaders {
        let outage = outage && self != Self::NONE;
        let Some(((rule, quota), allowed)) = deciding.filter(|_| self != Self::NONE) else {
            return PendingHeaders { outage, ..PendingHeaders::NONE };
        };
        PendingHeaders {
            chosen: self,
            outage,
            capacity: allowed.capacity(),
            remaining: allowed.remaining(),
            reset: if self.has(Self::X_RESET) { seconds(allowed.reset_after()) } else { 0 },
            more: self.has(Self::IETF).then(|| effective_window(quota, allowed)).flatten(),
            policy: self.has(Self::IETF).then(|| policy(rule, quota)),
        }
    }

    #[inline]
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

/// The limit headers of one decision. It is kept small, since it moves with the response's future.
pub(crate) struct PendingHeaders {
    chosen: LimitHeaders,
    outage: bool,
    capacity: u64,
    remaining: u64,
    reset: u64,
    /// The `t` of `RateLimit`.
    more: Option<u64>,
    /// The text of `RateLimit-Policy`, if the IETF's headers are chosen.
    policy: Option<Box<[u8]>>,
}

impl PendingHeaders {
    const NONE: Self = Self {
        chosen: LimitHeaders::NONE,
        outage: false,
        capacity: 0,
        remaining: 0,
        reset: 0,
        more: None,
        policy: None,
    };

    /// Writes them, unless `headers` already tell of a limit with no more left.
    #[inline(always)]
    pub(crate) fn write(&mut self, headers: &mut HeaderMap) {
        if self.chosen != LimitHeaders::NONE || self.outage {
            self.write_chosen(headers);
        }
    }

    fn write_chosen(&mut self, headers: &mut HeaderMap) {
        if self.outage {
            headers.insert(OUTAGE, const { HeaderValue::from_static("true") });
        }
        if self.chosen.has(LimitHeaders::X_REMAINING)
            && let Some(theirs) = headers.insert(REMAINING, number(self.remaining))
            && at_most(&theirs, self.remaining)
        {
            headers.insert(REMAINING, theirs);
            return;
        }
        if self.chosen.has(LimitHeaders::X_LIMIT) {
            headers.insert(LIMIT, number(self.capacity));
        }
        if self.chosen.has(LimitHeaders::X_RESET) {
            headers.insert(RESET, number(self.reset));
        }
        if let Some(policy) = self.policy.take() {
            self.write_ietf(headers, policy);
        }
    }

    fn write_ietf(&self, headers: &mut HeaderMap, policy: Box<[u8]>) {
        let name_end = 1 + policy[1..].iter().position(|&byte| byte == b'"').unwrap_or(0);
        let state = item(&policy[1..name_end], (b'r', self.remaining), (b't', self.more));
        let value = |text| HeaderValue::from_maybe_shared(Bytes::from(text)).expect("rule names are printable ASCII");
        headers.insert(POLICY, value(policy));
        headers.insert(STATE, value(state));
    }
}

/// Whether `name` says where one client stood at one moment.
pub(crate) fn is_limit_header(name: &HeaderName) -> bool {
    [POLICY, STATE, LIMIT, REMAINING, RESET, RETRY_AFTER, OUTAGE].contains(name)
}

/// Says where a degraded response came from, and keeps it out of caches that would give it to
/// clients within their limit.
pub(crate) fn mark_degraded(headers: &mut HeaderMap, source: &'static str) {
    headers.insert(DEGRADED, HeaderValue::from_static(source));
    headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
}

fn seconds(duration: Duration) -> u64 {
    duration.as_secs().saturating_add(u64::from(duration.subsec_nanos() > 0))
}

/// The `t` of an admission. A client may spend `r` within `t` seconds, so `t` is long enough for
/// the quota's lasting rate to earn `r`. A fixed window is the exception: all that remains of it
/// may be spent before it ends. Places in flight have no rate.
fn effective_window(quota: &Quota, allowed: &Allowed) -> Option<u64> {
    let refill = seconds(allowed.refill_after());
    match quota.algorithm() {
        Algorithm::FixedWindow => return Some(refill),
        Algorithm::Concurrent => return None,
        _ => {}
    }
    let earning = u128::from(allowed.remaining()) * quota.period().as_nanos();
    let earning = earning.div_ceil(u128::from(quota.count().max(1)) * 1_000_000_000);
    Some(refill.max(earning.try_into().unwrap_or(u64::MAX)))
}

/// A wait as `Retry-After` states it: never early, and never an invitation to retry at once.
pub(crate) fn retry_seconds(wait: Duration) -> u64 {
    seconds(wait).max(1)
}

/// Most numbers here are small, and those need no allocation.
#[inline(always)]
fn number(value: u64) -> HeaderValue {
    const SMALL: usize = 10_000;
    /// `0000`, `0001` and so on, end to end.
    static DIGITS: &str = match str::from_utf8(
        &const {
            let mut digits = [0; 4 * SMALL];
            let mut at = 0;
            while at < digits.len() {
                digits[at] = b'0' + (at / 4 / [1000, 100, 10, 1][at % 4] % 10) as u8;
                at += 1;
            }
            digits
        },
    ) {
        Ok(digits) => digits,
        Err(_) => unreachable!(),
    };

    if value >= SMALL as u64 {
        return value.into();
    }
    let end = 4 * (value as usize + 1);
    let length = 1 + usize::from(value >= 10) + usize::from(value >= 100) + usize::from(value >= 1000);
    HeaderValue::from_static(&DIGITS[end - length..end])
}

/// The text of `RateLimit-Policy`.
fn policy(rule: &[u8], quota: &Quota) -> Box<[u8]> {
    let (count, window) = per_whole_seconds(quota);
    if quota.algorithm() == Algorithm::Concurrent {
        let places = item(rule, (b'q', quota.count()), (b'w', None));
        return [&places[..], br#";qu="concurrent-requests""#].concat().into();
    }
    // Months differ in length.
    item(rule, (b'q', count), (b'w', (!quota.is_monthly()).then_some(window)))
}

fn at_most(value: &HeaderValue, bound: u64) -> bool {
    value.to_str().is_ok_and(|text| text.parse().is_ok_and(|value: u64| value <= bound))
}

/// The same rate over the fewest whole periods that make whole seconds: `5/500ms` is 10 in 1 s.
fn per_whole_seconds(quota: &Quota) -> (u64, u64) {
    const SECOND: u32 = 1_000_000_000;
    let (mut divisor, mut rest) = (SECOND, quota.period().subsec_nanos());
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    let periods = SECOND / divisor;
    (quota.count().saturating_mul(periods.into()), quota.period().saturating_mul(periods).as_secs())
}

/// A structured-field item: `"rule";a=1;b=2`. A policy allows no name that would need escapes.
fn item(rule: &[u8], first: (u8, u64), second: (u8, Option<u64>)) -> Box<[u8]> {
    let [mut a, mut b] = [itoa::Buffer::new(); 2];
    let (a, b) = (a.format(first.1.min(MAX_INTEGER)), second.1.map(|value| b.format(value.min(MAX_INTEGER))));
    // The exact length, so that it becomes a header value without a second allocation.
    let mut text = Vec::with_capacity(rule.len() + 5 + a.len() + b.map_or(0, |b| 3 + b.len()));
    text.push(b'"');
    text.extend_from_slice(rule);
    text.extend_from_slice(&[b'"', b';', first.0, b'=']);
    text.extend_from_slice(a.as_bytes());
    if let Some(b) = b {
        text.extend_from_slice(&[b';', second.0, b'=']);
        text.extend_from_slice(b.as_bytes());
    }
    text.into()
}
