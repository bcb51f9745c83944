//! The crate's log lines, passed on to Python's logger `weirgate`.
//!
//! The crate logs while it holds a `Once`, and Python's logging can release the GIL. A second thread
//! would then wait for the `Once` with the GIL in hand, for ever. So each line is kept until the
//! call has returned, and [`flush`] passes it on.

use std::cell::RefCell;
use std::fmt::{self, Write};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

thread_local! {
    /// Lines, each with the name of the logger's method.
    static PENDING: RefCell<Vec<(&'static str, String)>> = const { RefCell::new(Vec::new()) };
}

pub fn install() {
    // This library has its own copy of `tracing`, so only an earlier import can have set one.
    _ = tracing::subscriber::set_global_default(Collector);
}

pub fn flush(py: Python<'_>) -> PyResult<()> {
    for (method, line) in PENDING.take() {
        py.import("logging")?.call_method1("getLogger", ("weirgate",))?.call_method1(method, ("%s", line))?;
    }
    Ok(())
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = if field.name() == "message" { write!(line, "{value:?}") } else { write!(line, " {field}={value:?}") };
        });
        let method = if *event.metadata().level() == Level::ERROR { "error" } else { "warning" };
        _ = PENDING.try_with(|pending| pending.borrow_mut().push((method, line)));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
