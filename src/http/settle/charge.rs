//! Sends a settlement to the policy.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Waker};

use http::StatusCode;

#[cfg(feature = "redis")]
use crate::http::limits::Backend;
use crate::http::limits::Limits;
use crate::http::warnings::Warnings;
use crate::policy::{Permit, Request, Settlement};

/// Ends when Redis has the settlement. Dropping it does not stop that.
pub(crate) type Settling = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

/// An amount for each unit.
pub(super) type Amounts = Vec<(String, u64)>;

/// What a check has charged.
pub(super) struct Charge {
    pub(super) limits: Limits,
    pub(super) warnings: Arc<Warnings>,
    permit: Permit,
    /// A body can be dropped on a thread that has no runtime.
    #[cfg(feature = "redis")]
    runtime: Option<tokio::runtime::Handle>,
}

/// How the request ended.
pub(super) struct Ending {
    pub(super) status: Option<StatusCode>,
    pub(super) used: Amounts,
    /// For a late report, the amounts of the settlement before it.
    pub(super) corrects: Option<Amounts>,
}

impl Charge {
    pub(super) fn new(limits: &Limits, warnings: &Arc<Warnings>, permit: Permit) -> Self {
        Self {
            limits: limits.clone(),
            warnings: Arc::clone(warnings),
            permit,
            #[cfg(feature = "redis")]
            runtime: tokio::runtime::Handle::try_current().ok(),
        }
    }

    pub(super) fn settle(self: &Arc<Self>, ending: Ending) -> Option<Settling> {
        let charge = Arc::clone(self);
        let settling = async move { charge.send(&ending).await };
        #[cfg(feature = "redis")]
        if let (Backend::Shared(_), Some(runtime)) = (&self.limits.backend, &self.runtime) {
            let task = runtime.spawn(settling);
            return Some(Box::pin(async { _ = task.await }));
        }
        // A local policy never waits, so one poll completes it.
        _ = pin!(settling).poll(&mut Context::from_waker(Waker::noop()));
        None
    }

    async fn send(&self, Ending { status, used, corrects }: &Ending) {
        let (costs, mut used) = (borrowed(corrects.as_deref().unwrap_or_default()), borrowed(used));
        // A unit that reloads have added and removed since the check is unknown to the permit too.
        used.retain(|(unit, _)| self.limits.policy().snapshot().has_unit(unit));
        let request = Request::new().costs(&costs);
        let (mut settlement, status) = (Settlement::new().used(&used).permit(&self.permit), status.map(u16::from));
        match corrects {
            Some(_) => (settlement.usage_only, settlement.first_status) = (true, status),
            None => settlement.status = status,
        }
        if let Err(error) = self.limits.settle(&request, &settlement).await {
            self.warnings.unsettled.log(format_args!("a request could not be settled, and stays charged: {error}"));
        }
    }
}

fn borrowed(amounts: &[(String, u64)]) -> Vec<(&str, u64)> {
    amounts.iter().map(|(unit, amount)| (&**unit, *amount)).collect()
}
