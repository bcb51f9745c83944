//! What a call from Envoy asks: the entries of all its descriptors, read as one request.

use std::cmp::Ordering;
use std::time::Duration;

use weirgate::http::parse_address;
use weirgate::policy::{Headers, Request};

use super::proto::{Entry, RateLimitRequest};
use crate::serve::server::{Cause, HEAD_LIMIT, Question, Refusal};

/// Why a call got no decision. Envoy admits a request whose call fails.
pub enum Fault {
    /// A client can cause it, so the answer is `OVER_LIMIT`.
    Client(Refusal),
    /// Only a wrong set-up causes it, so the answer is an error.
    SetUp(Refusal),
}

#[derive(Clone, Copy)]
pub enum Hits {
    /// A charge of zero checks without charging.
    Charge(u64),
    Refund(u64),
}

impl Hits {
    /// The largest of the descriptors' addends.
    pub fn of(call: &RateLimitRequest) -> Result<Self, Fault> {
        let largest = |negative| {
            let descriptors = call.descriptors.iter().filter(|descriptor| descriptor.is_negative_hits == negative);
            descriptors.map(|descriptor| descriptor.hits_addend.unwrap_or(call.hits_addend.max(1).into())).max()
        };
        let wrong = |detail| Err(Fault::SetUp(Refusal::new(Cause::Malformed, detail)));
        match (largest(false), largest(true)) {
            (None, None) => wrong("the call has no descriptor"),
            (Some(charge), None | Some(0)) => Ok(Self::Charge(charge)),
            (None | Some(0), Some(refund)) => Ok(Self::Refund(refund)),
            (Some(_), Some(_)) => {
                wrong("the call mixes a refund and a charge; set is_negative_hits on all its descriptors")
            }
        }
    }
}

/// The entries of a call, sorted by key. Like header names, keys have no letter case.
pub struct Entries<'a>(Vec<&'a Entry>);

impl<'a> Entries<'a> {
    pub fn of(call: &'a RateLimitRequest) -> Result<Self, Fault> {
        let fault = |cause, detail| Err(Fault::Client(Refusal::new(cause, detail)));
        let mut entries: Vec<_> = call.descriptors.iter().flat_map(|descriptor| &descriptor.entries).collect();
        if entries.iter().map(|entry| entry.key.len() + entry.value.len()).sum::<usize>() > HEAD_LIMIT {
            return fault(Cause::TooLarge, format!("the entries are over {HEAD_LIMIT} bytes"));
        }
        if let Some(entry) = entries.iter().find(|entry| str::from_utf8(&entry.value).is_err()) {
            return fault(Cause::Malformed, format!("the value of {} is not UTF-8", entry.key.escape_ascii()));
        }
        entries.sort_unstable_by(|a, b| order(&a.key, &b.key));
        let clash = |pair: &&[&Entry]| pair[0].key.eq_ignore_ascii_case(&pair[1].key) && pair[0].value != pair[1].value;
        if let Some(pair) = entries.windows(2).find(clash) {
            return fault(Cause::Malformed, format!("{} has two values", pair[0].key.escape_ascii()));
        }
        Ok(Self(entries))
    }

    /// The request, at `cost`. Envoy waits too briefly for a leaky bucket to hold it, and cannot settle it.
    pub fn question(&self, cost: u64) -> Result<Question<'_>, Fault> {
        let unreadable = || Fault::Client(Refusal::new(Cause::NoAddress, "remote_address is not an IP address"));
        let ip = self.header("remote_address").map(|text| parse_address(text).ok_or_else(unreadable)).transpose()?;
        let text = |key| self.header(key).unwrap_or_default();
        let request =
            Request::new().plan(text("plan")).cost(cost).headers(self).max_delay(Duration::ZERO).without_settling();
        Ok(Question { request, ip, user: text("user"), method: text("method"), path: text("path") })
    }
}

impl Headers for Entries<'_> {
    fn header(&self, name: &str) -> Option<&[u8]> {
        let at = self.0.binary_search_by(|entry| order(&entry.key, name.as_bytes())).ok()?;
        Some(&self.0[at].value)
    }
}

/// Shorter keys first, which decides most comparisons at once.
fn order(a: &[u8], b: &[u8]) -> Ordering {
    a.len().cmp(&b.len()).then_with(|| a.iter().map(u8::to_ascii_lowercase).cmp(b.iter().map(u8::to_ascii_lowercase)))
}
