//! What an admitted request was charged, and what else is needed to settle it.
//!
//! A permit is rows of five words. Release 0.1.1 wrote only a [`Stub`]'s first row for each rule, and passes over
//! any row whose first word is no fingerprint that it looks for. So it can settle today's permits too:
//!
//! ```text
//! once            HEAD, id, origin, units, record
//! for each rule   fingerprint, table, cost, receipt (2)
//!                 rule, plan and flags, hash, mark, until
//!   IS_SHARED     digests (8), algorithm, adjustable
//!   HAS_LIMIT     count, period or 0 for a month, capacity, algorithm, 0
//!   HAS_SHARE     client, table, receipt (2), 0
//! ```

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use smallvec::SmallVec;

use super::error::{Error, ErrorKind};
use crate::{Algorithm, Quota};

/// Records where and when a request was charged. It is all that a [`Settlement`] needs, and settles once.
///
/// It holds no secret, and any server that shares the policy's store accepts it. Its text, from `to_string`, is safe
/// in a URL or a header, and `parse` refuses text that was cut or changed by accident. It is not signed: take it only
/// from peers that you trust. Dropping it releases nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Permit(SmallVec<[Row; 10]>);

type Row = [u64; 5];

/// What holds for all of a permit's rules.
pub(super) struct Head {
    pub(super) id: u64,
    /// Tells the tables in which its hashes are keys.
    pub(super) origin: u64,
    /// The [`unit_bits`] of all the policy's units.
    pub(super) units: u64,
    /// The id of the table that holds its local tickets.
    pub(super) record: u64,
}

/// One rule's charge.
pub(super) struct Stub {
    /// The [`fingerprint`] of the rule and the key.
    pub(super) fingerprint: u64,
    /// The id of the table that was charged, or [`SHARED_STORE`].
    pub(super) table: u64,
    pub(super) cost: u64,
    /// That table's or store's own words for the charge, which tell its window.
    pub(super) receipt: [u64; 2],
    /// Missing in a permit of release 0.1.1.
    pub(super) locator: Option<Locator>,
}

/// What a settlement would otherwise work out from the request.
pub(super) struct Locator {
    /// The ids of the rule and the plan.
    pub(super) rule: u64,
    pub(super) plan: u64,
    pub(super) hash: u64,
    pub(super) digests: Option<Digests>,
    /// The key's own limit, if it is not the plan's.
    pub(super) limit: Option<Quota>,
    pub(super) ticket: Ticket,
    pub(super) share: Option<ShareStub>,
}

/// The same charge in the count of a fair rule's client.
#[derive(Clone, Copy)]
pub(super) struct ShareStub {
    pub(super) client: u64,
    pub(super) table: u64,
    pub(super) receipt: [u64; 2],
}

/// One rule's part of a permit, as the store's record of permits knows it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ticket {
    /// The permit's.
    pub(crate) id: u64,
    /// What the record said of the bucket's resets before the check.
    pub(crate) mark: u64,
    /// The store's time until which a repeat is known for one. Zero if the ticket is not in the record.
    pub(crate) until: u64,
    /// In a shared store, the bucket beside which it is recorded.
    pub(crate) issuer: Option<Issuer>,
}

/// A key's names in a shared store: 128 bits of SHA-256 each, so that nobody can find a key that shares another's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Digests {
    pub(crate) of_plan: u128,
    /// Under the rule's own limit.
    pub(crate) of_no_plan: u128,
    /// In an adjustable rule.
    pub(crate) of_all_plans: u128,
    pub(crate) of_lockout: u128,
}

/// One bucket of a rule in a shared store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Issuer {
    pub(crate) algorithm: Algorithm,
    pub(crate) adjustable: bool,
    pub(crate) digest: u128,
}

/// The least time from its check for which a permit is guarded against a repeat.
pub(crate) const GUARD: Duration = Duration::from_secs(3_600);

/// No table has this id.
pub(super) const SHARED_STORE: u64 = 0;

/// The text is this version mark, the rows and a checksum, in hexadecimal.
const VERSION: &str = "w1";
const WORD_DIGITS: usize = 16;
const HEAD: u64 = u64::from_be_bytes(*b"weirgate");
const IS_SHARED: u64 = 1;
const HAS_LIMIT: u64 = 2;
const HAS_SHARE: u64 = 4;
/// The bits that a plan's id leaves to flags.
pub(super) const FLAGS: u64 = 0xff;

/// A permit names an algorithm by its place here.
const ALGORITHMS: [Algorithm; 6] = {
    use Algorithm::*;
    [TokenBucket, LeakyBucket, FixedWindow, SlidingWindow, SlidingLog, Concurrent]
};

/// FNV-1a, which is the same in every build. Servers compare its results, so it must never change.
pub(super) fn fingerprint(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, extend_fingerprint)
}

pub(super) fn extend_fingerprint(hash: u64, byte: u8) -> u64 {
    (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
}

/// A unit's bits in a Bloom filter of one word, which tells a unit that was removed from one that is misspelt.
pub(super) fn unit_bits(unit: &str) -> u64 {
    let hash = fingerprint(unit.bytes()).wrapping_mul(crate::math::MIX);
    (0..4).fold(0, |bits, part| bits | 1 << (hash >> (58 - 6 * part) & 63))
}

impl Digests {
    pub(super) fn bucket(&self, algorithm: Algorithm, adjustable: bool) -> Issuer {
        Issuer { algorithm, adjustable, digest: if adjustable { self.of_all_plans } else { self.of_plan } }
    }
}

impl Stub {
    pub(super) fn issuer(&self) -> Option<Issuer> {
        self.locator.as_ref()?.ticket.issuer
    }
}

impl Permit {
    /// Whether it settles only beside the request that was checked, as one of release 0.1.1 does.
    pub fn needs_request(&self) -> bool {
        self.head().is_none()
    }

    pub(super) fn new(Head { id, origin, units, record }: Head) -> Self {
        Self(SmallVec::from_slice(&[[HEAD, id, origin, units, record]]))
    }

    pub(super) fn head(&self) -> Option<Head> {
        let &[HEAD, id, origin, units, record] = self.0.first()? else { return None };
        Some(Head { id, origin, units, record })
    }

    /// Whether the policy may have had this unit at the check.
    pub(super) fn may_know_unit(&self, unit: &str) -> bool {
        self.head().is_none_or(|head| unit_bits(unit) & !head.units == 0)
    }

    pub(super) fn push(&mut self, &Stub { fingerprint, table, cost, receipt, ref locator }: &Stub) {
        self.0.push([fingerprint, table, cost, receipt[0], receipt[1]]);
        let Some(Locator { rule, plan, hash, digests, limit, ticket, share }) = locator else { return };
        let number = |algorithm| ALGORITHMS.iter().position(|known| *known == algorithm).unwrap_or(0) as u64;
        let shared = digests.zip(ticket.issuer);
        let flags = shared.map_or(0, |_| IS_SHARED) | limit.map_or(0, |_| HAS_LIMIT) | share.map_or(0, |_| HAS_SHARE);
        self.0.push([*rule, plan | flags, *hash, ticket.mark, ticket.until]);
        if let Some((Digests { of_plan, of_no_plan, of_all_plans, of_lockout }, issuer)) = shared {
            let halves = |digest: u128| [(digest >> 64) as u64, digest as u64];
            let [[a, b], [c, d], [e, f], [g, h]] = [of_plan, of_no_plan, of_all_plans, of_lockout].map(halves);
            self.0.extend([[a, b, c, d, e], [f, g, h, number(issuer.algorithm), issuer.adjustable.into()]]);
        }
        if let Some(quota) = limit {
            let period = if quota.is_monthly() { 0 } else { quota.period_nanos() };
            self.0.push([quota.count(), period, quota.capacity(), number(quota.algorithm()), 0]);
        }
        self.0.extend(share.map(|ShareStub { client, table, receipt }| [client, table, receipt[0], receipt[1], 0]));
    }

    /// The stubs, as far as the rows make sense.
    pub(super) fn stubs(&self) -> impl Iterator<Item = Stub> {
        let has_locators = self.head().is_some();
        let mut rows = self.0.iter().copied().skip(has_locators.into());
        std::iter::from_fn(move || {
            let [fingerprint, table, cost, receipt @ ..] = rows.next()?;
            let locator = if has_locators { Some(read_locator(&mut rows)?) } else { None };
            Some(Stub { fingerprint, table, cost, receipt, locator })
        })
    }

    fn words(&self) -> impl Iterator<Item = u64> {
        self.0.as_flattened().iter().copied()
    }

    fn checksum(&self) -> u64 {
        fingerprint(self.words().flat_map(u64::to_be_bytes))
    }

    fn read(text: &str) -> Option<Self> {
        let word = |digits: &[u8]| {
            let push = |word: u64, digit: &u8| Some(word << 4 | u64::from(char::from(*digit).to_digit(16)?));
            digits.iter().try_fold(0, push).filter(|_| digits.len() == WORD_DIGITS)
        };
        let digits = text.trim().strip_prefix(VERSION)?.as_bytes();
        let words: SmallVec<[u64; 51]> = digits.chunks(WORD_DIGITS).map(word).collect::<Option<_>>()?;
        let (rows, [checksum]) = words.as_chunks() else { return None };
        let permit = Self(rows.into());
        (permit.checksum() == *checksum).then_some(permit)
    }
}

fn read_locator(rows: &mut impl Iterator<Item = Row>) -> Option<Locator> {
    let algorithm = |number: u64| ALGORITHMS.get(usize::try_from(number).ok()?).copied();
    let [rule, plan, hash, mark, until] = rows.next()?;
    let ticket = Ticket { mark, until, ..Ticket::default() };
    let mut locator = Locator { rule, plan: plan & !FLAGS, hash, digests: None, limit: None, ticket, share: None };
    if plan & IS_SHARED != 0 {
        let ([a, b, c, d, e], [f, g, h, number, adjustable]) = (rows.next()?, rows.next()?);
        let whole = |[high, low]: [u64; 2]| u128::from(high) << 64 | u128::from(low);
        let [of_plan, of_no_plan, of_all_plans, of_lockout] = [[a, b], [c, d], [e, f], [g, h]].map(whole);
        let digests = locator.digests.insert(Digests { of_plan, of_no_plan, of_all_plans, of_lockout });
        locator.ticket.issuer = Some(digests.bucket(algorithm(number)?, adjustable != 0));
    }
    if plan & HAS_LIMIT != 0 {
        let [count, period, capacity, number, _] = rows.next()?;
        let quota = if period == 0 { Quota::per_month(count) } else { Quota::new(count, Duration::from_nanos(period)) };
        locator.limit = Some(match algorithm(number)? {
            Algorithm::TokenBucket if capacity > 0 => quota.burst(capacity),
            Algorithm::LeakyBucket if capacity > 0 => quota.queue(capacity - 1),
            algorithm => quota.with_algorithm(algorithm),
        });
    }
    if plan & HAS_SHARE != 0 {
        let [client, table, receipt @ .., _] = rows.next()?;
        locator.share = Some(ShareStub { client, table, receipt });
    }
    Some(locator)
}

impl fmt::Display for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(VERSION)?;
        self.words().chain([self.checksum()]).try_for_each(|word| write!(f, "{word:0WORD_DIGITS$x}"))
    }
}

impl FromStr for Permit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let why = "the permit is malformed; pass on the one from the check's answer, whole and unchanged";
        Self::read(text).ok_or_else(|| ErrorKind::BadPermit.error(why))
    }
}

/// How an admitted request ended, for [`Policy::settle`](super::Policy::settle). Every part is optional.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Settlement<'a> {
    pub(crate) status: Option<u16>,
    pub(super) used: &'a [(&'a str, u64)],
    pub(super) permit: Option<&'a Permit>,
    pub(crate) usage_only: bool,
    /// In a correction, the status of the settlement that it corrects.
    pub(crate) first_status: Option<u16>,
}

impl<'a> Settlement<'a> {
    /// A settlement that says nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The response's status. Without it, a rule with `count_status` keeps its charge.
    pub fn status(mut self, status: u16) -> Self {
        self.status = Some(status);
        self
    }

    /// What the request really used in each unit. For a unit that is missing, the estimate stands.
    pub fn used(mut self, used: &'a [(&'a str, u64)]) -> Self {
        self.used = used;
        self
    }

    /// The permit of the request's check, which then decides what is settled. A `concurrent` rule requires it.
    /// Without it nothing tells a repeat, and a refund goes into the present window.
    pub fn permit(mut self, permit: &'a Permit) -> Self {
        self.permit = Some(permit);
        self
    }

    /// Settles only the rules that have a `unit`, to correct an earlier settlement. The request's
    /// `costs` are then what was settled before. A correction is never taken for a repeat.
    pub fn usage_only(mut self) -> Self {
        self.usage_only = true;
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Servers of different releases pass permits to each other.
    #[test]
    fn the_text_is_fixed() {
        assert_eq!(fingerprint(*b"foobar"), 0x8594_4171_f739_67e8, "a published FNV-1a test vector");
        assert_eq!(Permit::default().to_string(), "w1cbf29ce484222325");
        let mut permit = Permit::default();
        permit.push(&Stub { fingerprint: 1, table: 2, cost: 3, receipt: [4, 0xabc], locator: None });
        let text = permit.to_string();
        let words = ["1", "2", "3", "4", "abc"].map(|word| format!("{word:0>16}")).concat();
        assert!(text.starts_with(&format!("w1{words}")), "{text}");
    }
}
