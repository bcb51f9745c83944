//! A place in flight that Redis has granted to a check which has not ended yet.

use std::sync::Arc;

use crate::redis::script::key::SharedKey;
use crate::redis::script::quota::ScriptQuota;
use crate::redis::script::runner::Runner;
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::ScriptOp;

/// Dropping it gives the place back. A check whose future is dropped yields no permit, so nobody
/// else could, and the place would be lost for the whole hold.
pub(super) struct HeldPlace {
    runner: Arc<Runner>,
    key: Vec<u8>,
    limit: ScriptQuota,
    undo: Option<ScriptOp>,
}

impl HeldPlace {
    /// It holds nothing until it is [taken](Self::taken).
    pub fn new(runner: &Arc<Runner>, key: &SharedKey<'_>) -> Box<Self> {
        Box::new(Self { runner: runner.clone(), key: runner.key_of(key), limit: key.limit, undo: None })
    }

    /// The place, once Redis has granted `units` in the state `before`.
    pub fn taken(mut self: Box<Self>, units: u64, before: KeyState) -> Box<Self> {
        self.undo = Some(ScriptOp::Undo { units, after: before.charged(&self.limit, units) });
        self
    }

    /// Leaves the place to the caller.
    pub fn hand_over(&mut self) {
        self.undo = None;
    }
}

impl Drop for HeldPlace {
    fn drop(&mut self) {
        let Some(undo) = self.undo else { return };
        let (runner, step) = (self.runner.clone(), self.runner.step(std::mem::take(&mut self.key), &self.limit, undo));
        self.runner.run_errand(async move { runner.send(step).await });
    }
}
