//! `weirgate replay`, `weirgate suggest` and `weirgate bench`, run as a user runs them.

mod arrivals;
mod bench;
mod command;
mod decisions;
mod files;
mod formats;
mod live;
mod policy;
mod report;
mod servers;
mod suggest;
#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A folder of input files, in which the binary runs.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A folder whose one file is `in`.
    fn of(content: impl AsRef<[u8]>) -> Self {
        Self::new().with("in", content)
    }

    fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = weirgate(self.0.path());
        command.arg("replay").args(args);
        command
    }

    fn replay(&self, args: &[&str]) -> Run {
        self.command(args).output().unwrap().into()
    }

    fn totals(&self, args: &[&str]) -> Value {
        self.replay(&[args, &["--json"]].concat()).json().remove(0)
    }

    fn decisions(&self, args: &[&str]) -> Vec<Value> {
        self.replay(&[args, &["--decisions"]].concat()).json()
    }
}

fn weirgate(folder: impl AsRef<Path>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirgate"));
    command.current_dir(folder);
    command
}

/// A small log in the shape that some server writes.
fn case(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/replay/cases").join(name)).unwrap()
}

struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Run {
    #[track_caller]
    fn text(&self) -> &str {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        &self.stdout
    }

    #[track_caller]
    fn json(&self) -> Vec<Value> {
        let lines = self.text().lines();
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn assert_fails(&self, status: i32, message: &str) {
        assert_eq!((self.status, &*self.stdout), (Some(status), ""), "{}", self.stderr);
        assert_has(&self.stderr, message);
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

/// `object` has at least the fields of `expected`.
#[track_caller]
fn assert_fields(object: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(object.get(name), Some(value), "`{name}` of {object}");
    }
}

/// A for each allowed request and D for each denied one.
fn verdicts(decisions: &[Value]) -> String {
    let letter = |d: &Value| if d["allowed"].as_bool().unwrap() { 'A' } else { 'D' };
    decisions.iter().map(letter).collect()
}

/// Unix time of 2026-03-10 09:00:00 UTC, from which [`log_line`] counts.
const NINE: u64 = 1_773_133_200;

fn log_line(client: &str, second: u64, request: &str) -> String {
    let time = format!("10/Mar/2026:09:{:02}:{:02} +0000", second / 60, second % 60);
    format!("{client} - - [{time}] \"{request} HTTP/1.1\" 200 512 \"-\" \"curl/8.5.0\"\n")
}

fn log(requests: &[(&str, u64)]) -> String {
    requests.iter().map(|(client, second)| log_line(client, *second, "GET /")).collect()
}
