//! A verdict in Envoy's terms. All descriptors describe one request, so all get the same status.

use bytes::Bytes;
use hyper::HeaderMap;
use weirgate::http::LimitHeaders;
use weirgate::policy::Verdict;
use weirgate::{Quota, Reason};

use super::proto::{Code, DescriptorStatus, Duration, Entry, RateLimit, RateLimitResponse, Unit};

/// The answer to a check. A denial has headers for Envoy to add to the client's response; on an admission they
/// would cost more than the check. Envoy makes `X-RateLimit-*` from the statuses, and would send ours beside them.
pub fn decided(verdict: &Verdict, descriptors: usize) -> RateLimitResponse {
    if verdict.is_allowed() {
        return unanimous(status(Code::Ok, verdict), descriptors);
    }
    let mut headers = HeaderMap::with_capacity(8);
    LimitHeaders::IETF.write(&mut headers, verdict);
    let entry = |name: &str, value: &[u8]| Entry {
        key: Bytes::copy_from_slice(name.as_bytes()),
        value: Bytes::copy_from_slice(value),
    };
    let mut response = unanimous(status(Code::OverLimit, verdict), descriptors);
    response.response_headers_to_add.extend(headers.iter().map(|(name, value)| entry(name.as_str(), value.as_bytes())));
    response.response_headers_to_add.extend(match verdict.denied().map(|denied| denied.reason()) {
        Some(Reason::Blocked) => Some(reason("blocked")),
        Some(Reason::Unavailable) => Some(reason("unavailable")),
        _ => None,
    });
    response
}

/// The answer to a refund, which is never denied. `standing` is a peek after it.
pub fn refunded(standing: &Verdict, descriptors: usize) -> RateLimitResponse {
    unanimous(status(Code::Ok, standing), descriptors)
}

/// The answer to a report of what was used, which Envoy does not read.
pub fn reported(descriptors: usize) -> RateLimitResponse {
    unanimous(DescriptorStatus { code: Code::Ok.into(), ..DescriptorStatus::default() }, descriptors)
}

/// The denial of a request that could not be decided, for the cause named `label`.
pub fn refused(label: &'static str, descriptors: usize) -> RateLimitResponse {
    let status = DescriptorStatus { code: Code::OverLimit.into(), ..DescriptorStatus::default() };
    RateLimitResponse { response_headers_to_add: vec![reason(label)], ..unanimous(status, descriptors) }
}

fn unanimous(status: DescriptorStatus, descriptors: usize) -> RateLimitResponse {
    RateLimitResponse {
        overall_code: status.code,
        statuses: vec![status; descriptors],
        response_headers_to_add: Vec::new(),
    }
}

fn reason(label: &'static str) -> Entry {
    Entry { key: "weirgate-reason".into(), value: label.into() }
}

fn status(code: Code, verdict: &Verdict) -> DescriptorStatus {
    // Newer Envoys make their own `Retry-After` of a denial's `duration_until_reset`.
    let (remaining, wait) = match verdict.answer() {
        Some(Ok(allowed)) => (allowed.remaining(), Some(allowed.reset_after())),
        Some(Err(denied)) => (denied.remaining(), denied.retry_after()),
        None => (0, None),
    };
    DescriptorStatus {
        code: code.into(),
        current_limit: verdict.rule().zip(verdict.quota()).map(|(rule, quota)| limit(rule, quota)),
        limit_remaining: remaining.try_into().unwrap_or(u32::MAX),
        duration_until_reset: wait
            .map(|wait| Duration { seconds: wait.as_secs() as i64 + i64::from(wait.subsec_nanos() > 0) }),
    }
}

/// The quota's rate in the first of Envoy's units that is a whole number of its periods. If there
/// is none, it is the quota's own count, with an unknown unit.
fn limit(rule: &str, quota: Quota) -> RateLimit {
    const UNITS: [(Unit, u64); 4] = [(Unit::Second, 1), (Unit::Minute, 60), (Unit::Hour, 3600), (Unit::Day, 86_400)];
    let period = quota.period().as_nanos() as u64;
    let periods_in = |(unit, seconds): (Unit, u64)| {
        let nanos = seconds * 1_000_000_000;
        nanos.is_multiple_of(period).then(|| (unit, nanos / period))
    };
    let otherwise = if quota.is_monthly() { Unit::Month } else { Unit::Unknown };
    let (unit, periods) = UNITS.into_iter().find_map(periods_in).unwrap_or((otherwise, 1));
    let requests_per_unit = quota.count().saturating_mul(periods).try_into().unwrap_or(u32::MAX);
    RateLimit { requests_per_unit, unit: unit.into(), name: rule.into() }
}
