use std::fmt;

/// A limit that cannot be read, or a quota or size that a limiter cannot hold.
///
/// The message names the cause and how to mend it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What kind of fault an [`Error`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A limit, a duration or an algorithm's name cannot be read, or makes no sense.
    InvalidLimit,
    /// A limit makes sense, but is more than this limiter or store can hold.
    OutOfRange,
    /// A limit does not suit this limiter: its algorithm or period differs, or the limiter is not adjustable.
    Mismatch,
    /// Some other setting is wrong, such as `max_keys` or a Redis URL.
    InvalidSetting,
    /// The machine lacks the memory.
    OutOfMemory,
    /// The store that holds the limit did not answer.
    Unavailable,
    /// The file that holds the limit cannot be used.
    Storage,
}

impl Error {
    /// An error of the kind [`ErrorKind::InvalidSetting`].
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self::of(ErrorKind::InvalidSetting, message)
    }

    pub(crate) fn of(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What kind of fault this is, for code that must tell them apart.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
