//! The log. A thread of its own writes it, so a reader that has stalled can block only that thread.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use tracing::level_filters::LevelFilter;

use crate::text::write_json;

/// Lines that may wait for stderr. Further ones are dropped.
const QUEUED_LINES: usize = 4096;
/// How long the exit waits for the last lines to be written.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// The subscriber's JSON keeps the controls that are not ASCII, and those can steer a terminal.
    fn escape(self, line: Vec<u8>) -> Vec<u8> {
        let plain = line.iter().all(|&byte| byte < 0x7f);
        if let (Self::Json, false) = (self, plain)
            && let Ok(object) = serde_json::from_slice::<serde_json::Value>(&line)
        {
            let mut escaped = Vec::new();
            write_json(&mut escaped, &object).expect("JSON serialises");
            return escaped;
        }
        line
    }
}

pub struct Log(Arc<Queue>);

struct Queue {
    lines: SyncSender<Vec<u8>>,
    queued: Counter,
    /// Queued lines that have since been written, or have failed.
    finished: Counter,
    dropped: Counter,
}

impl Log {
    /// Sends the events of the whole process to stderr.
    pub fn start(level: LevelFilter, format: Format) -> io::Result<Self> {
        let (lines, waiting) = mpsc::sync_channel::<Vec<u8>>(QUEUED_LINES);
        let (finished, dropped) = (Counter::default(), Counter::default());
        let queue = Queue { lines, queued: Counter::default(), finished: finished.clone(), dropped: dropped.clone() };
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for line in waiting {
                if io::stderr().write_all(&format.escape(line)).is_err() {
                    dropped.inc();
                }
                finished.inc();
            }
        })?;

        let queue = Arc::new(queue);
        let subscriber = tracing_subscriber::fmt()
            .with_writer(queue.clone())
            .with_max_level(level)
            .with_target(false)
            // It would report them straight to stderr, which can block or panic.
            .log_internal_errors(false);
        match format {
            Format::Text => subscriber.init(),
            Format::Json => subscriber.json().flatten_event(true).init(),
        }
        Ok(Self(queue))
    }

    /// Counts the lines that stderr could not take.
    pub fn dropped(&self) -> Counter {
        self.0.dropped.clone()
    }

    /// Waits until the queued lines are written, but not for long.
    pub fn flush(&self) {
        let start = Instant::now();
        while self.0.finished.get() < self.0.queued.get() && start.elapsed() < FLUSH_LIMIT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The subscriber writes each event with one call, so a line is dropped whole or not at all.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match self.lines.try_send(line.to_vec()) {
            Ok(()) => self.queued.inc(),
            Err(_) => self.dropped.inc(),
        };
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
