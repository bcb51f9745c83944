//! Which field of a log holds what.

use std::ops::{Index, IndexMut};
use std::str::FromStr;

use super::duration::Unit;

/// What a field can hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Time,
    /// When the request came, where the time is that of the response. It wins if it can be read.
    Arrival,
    /// How long the request took, where the time is that of the response. It is taken off the time.
    Duration,
    /// The day, where the time is only a time of day.
    Date,
    /// The field that the user chose as the client.
    Client,
    /// The address of the connection, which a client cannot choose.
    Peer,
    /// Addresses from a request header. They count only if the log has no peer.
    Forwarded,
    User,
    Plan,
    Cost,
    /// A request line, such as `GET / HTTP/1.1`.
    Request,
    Method,
    Path,
    Status,
    /// The name of the logger or the operation, where a server writes other messages in the same shape.
    Logger,
}

const ROLES: usize = Role::Logger as usize + 1;

/// The roles that `--field` can give, by name.
const CHOICES: [(&str, Role); 10] = [
    ("time", Role::Time),
    ("client", Role::Client),
    ("user", Role::User),
    ("plan", Role::Plan),
    ("cost", Role::Cost),
    ("request", Role::Request),
    ("method", Role::Method),
    ("path", Role::Path),
    ("status", Role::Status),
    ("duration", Role::Duration),
];

/// One value for each role.
#[derive(Clone, Copy, Default)]
pub struct ByRole<T>([T; ROLES]);

impl<T> Index<Role> for ByRole<T> {
    type Output = T;

    fn index(&self, role: Role) -> &T {
        &self.0[role as usize]
    }
}

impl<T> IndexMut<Role> for ByRole<T> {
    fn index_mut(&mut self, role: Role) -> &mut T {
        &mut self.0[role as usize]
    }
}

/// The fields of one line, still escaped.
pub type Values<'a> = ByRole<Option<&'a [u8]>>;

/// The name of the field that has each role. It is empty where there is none.
pub type Names = ByRole<&'static str>;

/// For each role, the names that its field may have, the preferred one first.
pub type Vocabulary = &'static [(Role, &'static [&'static str])];

/// One `--field ROLE=NAME`.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub role: Role,
    pub name: &'static str,
    /// Given as `duration=NAME:ms`.
    pub unit: Option<Unit>,
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let choice = text.split_once('=').and_then(|(role, name)| {
            let (_, role) = CHOICES.iter().find(|(known, _)| known.eq_ignore_ascii_case(role.trim()))?;
            let name = Some(name.trim().trim_start_matches(['$', '.'])).filter(|name| !name.is_empty())?;
            let suffix = name.rsplit_once(':').filter(|_| *role == Role::Duration);
            let (name, unit) = match suffix {
                Some((name, unit)) => (name, Some(Unit::named(unit)?)),
                None => (name, None),
            };
            Some(Self { role: *role, name: name.to_owned().leak(), unit })
        });
        choice.ok_or_else(|| {
            let roles = CHOICES.map(|(name, _)| name).join(", ");
            format!(
                "expected ROLE=NAME, such as client=request.ip, where ROLE is one of: {roles}. \
                 The name of a duration may end in :s, :ms, :us or :ns"
            )
        })
    }
}

/// How to read a log, as far as the user has said.
#[derive(Clone, Default)]
pub struct Description {
    /// An nginx `log_format` string.
    pub template: Option<&'static str>,
    pub choices: Vec<Choice>,
    /// Whether anything reads more than the time, the client and the cost.
    pub details: bool,
}

impl Description {
    pub fn chooses(&self, role: Role) -> bool {
        self.chosen(role).is_some()
    }

    /// The names to look for, the preferred one first: the user's, then those of `vocabulary`.
    pub fn names(&self, vocabulary: Vocabulary) -> impl Iterator<Item = Choice> {
        // A time that the user chose may already be the arrival, so it counts as it is.
        let is_chosen =
            |role| self.chooses(role) || (matches!(role, Role::Arrival | Role::Duration) && self.chooses(Role::Time));
        let usual = vocabulary.iter().filter(move |(role, _)| !is_chosen(*role));
        let usual = usual.flat_map(|&(role, names)| names.iter().map(move |&name| Choice { role, name, unit: None }));
        self.choices.iter().copied().chain(usual)
    }

    /// The name that the user chose for `role`.
    pub fn chosen(&self, role: Role) -> Option<&'static str> {
        self.choices.iter().find(|choice| choice.role == role).map(|choice| choice.name)
    }

    pub fn wants(&self, role: Role) -> bool {
        self.details
            || self.chooses(role)
            || !matches!(role, Role::Plan | Role::Request | Role::Method | Role::Path | Role::Status)
    }
}
