//! A child process that cannot outlive its test.

use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::NamedTempFile;

use super::eventually;

/// A running program, killed on drop. Its output is kept, and shown if the test fails.
pub struct Process {
    name: String,
    child: Child,
    output: NamedTempFile,
}

impl Process {
    /// Starts the program. One that is not installed fails the test.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with(command, None)
    }

    /// The same, with its stderr sent elsewhere.
    pub fn spawn_with(command: &mut Command, stderr: Option<Stdio>) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let output = NamedTempFile::new().unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(output.as_file().try_clone().unwrap())
            .stderr(stderr.unwrap_or_else(|| output.as_file().try_clone().unwrap().into()))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {name}; is it on PATH? {error}"));
        Self { name, child, output }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has written to stdout and stderr so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output.path()).unwrap()).into_owned()
    }

    /// Waits until it accepts connections on this loopback port.
    pub fn wait_for_port(&mut self, port: u16) {
        eventually(&format!("{} listens on {port}", self.name), || {
            self.assert_running();
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
        });
    }

    /// Waits until it has written `text`.
    pub fn wait_for_output(&mut self, text: &str) {
        eventually(&format!("{} writes {text:?}", self.name), || {
            let ended = self.child.try_wait().unwrap();
            let written = self.output().contains(text);
            assert!(written || ended.is_none(), "{} ended without writing {text:?}", self.name);
            written
        });
    }

    /// Waits until it ends by itself.
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        eventually(&format!("{} ends", self.name), || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// Sends a signal by name, such as `HUP` or `STOP`.
    pub fn signal(&mut self, signal: &str) {
        self.assert_running();
        let kill = format!("kill -s {signal} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Kills it, and returns once it is gone.
    pub fn kill(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    fn assert_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{} has ended", self.name);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("---- output of {} ----\n{}", self.name, self.output());
        }
    }
}
