//! A place in flight that Redis has granted to a check which has not ended yet.

use std::sync::Arc;

use crate::redis::script::key::SharedKey;
use crate::redis::script::quota::ScriptQuota;
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::{self, Record, ScriptOp};
use crate::redis::store::StoreInner;

/// Dropping it gives the place back. A check whose future is dropped yields no permit, so nobody
/// else could, and the place would be lost for the whole hold.
pub(super) struct HeldPlace {
    store: Arc<StoreInner>,
    key: Vec<u8>,
    limit: ScriptQuota,
    undo: Option<ScriptOp>,
}

impl HeldPlace {
    /// It holds nothing until Redis has replied.
    pub fn new(store: &Arc<StoreInner>, key: &SharedKey<'_>) -> Self {
        Self { store: store.clone(), key: store.key_of(key), limit: key.limit, undo: None }
    }

    /// The place, if `record` grants it.
    pub fn taken(mut self, record: Record) -> Option<Self> {
        let Record::Fits { units, before } = record else { return None };
        self.undo = Some(ScriptOp::Undo { units, after: KeyState::charged(before, &self.limit, units) });
        Some(self)
    }

    /// Leaves the place to the caller.
    pub fn hand_over(mut self) {
        self.undo = None;
    }
}

impl Drop for HeldPlace {
    fn drop(&mut self) {
        let Some(undo) = self.undo else { return };
        let call = wire::group([self.store.step(std::mem::take(&mut self.key), &self.limit, undo)]);
        let (router, outstanding) = (self.store.router.clone(), self.store.leases.subscribe());
        self.store.router.runtime.spawn(async move {
            let _ = router.call(call).await;
            drop(outstanding);
        });
    }
}
