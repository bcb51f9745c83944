//! How another thread wakes an event loop without the GIL: through a pipe that the loop watches.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

#[pyclass(frozen, module = "weirgate._native")]
pub struct Doorbell(pub Arc<Tickets>);

/// The calls that are worth polling again. One byte is written for the first of a batch, and read when the
/// batch is taken. So the pipe never fills, and a read never waits for a byte that is not on its way.
pub struct Tickets {
    batch: Mutex<Vec<usize>>,
    reader: PipeReader,
    writer: PipeWriter,
}

impl Tickets {
    pub fn add(&self, ticket: usize) {
        let mut batch = self.batch();
        batch.push(ticket);
        if batch.len() == 1 {
            // The loop is about to want the lock.
            drop(batch);
            // It cannot fail, since the other end lives as long as this one.
            _ = (&self.writer).write_all(&[0]);
        }
    }

    fn batch(&self) -> MutexGuard<'_, Vec<usize>> {
        self.batch.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = std::io::pipe()?;
        Ok(Self(Arc::new(Tickets { batch: Mutex::default(), reader, writer })))
    }

    /// It is readable while there are tickets to take.
    #[cfg(unix)]
    fn fileno(&self) -> i32 {
        std::os::fd::AsRawFd::as_raw_fd(&self.0.reader)
    }

    fn take(&self) -> PyResult<Vec<usize>> {
        let batch = std::mem::take(&mut *self.0.batch());
        if !batch.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(batch)
    }
}
