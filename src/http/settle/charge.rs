//! Sends a settlement to the policy, with the facts that its request was checked by.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Waker};

use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, Uri};

use crate::http::caller::{Caller, OwnedCaller, sent_uri};
#[cfg(feature = "redis")]
use crate::http::limits::Backend;
use crate::http::limits::Limits;
use crate::http::warnings::Warnings;
use crate::policy::{Permit, Settlement};

/// Ends when Redis has the settlement. Dropping it does not stop that.
pub(crate) type Settling = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

/// An amount for each unit.
pub(super) type Amounts = Vec<(String, u64)>;

/// The request as it was checked.
pub(super) struct Charge {
    pub(super) limits: Limits,
    pub(super) warnings: Arc<Warnings>,
    caller: OwnedCaller,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    permit: Permit,
    /// A body can be dropped on a thread that has no runtime.
    #[cfg(feature = "redis")]
    runtime: Option<tokio::runtime::Handle>,
}

/// How the request ended.
pub(super) struct Outcome {
    pub(super) status: Option<StatusCode>,
    pub(super) used: Amounts,
    /// For a late report, the amounts of the settlement before it.
    pub(super) corrects: Option<Amounts>,
}

impl Charge {
    pub(super) fn new(
        limits: &Limits,
        warnings: &Arc<Warnings>,
        caller: &Caller<'_>,
        request: &Parts,
        permit: Permit,
    ) -> Self {
        Self {
            limits: limits.clone(),
            warnings: Arc::clone(warnings),
            caller: OwnedCaller::new(caller),
            method: request.method.clone(),
            uri: sent_uri(request).clone(),
            headers: request.headers.clone(),
            permit,
            #[cfg(feature = "redis")]
            runtime: tokio::runtime::Handle::try_current().ok(),
        }
    }

    pub(super) fn settle(self: &Arc<Self>, outcome: Outcome) -> Option<Settling> {
        let charge = Arc::clone(self);
        let settling = async move { charge.send(&outcome).await };
        #[cfg(feature = "redis")]
        if let (Backend::Shared(_), Some(runtime)) = (&self.limits.backend, &self.runtime) {
            let task = runtime.spawn(settling);
            return Some(Box::pin(async { _ = task.await }));
        }
        // A local policy never waits, so one poll completes it.
        _ = pin!(settling).poll(&mut Context::from_waker(Waker::noop()));
        None
    }

    async fn send(&self, Outcome { status, used, corrects }: &Outcome) {
        let caller = self.caller.borrow();
        let lists = caller.term_lists();
        let (mut costs, mut used) = (borrowed(corrects.as_deref().unwrap_or_default()), borrowed(used));
        for &(unit, estimate) in lists.iter().flat_map(|lists| lists.costs()) {
            if costs.iter().all(|(corrected, _)| *corrected != unit) {
                costs.push((unit, estimate));
            }
        }
        // A unit that a reload has removed must not keep the other rules from being settled.
        for amounts in [&mut costs, &mut used] {
            amounts.retain(|(unit, _)| self.limits.policy().snapshot().has_unit(unit));
        }

        let request = caller.describe(&self.method, &self.uri, &self.headers, lists.as_ref()).costs(&costs);
        let settlement = Settlement::new().used(&used).permit(&self.permit);
        let settlement = if corrects.is_some() { settlement.usage_only() } else { settlement };
        let settlement = status.map_or(settlement, |status| settlement.status(status.as_u16()));
        if let Err(error) = self.limits.settle(&request, &settlement).await {
            self.warnings.unsettled.log(format_args!("a request could not be settled, and stays charged: {error}"));
        }
    }
}

fn borrowed(amounts: &[(String, u64)]) -> Vec<(&str, u64)> {
    amounts.iter().map(|(unit, amount)| (&**unit, *amount)).collect()
}
