//! Whether a server is worth calling.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use super::connect::Connector;
use super::url::Address;

/// Calls queue up until the first connection is made or fails.
const STARTING: u8 = 0;
const CLOSED: u8 = 1;
/// Calls fail at once, and only probes are sent.
const OPEN: u8 = 2;

/// The circuit breaker of one server. All access is Relaxed: it guards no data, and a stale reading
/// costs one call.
pub(super) struct Breaker {
    pub connector: Arc<Connector>,
    pub address: Address,
    state: AtomicU8,
    /// The last call was refused for lack of a permission, which a probe may not need.
    forbidden: AtomicBool,
    /// The log has said that this server is failing.
    warned: AtomicBool,
}

impl Breaker {
    pub fn new(connector: Arc<Connector>, address: Address) -> Self {
        Self { connector, address, state: STARTING.into(), forbidden: false.into(), warned: false.into() }
    }

    pub fn is_starting(&self) -> bool {
        self.state.load(Relaxed) == STARTING
    }

    pub fn is_open(&self) -> bool {
        self.state.load(Relaxed) == OPEN
    }

    /// Whether checks can be decided there.
    pub fn is_up(&self) -> bool {
        self.state.load(Relaxed) == CLOSED && !self.forbidden.load(Relaxed)
    }

    pub fn open(&self, cause: &dyn Display) {
        self.state.store(OPEN, Relaxed);
        self.report(cause);
    }

    /// Opens the breaker of a server that has never answered. Returns whether it is open.
    pub fn give_up_starting(&self) -> bool {
        if self.state.compare_exchange(STARTING, OPEN, Relaxed, Relaxed).is_ok() {
            self.report(&self.too_slow());
        }
        self.is_open()
    }

    pub fn close(&self) {
        self.state.store(CLOSED, Relaxed);
        if self.is_up() && self.warned.swap(false, Relaxed) {
            tracing::info!("Redis is answering again: {}", self.address);
        }
    }

    pub fn set_forbidden(&self, forbidden: bool) {
        self.forbidden.store(forbidden, Relaxed);
    }

    pub fn report(&self, cause: &dyn Display) {
        if self.connector.report(&self.address, cause) {
            self.warned.store(true, Relaxed);
        }
    }

    pub fn too_slow(&self) -> String {
        format!("no reply within {:?}", self.connector.deadline)
    }
}
