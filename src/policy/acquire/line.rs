//! The order of one process's waiters.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::OwnedMutexGuard;

use super::WaitKey;
use super::marks::Mark;
use crate::policy::Policy;

/// The process, since a forked child has none of its parent's waiters; the policy's address; and the keys.
type LineId = (u32, usize, Vec<Mark>);

/// Held by the first in line. It lets the others go in the order of their coming.
type Turn = tokio::sync::Mutex<()>;

static LINES: Mutex<BTreeMap<LineId, Weak<Turn>>> = Mutex::new(BTreeMap::new());

fn lines() -> MutexGuard<'static, BTreeMap<LineId, Weak<Turn>>> {
    LINES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The line of those who wait for the same keys. It exists while anybody stands in it.
pub(super) struct Line(LineId);

impl Line {
    pub(super) fn of(policy: &Policy, keys: &[WaitKey]) -> Self {
        Self((
            std::process::id(),
            Arc::as_ptr(&policy.shared).addr(),
            keys.iter().map(|key| key.claim.clone()).collect(),
        ))
    }

    pub(super) fn is_empty(&self) -> bool {
        lines().get(&self.0).is_none_or(|turn| turn.strong_count() == 0)
    }

    /// Ends when the caller is the first in line, which it stays while it keeps the guard.
    pub(super) fn join(&self) -> impl Future<Output = OwnedMutexGuard<()>> {
        let mut lines = lines();
        let known = lines.entry(self.0.clone()).or_default();
        let turn = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&turn);
        turn.lock_owned()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let mut lines = lines();
        if lines.get(&self.0).is_some_and(|turn| turn.strong_count() == 0) {
            lines.remove(&self.0);
        }
    }
}
