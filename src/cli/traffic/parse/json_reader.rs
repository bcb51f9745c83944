//! Tells a trace from a server's JSON, and finds the server's format.

use std::borrow::Cow;
use std::str;

use super::fields::{Description, Role};
use super::interpret::{Interpreter, Line, Syntax};
use super::json::{self, Picker};
use super::request::{Request, Unreadable};
use super::survey::{Origin, TRACE};
use super::{formats, trace};

struct Format {
    name: &'static str,
    picker: Picker,
    /// The field to ask for when a line has the format's client and no time.
    time: &'static str,
    /// Whether this file has had it.
    seen: bool,
}

pub struct JsonReader {
    /// The known formats, and then the user's own.
    formats: Vec<Format>,
    seen_server: bool,
    seen_trace: bool,
    seen_wrapper: bool,
}

impl JsonReader {
    pub fn new(description: &Description) -> Self {
        let own = (!description.choices.is_empty()).then_some(("JSON described by --field", formats::USUAL));
        let format = |(name, vocabulary)| {
            let mut times = description.names(vocabulary).filter(|choice| choice.role == Role::Time);
            let time = times.next().filter(|_| vocabulary != formats::USUAL || description.chooses(Role::Time));
            let picker = Picker::new(vocabulary, description);
            Format { name, picker, time: time.map_or("time", |choice| choice.name), seen: false }
        };
        let formats = formats::JSON.iter().copied().chain(own).map(format).collect();
        Self { formats, seen_server: false, seen_trace: false, seen_wrapper: false }
    }

    pub fn start_file(&mut self) {
        (self.seen_server, self.seen_trace, self.seen_wrapper) = Default::default();
        for format in &mut self.formats {
            format.seen = false;
            format.picker.forget();
        }
    }

    /// The line that `object` wraps, if it is a wrapper.
    pub fn unwrap<'a>(&mut self, object: &'a [u8]) -> Option<Cow<'a, str>> {
        let docker = object.strip_prefix(br#"{"log":"#);
        if let Some(rest) = docker.filter(|_| self.seen_wrapper) {
            return json::leading_string(rest);
        }
        let may_wrap = self.seen_wrapper || docker.is_some() || !(self.seen_server || self.seen_trace);
        may_wrap.then(|| json::unwrap(object))?.inspect(|_| self.seen_wrapper = true)
    }

    /// A trace comes first unless the user has chosen fields, or the file has shown a server's format.
    pub fn read<'a>(&mut self, line: &'a [u8], interpreter: &mut Interpreter) -> Result<Request<'a>, Unreadable> {
        if self.seen_server
            && let Ok(request) = self.read_server(line, false, interpreter)
        {
            return Ok(request);
        }
        let object = match trace::Object::read(line) {
            Ok(object) => object,
            Err(cause) if self.seen_trace => return Err(cause),
            Err(cause) => {
                let repaired = json::repair(line).ok_or(cause)?;
                let request = self.read_server(repaired.as_bytes(), true, interpreter);
                return request.map(Request::into_owned).map_err(|_| cause);
            }
        };
        let (is_plain, has_client) = (object.has_only_trace_fields(), object.has_trace_client());
        let is_message = !has_client && (self.seen_server || object.is_message());
        let is_certain = self.seen_trace || object.has_key_or_cost();
        let trace = object.into_request();
        let has_other_time = matches!(trace, Err(Unreadable::Missing(_) | Unreadable::TraceTime | Unreadable::TooLate));
        let is_trace = is_plain || (has_client && (is_certain || !has_other_time));
        if !is_trace || !interpreter.description.choices.is_empty() {
            let read = self.read_server(line, true, interpreter);
            let choices = &interpreter.description.choices;
            let is_chosen = |cause| choices.iter().any(|choice| cause == Unreadable::Missing(choice.name));
            match read {
                Ok(request) => return Ok(request),
                Err(Unreadable::Missing(_) | Unreadable::NoClient(_)) if is_message => return Err(Unreadable::Message),
                Err(cause @ Unreadable::Missing(_)) if has_other_time && is_chosen(cause) => return Err(cause),
                Err(Unreadable::Missing(_) | Unreadable::NoClient(_)) if !has_other_time => {}
                Err(cause) if is_message || (trace.is_err() && !has_client) => return Err(cause),
                Err(_) => {}
            }
        }
        if let Ok(Request { key, ip, user, .. }) = &trace {
            self.seen_trace = true;
            let fields = [("key", key.is_some()), ("ip", ip.is_some()), ("user", user.is_some())];
            let client = fields.iter().find(|(_, given)| *given).map_or("", |(name, _)| name);
            interpreter.survey.count(Origin { format: TRACE, client, alternative: "" });
        }
        trace
    }

    /// Tries the formats that this file has had, or else `all` of them.
    fn read_server<'a>(
        &mut self,
        line: &'a [u8],
        all: bool,
        interpreter: &mut Interpreter,
    ) -> Result<Request<'a>, Unreadable> {
        let line = str::from_utf8(line).map_err(|_| Unreadable::NotUtf8)?;
        let description = &interpreter.description;
        let chosen_client = description.chosen(Role::Client);
        let mut cause = Unreadable::Missing(description.chosen(Role::Time).unwrap_or("time"));
        // Of the formats that do not fit, one whose client the line has says most.
        let mut knows_client = false;
        for (place, format) in self.formats.iter_mut().enumerate().filter(|(_, format)| all || format.seen) {
            let Some(found) = format.picker.read(line) else { continue };
            let (values, names) = (&found.values, &found.names);
            let has = |role| values[role].is_some();
            // The user's own format is known by its time, and by its client if they named one.
            let has_client = match place < formats::JSON.len() {
                true => has(Role::Peer) || has(Role::Forwarded),
                false => has(Role::Client) || chosen_client.is_none(),
            };
            if !has(Role::Time) || !has_client {
                if !knows_client && has(Role::Time) {
                    cause = chosen_client.map_or(Unreadable::NoClient(names[Role::Time]), Unreadable::Missing);
                } else if !knows_client && has(Role::Peer) {
                    (cause, knows_client) = (Unreadable::Missing(format.time), true);
                }
                continue;
            }
            let utc = has(Role::Date);
            let line = Line { format: format.name, values, names, syntax: Syntax::Json, prefix: &[], utc };
            match interpreter.request(&line) {
                Ok(request) => {
                    let description = &interpreter.description;
                    if !format.seen && !description.details && description.choices.is_empty() {
                        format.picker.expect_like(&found);
                    }
                    (format.seen, self.seen_server) = (true, true);
                    return Ok(request);
                }
                Err(Unreadable::Message) => return Err(Unreadable::Message),
                Err(error) => (cause, knows_client) = (error, true),
            }
        }
        Err(cause)
    }
}
