//! The layer's steps around its [`Gate`]: the application's hooks, the stale cache and the waits.
//! Nothing here knows the inner service or the types of the bodies.

use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::degrade::Limited;
use super::watcher::Watcher;
use crate::http::caller::{self, Identity};
use crate::http::gate::{Admission, Decided, Gate, Rejection};
#[cfg(feature = "redis")]
use crate::http::limits::Backend;
use crate::http::limits::Limits;
use crate::http::response::grpc;
use crate::http::response::headers::{PendingHeaders, mark_degraded};
use crate::http::response::problem::Problem;
use crate::http::stale::{Access, Cache};

pub(super) type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

type Identify = dyn Fn(&Parts) -> Identity<'_> + Send + Sync;
type Degrade = dyn Fn(Limited) -> Boxed<Option<Response<Bytes>>> + Send + Sync;
type ErrorBody = dyn Fn(&Problem<'_>, &Parts) -> Boxed<Option<Response<Bytes>>> + Send + Sync;

/// A layer's settings and state, shared by all the services that it makes.
#[derive(Clone)]
pub(super) struct Pipeline {
    pub(super) gate: Gate,
    pub(super) identify: Option<Arc<Identify>>,
    pub(super) degrade: Option<Arc<Degrade>>,
    pub(super) error_body: Option<Arc<ErrorBody>>,
    pub(super) stale: Option<Arc<Cache>>,
}

/// What is left to do once an admitted request has its response.
pub(super) struct Admitted {
    pub(super) headers: PendingHeaders,
    pub(super) watcher: Option<Box<Watcher>>,
}

/// What the service does with a request.
pub(super) enum Action {
    /// Calls the inner service.
    Call(Admitted),
    /// Answers in its place.
    Answer(Response<Bytes>),
    /// Gives the request to [`Pipeline::wait`].
    Wait(Box<Wait>),
}

/// What a request has to wait for.
#[allow(clippy::large_enum_variant, reason = "it is boxed")]
pub(super) enum Wait {
    /// Its delay, or a hook that answers its refusal.
    Decided(Decided, Option<Box<Access>>),
    /// Redis, and then those.
    #[cfg(feature = "redis")]
    Redis(caller::OwnedCaller, Option<Box<Access>>),
}

/// The request to pass on, or the answer to give in its place.
pub(super) type Waited = Result<(Parts, Admitted), Response<Bytes>>;

impl Pipeline {
    pub(super) fn new(limits: Limits) -> Self {
        Self { gate: Gate::with_limits(limits), identify: None, degrade: None, error_body: None, stale: None }
    }

    /// Does all that can be done without waiting.
    pub(super) fn decide(&self, request: &mut Parts, has_body: bool, peer: Option<IpAddr>) -> Action {
        let (outcome, access) = 'decided: {
            static NOBODY: Identity<'static> = Identity::new();
            let identified = self.identify.as_ref().map(|identify| identify(request));
            let identity = identified.as_ref().or_else(|| request.extensions.get::<Identity<'static>>());
            let peer = peer.or_else(|| caller::peer(&request.extensions));
            let snapshot = self.gate.limits.policy().snapshot();
            let caller = match self.gate.identify(&snapshot, request, peer, identity.unwrap_or(&NOBODY)) {
                Ok(caller) => caller,
                Err(problem) => break 'decided (Err(Box::new(Rejection::Undecided(problem))), None),
            };
            let access = self.stale.as_ref().and_then(|cache| cache.access(request, has_body, &caller));
            #[cfg(feature = "redis")]
            if let Backend::Shared(_) = self.gate.limits.backend {
                return Action::Wait(Box::new(Wait::Redis(caller::OwnedCaller::new(&caller), access)));
            }
            (self.gate.check(&snapshot, request, &caller), access)
        };
        match outcome {
            Ok(admission) if admission.delay == 0 => Action::Call(admitted(request, admission, access)),
            Err(rejection) if !self.has_hooks(request) => Action::Answer(self.refuse(request, &rejection, access)),
            outcome => Action::Wait(Box::new(Wait::Decided(outcome, access))),
        }
    }

    /// The rest, for a request that has to wait.
    pub(super) fn wait(self: &Arc<Self>, request: Parts, wait: Wait) -> Boxed<Waited> {
        let pipeline = Arc::clone(self);
        match wait {
            Wait::Decided(outcome, access) => Box::pin(pipeline.act(request, outcome, access)),
            #[cfg(feature = "redis")]
            Wait::Redis(caller, access) => Box::pin(async move {
                let check = Arc::clone(&pipeline).check_shared(request, caller);
                let (request, outcome) = if pipeline.gate.limits.policy().snapshot().needs_settling() {
                    // If the client hangs up now, the task still gets Redis's answer, and dropping
                    // that gives back the places which it took.
                    let failed = |_| Problem::new(http::StatusCode::INTERNAL_SERVER_ERROR, "The check was cut short.");
                    tokio::spawn(check).await.map_err(|error| failed(error).into_response())?
                } else {
                    check.await
                };
                pipeline.act(request, outcome, access).await
            }),
        }
    }

    #[cfg(feature = "redis")]
    async fn check_shared(self: Arc<Self>, request: Parts, caller: caller::OwnedCaller) -> (Parts, Decided) {
        let Backend::Shared(policy) = &self.gate.limits.backend else {
            unreachable!("only a shared policy waits for Redis")
        };
        let outcome = self.gate.check_shared(policy, &request, &caller.borrow()).await;
        (request, outcome)
    }

    /// Holds an admitted request for its delay, and answers a refused one.
    async fn act(self: Arc<Self>, mut request: Parts, outcome: Decided, access: Option<Box<Access>>) -> Waited {
        match outcome {
            Ok(admission) => {
                if !admission.delay().is_zero() {
                    tokio::time::sleep(admission.delay()).await;
                }
                let admitted = admitted(&mut request, admission, access);
                Ok((request, admitted))
            }
            Err(rejection) if self.has_hooks(&request) => {
                Err(self.refuse_with_hooks(request, &rejection, access).await)
            }
            Err(rejection) => Err(self.refuse(&request, &rejection, access)),
        }
    }

    /// A gRPC client would take a hook's answer for a broken server.
    fn has_hooks(&self, request: &Parts) -> bool {
        (self.degrade.is_some() || self.error_body.is_some()) && grpc::call_content_type(request).is_none()
    }

    fn refuse(&self, request: &Parts, rejection: &Rejection, access: Option<Box<Access>>) -> Response<Bytes> {
        self.stale(rejection, access)
            .unwrap_or_else(|| self.gate.refuse(rejection, rejection.problem().answer(request), false))
    }

    /// Gives the first answer that there is: the `degrade` handler's, a stale one, or the problem.
    async fn refuse_with_hooks(
        &self,
        request: Parts,
        rejection: &Rejection,
        access: Option<Box<Access>>,
    ) -> Response<Bytes> {
        let request = Arc::new(request);
        if let (Some(handler), Some(verdict)) = (&self.degrade, rejection.degradable())
            && let Some(mut response) =
                handler(Limited { request: Arc::clone(&request), verdict: verdict.clone() }).await
        {
            // A handler that only words the refusal its own way has not served the client.
            let served = response.status().as_u16() < 400;
            if served {
                mark_degraded(response.headers_mut(), "handler");
            }
            return self.gate.refuse(rejection, response, served);
        }
        if let Some(response) = self.stale(rejection, access) {
            return response;
        }
        let problem = rejection.problem();
        let response = if let Some(hook) = &self.error_body
            && let Some(own) = hook(&problem, &request).await
        {
            problem.with_body_of(own)
        } else {
            problem.into_response()
        };
        self.gate.refuse(rejection, response, false)
    }

    fn stale(&self, rejection: &Rejection, access: Option<Box<Access>>) -> Option<Response<Bytes>> {
        let response = rejection.degradable().and(access)?.stale()?;
        Some(self.gate.refuse(rejection, response, true))
    }
}

/// The last step before the inner service is called.
fn admitted(request: &mut Parts, admission: Admission, access: Option<Box<Access>>) -> Admitted {
    let Admission { headers, guard, .. } = admission;
    if let Some(guard) = &guard {
        request.extensions.insert(guard.usage());
    }
    let is_watched = guard.is_some() || access.is_some();
    Admitted { headers, watcher: is_watched.then(|| Watcher::new(guard, access)) }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline").field("gate", &self.gate).field("stale", &self.stale).finish_non_exhaustive()
    }
}
