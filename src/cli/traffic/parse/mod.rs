//! One line of an access log or a trace, as a request.
//!
//! A format is a [`Template`] for text or a [`Picker`] for JSON, whether it comes from the table in
//! [`formats`] or from the user. It finds a line's fields, and the [`Interpreter`] gives them meaning.
//!
//! This folder imports nothing from the rest of the binary, so the fuzz crate can include it.

mod address;
mod fields;
mod formats;
mod interpret;
mod json;
mod prefix;
mod request;
mod scan;
mod survey;
mod template;
mod time;
mod trace;

use std::str;

use weirgate::policy;

pub use self::address::address;
pub use self::fields::{Choice, Description};
pub use self::request::{Request, Unreadable};
pub use self::survey::{Origin, Survey};
pub use self::template::from_directive;
// For tests and the fuzz target.
pub use self::time::SECOND;
#[allow(unused_imports)]
pub use self::{request::Field, time::END_OF_TIME};

use self::fields::{Role, Values};
use self::interpret::{Interpreter, Line, Syntax};
use self::json::Picker;
use self::survey::TRACE;
use self::template::Template;

struct TextFormat {
    name: &'static str,
    template: Template,
    syntax: Syntax,
    utc: bool,
}

/// Reads lines of any format, in any mix.
pub struct Parser {
    /// Those with the most landmarks come first.
    texts: Vec<TextFormat>,
    /// The places of all text formats, but for one that a header has added.
    all_texts: Vec<usize>,
    jsons: Vec<(&'static str, Picker)>,
    seen: Seen,
    interpreter: Interpreter,
}

/// The formats that this file has had so far. They are tried first: that is faster, and a client
/// cannot pass off its line as one of another format.
#[derive(Default)]
struct Seen {
    texts: Vec<usize>,
    jsons: Vec<usize>,
    trace: bool,
    wrapper: bool,
}

impl Parser {
    /// Fails if the description's template has a mistake.
    pub fn new(description: Description, settings: policy::Client) -> Result<Self, String> {
        let described = description.template.map(|template| ("described by --log-format", template));
        let tables = match &described {
            Some(described) => [(std::slice::from_ref(described), Syntax::Text), (&[][..], Syntax::LooseText)],
            None => [(formats::TEXT, Syntax::Text), (formats::LOOSE, Syntax::LooseText)],
        };
        let mut texts = Vec::new();
        for (name, text, syntax) in tables.iter().flat_map(|(table, s)| table.iter().map(|(n, t)| (*n, *t, *s))) {
            match Template::parse(text, formats::USUAL, &description) {
                Ok(template) => texts.push(TextFormat { name, template, syntax, utc: false }),
                Err(mistake) if described.is_some() => return Err(mistake),
                // It lacks the field that the user chose as the time.
                Err(_) => {}
            }
        }
        let chosen = (!description.choices.is_empty()).then_some(("JSON described by --field", formats::USUAL));
        let jsons = formats::JSON.iter().copied().chain(chosen);
        Ok(Self {
            all_texts: (0..texts.len()).collect(),
            texts,
            jsons: jsons.map(|(name, vocabulary)| (name, Picker::new(vocabulary, &description))).collect(),
            seen: Seen::default(),
            interpreter: Interpreter::new(settings, description),
        })
    }

    /// Forgets which formats the last file had.
    pub fn start_file(&mut self) {
        self.seen = Seen::default();
    }

    pub fn into_survey(self) -> Survey {
        self.interpreter.survey
    }

    /// `None` for a blank line or a header.
    #[inline]
    pub fn parse<'a>(&mut self, line: &'a [u8]) -> Result<Option<Request<'a>>, Unreadable> {
        self.parse_within(line, false)
    }

    fn parse_within<'a>(&mut self, line: &'a [u8], wrapped: bool) -> Result<Option<Request<'a>>, Unreadable> {
        let line = trim(line);
        let is_described = self.interpreter.description.template.is_some();
        match line {
            [] => return Ok(None),
            [b'#', directive @ ..] if self.read_directive(directive) => return Ok(None),
            [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b'{', ..]) => return Err(Unreadable::Array),
            [b'{', ..] if !is_described => {}
            _ => {
                if let Ok((_, request)) = search(&self.texts, &self.seen.texts, &mut self.interpreter, line) {
                    return Ok(Some(request));
                }
            }
        }
        if let Some(object) = prefix::json_object(line) {
            let seen = &self.seen;
            let may_wrap = seen.wrapper || object.starts_with(br#"{"log":"#) || (seen.jsons.is_empty() && !seen.trace);
            if may_wrap
                && !wrapped
                && let Some(inner) = json::unwrap(object)
            {
                self.seen.wrapper = true;
                return Ok(self.parse_within(inner.as_bytes(), true)?.map(Request::into_owned));
            }
            if !is_described {
                return self.parse_json(object).map(Some);
            }
        }
        match search(&self.texts, &self.all_texts, &mut self.interpreter, line) {
            Ok((place, request)) => {
                self.seen.texts.push(place);
                self.seen.texts.sort_unstable();
                Ok(Some(request))
            }
            Err(Unreadable::Mismatch(_)) if !is_described => match memchr::memmem::find(line, b"] \"") {
                Some(_) => Err(Unreadable::Client),
                None => Err(Unreadable::Shape),
            },
            Err(cause) => Err(cause),
        }
    }

    /// Whether this is a line of a W3C header. Its `Fields` describe the lines that follow.
    fn read_directive(&mut self, directive: &[u8]) -> bool {
        const OTHERS: [&str; 6] = ["Software", "Version", "Date", "Start-Date", "End-Date", "Remark"];
        let Some((name, value)) = str::from_utf8(directive).ok().and_then(|text| text.split_once(':')) else {
            return false;
        };
        if self.interpreter.description.template.is_some() {
            return name == "Fields" || OTHERS.contains(&name);
        }
        if !name.trim().eq_ignore_ascii_case("Fields") {
            return OTHERS.iter().any(|other| other.eq_ignore_ascii_case(name.trim()));
        }
        self.texts.truncate(self.all_texts.len());
        self.seen.texts.clear();
        let Some(template) = Template::of_columns(value, formats::W3C, &self.interpreter.description) else {
            return false;
        };
        self.seen.texts.push(self.texts.len());
        self.texts.push(TextFormat { name: "W3C extended log", template, syntax: Syntax::Text, utc: true });
        true
    }

    /// A trace comes first unless the user has chosen fields, or the file has shown a server's format.
    fn parse_json<'a>(&mut self, line: &'a [u8]) -> Result<Request<'a>, Unreadable> {
        if let Ok(request) = self.server_json(line, true) {
            return Ok(request);
        }
        let object = match trace::Object::read(line) {
            Ok(object) => object,
            Err(cause) if self.seen.trace => return Err(cause),
            Err(cause) => {
                let repaired = json::repair(line).ok_or(cause)?;
                return self.server_json(repaired.as_bytes(), false).map(Request::into_owned).map_err(|_| cause);
            }
        };
        let (is_plain, has_client) = (object.has_only_trace_fields(), object.has_trace_client());
        let is_message = !has_client && (object.is_message() || !self.seen.jsons.is_empty());
        let trace = object.into_request();
        let has_other_time = matches!(trace, Err(Unreadable::NoTime | Unreadable::TraceTime | Unreadable::TooLate));
        let is_trace = is_plain || (has_client && (self.seen.trace || !has_other_time));
        if !is_trace || !self.interpreter.description.choices.is_empty() {
            match self.server_json(line, false) {
                Ok(request) => return Ok(request),
                Err(Unreadable::Shape) if is_message => return Err(Unreadable::Message),
                Err(Unreadable::Shape) => {}
                Err(cause) if is_message || (trace.is_err() && !has_client) => return Err(cause),
                Err(_) => {}
            }
        }
        let request = trace?;
        self.seen.trace = true;
        let fields = [("key", request.key.is_some()), ("ip", request.ip.is_some()), ("user", request.user.is_some())];
        let client = fields.iter().find(|(_, given)| *given).map_or("", |(name, _)| name);
        self.interpreter.survey.count(Origin { format: TRACE, client, alternative: "" });
        Ok(request)
    }

    fn server_json<'a>(&mut self, line: &'a [u8], only_seen: bool) -> Result<Request<'a>, Unreadable> {
        if only_seen && self.seen.jsons.is_empty() {
            return Err(Unreadable::Shape);
        }
        let line = str::from_utf8(line).map_err(|_| Unreadable::NotUtf8)?;
        let mut cause = Unreadable::Shape;
        for (place, (format, picker)) in self.jsons.iter().enumerate() {
            let is_seen = self.seen.jsons.contains(&place);
            let Some((values, names)) = (is_seen || !only_seen).then(|| picker.read(line)).flatten() else { continue };
            let has = |role| values[role].is_some();
            // The user's own format is known by its time, and by its client if they named one.
            let has_client = match place < formats::JSON.len() {
                true => has(Role::Peer) || has(Role::Forwarded),
                false => has(Role::Client) || !self.interpreter.description.chooses(Role::Client),
            };
            if !has(Role::Time) || !has_client {
                continue;
            }
            if values[Role::Logger].is_some_and(|name| formats::is_other_logger(&json::text(name))) {
                return Err(Unreadable::Message);
            }
            let line = Line { format, values: &values, names: &names, syntax: Syntax::Json, prefix: &[], utc: false };
            match self.interpreter.request(&line) {
                Ok(request) => {
                    self.seen.jsons.extend((!is_seen).then_some(place));
                    return Ok(request);
                }
                Err(error) => cause = error,
            }
        }
        Err(cause)
    }
}

/// Finds the format among `places` that fits `line` after the shortest prefix. Loose formats come last.
#[inline]
fn search<'a>(
    formats: &[TextFormat],
    places: &[usize],
    interpreter: &mut Interpreter,
    line: &'a [u8],
) -> Result<(usize, Request<'a>), Unreadable> {
    let mut cause = Unreadable::Mismatch("");
    for tier in places.chunk_by(|&a, &b| formats[a].syntax == formats[b].syntax) {
        for start in prefix::starts(line) {
            let (prefix, rest) = line.split_at(start);
            for &place in tier {
                let &TextFormat { name, ref template, syntax, utc } = &formats[place];
                if syntax == Syntax::LooseText && prefix::is_syslog_host(prefix, rest) {
                    continue;
                }
                let mut values = Values::default();
                let error = match template.read(rest, &mut values) {
                    Err(_) if start > 0 => continue,
                    Err(name) => Unreadable::Mismatch(name),
                    Ok(()) => {
                        let line = Line { format: name, values: &values, names: &template.names, syntax, prefix, utc };
                        match interpreter.request(&line) {
                            Ok(request) => return Ok((place, request)),
                            Err(error) => error,
                        }
                    }
                };
                // Of several causes, the one that got furthest says most.
                let depth = |cause| match cause {
                    Unreadable::Mismatch(_) => 0,
                    Unreadable::Client => 1,
                    _ => 2,
                };
                if depth(error) >= depth(cause) {
                    cause = error;
                }
            }
        }
    }
    Err(cause)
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
