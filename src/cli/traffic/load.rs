//! From files to [`Traffic`], with a warning for whatever is left out.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::error::ErrorKind;
use weirgate::policy::Config;

use super::client::Clients;
use super::memory::push;
use super::parse::{self, Choice, Description, Parser, Request, Survey, Unreadable};
use super::records::{Details, Record, Traffic};
use super::source::read_lines;
use crate::progress::{Progress, warn};
use crate::text::{counted, grouped, percent, printable};

const EXPECTED: &str = r#"expected an access log in common or combined format, that of a well-known server, or a trace:
  203.0.113.7 - - [10/Oct/2025:13:55:36 +0000] "GET / HTTP/1.1" 200 512
  {"time": 0.5, "key": "a", "cost": 2}"#;

const HOW_TO_DESCRIBE: &str = r#"Describe any other text as nginx's log_format does, with any names for the parts that do not matter:
  --log-format '[$time_local] $remote_addr $host "$request" $status'
For JSON, say which field holds what:
  --field time=ts --field client=request.ip --field method=request.method --field path=request.url"#;

/// The options that say what to read, and how.
#[derive(clap::Args)]
pub struct Input {
    /// Access logs or JSON traces, plain or compressed, in any order; `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// The format of a text log that is not recognised, as an nginx log_format string
    #[arg(long, value_name = "FORMAT", allow_hyphen_values = true)]
    log_format: Option<String>,

    /// Which JSON field, variable or column holds a role, such as client=http_x_forwarded_for.
    /// The roles are time, client, user, plan, cost, request, method, path, status and duration
    #[arg(long = "field", value_name = "ROLE=NAME", value_delimiter = ',')]
    fields: Vec<Choice>,
}

/// How many unreadable lines and unknown fields of a file are named.
const NAMED: usize = 3;

/// What every limiter is sure to run for.
const TEN_YEARS: u64 = 10 * 365 * 86_400 * parse::SECOND;

/// Reads all input. Methods, paths and the like are kept only for a `policy`.
pub fn load(input: &Input, policy: Option<&Config>, progress: &mut Progress) -> Result<Traffic> {
    let paths = &input.files;
    let settings = policy.map(Config::client).transpose()?.unwrap_or_default();
    let description = Description {
        template: input.log_format.as_deref().map(|text| &*parse::from_directive(text).leak()),
        choices: input.fields.clone(),
        details: policy.is_some(),
    };
    let mut parser = Parser::new(description, settings.clone()).map_err(|mistake| {
        let message = format!("invalid value for '--log-format <FORMAT>': {mistake}\n");
        clap::Error::raw(ErrorKind::ValueValidation, message)
    })?;
    let mut traffic = Traffic {
        records: Vec::new(),
        files: paths.iter().map(|path| path.display().to_string()).collect(),
        clients: Clients::new(settings),
        details: Details::default(),
        skipped: 0,
        survey: Survey::default(),
    };
    let (mut spans, mut named) = (Vec::new(), HashSet::new());
    for (file, path) in (0..).zip(paths) {
        let name = match path.as_os_str().as_encoded_bytes() {
            b"-" => "stdin".into(),
            name => printable(name, usize::MAX),
        };
        if !named.insert(path) {
            warn(format_args!("{name} is named twice, so its requests count twice"));
        }
        let start = traffic.records.len();
        let remarks = read_file(&mut traffic, file, path, &mut parser, policy.is_some(), progress)
            .with_context(|| format!("cannot read {name}"))?;
        progress.clear();

        let times = traffic.records[start..].iter().map(|record| record.time);
        match times.clone().min().zip(times.max()) {
            Some((first, last)) => spans.push(Span { file, first, last }),
            None if remarks.skipped > 0 => {
                bail!("{name} has no readable line{}\n{EXPECTED}\n{HOW_TO_DESCRIBE}", remarks.examples)
            }
            // A log that was just rotated is empty, which is fine beside the others.
            None if paths.len() > 1 => warn(format_args!("{name} is empty")),
            None => bail!("{name} is empty; {EXPECTED}"),
        }
        remarks.warn(&name, traffic.records.len() - start);
        traffic.skipped += remarks.skipped;
    }
    if spans.is_empty() {
        bail!("every file is empty; {EXPECTED}");
    }
    traffic.survey = parser.into_survey();
    for choice in input.fields.iter().filter(|choice| !traffic.survey.found[choice.role]) {
        warn(format_args!("no line has a value in `{}`, which --field names", printable(choice.name.as_bytes(), 60)));
    }
    sort(&mut traffic, spans);
    let (first, last) = (traffic.first(), traffic.last());
    if last.time - first.time > TEN_YEARS {
        let [first, last] = [first, last].map(|record| {
            let file = printable(traffic.files[record.file as usize].as_bytes(), usize::MAX);
            format!("line {} of {file}", record.line)
        });
        warn(format_args!(
            "more than ten years lie between {first} and {last}; \
             past ten years a limiter may stop refilling, so check those times"
        ));
    }
    Ok(traffic)
}

fn read_file(
    traffic: &mut Traffic,
    file: u32,
    path: &Path,
    parser: &mut Parser,
    keep_details: bool,
    progress: &mut Progress,
) -> Result<Remarks> {
    let (input, size): (Box<dyn Read>, u64) = if path == Path::new("-") {
        (Box::new(io::stdin().lock()), 0)
    } else {
        let input = File::open(path)?;
        let size = input.metadata()?.len();
        (Box::new(input), size)
    };
    let (taken, files) = (Cell::new(0), traffic.files.len());
    parser.start_file();
    let mut remarks = Remarks::default();
    read_lines(input, &taken, parser.takes_objects(), |line, text| {
        progress.step(|| {
            let lines = grouped(line.into());
            let status = format!("reading file {} of {files}: {lines} lines", file + 1);
            match size {
                0 => status,
                _ => format!("{status}, {}", percent(taken.get(), size)),
            }
        });
        match &parser.parse(text) {
            Ok(Some(request)) => {
                remarks.note_fields(line, request);
                if keep_details {
                    traffic.details.push(request)?;
                }
                let record = Record {
                    time: request.time,
                    cost: request.cost,
                    file,
                    line,
                    client: traffic.clients.identify(request)?,
                    row: u32::try_from(traffic.records.len())
                        .context("more than 2^32 requests; replay fewer files at a time")?,
                };
                push(&mut traffic.records, record)?;
            }
            Ok(None) => {}
            Err(cause) => remarks.note_line(line, text, *cause),
        }
        Ok(())
    })?;
    Ok(remarks)
}

/// The times that a file covers.
struct Span {
    file: u32,
    first: u64,
    last: u64,
}

/// Into time order, with ties in file order. Files keep the order that they were given in, except
/// that one which ends as another begins goes before it: a log is rotated in mid-second.
fn sort(traffic: &mut Traffic, spans: Vec<Span>) {
    let mut ordered: Vec<Span> = Vec::new();
    for span in spans {
        let precedes = |other: &Span| span.last <= other.first && span.first < other.last;
        let place = ordered.iter().position(precedes).unwrap_or(ordered.len());
        ordered.insert(place, span);
    }
    let mut rank = vec![0; traffic.files.len()];
    for (place, span) in (0..).zip(&ordered) {
        rank[span.file as usize] = place;
    }
    for record in &mut traffic.records {
        record.file = rank[record.file as usize];
    }
    let name = |span: &Span| traffic.files[span.file as usize].clone();
    traffic.files = ordered.iter().map(name).collect();
    // In place: a stable sort would take half as much memory again.
    traffic.records.sort_unstable_by_key(|record| {
        u128::from(record.time) << 64 | u128::from(record.file) << 32 | u128::from(record.row)
    });
}

/// What a file holds that plays no part in the replay, or not the part that was meant.
#[derive(Default)]
struct Remarks {
    skipped: u64,
    examples: String,
    fields: Vec<String>,
    /// The first line and field whose text has spaces around it.
    padded: Option<(u32, &'static str)>,
    /// The first line of a trace whose user is `-`.
    dash: Option<u32>,
}

impl Remarks {
    fn note_line(&mut self, number: u32, text: &[u8], cause: Unreadable) {
        self.skipped += 1;
        if self.skipped <= NAMED as u64 {
            let text = printable(parse::trim(text), 200);
            let _ = write!(self.examples, "\n  line {number}: {cause}\n    {text}");
        }
    }

    fn note_fields(&mut self, line: u32, request: &Request) {
        let Request { key, user, plan, method, path, .. } = request;
        for (name, text) in [("key", key), ("user", user), ("plan", plan), ("method", method), ("path", path)] {
            if text.as_deref().is_some_and(|text| text.trim_ascii().len() < text.len()) {
                self.padded.get_or_insert((line, name));
            }
        }
        if user.as_deref() == Some(b"-") {
            self.dash.get_or_insert(line);
        }
        for name in &request.unknown {
            if self.fields.len() <= NAMED && !self.fields.iter().any(|known| known == name) {
                self.fields.push(name.to_string());
            }
        }
    }

    fn warn(&self, file: &str, requests: usize) {
        if self.skipped > 0 {
            let lines = counted(self.skipped, "unreadable line");
            let help = if self.skipped > requests as u64 { format!("\n{HOW_TO_DESCRIBE}") } else { String::new() };
            warn(format_args!("{file}: skipped {lines}{}{help}", self.examples));
        }
        if let Some(line) = self.dash {
            warn(format_args!(
                "{file}: line {line} has the user `-`, which in a trace is a user like any other; \
                 write null for no user"
            ));
        }
        if let Some((line, name)) = self.padded {
            warn(format_args!("{file}: line {line} has spaces around its `{name}`, and they count as part of it"));
        }
        if !self.fields.is_empty() {
            let quote = |name: &String| format!("`{}`", printable(name.as_bytes(), 40));
            let names: Vec<_> = self.fields.iter().take(NAMED).map(quote).collect();
            let more = if self.fields.len() > NAMED { " and more" } else { "" };
            let names = names.join(", ");
            warn(format_args!("{file}: ignored unknown fields: {names}{more}"));
        }
    }
}
