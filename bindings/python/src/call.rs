//! A future that Python waits for. Its caller polls it, so dropping it cancels it at once.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokio::time::timeout;

use crate::doorbell::{Doorbell, Tickets};
use crate::log;
use crate::process::{Message, Runtime};

/// How often a blocked thread lets Python run its signal handlers.
const SIGNALS: Duration = Duration::from_millis(50);

/// A method's result, or the [`Call`] that will give it.
pub type Reply = PyResult<Py<PyAny>>;

/// Makes the Python value, which needs the GIL.
type Finish = Box<dyn FnOnce(Python<'_>) -> Reply + Send>;
type Work = Pin<Box<dyn Future<Output = Finish> + Send>>;

/// What a future can end with.
pub trait Value: for<'py> IntoPyObject<'py> + Send + 'static {}
impl<T: for<'py> IntoPyObject<'py> + Send + 'static> Value for T {}

/// `None` to Python, to which `()` is an empty tuple.
pub struct Nothing;

impl<'py> IntoPyObject<'py> for Nothing {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = Infallible;

    fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Infallible> {
        Ok(py.None().into_bound(py))
    }
}

/// Why a future failed. It makes the exception later, since a future is polled without the GIL.
pub type Failure = Box<dyn FnOnce() -> PyErr + Send>;

pub fn failing<E: Send + 'static>(exception: fn(E) -> PyErr) -> impl Fn(E) -> Failure {
    move |error| Box::new(move || exception(error))
}

/// Runs `work` to its end or, if it is `deferred`, as far as it goes without waiting.
pub fn run<T: Value>(
    py: Python<'_>,
    deferred: bool,
    work: impl Future<Output = Result<T, Failure>> + Send + 'static,
) -> Reply {
    let work: Work = Box::pin(async {
        let result = work.await;
        Box::new(|py: Python<'_>| result.map_err(|failure| failure())?.into_py_any(py)) as Finish
    });
    let call = Call { work: Mutex::new(Some(work)), runtime: Runtime::get(py)?, process: std::process::id() };
    if !deferred {
        return call.block(py);
    }
    call.with_work(py, |work| call.step(work, Waker::noop()))?.map_or_else(|| call.into_py_any(py), Ok)
}

/// The result of a future of a local store, which never waits.
pub fn at_once<T>(work: impl Future<Output = T>) -> T {
    match std::pin::pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("only Redis is waited for"),
    }
}

#[pyclass(frozen, generic, module = "weirgate._native")]
pub struct Call {
    /// `None` once it has ended, and while it is polled.
    work: Mutex<Option<Work>>,
    runtime: Arc<Runtime>,
    process: u32,
}

impl Call {
    fn swap(&self, work: Option<Work>) -> Option<Work> {
        std::mem::replace(&mut self.work.lock().unwrap_or_else(PoisonError::into_inner), work)
    }

    /// The work, unless it was a parent process's.
    fn take(&self) -> Option<Work> {
        let mut work = self.swap(None);
        std::mem::forget(work.take_if(|_| self.process != std::process::id()));
        work
    }

    fn advance(&self, work: &mut Work, context: &mut Context<'_>) -> Poll<Finish> {
        let polled = work.as_mut().poll(context);
        if polled.is_pending() {
            self.runtime.driver();
        }
        polled
    }

    /// Has `advance` go on with the work, and gives the result if that ends it.
    fn with_work(
        &self,
        py: Python<'_>,
        advance: impl FnOnce(&mut Work) -> Option<Finish>,
    ) -> PyResult<Option<Py<PyAny>>> {
        let mut work =
            self.take().ok_or_else(|| PyRuntimeError::new_err("the call has ended, or is another process's"))?;
        let finish = advance(&mut work);
        self.swap(finish.is_none().then_some(work));
        let result = finish.map(|finish| finish(py)).transpose();
        log::flush(py)?;
        result
    }

    fn step(&self, work: &mut Work, waker: &Waker) -> Option<Finish> {
        let _inside = self.runtime.tokio.enter();
        match self.advance(work, &mut Context::from_waker(waker)) {
            Poll::Ready(finish) => Some(finish),
            Poll::Pending => None,
        }
    }
}

#[pymethods]
impl Call {
    /// The result in a tuple. Otherwise, when there may be one, `ticket` goes to `doorbell` or else to `_calls.wake`.
    fn poll(&self, py: Python<'_>, ticket: usize, doorbell: Option<&Doorbell>) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker = Waker::from(Arc::new(match doorbell {
            Some(doorbell) => Ticket::ForLoop(ticket, Arc::clone(&doorbell.0)),
            None => Ticket::ForThread(ticket, self.runtime.messages.clone()),
        }));
        let result = self.with_work(py, |work| self.step(work, &waker))?;
        if result.is_none() {
            self.runtime.driver().unpark();
        }
        Ok(result.map(|result| (result,)))
    }

    /// Waits for the result without the GIL.
    fn block(&self, py: Python<'_>) -> Reply {
        // Work that ends at once must leave the runtime to its thread, or a flood of it would leave that unattended.
        let for_a_while = |work: &mut Work| {
            self.step(work, Waker::noop()).or_else(|| {
                let work = poll_fn(|context| self.advance(work, context));
                self.runtime.block_on(async { timeout(SIGNALS, work).await.ok() })
            })
        };
        loop {
            if let Some(result) = self.with_work(py, |work| py.detach(|| for_a_while(work)))? {
                return Ok(result);
            }
            py.check_signals().inspect_err(|_| self.cancel())?;
        }
    }

    fn cancel(&self) {
        if let Some(work) = self.take() {
            // What the work had taken is given back by a task.
            let _inside = self.runtime.tokio.enter();
            drop(work);
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.cancel();
    }
}

enum Ticket {
    ForLoop(usize, Arc<Tickets>),
    ForThread(usize, Sender<Message>),
}

impl Wake for Ticket {
    fn wake(self: Arc<Self>) {
        match &*self {
            Self::ForLoop(ticket, tickets) => tickets.add(*ticket),
            Self::ForThread(ticket, messages) => _ = messages.send(Message::Wake(*ticket)),
        }
    }
}
