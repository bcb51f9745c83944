//! What a process cannot inherit through `fork`: threads, and whatever relies on them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tokio::runtime::Builder;
use tokio::sync::Notify;

use crate::log;

/// After the last blocking call, timers and connections go unattended for twice this at most.
const ASIDE: Duration = Duration::from_millis(2);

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
///
/// A caller that blocks runs them itself, which saves two thread switches in each round trip. The first thread
/// stands aside for as long as such calls keep coming.
pub struct Runtime {
    pub tokio: tokio::runtime::Runtime,
    pub messages: Sender<Message>,
    inbox: Mutex<Option<Receiver<Message>>>,
    driver: OnceLock<Thread>,
    stand_aside: Notify,
    /// Whether a caller has blocked since the driver last looked. Only a hint, so Relaxed.
    has_blocked: AtomicBool,
}

impl Runtime {
    pub fn get(py: Python<'_>) -> PyResult<Arc<Self>> {
        static RUNTIME: PerProcess<Runtime> = PerProcess::new();
        RUNTIME.get(py, || {
            let (tokio, (messages, inbox)) = (Builder::new_current_thread().enable_all().build()?, mpsc::channel());
            let (driver, stand_aside, has_blocked) = Default::default();
            Ok(Self { tokio, messages, inbox: Mutex::new(Some(inbox)), driver, stand_aside, has_blocked })
        })
    }

    /// Starts the threads if need be, and gives the one that runs the timers and connections.
    pub fn driver(self: &Arc<Self>) -> &Thread {
        self.driver.get_or_init(|| {
            let (this, inbox) = (Arc::clone(self), self.inbox.lock().unwrap_or_else(PoisonError::into_inner).take());
            spawn("weirgate-wake", move || {
                let Some(inbox) = inbox else { return };
                while let Ok(first) = inbox.recv() {
                    Python::try_attach(|py| deliver(py, [first].into_iter().chain(inbox.try_iter())));
                }
            });
            spawn("weirgate-io", move || this.drive())
        })
    }

    fn drive(&self) {
        let messages = self.messages.clone();
        log::relay_to(move |line| _ = messages.send(Message::Log(line)));
        loop {
            self.tokio.block_on(self.stand_aside.notified());
            while self.has_blocked.swap(false, Relaxed) {
                let began = Instant::now();
                thread::park_timeout(ASIDE);
                // Unparked, for a call that does not block.
                if began.elapsed() < ASIDE {
                    break;
                }
            }
        }
    }

    /// Runs `work` on this thread, and with it the timers and connections, unless another caller does.
    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.has_blocked.store(true, Relaxed);
        self.stand_aside.notify_waiters();
        self.tokio.block_on(work)
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Thread {
    thread::Builder::new().name(name.into()).spawn(work).expect("the process may start a thread").thread().clone()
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
