//! A gate that can wait for Redis.

use std::net::IpAddr;

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::caller::Identity;
use super::gate::{Admission, Gate};
use super::limits::Limits;
use super::response::headers::LimitHeaders;

/// A [`Gate`] for any [`Limits`], a `SharedPolicy` too. On a local policy its futures are ready at once.
#[derive(Clone, Debug)]
pub struct AsyncGate(Gate);

#[allow(clippy::result_large_err, reason = "a refusal is as common as an admission")]
impl AsyncGate {
    /// Enforces `limits`, and sends all the limit headers.
    pub fn new(limits: impl Into<Limits>) -> Self {
        Self(Gate::with_limits(limits.into()))
    }

    /// Chooses the limit headers that responses carry.
    #[must_use]
    pub fn headers(self, headers: LimitHeaders) -> Self {
        Self(self.0.headers(headers))
    }

    /// As [`Gate::admit`].
    pub async fn admit(
        &self,
        request: &Parts,
        peer: Option<IpAddr>,
        identity: &Identity<'_>,
    ) -> Result<Admission, Response<Bytes>> {
        let Self(gate) = self;
        #[cfg(feature = "redis")]
        if let super::limits::Backend::Shared(policy) = &gate.limits.backend {
            let caller = gate.identify(&policy.local().snapshot(), request, peer, identity);
            let caller = caller.map_err(|problem| problem.answer(request))?;
            let decided = Box::pin(gate.check_shared(policy, request, &caller)).await;
            return decided.map_err(|rejection| gate.refuse(&rejection, rejection.problem().answer(request), false));
        }
        gate.admit(request, peer, identity)
    }
}

impl Admission {
    /// Settles the request now, as dropping it does. The future ends when Redis has the settlement, and need
    /// not be awaited.
    pub fn settle(self) -> impl Future<Output = ()> + Send + use<> {
        let settling = self.guard.as_ref().and_then(|guard| guard.settle());
        async {
            if let Some(settling) = settling {
                settling.await;
            }
        }
    }
}
