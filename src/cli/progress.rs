//! Warnings and progress, on stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish};

/// A stderr that nobody reads is no reason to stop.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {message}");
}

/// Silent for quick work. Then one line that a terminal redraws, or else a line every few seconds.
pub struct Progress {
    line: ProgressBar,
    due: Instant,
    steps: u32,
}

impl Progress {
    pub fn new() -> Self {
        let line = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        let silence = Duration::from_millis(if line.is_hidden() { 1000 } else { 300 });
        Self { line, due: Instant::now() + silence, steps: 0 }
    }

    /// Cheap enough to call for every line.
    #[inline]
    pub fn step(&mut self, status: impl FnOnce() -> String) {
        self.steps = self.steps.wrapping_add(1);
        if self.steps.is_multiple_of(4096) && Instant::now() >= self.due {
            self.draw(status());
        }
    }

    fn draw(&mut self, status: String) {
        let pause = if self.line.is_hidden() {
            let _ = writeln!(io::stderr(), "{status}");
            5000
        } else {
            self.line.set_message(status);
            self.line.tick();
            100
        };
        self.due = Instant::now() + Duration::from_millis(pause);
    }

    /// Makes room for other output.
    pub fn clear(&mut self) {
        self.line.finish_and_clear();
        self.line = Self::new().line;
    }
}
