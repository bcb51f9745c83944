//! A place in flight or a ticket that Redis has granted to a check which has not ended yet.

use std::sync::Arc;

use crate::policy::permit::Ticket;
use crate::redis::script::runner::Runner;
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::{ScriptOp, Step};

/// Dropping it gives back what was granted. A check whose future is dropped yields no permit, so nobody else could:
/// a place would be lost for its whole hold, and a ticket would take up room in the record for an hour.
pub(super) struct Unclaimed {
    runner: Arc<Runner>,
    step: Step,
    is_granted: bool,
}

impl Unclaimed {
    /// For what `step` asks for. It holds nothing until that is [granted](Self::granted).
    pub fn of(runner: &Arc<Runner>, step: &Step) -> Box<Self> {
        Box::new(Self { runner: runner.clone(), step: step.clone(), is_granted: false })
    }

    /// Notes that Redis has granted `units` in the state `before`.
    pub fn granted(mut self: Box<Self>, units: u64, before: KeyState) -> Box<Self> {
        self.step.op = match self.step.op {
            ScriptOp::Issue(ticket) => ScriptOp::Withdraw(Ticket { until: before.time.max(1), ..ticket }),
            _ => ScriptOp::Undo { units, after: before.charged(&self.step.limit, units) },
        };
        self.is_granted = true;
        self
    }

    /// Leaves it to the caller.
    pub fn hand_over(&mut self) {
        self.is_granted = false;
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if self.is_granted {
            let (runner, step) = (self.runner.clone(), self.step.clone().now(&self.runner.clock));
            self.runner.run_errand(async move { runner.send(step).await });
        }
    }
}
