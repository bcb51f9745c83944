//! Turns the fields that a format has found into a request.

use std::borrow::Cow;
use std::net::IpAddr;

use memchr::memchr;
use weirgate::http::parse_address;
use weirgate::policy;

use super::address::{address, forwarded};
use super::fields::{Description, Names, Role, Values};
use super::request::{Field, Request, Unreadable, parse_cost, parse_status};
use super::survey::{Origin, Survey};
use super::time::{SECOND, Time, TimeReader, has_fraction};
use super::{duration, formats, json, prefix};

/// The fields of one line, and what is known about them.
pub struct Line<'a, 'f> {
    pub format: &'static str,
    pub values: &'f Values<'a>,
    pub names: &'f Names,
    pub syntax: Syntax,
    /// What was skipped in front of it.
    pub prefix: &'a [u8],
    /// Whether the format says that its times are in UTC.
    pub utc: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    /// Text whose client may be a host name.
    Text,
    /// Text that only an address tells from a prefix.
    LooseText,
    /// W3C's or IIS's columns, which only an address tells from other text that starts with a time.
    Columns,
    Json,
}

impl<'a> Line<'a, '_> {
    /// The value of a field with its escapes undone, unless that is empty or `-`.
    #[inline]
    fn text(&self, role: Role) -> Field<'a> {
        let value = self.values[role]?;
        let text = match value.trim_ascii() {
            _ if self.syntax == Syntax::Json => json::text(value),
            [b'"', value @ .., b'"'] | value => unescape(value),
        };
        Some(text).filter(|text| !matches!(&text[..], b"" | b"-"))
    }

    /// As [`text`](Self::text), for a value that needs no escapes.
    #[inline(always)]
    fn plain(&self, role: Role) -> Cow<'a, [u8]> {
        match self.values[role].unwrap_or_default() {
            value if self.syntax == Syntax::Json => json::text(value),
            [b'"', value @ .., b'"'] | value => Cow::Borrowed(value.trim_ascii()),
        }
    }
}

enum Client<'a> {
    Address(IpAddr),
    /// The choice from a forwarded list.
    Listed(Option<IpAddr>),
    Name(Cow<'a, [u8]>),
    Absent,
}

pub struct Interpreter {
    settings: policy::Client,
    pub description: Description,
    pub times: TimeReader,
    pub survey: Survey,
}

impl Interpreter {
    pub fn new(settings: policy::Client, description: Description) -> Self {
        Self { settings, description, times: TimeReader::default(), survey: Survey::default() }
    }

    #[inline(always)]
    pub fn request<'a>(&mut self, line: &Line<'a, '_>) -> Result<Request<'a>, Unreadable> {
        if line.values[Role::Logger].is_some() && formats::is_other_logger(&line.plain(Role::Logger)) {
            return Err(Unreadable::Message);
        }
        let (role, client) = self.client(line)?;
        let time = match (line.values[Role::Arrival], line.values[Role::Duration], line.values[Role::Date]) {
            (None, None, None) => self.times.read(&line.plain(Role::Time)).or_else(|_| self.unusual_time(line))?,
            _ => self.unusual_time(line)?,
        };
        let mut request = Request { time: time.micros, cost: 1, ..Request::default() };
        if line.values[Role::Cost].is_some()
            && let Some(cost) = line.text(Role::Cost)
        {
            request.cost = parse_cost(String::from_utf8_lossy(&cost).trim())?;
        }
        // A line with more columns before its user, or Apache's empty name, has no user either.
        if !matches!(line.values[Role::User], None | Some(b"-" | b"\"\"" | [.., b' ' | b'\t', b'-'])) {
            request.user = line.text(Role::User);
        }
        if self.description.details {
            self.details(line, &mut request);
        }

        let name = line.names[role];
        let is_header = role == Role::Forwarded || (role == Role::Client && looks_forwarded(name));
        let survey = &mut self.survey;
        let is_listed = matches!(client, Client::Listed(_));
        survey.forwarded += u64::from(is_listed || (is_header && !matches!(client, Client::Absent)));
        survey.without_zone += u64::from(!time.zoned && !line.utc);
        survey.after_address += u64::from(!line.prefix.is_empty() && prefix::ends_in_address(line.prefix));
        if line.syntax == Syntax::LooseText {
            survey.before_name += u64::from(matches!(line.values[Role::User], Some([b'-', b' ', ..])));
        }
        for choice in &self.description.choices {
            survey.found[choice.role] = survey.found[choice.role] || line.text(choice.role).is_some();
        }
        let alternative = if role == Role::Peer { line.names[Role::Forwarded] } else { "" };
        // A format without a client field counts by user, as a trace does.
        let field = if name.is_empty() { line.names[Role::User] } else { name };
        survey.count(Origin { format: line.format, client: field, alternative });
        match client {
            Client::Address(ip) => request.ip = Some(ip),
            Client::Listed(ip) => request.ip = ip,
            Client::Name(name) => request.key = Some(name),
            Client::Absent => {}
        }
        request.lacks_address = !name.is_empty() && request.ip.is_none() && request.key.is_none();
        Ok(request)
    }

    #[inline(never)]
    fn unusual_time(&mut self, line: &Line) -> Result<Time, Unreadable> {
        if line.values[Role::Arrival].is_some()
            && let Ok(arrival) = self.times.read(&line.plain(Role::Arrival))
        {
            return Ok(arrival);
        }
        let text = line.plain(Role::Time);
        let time = match &*text {
            clock if line.names[Role::Date] == formats::MONTH_FIRST => {
                self.times.read_month_first(&line.plain(Role::Date), clock)
            }
            clock @ [_, _, b':', ..] if line.values[Role::Date].is_none() && line.syntax == Syntax::Columns => {
                self.times.read_clock(clock)
            }
            clock @ [_, _, b':', ..] => self.times.read(&[&*line.plain(Role::Date), b" ", clock].concat()),
            time => self.times.read(time),
        }?;
        if line.values[Role::Duration].is_none() {
            return Ok(time);
        }
        let mut taken = self.duration(line);
        // A time in whole seconds is up to a second early already. Taking a fraction off it would make it
        // no better, and would push requests of neighbouring seconds together.
        if time.micros.is_multiple_of(SECOND) && !has_fraction(&text) {
            taken -= taken % SECOND;
        }
        Ok(Time { micros: time.micros.checked_sub(taken).ok_or(Unreadable::TooEarly)?, ..time })
    }

    /// Zero if it cannot be read.
    fn duration(&mut self, line: &Line) -> u64 {
        let name = line.names[Role::Duration];
        let chosen =
            self.description.choices.iter().find(|choice| choice.role == Role::Duration && choice.name == name);
        let (text, unit) = (line.plain(Role::Duration), chosen.and_then(|choice| choice.unit));
        duration::micros(&text, unit, || formats::unit_of_whole(name)).unwrap_or_else(|| {
            self.survey.without_unit = (self.survey.without_unit.0 + 1, name);
            0
        })
    }

    /// The client, and the role of the field that gave it.
    #[inline(always)]
    fn client<'a>(&self, line: &Line<'a, '_>) -> Result<(Role, Client<'a>), Unreadable> {
        if let (Some(peer), None) = (line.values[Role::Peer], line.values[Role::Client])
            && let Some(ip) = address(if let [b'"', text @ .., b'"'] = peer { text } else { peer })
        {
            return Ok((Role::Peer, Client::Address(ip)));
        }
        self.unusual_client(line)
    }

    #[inline(never)]
    fn unusual_client<'a>(&self, line: &Line<'a, '_>) -> Result<(Role, Client<'a>), Unreadable> {
        let own = if line.values[Role::Peer].is_some() { Role::Peer } else { Role::Forwarded };
        let client = self.identify(line.plain(own));
        if own == Role::Peer && !is_plausible(line, &client) {
            return Err(Unreadable::Client);
        }
        // As in the server, only a trusted proxy can name another client.
        let is_stranger = |ip| self.settings.has_trusted_proxies() && !self.settings.trusts(ip);
        let is_direct = own == Role::Peer && matches!(client, Client::Address(ip) if is_stranger(ip));
        if line.values[Role::Client].is_none() || (is_direct && looks_forwarded(line.names[Role::Client])) {
            return Ok((own, client));
        }
        Ok(match self.identify(line.plain(Role::Client)) {
            Client::Absent if own == Role::Peer => (own, client),
            chosen => (Role::Client, chosen),
        })
    }

    #[inline]
    fn identify<'a>(&self, text: Cow<'a, [u8]>) -> Client<'a> {
        match address(&text) {
            Some(ip) => Client::Address(ip),
            // Go's servers write `@` for a Unix socket.
            None if matches!(&text[..], b"" | b"-" | b"@") => Client::Absent,
            None => match forwarded(&text, &self.settings) {
                Some(client) => Client::Listed(client),
                None => parse_address(&text).map_or(Client::Name(text), Client::Address),
            },
        }
    }

    #[inline(never)]
    fn details<'a>(&self, line: &Line<'a, '_>, request: &mut Request<'a>) {
        if let Some(text) = line.text(Role::Request) {
            (request.method, request.path) = match text {
                Cow::Borrowed(text) => method_and_path(text).map(|part| part.map(Cow::Borrowed)),
                Cow::Owned(text) => method_and_path(&text).map(|part| part.map(|part| part.to_vec().into())),
            }
            .into();
        }
        // The request line is what the client sent. A `$uri` beside it may have been rewritten.
        for (role, field) in [(Role::Method, &mut request.method), (Role::Path, &mut request.path)] {
            if line.values[role].is_some() && (field.is_none() || self.description.chooses(role)) {
                *field = line.text(role);
            }
        }
        request.plan = line.text(Role::Plan);
        request.status = line.values[Role::Status].and_then(|_| parse_status(&line.plain(Role::Status)));
    }
}

/// Whether the peer's field holds a client. If not, the format has matched in the wrong place.
#[inline]
fn is_plausible(line: &Line, client: &Client) -> bool {
    let is_name = |name: &[u8]| name.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(byte));
    match (client, line.syntax) {
        // A forwarded list in parentheses follows the peer's address.
        (Client::Listed(_), _) if matches!(line.values[Role::Peer], Some([b'(', ..])) => {
            !prefix::ends_in_address(line.prefix)
        }
        (Client::Address(_) | Client::Listed(_), _) | (Client::Absent, Syntax::Json) => true,
        // An empty address leaves a space of its own after a prefix.
        (Client::Absent, Syntax::LooseText) if line.values[Role::Peer] == Some(b"") => {
            line.prefix.is_empty() || line.prefix.ends_with(b"  ")
        }
        (_, Syntax::LooseText) | (Client::Name(_), Syntax::Columns) => false,
        (Client::Name(name), Syntax::Json) => **name == *b"unix:",
        (Client::Name(name), _) => {
            (is_name(name) || **name == *b"unix:") && prefix::can_precede_name(line.prefix, name)
        }
        (Client::Absent, _) => prefix::can_precede_name(line.prefix, b"-"),
    }
}

/// Whether a field's name is that of a header in which proxies pass on an address.
fn looks_forwarded(name: &str) -> bool {
    let has = |word: &str| name.as_bytes().windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()));
    ["forward", "fwd", "xff", "real_ip", "real-ip", "connecting", "true_client", "true-client"].into_iter().any(has)
}

/// Both are absent for what is not HTTP, such as `"-"` or a TLS handshake sent to port 80.
fn method_and_path(mut request: &[u8]) -> [Option<&[u8]>; 2] {
    // Werkzeug colours the line for a terminal.
    while let Some(colour) = request.strip_prefix(b"\x1B[") {
        request = &colour[memchr(b'm', colour).map_or(0, |end| end + 1)..];
    }
    let letters = request.iter().take_while(|byte| byte.is_ascii_alphabetic());
    let (method, rest) = match request.split_at(letters.count()) {
        (method @ [_, ..], [b' ', rest @ ..]) => (Some(method), rest.trim_ascii_start()),
        ([], path @ [b'/', ..]) => (None, path),
        _ => return [None, None],
    };
    [method, Some(&rest[..memchr(b' ', rest).unwrap_or(rest.len())])]
}

/// Undoes the `\xHH` of nginx and the `\"` of Apache.
fn unescape(mut text: &[u8]) -> Cow<'_, [u8]> {
    let mut plain = Vec::new();
    while let Some(at) = memchr(b'\\', text) {
        let hex = |digit: &u8| char::from(*digit).to_digit(16);
        let (byte, length) = match &text[at + 1..] {
            [b'x', high, low, ..] => hex(high).zip(hex(low)).map_or((b'\\', 1), |(h, l)| ((h * 16 + l) as u8, 4)),
            [byte @ (b'"' | b'\\'), ..] => (*byte, 2),
            _ => (b'\\', 1),
        };
        plain.extend_from_slice(&text[..at]);
        plain.push(byte);
        text = &text[at + length..];
    }
    if plain.is_empty() {
        return Cow::Borrowed(text);
    }
    plain.extend_from_slice(text);
    Cow::Owned(plain)
}
