//! The record of an admitted request's charges, and what else is needed to settle it.

use std::fmt;
use std::str::FromStr;

use smallvec::SmallVec;

use super::error::{Error, ErrorKind};

/// Records where and when a request was charged. Hand it back in a [`Settlement`].
///
/// It holds no secret and refers to nothing in this process's memory, so any server that shares the
/// policy's store accepts it. Its text, from `to_string`, is safe in a URL or a header, and `parse`
/// refuses text that was cut or changed by accident. It is not signed: take it only from peers that
/// you trust.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Permit(pub(super) SmallVec<[Stub; 4]>);

/// One rule's charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stub {
    /// The [`fingerprint`] of the rule and the key.
    pub(super) bucket: u64,
    /// The id of the table that was charged, or [`SHARED_STORE`].
    pub(super) table: u64,
    pub(super) cost: u64,
    /// That table's or store's own record of the charge, which tells its window.
    pub(super) receipt: [u64; 2],
}

/// No table has this id.
pub(super) const SHARED_STORE: u64 = 0;

/// The text is this version mark, each stub's five words and a checksum, in hexadecimal.
const VERSION: &str = "w1";
const WORD_DIGITS: usize = 16;

/// FNV-1a, which is the same in every build. Servers compare its results, so it must never change.
pub(super) fn fingerprint(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, extend_fingerprint)
}

pub(super) fn extend_fingerprint(hash: u64, byte: u8) -> u64 {
    (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
}

impl Permit {
    fn words(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|stub| [stub.bucket, stub.table, stub.cost, stub.receipt[0], stub.receipt[1]])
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
        let words: SmallVec<[u64; 24]> = digits.chunks(WORD_DIGITS).map(word).collect::<Option<_>>()?;
        let (stubs, [checksum]) = words.as_chunks() else { return None };
        let stub = |&[bucket, table, cost, receipt @ ..]: &[u64; 5]| Stub { bucket, table, cost, receipt };
        let permit = Self(stubs.iter().map(stub).collect());
        (permit.checksum() == *checksum).then_some(permit)
    }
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
    pub(super) status: Option<u16>,
    pub(super) used: &'a [(&'a str, u64)],
    pub(super) permit: Option<&'a Permit>,
    pub(super) usage_only: bool,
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

    /// The permit of the request's check. A `concurrent` rule requires it. Without it, other rules
    /// pay a refund into the present window, even if the charge was made in an earlier one.
    pub fn permit(mut self, permit: &'a Permit) -> Self {
        self.permit = Some(permit);
        self
    }

    /// Settles only the rules that have a `unit`, to correct an earlier settlement. The request's
    /// `costs` are then what was settled before.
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
        let text =
            Permit([Stub { bucket: 1, table: 2, cost: 3, receipt: [4, 0xabc] }].into_iter().collect()).to_string();
        let words = ["1", "2", "3", "4", "abc"].map(|word| format!("{word:0>16}")).concat();
        assert!(text.starts_with(&format!("w1{words}")), "{text}");
    }
}
