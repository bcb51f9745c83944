//! A running `weirgate serve`.

use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::NamedTempFile;

use super::curl::{Curl, Reply};
use super::process::Process;
use super::{eventually, free_port};

/// The server, killed on drop.
pub struct Serve {
    pub process: Process,
    pub port: u16,
    policy: NamedTempFile,
}

impl Serve {
    pub const PROGRAM: &str = env!("CARGO_BIN_EXE_weirgate");

    /// Starts it with this policy text, and returns once it listens.
    pub fn start(policy: &str) -> Self {
        Self::start_with(policy, &[])
    }

    /// The same, with further flags.
    pub fn start_with(policy: &str, flags: &[&str]) -> Self {
        Self::start_by(policy, flags, Command::new(Self::PROGRAM), None)
    }

    /// The same, by a command that runs [`PROGRAM`](Self::PROGRAM), and with its log sent elsewhere.
    pub fn start_by(policy: &str, flags: &[&str], mut command: Command, log: Option<Stdio>) -> Self {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, policy).unwrap();
        let port = free_port();
        command.args(["serve", "--listen", &format!("127.0.0.1:{port}"), "--policy"]).arg(file.path()).args(flags);
        let log_is_kept = log.is_none();
        let mut process = Process::spawn_with(&mut command, log);
        if log_is_kept {
            process.wait_for_output("listening");
        } else {
            process.wait_for_port(port);
        }
        Self { process, port, policy: file }
    }

    /// Its policy file.
    pub fn policy(&self) -> &Path {
        self.policy.path()
    }

    /// A request for one of its routes.
    pub fn curl(&self, route: &str) -> Curl {
        Curl::new(self.port, route)
    }

    /// Asks `/check` about a client, as a proxy on 127.0.0.1 would.
    #[track_caller]
    pub fn check(&self, client: &str) -> Reply {
        self.curl("/check").header(&format!("X-Forwarded-For: {client}")).send()
    }

    /// The value of one series, such as `weirgate_requests_total{rule="a",outcome="denied"}`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> u64 {
        let text = self.curl("/metrics").send().body;
        let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in\n{text}")).parse().unwrap()
    }

    /// Rewrites the policy file, sends SIGHUP, and waits until the reload has worked or failed.
    pub fn reload(&mut self, policy: &str) {
        let reloads = |serve: &Self| {
            serve.metric(r#"weirgate_reloads_total{result="ok"}"#)
                + serve.metric(r#"weirgate_reloads_total{result="failed"}"#)
        };
        let before = reloads(self);
        std::fs::write(&self.policy, policy).unwrap();
        self.process.signal("HUP");
        eventually("the policy is reloaded", || reloads(self) > before);
    }
}
