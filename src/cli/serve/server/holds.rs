//! Room for the requests that wait for their turn in a leaky bucket.
//!
//! Each keeps a connection open. Together they may take half of `--max-connections`, so that other
//! checks always find one. A client may hold another only while it holds fewer than are still free.
//! One client therefore gets half of that room, a second gets half of the rest, and so on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct Holds {
    room: Mutex<Room>,
    /// The most that all may hold.
    size: usize,
    /// Whether half the room is taken. Below that every client has room, so checks need no lock.
    /// It is only a hint for `has_room`, so Relaxed is enough.
    crowded: AtomicBool,
}

struct Room {
    free: usize,
    /// Only the clients that hold a request now.
    held: HashMap<IpAddr, usize>,
}

impl Room {
    fn admits(&self, client: IpAddr) -> bool {
        self.held.get(&client).copied().unwrap_or(0) < self.free
    }
}

/// One held request. Dropping it frees its room.
pub struct Waiter<'a> {
    holds: &'a Holds,
    client: IpAddr,
}

impl Holds {
    pub fn new(max_connections: usize) -> Self {
        let size = max_connections / 2;
        Self { room: Mutex::new(Room { free: size, held: HashMap::new() }), size, crowded: AtomicBool::new(size == 0) }
    }

    /// Whether [`take`](Self::take) would succeed now.
    pub fn has_room(&self, client: IpAddr) -> bool {
        !self.crowded.load(Relaxed) || self.room().admits(client)
    }

    pub fn take(&self, client: IpAddr) -> Option<Waiter<'_>> {
        let mut room = self.room();
        if !room.admits(client) {
            return None;
        }
        room.free -= 1;
        self.crowded.store(room.free <= self.size / 2, Relaxed);
        *room.held.entry(client).or_default() += 1;
        Some(Waiter { holds: self, client })
    }

    fn room(&self) -> MutexGuard<'_, Room> {
        self.room.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut room = self.holds.room();
        room.free += 1;
        self.holds.crowded.store(room.free <= self.holds.size / 2, Relaxed);
        if let Entry::Occupied(mut held) = room.held.entry(self.client) {
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_greedy_client_gets_half_of_what_is_left_and_gives_it_all_back() {
        let holds = Holds::new(32);
        let grab = |client: u8| Vec::from_iter(std::iter::from_fn(|| holds.take([192, 0, 2, client].into())));
        let taken = [1, 2, 3, 4, 5, 6].map(grab);
        assert_eq!(taken.each_ref().map(Vec::len), [8, 4, 2, 1, 1, 0]);
        drop(taken);
        assert!(holds.room().held.is_empty());
        let again = grab(1);
        assert_eq!((again.len(), [1, 2].map(|client| holds.has_room([192, 0, 2, client].into()))), (8, [false, true]));
    }
}
