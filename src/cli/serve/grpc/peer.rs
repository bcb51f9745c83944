//! The other end of a connection: how much memory its calls may hold, and how long it may stay.
//!
//! The counters here guard no data, so Relaxed is enough throughout.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::serve::listener::{IDLE_LIMIT, STALL_LIMIT};
use crate::serve::server::{Cause, ServerRefusal};

/// What every connection's calls may hold, whatever the others do. An untrusted peer gets no more.
const OWN_MEMORY: usize = 64 << 10;
const CONNECTION_MEMORY: usize = 16 << 20;
const SERVER_MEMORY: usize = 128 << 20;
/// A call that holds more gets only half of those two limits, so that it leaves room for ordinary calls.
const LARGE_CALL: usize = 16 << 10;
/// A call's task, its stream and the fixed part of its answer.
const CALL_MEMORY: usize = 4 << 10;
/// A peer that may only probe the server's health keeps its connection this long.
const PROBE_LIMIT: Duration = Duration::from_secs(10);

/// The bytes that the calls of all trusted peers hold.
static HELD: AtomicUsize = AtomicUsize::new(0);

pub struct Peer {
    pub ip: IpAddr,
    /// When it connected.
    pub was_trusted: bool,
    has_asked: AtomicBool,
    /// The bytes that its calls hold.
    held: AtomicUsize,
    /// How many [`Unsent`] have been made, and how many dropped.
    queued: AtomicU64,
    sent: AtomicU64,
}

/// Why a connection has to close.
#[derive(Debug, PartialEq)]
pub enum Overstay {
    /// It has not earned a longer stay.
    Idle,
    /// The peer does not take its answers.
    Stalled,
}

impl Peer {
    pub fn new(ip: IpAddr, was_trusted: bool) -> Arc<Self> {
        Arc::new(Self { ip, was_trusted, has_asked: false.into(), held: 0.into(), queued: 0.into(), sent: 0.into() })
    }

    /// Notes that it has asked for a verdict. Envoy keeps such a connection through any idle time.
    pub fn keep(&self) {
        self.has_asked.store(true, Relaxed);
    }

    /// Whether calls may be under way, here or on the wire.
    pub fn may_be_calling(&self) -> bool {
        self.has_asked.load(Relaxed) || self.held.load(Relaxed) > 0
    }

    /// Ends when the connection has to close. It looks once in each stall limit.
    pub async fn overstay(&self, is_trusted: impl Fn() -> bool) -> Overstay {
        let (mut age, mut idle, mut queued_before) = (Duration::ZERO, Duration::ZERO, 0);
        loop {
            tokio::time::sleep(STALL_LIMIT).await;
            if self.sent.load(Relaxed) < queued_before {
                return Overstay::Stalled;
            }
            let queued = self.queued.load(Relaxed);
            let is_idle = queued == queued_before && self.held.load(Relaxed) == 0;
            (age, idle, queued_before) =
                (age + STALL_LIMIT, if is_idle { idle + STALL_LIMIT } else { Duration::ZERO }, queued);

            let is_unused = !self.has_asked.load(Relaxed) && (queued == 0 || idle >= IDLE_LIMIT);
            if is_unused || (age >= PROBE_LIMIT && !(self.was_trusted && is_trusted())) {
                return Overstay::Idle;
            }
        }
    }
}

/// What one call holds, from its headers until its answer has been written.
pub struct Memory {
    peer: Arc<Peer>,
    bytes: usize,
}

impl Memory {
    pub fn for_call(peer: &Arc<Peer>) -> Result<Self, ServerRefusal> {
        let mut memory = Self { peer: peer.clone(), bytes: 0 };
        memory.grow(CALL_MEMORY).map(|()| memory)
    }

    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), ServerRefusal> {
        let Peer { held, was_trusted, .. } = &*self.peer;
        self.bytes += bytes;
        let parts = if self.bytes > LARGE_CALL { 2 } else { 1 };
        let connection = held.fetch_add(bytes, Relaxed) + bytes;
        let server_has_room = *was_trusted && HELD.fetch_add(bytes, Relaxed) + bytes <= SERVER_MEMORY / parts;
        if connection <= OWN_MEMORY || (connection <= CONNECTION_MEMORY / parts && server_has_room) {
            return Ok(());
        }
        self.shrink(bytes);
        Err(ServerRefusal::new(Cause::Overloaded, "the gRPC calls under way hold all the memory that they may"))
    }

    fn shrink(&mut self, bytes: usize) {
        self.bytes -= bytes;
        self.peer.held.fetch_sub(bytes, Relaxed);
        if self.peer.was_trusted {
            HELD.fetch_sub(bytes, Relaxed);
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

/// Lives while something waits for the peer to take it.
pub struct Unsent(Arc<Peer>);

impl Unsent {
    pub fn new(peer: &Arc<Peer>) -> Self {
        peer.queued.fetch_add(1, Relaxed);
        Self(peer.clone())
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.sent.fetch_add(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;

    /// After how many seconds the connection closes, if it does within a day.
    async fn stay<T>(trusted: [bool; 2], act: impl FnOnce(&Arc<Peer>) -> T) -> Option<(u64, Overstay)> {
        let (peer, start) = (Peer::new([192, 0, 2, 1].into(), trusted[0]), Instant::now());
        let _kept = act(&peer);
        let why = timeout(Duration::from_secs(86_400), peer.overstay(|| trusted[1])).await.ok()?;
        Some((start.elapsed().as_secs(), why))
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_trusted_peer_that_has_asked_or_is_watching_stays() {
        let probe = |peer: &Arc<Peer>| drop(Unsent::new(peer));
        assert_eq!(stay([true; 2], |_| ()).await, Some((5, Overstay::Idle)));
        assert_eq!(stay([true; 2], probe).await, Some((125, Overstay::Idle)));
        assert_eq!(stay([false; 2], probe).await, Some((10, Overstay::Idle)));
        assert_eq!(stay([true; 2], |peer| (probe(peer), Memory::for_call(peer).ok())).await, None);
        assert_eq!(stay([true; 2], |peer| peer.keep()).await, None);
        assert_eq!(stay([true, false], |peer| peer.keep()).await, Some((10, Overstay::Idle)));
        assert_eq!(stay([true; 2], |peer| (peer.keep(), Unsent::new(peer))).await, Some((10, Overstay::Stalled)));
    }
}
