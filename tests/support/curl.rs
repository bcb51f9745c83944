//! HTTP requests through the real curl.

use std::process::Command;

/// A request under construction.
pub struct Curl(Command);

/// The answer to a request.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Curl {
    /// A GET of `path`, spelled as given, from a loopback port.
    pub fn new(port: u16, path: &str) -> Self {
        let mut command = Command::new("curl");
        command
            .args(["--disable", "--silent", "--show-error", "--include", "--noproxy", "*"])
            .args(["--path-as-is", "--globoff", "--header", "Expect:", "--max-time"])
            .arg(super::PATIENCE.as_secs().to_string())
            .arg(format!("http://127.0.0.1:{port}{path}"));
        Self(command)
    }

    /// Adds a header line, such as `X-Plan: pro`.
    pub fn header(self, line: &str) -> Self {
        self.args(&["--header", line])
    }

    /// Connects from another loopback address, such as `127.0.0.2`.
    pub fn source(self, address: &str) -> Self {
        self.args(&["--interface", address])
    }

    /// Makes it a POST of `body`.
    pub fn post(self, body: &str) -> Self {
        self.args(&["--data-raw", body])
    }

    /// Adds any other options of curl's.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.0.args(args);
        self
    }

    /// Sends it. No answer fails the test.
    #[track_caller]
    pub fn send(mut self) -> Reply {
        let output = self.0.output().expect("curl is on PATH");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8_lossy(&output.stdout);
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Reply {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            headers: (head.lines().skip(1))
                .map(|line| line.split_once(':').unwrap())
                .map(|(name, value)| (name.to_ascii_lowercase(), value.trim().to_owned()))
                .collect(),
            body: body.to_owned(),
        }
    }
}

impl Reply {
    /// The value of a header, by its name in lower case. A repeated header fails the test.
    #[track_caller]
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut found = self.headers.iter().filter(|(other, _)| other == name);
        let value = found.next().map(|(_, value)| value.as_str());
        assert_eq!(found.next(), None, "{name} is repeated");
        value
    }

    /// The body, which must be JSON.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}
