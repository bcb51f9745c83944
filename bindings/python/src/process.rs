//! What a process cannot inherit through `fork`: threads, and whatever relies on them.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Once, PoisonError};

use pyo3::prelude::*;
use tokio::runtime::{Builder, Handle};

use crate::log;

/// A value that each process makes for itself. Its parent's is never used, nor dropped: that would
/// disturb the parent's sockets, and could wait for a lock whose thread is gone.
pub struct PerProcess<T>(Mutex<Option<(u32, Arc<T>)>>);

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// The lock is held only together with the GIL, so no `fork` finds it taken. `make` must keep the GIL.
    pub fn get(&self, _: Python<'_>, make: impl FnOnce() -> PyResult<T>) -> PyResult<Arc<T>> {
        let (mut slot, process) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
        if let Some((_, value)) = slot.as_ref().filter(|(maker, _)| *maker == process) {
            return Ok(Arc::clone(value));
        }
        let value = Arc::new(make()?);
        std::mem::forget(slot.replace((process, Arc::clone(&value))));
        Ok(value)
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let slot = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        std::mem::forget(slot.take_if(|(maker, _)| *maker != std::process::id()));
    }
}

/// What a thread without the GIL has for Python.
pub enum Message {
    /// The call with this ticket is worth polling again.
    Wake(usize),
    Log(log::Line),
}

/// The timers and connections of this process.
///
/// One thread runs them, and never waits for the GIL. A second takes its messages to Python. Neither
/// starts before a call has to wait, so a server that only loads the application forks with no thread.
pub struct Runtime {
    pub handle: Handle,
    pub messages: Sender<Message>,
    unstarted: Mutex<Option<(tokio::runtime::Runtime, mpsc::Receiver<Message>)>>,
    started: Once,
}

impl Runtime {
    pub fn get(py: Python<'_>) -> PyResult<Arc<Self>> {
        static RUNTIME: PerProcess<Runtime> = PerProcess::new();
        RUNTIME.get(py, || {
            let (runtime, (messages, inbox)) = (Builder::new_current_thread().enable_all().build()?, mpsc::channel());
            let handle = runtime.handle().clone();
            Ok(Self { handle, messages, unstarted: Mutex::new(Some((runtime, inbox))), started: Once::new() })
        })
    }

    pub fn start(&self) {
        self.started.call_once(|| {
            let unstarted = self.unstarted.lock().unwrap_or_else(PoisonError::into_inner).take();
            let (Some((runtime, inbox)), messages) = (unstarted, self.messages.clone()) else { return };
            spawn("weirgate-io", move || {
                log::relay_to(move |line| _ = messages.send(Message::Log(line)));
                runtime.block_on(std::future::pending())
            });
            spawn("weirgate-wake", move || {
                while let Ok(first) = inbox.recv() {
                    Python::try_attach(|py| deliver(py, [first].into_iter().chain(inbox.try_iter())));
                }
            });
        });
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().name(name.into()).spawn(work).expect("the process may start a thread");
}

fn deliver(py: Python<'_>, messages: impl Iterator<Item = Message>) {
    let (mut tickets, mut lines) = (Vec::new(), Vec::new());
    messages.for_each(|message| match message {
        Message::Wake(ticket) => tickets.push(ticket),
        Message::Log(line) => lines.push(line),
    });
    let woken = py.import("weirgate._calls").and_then(|calls| calls.call_method1("wake", (tickets,)));
    if let Err(error) = woken.and_then(|_| log::write(py, lines)) {
        error.write_unraisable(py, None);
    }
}
