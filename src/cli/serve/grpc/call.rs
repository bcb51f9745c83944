//! What a call from Envoy asks: the entries of all its descriptors, read as one request.

use std::cmp::Ordering;
use std::time::Duration;

use weirgate::http::parse_address;
use weirgate::policy::{Headers, Request, Snapshot};

use super::proto::{Descriptor, Entry, RateLimitRequest};
use crate::serve::server::{Cause, HEAD_LIMIT, Question, ServerRefusal};

const ADDRESS: &str = "remote_address";
/// These two keys say what their own descriptor's hits are, and nothing about the request.
const UNIT: &str = "unit";
const USED: &str = "used";

/// Why a call got no decision. Envoy admits a request whose call fails.
pub enum Fault {
    /// A client can cause it, so the answer is `OVER_LIMIT`.
    Client(ServerRefusal),
    /// Only a wrong set-up causes it, so the answer is an error.
    SetUp(ServerRefusal),
}

pub enum Action {
    Charge,
    /// Says whether a request would pass, and charges nothing.
    Look,
    /// Charges what a finished request has used, whether or not it fits.
    Report,
    Refund,
}

/// What a call counts. Of several descriptors that count the same thing, the largest decides.
pub struct Hits<'a> {
    pub action: Action,
    /// The cost under rules with no unit, if a descriptor gives one.
    pub plain: Option<u64>,
    pub units: Vec<(&'a str, u64)>,
    /// One of the call's units that the policy lacks.
    pub unknown_unit: Option<&'a [u8]>,
}

impl<'a> Hits<'a> {
    pub fn of(call: &'a RateLimitRequest, policy: &Snapshot) -> Result<Self, Fault> {
        let wrong = |detail| Err(Fault::SetUp(ServerRefusal::new(Cause::Malformed, detail)));
        if call.descriptors.is_empty() {
            return wrong("the call has no descriptor");
        }
        let is_report = call.descriptors.iter().any(|descriptor| value(descriptor, USED).is_some());
        let mut all = Self { action: Action::Look, plain: None, units: Vec::new(), unknown_unit: None };
        let (mut charges, mut refunds) = (false, false);
        for descriptor in &call.descriptors {
            let hits = descriptor.hits_addend.unwrap_or(call.hits_addend.max(1).into());
            match value(descriptor, if is_report { USED } else { UNIT }) {
                None if is_report => continue,
                None => all.plain = all.plain.max(Some(hits)),
                Some(name) => match str::from_utf8(name).ok().filter(|unit| policy.has_unit(unit)) {
                    Some(unit) => all.raise(unit, hits),
                    None => all.unknown_unit = Some(name),
                },
            }
            *(if descriptor.is_negative_hits { &mut refunds } else { &mut charges }) |= hits > 0;
        }
        all.action = match (charges, refunds) {
            (true, true) => {
                return wrong("the call mixes a refund and a charge; set is_negative_hits on all its descriptors");
            }
            (false, true) => Action::Refund,
            _ if is_report => Action::Report,
            (true, false) => Action::Charge,
            (false, false) if call.descriptors.iter().all(|descriptor| descriptor.is_negative_hits) => Action::Refund,
            (false, false) => Action::Look,
        };
        Ok(all)
    }

    fn raise(&mut self, unit: &'a str, hits: u64) {
        match self.units.iter_mut().find(|(known, _)| *known == unit) {
            Some((_, largest)) => *largest = hits.max(*largest),
            None => self.units.push((unit, hits)),
        }
    }
}

fn value<'a>(descriptor: &'a Descriptor, key: &str) -> Option<&'a [u8]> {
    descriptor.entries.iter().find(|entry| entry.is(key)).map(|entry| &*entry.value)
}

impl Entry {
    fn is(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key.as_bytes())
    }

    fn is_read_by(&self, policy: &Snapshot) -> bool {
        if self.is(ADDRESS) {
            policy.needs_address()
        } else {
            str::from_utf8(&self.key).is_ok_and(|key| policy.reads(key))
        }
    }
}

/// The entries of a call, sorted by key. Like header names, keys have no letter case.
pub struct Entries<'a>(Vec<&'a Entry>);

impl<'a> Entries<'a> {
    pub fn of(call: &'a RateLimitRequest, policy: &Snapshot) -> Result<Self, Fault> {
        let fault = |cause, detail| Err(Fault::Client(ServerRefusal::new(cause, detail)));
        let all = call.descriptors.iter().flat_map(|descriptor| &descriptor.entries);
        let mut entries: Vec<_> = all.filter(|entry| !entry.is(UNIT) && !entry.is(USED)).collect();
        entries.sort_unstable_by(|a, b| order(&a.key, &b.key));
        let mut size = 0;
        for same in entries.chunk_by(|a, b| a.key.eq_ignore_ascii_case(&b.key)) {
            let (entry, key) = (same[0], same[0].key.escape_ascii());
            size += entry.key.len() + entry.value.len();
            if same[1..].iter().any(|other| other.value != entry.value) && entry.is_read_by(policy) {
                return fault(Cause::Malformed, format!("{key} has two values"));
            }
            if str::from_utf8(&entry.value).is_err() && entry.is_read_by(policy) {
                return fault(Cause::Malformed, format!("the value of {key} is not UTF-8"));
            }
        }
        if size > HEAD_LIMIT {
            return fault(Cause::TooLarge, format!("the entries are over {HEAD_LIMIT} bytes"));
        }
        Ok(Self(entries))
    }

    /// The request, at a cost of 1. Envoy waits too briefly for a leaky bucket to hold it, and keeps no permit.
    pub fn question(&self, policy: &Snapshot) -> Result<Question<'_>, Fault> {
        let address = self.header(ADDRESS);
        let ip = address.and_then(parse_address);
        if ip.is_none() && policy.needs_address() {
            let lacking = "the policy needs the client's address; add the action remote_address to Envoy's rate_limits";
            return Err(match address {
                Some(_) => Fault::Client(ServerRefusal::new(Cause::NoAddress, "remote_address is not an IP address")),
                None => Fault::SetUp(ServerRefusal::new(Cause::NoAddress, lacking)),
            });
        }
        let text = |key| self.header(key).unwrap_or_default();
        let request = Request::new().plan(text("plan")).headers(self).max_delay(Duration::ZERO);
        let request = request.without_settling().reporting_usage();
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
