//! What is wrong with a policy or a request, and where.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// The most characters of the user's text that a message repeats.
const EXCERPT: usize = 120;

/// A mistake in a policy or a request, or a policy that cannot be read or held.
///
/// It displays as one line. The alternate form, `{:#}`, adds the faulty line of the file.
pub struct Error(Box<Details>);

/// What went wrong, for a program to act on. See [`Error::kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The policy file cannot be read, or the state directory cannot be used.
    Io,
    /// The policy has a mistake.
    Config,
    /// The policy's tables need more memory than is available.
    Memory,
    /// The request names a rule that the policy does not have.
    UnknownRule,
    /// The request names a unit that no rule counts.
    UnknownUnit,
    /// The request gives a limit that its rule cannot take.
    BadLimit,
    /// The permit is malformed, or is missing where a rule needs it.
    BadPermit,
    /// A reset lacks a part of a rule's key.
    MissingKey,
    /// The request is wrong in another way, such as a name that is given twice.
    BadRequest,
    /// The shared store did not answer, so a change may not have been stored.
    Unavailable,
    /// A charge for a new key found no room, under `when_full = "deny"`.
    TableFull,
}

impl ErrorKind {
    /// The kind's name in snake case, such as `unknown_rule`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Io => "io",
            Self::Config => "config",
            Self::Memory => "memory",
            Self::UnknownRule => "unknown_rule",
            Self::UnknownUnit => "unknown_unit",
            Self::BadLimit => "bad_limit",
            Self::BadPermit => "bad_permit",
            Self::MissingKey => "missing_key",
            Self::BadRequest => "bad_request",
            Self::Unavailable => "unavailable",
            Self::TableFull => "table_full",
        }
    }

    /// Whether the request was at fault. Nothing has been charged or changed then.
    pub const fn is_bad_request(self) -> bool {
        use ErrorKind::*;
        matches!(self, UnknownRule | UnknownUnit | BadLimit | BadPermit | MissingKey | BadRequest)
    }

    pub(crate) fn error(self, message: impl fmt::Display) -> Error {
        let mut error = Error::new(message);
        error.0.kind = self;
        error
    }
}

struct Details {
    kind: ErrorKind,
    message: String,
    setting: Setting,
    file: Option<PathBuf>,
    place: Option<Place>,
}

struct Place {
    line: usize,
    excerpt: String,
    /// Characters of the excerpt.
    marked: Range<usize>,
}

/// The way to a setting through the tables and lists of a policy file, whether there is one or not.
#[derive(Clone, Debug, Default)]
pub(super) struct Setting(pub(super) Vec<Accessor>);

#[derive(Clone, Debug)]
pub(super) enum Accessor {
    Key(String),
    Index(usize),
}

impl Setting {
    pub(super) fn top(key: &str) -> Self {
        Self::default().key(key)
    }

    pub(super) fn key(&self, key: &str) -> Self {
        Self([&self.0[..], &[Accessor::Key(key.into())]].concat())
    }

    pub(super) fn index(&self, index: usize) -> Self {
        Self([&self.0[..], &[Accessor::Index(index)]].concat())
    }

    pub(crate) fn error(self, message: impl fmt::Display) -> Error {
        Error(Box::new(Details {
            kind: ErrorKind::Config,
            message: message.to_string().chars().map(printable).collect(),
            setting: self,
            file: None,
            place: None,
        }))
    }
}

impl Error {
    pub(super) fn new(message: impl fmt::Display) -> Self {
        Setting::default().error(message)
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The line of the policy file that has the mistake, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.0.place.as_ref().map(|place| place.line)
    }

    pub(super) fn setting(&self) -> &Setting {
        &self.0.setting
    }

    pub(super) fn in_file(mut self, file: &Path) -> Self {
        self.0.file = Some(file.into());
        self
    }

    /// Points at the bytes `span` of `text`.
    pub(super) fn at(mut self, text: &[u8], span: Range<usize>) -> Self {
        let (before, after) = text.split_at(span.start.min(text.len()));
        let (marked, after) = after.split_at(span.len().min(after.len()));
        let is_newline = |byte: &u8| *byte == b'\n';
        let line_start = before.iter().rposition(is_newline).map_or(0, |i| i + 1);
        let lead = String::from_utf8_lossy(&before[line_start..]);
        let lead: Vec<char> = lead.trim_start_matches('\u{feff}').chars().collect();
        let lead = &lead[lead.len().saturating_sub(EXCERPT / 2)..];
        let rest = String::from_utf8_lossy(&text[before.len()..text.len() - after.len().saturating_sub(4 * EXCERPT)]);
        let rest = rest.lines().next().unwrap_or_default().trim_end();
        let shown = lead.iter().copied().chain(rest.chars()).take(EXCERPT);
        let excerpt: String = shown.map(printable).collect();
        let width = String::from_utf8_lossy(marked).chars().count();
        let room = excerpt.chars().count() - lead.len();
        self.0.place = Some(Place {
            line: 1 + before.iter().filter(|byte| is_newline(byte)).count(),
            excerpt,
            marked: lead.len()..lead.len() + width.min(room).max(1),
        });
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, setting, file, place, .. } = &*self.0;
        match (file, self.line()) {
            (Some(file), Some(line)) => write!(f, "{}, line {line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {
                if let [Accessor::Key(key), Accessor::Index(index), ..] = &setting.0[..] {
                    write!(f, "{key} {}: ", index + 1)?;
                }
            }
        }
        f.write_str(message)?;
        if let Some(place) = place.as_ref().filter(|_| f.alternate()) {
            let Place { line, excerpt, marked } = place;
            let [gutter, indent] = [line.to_string().len(), marked.start].map(|width| " ".repeat(width));
            write!(f, "\n  {line} | {excerpt}\n  {gutter} | {indent}{}", "^".repeat(marked.len()))?;
        }
        Ok(())
    }
}

/// The same as the alternate display, since this is what `unwrap` and `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:#}")
    }
}

impl std::error::Error for Error {}

/// Keeps a file's text from steering the terminal or breaking a log line.
fn printable(c: char) -> char {
    match c {
        '\t' | '\n' | '\r' => ' ',
        _ if c.is_control() => char::REPLACEMENT_CHARACTER,
        _ => c,
    }
}

/// The user's text in quotes, escaped and cut short.
pub(super) fn quoted(text: &str) -> String {
    match text.char_indices().nth(EXCERPT) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// Ends a message about a word that is not among `known`: the nearest of them, or else all.
pub(super) fn suggest(word: &str, known: &[&str]) -> String {
    /// Lets one slip pass in a word of four letters, and `path` stand for `paths`.
    const ALIKE: f64 = 0.8;
    const MOST_LISTED: usize = 30;
    let word: String = word.to_lowercase().chars().take(EXCERPT).collect();
    let nearest =
        (known.iter()).map(|known| (strsim::jaro_winkler(&word, known), known)).max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, known)) if likeness >= ALIKE => format!("did you mean {known:?}?"),
        _ if known.len() > MOST_LISTED => format!("expected one of {}, ...", known[..MOST_LISTED].join(", ")),
        _ => format!("expected one of {}", known.join(", ")),
    }
}
