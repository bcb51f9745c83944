//! A policy's answer.

use std::fmt;
use std::time::Duration;

use super::error::Error;
use super::permit::Permit;
use crate::{Allowed, Denied, Quota, Reason};

/// A rule's name, held inline so that a verdict needs no allocation and no shared reference count.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    bytes: [u8; Self::LONGEST],
    /// A whole word, so that a name is copied in aligned words.
    length: usize,
}

impl Name {
    pub(super) const LONGEST: usize = 64;

    /// Takes what can stand unescaped in a quoted header parameter, a JSON string and a metric label.
    pub(super) fn new(text: &str) -> Result<Self, String> {
        if let Some(odd) = text.chars().find(|&c| !matches!(c, ' '..='~') || c == '"' || c == '\\') {
            return Err(format!(
                "a rule's name is sent in HTTP headers, so it cannot hold {odd:?}; \
                 use printable ASCII without quotes or backslashes"
            ));
        }
        if !(1..=Self::LONGEST).contains(&text.len()) {
            return Err(format!("a rule's name has 1 to {} characters, not {}", Self::LONGEST, text.len()));
        }
        let mut bytes = [0; Self::LONGEST];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        Ok(Self { bytes, length: text.len() })
    }

    #[inline(never)]
    pub(super) fn is_among(&self, names: &[&str]) -> bool {
        names.iter().any(|name| name.as_bytes() == self.as_bytes())
    }

    #[inline(always)]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    pub(crate) fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).expect("names are ASCII")
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// What a policy decided about one request, and by which rule.
///
/// The deciding rule of a denial is the one with the longest wait. That of an admission is
/// the one with room for the fewest further such requests. A shadow rule never decides.
#[derive(Clone)]
#[must_use = "the request may have been denied"]
pub struct Verdict {
    // Of the deciding rule, if there is an `answer`. Nested in an `Option`, these would be copied twice.
    pub(super) quota: Quota,
    pub(super) name: Name,
    /// The rule's place in the version of the policy that decided.
    pub(super) index: usize,
    pub(super) answer: Option<Result<Allowed, Denied>>,
    pub(super) is_allowed: bool,
    pub(super) notes: Notes,
    pub(super) permit: Option<Permit>,
}

/// What a verdict says besides the deciding rule's answer.
#[derive(Clone, Copy)]
pub(crate) enum Note {
    Blocked,
    /// The request names what the policy does not have.
    Invalid,
    Exempt,
    ShadowDenied,
    Outage,
    Skipped,
    /// The rule that denied has `status = 503`.
    Shed,
}

/// A bit for each [`Note`].
#[derive(Clone, Copy)]
pub(crate) struct Notes(u8);

impl Notes {
    pub(super) const NONE: Self = Self(0);

    #[inline(always)]
    pub(crate) fn has(self, note: Note) -> bool {
        self.0 & 1 << note as u8 != 0
    }

    #[inline(always)]
    pub(super) fn add(&mut self, note: Note, holds: bool) {
        self.0 |= u8::from(holds) << note as u8;
    }

    /// Why the request was denied before any rule was asked.
    #[inline]
    fn refusal(self) -> Option<Reason> {
        self.has(Note::Blocked).then_some(Reason::Blocked).or(self.has(Note::Invalid).then_some(Reason::Invalid))
    }
}

impl Verdict {
    /// The verdict in which no rule decides.
    pub(super) fn undecided(notes: Notes) -> Self {
        let (name, quota) = (Name { bytes: [0; Name::LONGEST], length: 0 }, Quota::per_second(0));
        Self { is_allowed: notes.refusal().is_none(), answer: None, name, index: 0, quota, notes, permit: None }
    }

    /// The verdict on a request that names what the policy does not have.
    #[cold]
    pub(crate) fn invalid(_: Error) -> Self {
        Self::undecided(Notes(1 << Note::Invalid as u8))
    }

    /// Whether the request may go ahead, after its [`delay`](Self::delay).
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.is_allowed
    }

    /// Whether `[deny]` refused the request. No rule decides then, and waiting does not help.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.notes.has(Note::Blocked)
    }

    /// Whether a rule with `status = 503` denied the request, so that it is not the client's fault.
    #[inline]
    pub fn is_shed(&self) -> bool {
        self.notes.has(Note::Shed)
    }

    /// Whether an exemption made the request skip every rule.
    #[inline]
    pub fn is_exempt(&self) -> bool {
        self.notes.has(Note::Exempt)
    }

    /// The deciding rule's answer, or the denial of a request that is blocked or invalid. It is `None`
    /// if the request was exempt or no enforced rule applied.
    #[inline]
    pub fn answer(&self) -> Option<Result<Allowed, Denied>> {
        self.answer.or_else(|| self.notes.refusal().map(|reason| Err(Denied::refused(reason))))
    }

    /// The denial, if the request was denied.
    #[inline]
    pub fn denied(&self) -> Option<Denied> {
        self.answer()?.err()
    }

    /// The deciding rule's name: 1 to 64 printable ASCII characters, none of them `"` or `\`.
    #[inline]
    pub fn rule(&self) -> Option<&str> {
        self.answer.is_some().then(|| self.name.as_str())
    }

    /// The deciding rule's quota for this request.
    #[inline]
    pub fn quota(&self) -> Option<Quota> {
        self.answer.is_some().then_some(self.quota)
    }

    /// How long to hold an admitted request: the longest delay of its leaky-bucket rules.
    #[inline]
    pub fn delay(&self) -> Duration {
        match self.answer() {
            Some(Ok(allowed)) => allowed.delay(),
            _ => Duration::ZERO,
        }
    }

    /// What to [settle](super::Policy::settle) the request with. There is one if the request was
    /// admitted and a rule applied that has a `unit`, `count_status`, `reset_status` or `concurrent`.
    #[inline]
    pub fn permit(&self) -> Option<&Permit> {
        self.permit.as_ref()
    }

    /// Whether the request was admitted although a shadow rule would have denied it.
    #[inline]
    pub fn shadow_denied(&self) -> bool {
        self.notes.has(Note::ShadowDenied)
    }

    /// Whether a shared store could not be reached, so that its outage setting decided.
    #[inline]
    pub fn is_outage(&self) -> bool {
        self.notes.has(Note::Outage)
    }

    /// Whether a rule would have applied, but the caller [cannot settle](super::Request::without_settling).
    #[inline]
    pub fn skipped_rules(&self) -> bool {
        self.notes.has(Note::Skipped)
    }
}

impl fmt::Debug for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Verdict");
        fields.field("rule", &self.rule()).field("answer", &self.answer()).field("exempt", &self.is_exempt());
        fields.field("outage", &self.is_outage()).field("permit", &self.permit.is_some()).finish_non_exhaustive()
    }
}
