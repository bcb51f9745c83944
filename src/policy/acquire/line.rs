//! The order of one process's waiters.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The first in line holds its lock, which lets the others go in the order of their coming.
type Front<T> = Arc<tokio::sync::Mutex<T>>;

/// A line for each `K` that has waiters, and how many it has.
#[derive(Default)]
pub(crate) struct Lines<K, T>(Mutex<BTreeMap<K, (Front<T>, usize)>>);

/// One waiter's place in a line.
pub(crate) struct InLine<'a, K: Ord, T> {
    lines: &'a Lines<K, T>,
    id: K,
    pub(crate) front: Front<T>,
}

impl<K: Ord, T> Lines<K, T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<K, (Front<T>, usize)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn has(&self, id: &K) -> bool {
        self.lock().contains_key(id)
    }

    pub(crate) fn join(&self, id: K) -> InLine<'_, K, T>
    where
        K: Clone,
        T: Default,
    {
        let mut lines = self.lock();
        let (front, length) = lines.entry(id.clone()).or_default();
        *length += 1;
        InLine { lines: self, id, front: front.clone() }
    }
}

impl<K: Ord, T> Drop for InLine<'_, K, T> {
    fn drop(&mut self) {
        let mut lines = self.lines.lock();
        match lines.get_mut(&self.id) {
            Some((_, length @ 2..)) => *length -= 1,
            _ => drop(lines.remove(&self.id)),
        }
    }
}
