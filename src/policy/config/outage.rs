//! What a rule answers while its shared store cannot.

use std::str::FromStr;

use crate::Error;

/// What to answer while a shared store does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnOutage {
    /// Each server enforces its share of the limit by itself.
    #[default]
    Local,
    /// Admit every request.
    Allow,
    /// Deny every request, with [`Reason::Unavailable`](crate::Reason::Unavailable).
    Deny,
}

impl OnOutage {
    pub(crate) const fn as_str(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Allow => "allow",
            Self::Deny => "deny",
        }
    }
}

/// Reads `local`, `allow` or `deny`.
impl FromStr for OnOutage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_named = |setting: &Self| text.trim().eq_ignore_ascii_case(setting.as_str());
        let setting = [Self::Local, Self::Allow, Self::Deny].into_iter().find(is_named);
        setting.ok_or_else(|| Error::new(format!("{text:?} is not an outage setting; use local, allow or deny")))
    }
}
