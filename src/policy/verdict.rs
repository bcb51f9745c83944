//! A policy's answer.

use std::fmt;
use std::time::Duration;

use crate::{Allowed, Denied, Quota, Reason};

/// A rule's name, held inline so that a verdict needs no allocation and no shared reference count.
#[derive(Clone, Copy, PartialEq, Eq)]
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

    pub(crate) fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).expect("names are ASCII")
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
#[derive(Clone, Copy, Debug)]
#[must_use = "the request may have been denied"]
pub struct Verdict {
    pub(super) decider: Option<Decider>,
    /// Why the request was denied before any rule was asked.
    pub(super) refused: Option<Reason>,
    pub(super) exempt: bool,
    pub(super) shadow_denied: bool,
    pub(super) outage: bool,
    pub(super) skipped: bool,
}

/// The deciding rule and its answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Decider {
    pub(super) name: Name,
    /// The rule's place in the version of the policy that decided.
    pub(super) index: usize,
    pub(super) quota: Quota,
    pub(super) answer: Result<Allowed, Denied>,
}

impl Verdict {
    pub(super) const UNLIMITED: Self =
        Self { decider: None, refused: None, exempt: false, shadow_denied: false, outage: false, skipped: false };

    /// The verdict on a request that names what the policy does not have.
    pub(crate) const INVALID: Self = Self { refused: Some(Reason::Invalid), ..Self::UNLIMITED };

    pub(super) const BLOCKED: Self = Self { refused: Some(Reason::Blocked), ..Self::UNLIMITED };

    /// Whether the request may go ahead, after its [`delay`](Self::delay).
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.decider.as_ref().map_or(self.refused.is_none(), |decider| decider.answer.is_ok())
    }

    /// Whether `[deny]` refused the request. No rule decides then, and waiting does not help.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.refused == Some(Reason::Blocked)
    }

    /// Whether an exemption made the request skip every rule.
    #[inline]
    pub fn is_exempt(&self) -> bool {
        self.exempt
    }

    /// The deciding rule's answer, or the denial of a request that is blocked or invalid. It is `None`
    /// if the request was exempt or no enforced rule applied.
    #[inline]
    pub fn answer(&self) -> Option<Result<Allowed, Denied>> {
        match &self.decider {
            Some(decider) => Some(decider.answer),
            None => self.refused.map(|reason| Err(Denied::refused(reason))),
        }
    }

    /// The denial, if the request was denied.
    #[inline]
    pub fn denied(&self) -> Option<Denied> {
        self.answer()?.err()
    }

    /// The deciding rule's name: 1 to 64 printable ASCII characters, none of them `"` or `\`.
    #[inline]
    pub fn rule(&self) -> Option<&str> {
        self.decider.as_ref().map(|decider| decider.name.as_str())
    }

    /// The deciding rule's quota for this request.
    #[inline]
    pub fn quota(&self) -> Option<Quota> {
        self.decider.as_ref().map(|decider| decider.quota)
    }

    /// How long to hold an admitted request: the longest delay of its leaky-bucket rules.
    #[inline]
    pub fn delay(&self) -> Duration {
        match self.answer() {
            Some(Ok(allowed)) => allowed.delay(),
            _ => Duration::ZERO,
        }
    }

    /// Whether the request was admitted although a shadow rule would have denied it.
    #[inline]
    pub fn shadow_denied(&self) -> bool {
        self.shadow_denied
    }

    /// Whether a shared store could not be reached, so that its outage setting decided.
    #[inline]
    pub fn is_outage(&self) -> bool {
        self.outage
    }

    /// Whether a rule would have applied, but the caller [cannot settle](super::Request::without_settling).
    #[inline]
    pub fn skipped_rules(&self) -> bool {
        self.skipped
    }
}
