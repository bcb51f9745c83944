//! Matches lines against an nginx `log_format` string.
//!
//! A template is a row of variables, each followed by literal text. A space in that text matches
//! any run of spaces and tabs. Once the time, the client and the start of the request have been
//! found, the rest is optional, so a line that is cut off there still counts.
//!
//! The built-in formats use two more variables, [`TOKEN`] and [`GAP`].

use memchr::{memchr, memchr_iter, memchr2, memrchr_iter};
use weirgate::http::parse_address;

use super::fields::{Choice, Description, Names, Role, Values, Vocabulary};
use super::scan::{Literal, find, is_space, skip_spaces};

/// No timestamp is longer.
const MAX_TIME: usize = 64;

/// `${#}` is letters, digits and signs, such as a number. It tells similar formats apart, so a line must have it.
/// It may be empty, so at the end of a template it makes a line need all that comes before.
const TOKEN: &str = "#";

/// `${...}` skips to the last place where the rest fits, if there is one. Some servers do not escape
/// the quotes in a header, so a client could imitate the fields after it, but only before the real ones.
const GAP: &str = "...";

pub struct Template {
    start: Literal,
    steps: Vec<Step>,
    pub names: Names,
}

struct Step {
    /// For messages.
    name: &'static str,
    role: Option<Role>,
    scan: Scan,
    then: Literal,
    required: bool,
}

/// How the end of a variable is found.
#[derive(Clone, Copy, PartialEq)]
enum Scan {
    Word,
    /// Words joined by commas, or one quoted string.
    List,
    /// An address before `:` and a port. An IPv6 address has colons of its own.
    Host,
    /// One word, or more where the date, the time and the zone stand apart.
    TimeWords,
    /// A time before a closing mark.
    TimeUntil,
    /// A request line without quotes.
    RequestWords,
    /// Anything up to the literal text.
    Until,
    /// Unquoted text of the client's choosing, which may hold spaces and the literal text too.
    Free,
    Token,
    Gap,
}

/// A variable's name and the literal text after it.
type Part<'a> = (&'a str, &'a str);

/// The format string of a whole `log_format` directive, or `text` itself if it is none.
pub fn from_directive(text: &str) -> String {
    let text = text.trim();
    let is_directive = text.starts_with("log_format ") || text.starts_with('\'');
    let mut format = String::new();
    let (mut chars, mut quote) = (text.chars(), None);
    while let Some(c) = chars.next() {
        match c {
            '\\' => match chars.next() {
                Some('t') => format.push('\t'),
                Some(c @ ('"' | '\'' | '\\')) => format.push(c),
                other => format.extend(Some('\\').into_iter().chain(other)),
            },
            _ if !is_directive => format.push(c),
            '\'' | '"' if quote.is_none() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => format.extend(quote.and(Some(c))),
        }
    }
    format
}

impl Template {
    pub fn parse(text: &'static str, vocabulary: Vocabulary, description: &Description) -> Result<Self, String> {
        let mut pieces = text.trim().split('$');
        let start = pieces.next().unwrap_or_default();
        let parts: Vec<Part> = pieces.map(split_name).collect::<Result<_, _>>()?;
        let mut template = Self::new(start, &parts, vocabulary, description)
            .ok_or("it has no time; name one $time_local, $time_iso8601 or $msec")?;
        for (step, (name, _)) in template.steps.iter_mut().zip(merged(&parts)) {
            step.name = name;
        }
        Ok(template)
    }

    /// The template for the names in a W3C `#Fields:` line.
    pub fn of_columns(columns: &str, vocabulary: Vocabulary, description: &Description) -> Option<Self> {
        let mut parts: Vec<Part> = columns.split_ascii_whitespace().map(|name| (name, " ")).collect();
        parts.last_mut()?.1 = "";
        Self::new("", &parts, vocabulary, description)
    }

    /// A template that gives no values, and all of which a line must fit.
    pub fn shape(text: &'static str) -> Result<Self, String> {
        let mut pieces = text.split('$');
        let start = Literal::new(pieces.next().unwrap_or_default());
        let step = |(name, then)| Step {
            name: "",
            role: None,
            scan: scan(name, None, then),
            then: Literal::new(then),
            required: true,
        };
        let steps = pieces.map(|piece| split_name(piece).map(step)).collect::<Result<_, _>>()?;
        Ok(Self { start, steps, names: Names::default() })
    }

    /// `None` if no variable is a time.
    fn new(start: &str, parts: &[Part], vocabulary: Vocabulary, description: &Description) -> Option<Self> {
        let parts = merged(parts);
        let (mut names, mut roles) = (Names::default(), vec![None; parts.len()]);
        for choice in description.names(vocabulary) {
            let place = parts.iter().position(|(name, _)| name.eq_ignore_ascii_case(choice.name));
            if let Some(place) = place.filter(|&place| roles[place].is_none() && names[choice.role].is_empty()) {
                (names[choice.role], roles[place]) = (choice.name, Some(choice.role));
            }
        }
        let is_arrival = |choice: Choice| choice.role == Role::Arrival && choice.name == names[Role::Time];
        if description.names(vocabulary).any(is_arrival) {
            roles.iter_mut().filter(|role| **role == Some(Role::Duration)).for_each(|role| *role = None);
        }
        let gap = parts.iter().position(|(name, _)| *name == GAP).unwrap_or(parts.len());
        let place = |role| roles[..gap].iter().position(|given| *given == Some(role));
        let client = [Role::Peer, Role::Client, Role::Forwarded].into_iter().find_map(place);
        // A format with a gap is known by what it has up to its client.
        let before_request = place(Role::Request).filter(|_| gap == parts.len()).and_then(|place| place.checked_sub(1));
        let token = parts[..gap].iter().rposition(|(name, _)| *name == TOKEN);
        let required = [client, before_request, token, place(Role::Date)].into_iter().flatten();
        let required = required.fold(place(Role::Time)?, usize::max);

        let mut steps: Vec<_> = (parts.iter().zip(&roles).enumerate())
            .map(|(place, (&(name, then), &role))| Step {
                name: "",
                role: role
                    .filter(|&role| description.wants(role) && (role != Role::Forwarded || client == Some(place))),
                scan: scan(name, role, then),
                then: Literal::new(then),
                required: place <= required,
            })
            .collect();
        let needed = |steps: &[Step]| Some(steps.iter().rposition(|step| step.required || step.role.is_some())? + 1);
        // A gap is read from the end of the line, so it can take in the idle steps before it.
        steps.drain(needed(&steps[..gap])?..gap);
        steps.truncate(needed(&steps)?);
        Some(Self { start: Literal::new(start), steps, names })
    }

    /// Fills `values` from the start of `line`, or names the variable at which it does not fit.
    #[inline]
    pub fn read<'a>(&self, line: &'a [u8], values: &mut Values<'a>) -> Result<(), &'static str> {
        let at = self.start.skip(line, 0).ok_or("")?;
        // Free variables are tried at several lengths. The allowance keeps that linear in time.
        let mut matcher = Matcher { line, values, allowance: 16 * line.len() + 256 };
        matcher.run(&self.steps, at)
    }
}

/// Splits what follows a `$` into a name, which may stand in braces, and the rest.
fn split_name(piece: &str) -> Result<Part<'_>, String> {
    let part = match piece.strip_prefix('{') {
        Some(braced) => braced.split_once('}').ok_or("a `${` is not closed")?,
        None => piece.split_at(piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len())),
    };
    if part.0.is_empty() { Err("a `$` is not followed by a name".into()) } else { Ok(part) }
}

/// Joins `$date $time` into one time. Variables with nothing between them, such as `$uri$is_args$args`,
/// are read as the first of them.
fn merged<'a>(parts: &[Part<'a>]) -> Vec<Part<'a>> {
    let mut merged: Vec<Part> = Vec::new();
    for &part in parts {
        match (merged.last_mut(), part) {
            (Some(last @ ("date", " " | "\t" | "T")), ("time", _)) => *last = part,
            (Some((_, then @ "")), (name, _)) if name != TOKEN => *then = part.1,
            _ => merged.push(part),
        }
    }
    merged
}

fn scan(name: &str, role: Option<Role>, then: &str) -> Scan {
    let is_address = matches!(role, Some(Role::Client | Role::Peer | Role::Forwarded));
    let is_time = matches!(role, Some(Role::Time | Role::Arrival)) || name == "time_local";
    match then.as_bytes() {
        _ if name == TOKEN => Scan::Token,
        [_, ..] if name == GAP => Scan::Gap,
        [] | [b' ', ..] if is_time => Scan::TimeWords,
        [] | [b' ', ..] if is_address || name.starts_with("upstream_") || name.ends_with("_for") => Scan::List,
        [] | [b' ', ..] if name == "request" => Scan::RequestWords,
        [b' ', ..] if name == "remote_user" || name.starts_with("http_") => Scan::Free,
        [] | [b' ', ..] => Scan::Word,
        [b':', ..] if is_address => Scan::Host,
        _ if is_time => Scan::TimeUntil,
        _ => Scan::Until,
    }
}

struct Matcher<'a, 'v> {
    line: &'a [u8],
    values: &'v mut Values<'a>,
    /// The bytes that may still be scanned.
    allowance: usize,
}

impl Matcher<'_, '_> {
    fn run(&mut self, mut steps: &[Step], mut at: usize) -> Result<(), &'static str> {
        let (line, start) = (self.line, at);
        while let [step, later @ ..] = steps {
            let end = match step.scan {
                Scan::Word => self.word(at),
                Scan::Free => {
                    self.spend(at - start, step)?;
                    return self.run_free(step, later, at);
                }
                Scan::Gap => {
                    self.run_from_end(step, later, at);
                    break;
                }
                Scan::Token => self.token(at),
                Scan::List => self.list(at),
                Scan::Host => self.host(at),
                Scan::TimeWords => self.time_words(at),
                Scan::TimeUntil => self.time_until(step, at),
                Scan::RequestWords => self.request_words(at),
                Scan::Until => self.until(step, at),
            };
            let Some(next) = step.then.skip(line, end) else {
                // The line may end after a word, or within the request.
                let is_cut = (end == line.len() && *step.then.text == *b" ") || step.role == Some(Role::Request);
                if step.required && !(is_cut && later.first().is_none_or(|next| !next.required)) {
                    self.spend(end - start, step)?;
                    return Err(step.name);
                }
                if let Some(role) = step.role.filter(|_| is_cut) {
                    self.values[role] = Some(&line[at..end]);
                }
                break;
            };
            if let Some(role) = step.role {
                self.values[role] = Some(&line[at..end]);
            }
            (steps, at) = (later, next);
        }
        Ok(())
    }

    #[inline(always)]
    fn spend(&mut self, bytes: usize, step: &Step) -> Result<(), &'static str> {
        self.allowance = self.allowance.saturating_sub(bytes);
        if self.allowance == 0 { Err(step.name) } else { Ok(()) }
    }

    /// Takes the shortest text with which the rest fits.
    ///
    /// The text cannot pass a quote. Servers escape those that a client sends, so a client cannot
    /// forge what the format has in front of one, such as `[time] "`.
    #[inline(never)]
    fn run_free(&mut self, step: &Step, later: &[Step], mut at: usize) -> Result<(), &'static str> {
        let line = self.line;
        // An empty value leaves two spaces in a row, and the literal before it has taken both.
        if matches!(line[..at], [.., a, b] if is_space(a) && is_space(b)) {
            at -= 1;
        }
        // Apache writes an empty user name as two quotes.
        let mut end = if line[at..].starts_with(b"\"\"") { at + 2 } else { at };
        let mut failure = step.name;
        while let Some(&byte) = line.get(end).filter(|&&byte| byte != b'"') {
            self.allowance = self.allowance.checked_sub(1).ok_or(failure)?;
            let starts_spaces = is_space(byte) && (end == at || !is_space(line[end - 1]));
            if starts_spaces && let Some(next) = step.then.skip(line, end) {
                if let Some(role) = step.role {
                    self.values[role] = Some(&line[at..end]);
                }
                match self.run(later, next) {
                    Ok(()) => return Ok(()),
                    Err(name) => failure = name,
                }
            }
            end += if matches!(line[end..], [b'\\', b'"' | b'\\', ..]) { 2 } else { 1 };
        }
        if step.required { Err(failure) } else { Ok(()) }
    }

    /// Reads `later` at the last place after `at` where its final value is of the right kind.
    #[inline(never)]
    fn run_from_end(&mut self, gap: &Step, later: &[Step], at: usize) {
        let Some(role) = later.last().and_then(|step| step.role) else { return };
        let fits = |value: &[u8]| match role {
            Role::Peer => parse_address(value).is_some(),
            Role::Arrival => matches!(value, [b'0'..=b'9', _, _, _, b'-', _, _, b'-', _, _, b'T', ..]),
            _ => true,
        };
        let mut text = &self.line[at..];
        if role == Role::Arrival {
            // Many fields may follow it, and they have few capital Ts.
            let mut starts = memrchr_iter(b'T', text).filter_map(|mark| mark.checked_sub("2025-10-10".len()));
            text = &text[..starts.find(|&start| fits(&text[start..])).unwrap_or(0)];
        }
        for end in memrchr_iter(gap.then.text[0], text) {
            let Some(next) = gap.then.skip(self.line, at + end) else { continue };
            if self.run(later, next).is_ok() && self.values[role].is_some_and(fits) {
                return;
            }
            later.iter().filter_map(|step| step.role).for_each(|role| self.values[role] = None);
            // A step may have read to the end of the line.
            if self.spend(self.line.len() - next, gap).is_err() {
                return;
            }
        }
    }

    #[inline(never)]
    fn token(&self, at: usize) -> usize {
        at + self.line[at..].iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-".contains(byte)).count()
    }

    #[inline(always)]
    fn word(&self, at: usize) -> usize {
        find(self.line, at, is_space)
    }

    /// The end of the word after the one that ends at `end`.
    fn next_word(&self, end: usize) -> usize {
        self.word(skip_spaces(self.line, end))
    }

    #[inline]
    fn list(&self, at: usize) -> usize {
        if let [b'"', rest @ ..] = &self.line[at..] {
            return memchr(b'"', rest).map_or(self.line.len(), |close| at + close + 2);
        }
        let mut end = self.word(at);
        while end < self.line.len() && self.line[at..end].ends_with(b",") {
            end = self.next_word(end);
        }
        end
    }

    #[inline(never)]
    fn host(&self, at: usize) -> usize {
        let word = &self.line[at..self.word(at)];
        let port =
            |&colon: &usize| word.get(colon + 1 + word[colon + 1..].iter().take_while(|b| b.is_ascii_digit()).count());
        // Within an IPv6 address, digits are followed by more of the address.
        let ends_address = |colon: &usize| port(colon).is_none_or(|b| !b.is_ascii_hexdigit() && !b":.]%".contains(b));
        at + memchr_iter(b':', word).find(ends_address).unwrap_or(0)
    }

    fn time_words(&self, at: usize) -> usize {
        let mut end = self.word(at);
        if let [_, _, _, _, b'-' | b'/', _, _, _, _, _] | [_, _, b'/', _, _, _, b'/', _, _, _, _] = self.line[at..end] {
            end = self.next_word(end);
        }
        match self.line[end..] {
            [b' ', b'+' | b'-', b'0' | b'1', _, b'0' | b'3' | b'4', b'0' | b'5', ..] => self.next_word(end),
            _ => end,
        }
    }

    /// Stops at an opening bracket, so that one in a user name cannot become the start of the time.
    #[inline]
    fn time_until(&self, step: &Step, at: usize) -> usize {
        let text = &self.line[at..self.line.len().min(at + MAX_TIME)];
        at + memchr2(step.then.text[0], b'[', text).unwrap_or(0)
    }

    #[inline(never)]
    fn request_words(&self, at: usize) -> usize {
        let method = self.word(at);
        let path = if self.line[at..method] == *b"-" { method } else { self.next_word(method) };
        if self.line[path..].starts_with(b" HTTP/") { self.next_word(path) } else { path }
    }

    /// A backslash hides a quote.
    #[inline(never)]
    fn until(&self, step: &Step, mut end: usize) -> usize {
        let (line, mark) = (self.line, step.then.text[0]);
        let escape = if mark == b'"' { b'\\' } else { mark };
        while let Some(found) = line.get(end..).and_then(|rest| memchr2(mark, escape, rest)) {
            end += found;
            if line[end] == mark && (end + 1 == line.len() || step.then.skip(line, end).is_some()) {
                return end;
            }
            end += if line[end] == mark { 1 } else { 2 };
        }
        line.len()
    }
}
