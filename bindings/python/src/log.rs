//! The crate's log lines, passed on to Python's logger `weirgate`.
//!
//! The crate logs while it holds a `Once`, and Python's logging can release the GIL. A second thread
//! would then wait for the `Once` with the GIL in hand, for ever. So each line is kept until the
//! call has returned, and [`flush`] passes it on. A thread that never has the GIL sends its lines to one that does.

use std::cell::{OnceCell, RefCell};
use std::fmt::{self, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// The name of the logger's method, and the text.
pub type Line = (&'static str, String);

/// Takes a line from the thread that logged it.
type Relay = Box<dyn Fn(Line)>;

/// Spares a check the look at its thread's own lines. Relaxed, since a thread sees what it has added itself.
static PENDING_ANYWHERE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static PENDING: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
    static RELAY: OnceCell<Relay> = const { OnceCell::new() };
}

/// Gives this thread's lines to `relay` from now on.
pub fn relay_to(relay: impl Fn(Line) + 'static) {
    RELAY.with(|own| _ = own.set(Box::new(relay)));
}

pub fn install() {
    // This library has its own copy of `tracing`, so only an earlier import can have set one.
    _ = tracing::subscriber::set_global_default(Collector);
}

#[inline]
pub fn flush(py: Python<'_>) -> PyResult<()> {
    if PENDING_ANYWHERE.load(Relaxed) == 0 { Ok(()) } else { flush_pending(py) }
}

#[cold]
fn flush_pending(py: Python<'_>) -> PyResult<()> {
    let lines = PENDING.take();
    PENDING_ANYWHERE.fetch_sub(lines.len(), Relaxed);
    write(py, lines)
}

pub fn write(py: Python<'_>, lines: Vec<Line>) -> PyResult<()> {
    for (method, line) in lines {
        py.import("logging")?.call_method1("getLogger", ("weirgate",))?.call_method1(method, ("%s", line))?;
    }
    Ok(())
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = if field.name() == "message" { write!(line, "{value:?}") } else { write!(line, " {field}={value:?}") };
        });
        let method = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ => "info",
        };
        _ = RELAY.try_with(|relay| match relay.get() {
            Some(relay) => relay((method, line)),
            None => {
                PENDING_ANYWHERE.fetch_add(1, Relaxed);
                _ = PENDING.try_with(|pending| pending.borrow_mut().push((method, line)));
            }
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
