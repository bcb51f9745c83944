//! Finds the format of a line of text, and where the line starts after its prefix.

use std::cmp::max_by_key;
use std::str;

use memchr::memmem;

use super::fields::{Description, Values};
use super::interpret::{Interpreter, Line, Syntax};
use super::request::{Request, Unreadable};
use super::template::Template;
use super::{formats, prefix};

/// The lines of a W3C header, besides `Fields`.
const DIRECTIVES: [&str; 6] = ["Software", "Version", "Date", "Start-Date", "End-Date", "Remark"];

struct Format {
    name: &'static str,
    template: Template,
    syntax: Syntax,
    utc: bool,
}

impl Format {
    #[inline(always)]
    fn read<'a>(&self, line: &'a [u8], start: usize, interpreter: &mut Interpreter) -> Result<Request<'a>, Unreadable> {
        let &Self { name, ref template, syntax, utc } = self;
        let (prefix, rest) = line.split_at(start);
        let mut values = Values::default();
        template.read(rest, &mut values).map_err(Unreadable::Mismatch)?;
        interpreter.request(&Line { format: name, values: &values, names: &template.names, syntax, prefix, utc })
    }
}

pub struct TextReader {
    /// Those with the most landmarks come first. One that a W3C header has added is last.
    formats: Vec<Format>,
    /// The places of all but that one.
    all: Vec<usize>,
    /// The places of those that this file has had so far. They are tried first: that is faster, and a
    /// client cannot pass off its line as one of another format.
    seen: Vec<usize>,
    /// The format of the last line, unless the next line needs a search.
    last: Option<usize>,
    last_prefix: Vec<u8>,
    refusals: Vec<(Template, Unreadable)>,
}

impl TextReader {
    pub fn new(description: &Description) -> Result<Self, String> {
        let format = |&(name, text): &formats::Text, syntax| {
            let vocabulary = if syntax == Syntax::Columns { formats::W3C } else { formats::USUAL };
            let template = Template::parse(text, vocabulary, description)?;
            Ok::<_, String>(Format { name, template, syntax, utc: false })
        };
        let formats = match description.template {
            Some(text) => vec![format(&("described by --log-format", text), Syntax::Text)?],
            // One that lacks the field that the user chose as the time is left out.
            None => (formats::TEXT.iter().map(|text| format(text, Syntax::Text)))
                .chain([format(&formats::IIS, Syntax::Columns)])
                .chain(formats::LOOSE.iter().map(|text| format(text, Syntax::LooseText)))
                .flatten()
                .collect(),
        };
        let refusals = formats::REFUSALS.iter().map(|&(text, cause)| Ok((Template::shape(text)?, cause)));
        let refusals = refusals.collect::<Result<_, String>>()?;
        let all = (0..formats.len()).collect();
        Ok(Self { formats, all, seen: Vec::new(), last: None, last_prefix: Vec::new(), refusals })
    }

    pub fn start_file(&mut self) {
        self.seen.clear();
        self.last = None;
    }

    /// Whether this is a line of a W3C header. Its `Fields` and its `Date` describe the lines that follow.
    pub fn read_directive(&mut self, directive: &[u8], interpreter: &mut Interpreter) -> bool {
        let Some((name, value)) = str::from_utf8(directive).ok().and_then(|text| text.split_once(':')) else {
            return false;
        };
        if name.trim().eq_ignore_ascii_case("Date") {
            interpreter.times.start_at(value.trim().as_bytes());
        }
        if !name.trim().eq_ignore_ascii_case("Fields") {
            return DIRECTIVES.iter().any(|other| other.eq_ignore_ascii_case(name.trim()));
        }
        let description = &interpreter.description;
        if description.template.is_none() {
            self.formats.truncate(self.all.len());
            self.start_file();
            let Some(template) = Template::of_columns(value, formats::W3C, description) else { return false };
            self.seen.push(self.formats.len());
            self.formats.push(Format { name: "W3C extended log", template, syntax: Syntax::Columns, utc: true });
        }
        true
    }

    /// Reads `line` if it is like the last one: in the same format, after a prefix that differs only in digits.
    #[inline(always)]
    pub fn read_like_last<'a>(&self, line: &'a [u8], interpreter: &mut Interpreter) -> Option<Request<'a>> {
        let (format, prefix) = (&self.formats[self.last?], line.get(..self.last_prefix.len())?);
        let is_like = |(a, b): (&u8, &u8)| (a == b) | (a.is_ascii_digit() & b.is_ascii_digit());
        // Without an early exit, this compiles to a few vector instructions.
        let is_alike = prefix.iter().zip(&self.last_prefix).fold(true, |all, pair| all & is_like(pair));
        if is_alike { format.read(line, prefix.len(), interpreter).ok() } else { None }
    }

    /// Why `line`, which is in no format, is not a request, if it has a known shape.
    pub fn refusal(&self, line: &[u8]) -> Option<Unreadable> {
        let starts = Vec::from_iter(prefix::starts(line));
        let fits = |shape: &Template| starts.iter().any(|&at| shape.read(&line[at..], &mut Values::default()).is_ok());
        self.refusals.iter().find(|(shape, _)| fits(shape)).map(|&(_, cause)| cause)
    }

    /// Tries the formats that this file has had, or else `all` of them. The one that fits after the
    /// shortest prefix wins, but loose formats come last.
    pub fn search<'a>(
        &mut self,
        line: &'a [u8],
        all: bool,
        interpreter: &mut Interpreter,
    ) -> Result<Request<'a>, Unreadable> {
        let (formats, places) = (&self.formats, if all { &self.all } else { &self.seen });
        let mut cause = Unreadable::Mismatch("");
        for tier in places.chunk_by(|&a, &b| formats[a].syntax == formats[b].syntax) {
            let is_loose = formats[tier[0]].syntax == Syntax::LooseText;
            for start in prefix::starts(line).filter(|&start| !(is_loose && prefix::is_syslog_host(line, start))) {
                for &place in tier {
                    match formats[place].read(line, start, interpreter) {
                        Ok(request) => {
                            // A cut-off line fits a shorter relative, which must not take the whole ones after it.
                            let name = formats[place].name;
                            let has_longer =
                                self.seen.iter().any(|&other| other < place && formats[other].name == name);
                            // After grep's `FILE:`, a line's number could pass for the start of an IPv6 address.
                            self.last =
                                Some(place).filter(|_| !is_loose && !has_longer && !line[..start].ends_with(b":"));
                            line[..start].clone_into(&mut self.last_prefix);
                            if let Err(at) = self.seen.binary_search(&place) {
                                self.seen.insert(at, place);
                            }
                            return Ok(request);
                        }
                        Err(Unreadable::Mismatch(_)) if start > 0 => {}
                        // Without this landmark a loose format may have fitted by chance, so its cause says nothing.
                        Err(_) if is_loose && memmem::find(line, b"] \"").is_none() => {}
                        Err(error @ Unreadable::Mismatch(_)) => cause = max_by_key(cause, error, depth),
                        // Of equal ones, the first is the nearest to the start of the line.
                        Err(error) => cause = max_by_key(error, cause, depth),
                    }
                }
            }
        }
        Err(cause)
    }
}

/// Of several causes, the one that got furthest says most.
fn depth(cause: &Unreadable) -> u8 {
    match cause {
        Unreadable::Mismatch(_) => 0,
        Unreadable::Client => 1,
        _ => 2,
    }
}
