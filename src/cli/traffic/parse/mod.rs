//! One line of an access log or a trace, as a request.
//!
//! A format is a [`template`] for text or a [`json::Picker`] for JSON, whether it comes from the table in
//! [`formats`] or from the user. It finds a line's fields, and the [`Interpreter`] gives them meaning.
//!
//! This folder imports nothing from the rest of the binary, so the fuzz crate can include it.

mod address;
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

    /// Forgets which formats the last file had.
    pub fn start_file(&mut self) {
        self.text.start_file();
        self.json.start_file();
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
        match line {
            [] => return Ok(None),
            [b'#', directive @ ..] if text.read_directive(directive, &interpreter.description) => return Ok(None),
            [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b'{', ..]) => return Err(Unreadable::Array),
            [b'{', ..] if !is_described => {}
            _ => {
                if let Ok(request) = text.search(line, false, interpreter) {
                    return Ok(Some(request));
                }
            }
        }
        if let Some(object) = prefix::json_object(line) {
            if !wrapped && let Some(inner) = json.unwrap(object) {
                return Ok(self.parse_within(inner.as_bytes(), true)?.map(Request::into_owned));
            }
            if !is_described {
                return json.read(object, interpreter).map(Some);
            }
        }
        text.search(line, true, interpreter).map(Some).map_err(|cause| match cause {
            Unreadable::Mismatch(_) if is_described => cause,
            Unreadable::Mismatch(_) if memchr::memmem::find(line, b"] \"").is_some() => Unreadable::Client,
            Unreadable::Mismatch(_) => Unreadable::Shape,
            _ => cause,
        })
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
