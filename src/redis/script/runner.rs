//! Makes the script's steps for one store, and sends those that no request waits for.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::key::{self, SharedKey};
use super::quota::ScriptQuota;
use super::wire::{self, Finding, ScriptOp, Step};
use crate::redis::transport::call::Failure;
use crate::redis::transport::router::Router;
use crate::{Clock, Error, ErrorKind};

pub(in crate::redis) struct Runner {
    pub router: Arc<Router>,
    pub clock: Clock,
    /// Each [errand](Self::run_errand) holds a receiver until it ends.
    pub errands: watch::Sender<()>,
}

impl Runner {
    pub fn step(&self, key: Vec<u8>, limit: &ScriptQuota, op: ScriptOp) -> Step {
        Step::new(key, limit, op).now(&self.clock)
    }

    pub fn step_for(&self, key: &SharedKey<'_>, op: ScriptOp) -> Step {
        self.step(self.key_of(key), &key.limit, op)
    }

    pub fn key_of(&self, key: &SharedKey<'_>) -> Vec<u8> {
        key::key(&self.router.connector.stem, key)
    }

    /// Sends one step by itself.
    pub async fn send(&self, step: Step) -> Result<Finding, Failure> {
        self.router.ready().await;
        Ok(wire::findings(&self.router.receive(self.router.send(wire::group([step]))).await?)[0])
    }

    /// Runs `work`, which fetches or returns a lease, a place or a ticket, to its end. The store's `drain` waits for it.
    pub fn run_errand<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        let running = self.errands.subscribe();
        self.router.runtime.spawn(async move { (work.await, running).0 })
    }

    pub fn report_foreign(&self, key: &SharedKey<'_>) {
        let cause = "the key holds something that weirgate did not write; delete it, or choose another prefix";
        self.router.connector.report(&String::from_utf8_lossy(&self.key_of(key)), &cause);
    }

    pub fn unavailable(&self) -> Error {
        let cause = self.router.connector.last_fault();
        let cause = cause.as_deref().unwrap_or("it has not answered yet, or too many calls are waiting");
        Error::of(ErrorKind::Unavailable, format!("Redis is unavailable: {cause}"))
    }
}
