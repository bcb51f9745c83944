//! The layer's log. Every kind of line is bounded, so that no client can fill it.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use http::request::Parts;

use crate::policy::Client;

/// Signs of a wrong set-up, which are logged once, and errors, which are logged once a minute.
#[derive(Debug)]
pub(super) struct Warnings {
    pub(super) no_peer: Once,
    pub(super) no_header: Once,
    pub(super) unreadable: Once,
    untrusted: Once,
    pub(super) bad_identity: Throttled,
    pub(super) bad_usage: Throttled,
    pub(super) unsettled: Throttled,
}

impl Warnings {
    pub(super) fn new() -> Self {
        Self {
            no_peer: Once::new(),
            no_header: Once::new(),
            unreadable: Once::new(),
            untrusted: Once::new(),
            bad_identity: Throttled::default(),
            bad_usage: Throttled::default(),
            unsettled: Throttled::default(),
        }
    }

    /// Behind a proxy that the policy does not trust, all clients share one bucket. That does
    /// harm only once it denies, so allowed requests do not pay for looking.
    pub(super) fn on_denial(&self, request: &Parts, peer: Option<IpAddr>, client: &Client) {
        let header = client.address_header();
        if let Some(peer) = peer
            && !self.untrusted.is_completed()
            && !client.trusts(peer)
            && request.headers.contains_key(header)
        {
            self.untrusted.call_once(|| {
                tracing::warn!(
                    "denied a request from {peer}, whose {header} header was ignored; if that is \
                     your proxy, add it to `trusted_proxies`, or all its clients share one limit"
                );
            });
        }
    }
}

/// One kind of error, with the time at which it was last logged.
#[derive(Debug, Default)]
pub(super) struct Throttled(Mutex<Option<Instant>>);

impl Throttled {
    pub(super) fn log(&self, message: impl Display) {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= Duration::from_secs(60)) {
            *last = Some(Instant::now());
            // Other requests must not wait for a slow log.
            drop(last);
            tracing::error!("{message}");
        }
    }
}
