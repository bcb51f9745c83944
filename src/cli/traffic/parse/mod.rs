//! One line of an access log or a trace, as a request.
//!
//! A format is a [`template`] for text or a [`json::Picker`] for JSON, whether it comes from the table in
//! [`formats`] or from the user. It finds a line's fields, and the [`Interpreter`] gives them meaning.
//!
//! This folder imports nothing from the rest of the binary, so the fuzz crate can include it.

mod address;
mod duration;
mod fields;
mod formats;
mod interpret;
mod json;
mod json_reader;
mod prefix;
mod request;
mod scan;
mod survey;
mod template;
mod text_reader;
mod time;
mod trace;

use weirgate::policy;

pub use self::address::address;
pub use self::fields::{Choice, Description};
pub use self::formats::HEROKU;
pub use self::request::{Request, Unreadable};
pub use self::survey::{Origin, Survey};
pub use self::template::from_directive;
pub use self::time::SECOND;

// For tests and the fuzz target.
#[allow(unused_imports)]
pub use self::{request::Field, time::END_OF_TIME};

use self::interpret::Interpreter;
use self::json_reader::JsonReader;
use self::text_reader::TextReader;
use self::time::TimeReader;

/// Reads lines of any format, in any mix.
pub struct Parser {
    text: TextReader,
    json: JsonReader,
    interpreter: Interpreter,
}

impl Parser {
    /// Fails if the description's template has a mistake.
    pub fn new(description: Description, settings: policy::Client) -> Result<Self, String> {
        let (text, json) = (TextReader::new(&description)?, JsonReader::new(&description));
        Ok(Self { text, json, interpreter: Interpreter::new(settings, description) })
    }

    /// Forgets the formats and the date of the last file.
    pub fn start_file(&mut self) {
        self.text.start_file();
        self.json.start_file();
        self.interpreter.times = TimeReader::default();
    }

    /// False if the user has described JSON as text, so that its lines must stay as they are.
    pub fn takes_objects(&self) -> bool {
        !self.interpreter.description.template.is_some_and(|text| text.trim_start().starts_with('{'))
    }

    pub fn into_survey(self) -> Survey {
        self.interpreter.survey
    }

    /// `None` for a blank line or a header.
    #[inline]
    pub fn parse<'a>(&mut self, line: &'a [u8]) -> Result<Option<Request<'a>>, Unreadable> {
        self.parse_within(line, false)
    }

    #[inline(always)]
    fn parse_within<'a>(&mut self, line: &'a [u8], wrapped: bool) -> Result<Option<Request<'a>>, Unreadable> {
        let line = trim(line);
        if !matches!(line, [] | [b'#' | b'{', ..])
            && let Some(request) = self.text.read_like_last(line, &mut self.interpreter)
        {
            return Ok(Some(request));
        }
        self.search(line, wrapped)
    }

    #[inline(never)]
    fn search<'a>(&mut self, line: &'a [u8], wrapped: bool) -> Result<Option<Request<'a>>, Unreadable> {
        let Self { text, json, interpreter } = self;
        let is_described = interpreter.description.template.is_some();
        // A W3C header's format is tried only with those that the file has had, so their cause is kept.
        let mut seen_cause = None;
        match line {
            [] => return Ok(None),
            [b'#', directive @ ..] if text.read_directive(directive, interpreter) => return Ok(None),
            [b'{', ..] if !is_described => {}
            _ => match text.search(line, false, interpreter) {
                Ok(request) => return Ok(Some(request)),
                Err(Unreadable::Mismatch(_)) => {}
                Err(cause) => seen_cause = Some(cause),
            },
        }
        let mut json_cause = None;
        if let Some(object) = prefix::json_object(line) {
            let mut inner = if wrapped { None } else { json.unwrap(object) };
            if inner.is_none() && !is_described {
                match json.read(object, interpreter) {
                    Ok(request) => return Ok(Some(request)),
                    Err(cause) => json_cause = Some(cause),
                }
                // After a server's own objects, a wrapper is looked for only now.
                inner = json::unwrap(object).filter(|_| !wrapped);
            }
            if let Some(inner) = inner {
                return Ok(self.parse_within(inner.as_bytes(), true)?.map(Request::into_owned));
            }
            // With a prefix, it may be text that ends in an object, as Caddy's console log is.
            if let Some(cause) = json_cause.filter(|_| object.len() == line.len()) {
                return Err(cause);
            }
        }
        let cause = match text.search(line, true, interpreter) {
            Ok(request) => return Ok(Some(request)),
            Err(cause @ (Unreadable::Mismatch(_) | Unreadable::Client)) if !is_described => cause,
            Err(cause) => return Err(cause),
        };
        Err(text.refusal(line).or(json_cause).or(seen_cause).unwrap_or(match cause {
            Unreadable::Mismatch(_) if memchr::memmem::find(line, b"] \"").is_none() => Unreadable::Shape,
            _ => Unreadable::Client,
        }))
    }
}

/// Besides spaces, drops the byte-order mark that `cat` leaves between two files, and the zeros
/// that a log starts with when it was truncated under a running server.
#[inline]
pub fn trim(mut line: &[u8]) -> &[u8] {
    while let [0 | b' ' | b'\t', rest @ ..] | [0xEF, 0xBB, 0xBF, rest @ ..] = line {
        line = rest;
    }
    line.trim_ascii_end()
}
