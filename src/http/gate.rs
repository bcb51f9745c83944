//! What becomes of a request. Nothing here knows the inner service or the types of the bodies.

use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, Response};

use super::caller::{self, Caller, Identity, Warnings};
use super::degrade::{self, Handler, Limited};
use super::headers::{LimitHeaders, Report};
use super::limits::{Limits, Source};
use super::problem::{Problem, grpc_content_type};
#[cfg(feature = "redis")]
use super::shared::Question;
use super::stale::{Access, Cache, Exchange};
use crate::policy::Verdict;

pub(super) type Identify = dyn Fn(&Parts) -> Identity<'_> + Send + Sync;

/// A layer's settings and state, shared by all the services that it makes.
#[derive(Clone)]
pub(super) struct Gate {
    limits: Limits,
    pub(super) headers: LimitHeaders,
    pub(super) identify: Option<Arc<Identify>>,
    pub(super) degrade: Option<Arc<Handler>>,
    pub(super) stale: Option<Arc<Cache>>,
    warnings: Arc<Warnings>,
}

/// A decision that has yet to be acted on.
pub(super) struct Ticket {
    verdict: Verdict,
    slot: Option<Box<Access>>,
}

/// What is left to do once an admitted request has its response.
pub(super) struct Pass {
    pub(super) report: Report,
    pub(super) slot: Option<Box<Exchange>>,
}

/// What is to be done with a request.
pub(super) enum Step {
    /// Call the inner service.
    Pass(Pass),
    /// Answer in its place.
    Answer(Response<Bytes>),
    /// Give the request to [`Gate::later`].
    Later(Pending),
}

/// What a request has to wait for.
#[allow(clippy::large_enum_variant, reason = "it moves into a boxed future at once")]
pub(super) enum Pending {
    /// Its delay, or the handler of its denial.
    Decided(Ticket),
    /// Its verdict, before those.
    #[cfg(feature = "redis")]
    Asking(Question, Option<Box<Access>>),
}

/// Ends with the request to pass on, or with the answer to give in its place.
pub(super) type Later = Pin<Box<dyn Future<Output = Result<(Parts, Pass), Response<Bytes>>> + Send>>;

impl Gate {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            headers: LimitHeaders::ALL,
            identify: None,
            degrade: None,
            stale: None,
            warnings: Arc::new(Warnings::new()),
        }
    }

    /// Admits a request that only a lone quota has a say in. `None` has charged nothing, and leaves
    /// the request to [`step`](Self::step).
    #[inline(always)]
    pub(super) fn admit_plainly(&self, extensions: &Extensions, peer: Option<IpAddr>) -> Option<Pass> {
        let (Source::Quota(lone), None, None) = (&self.limits.0, &self.identify, &self.stale) else {
            return None;
        };
        if extensions.get::<Identity<'static>>().is_some() {
            return None;
        }
        let report = lone.admit(peer.or_else(|| caller::peer(extensions))?, self.headers)?;
        Some(Pass { report, slot: None })
    }

    /// All that can be done without waiting.
    #[inline]
    pub(super) fn step(&self, request: &Parts, has_body: bool, peer: Option<IpAddr>) -> Step {
        static NOBODY: Identity<'static> = Identity::new();
        let identified;
        let identity = match &self.identify {
            Some(identify) => {
                identified = identify(request);
                &identified
            }
            None => request.extensions.get::<Identity<'static>>().unwrap_or(&NOBODY),
        };

        let peer = peer.or_else(|| caller::peer(&request.extensions));
        let snapshot = self.limits.policy().snapshot();
        let caller = match Caller::of(request, peer, identity, &snapshot, &self.warnings) {
            Ok(caller) => caller,
            Err(problem) => return Step::Answer(problem.answer(request)),
        };
        let slot = self.stale.as_ref().and_then(|cache| cache.access(request, has_body, &caller));
        let verdict = match &self.limits.0 {
            Source::Local(_) | Source::Quota(_) => {
                snapshot.admit(&caller.request(request), &mut None).unwrap_or(Verdict::INVALID)
            }
            #[cfg(feature = "redis")]
            Source::Shared(policy) => return Step::Later(Pending::Asking(Question::new(policy, &caller, peer), slot)),
        };

        if verdict.is_allowed() && verdict.delay().is_zero() {
            return Step::Pass(Pass {
                report: self.headers.allowed(&verdict),
                slot: slot.map(|slot| Box::new(slot.admitted())),
            });
        }
        let ticket = Ticket { verdict, slot };
        if verdict.is_allowed() {
            return Step::Later(Pending::Decided(ticket));
        }
        self.warnings.on_denial(request, peer, snapshot.client());
        match self.handler(request) {
            Some(_) => Step::Later(Pending::Decided(ticket)),
            None => Step::Answer(self.refuse(&ticket, None, |problem| problem.answer(request))),
        }
    }

    /// The rest, for a request that has to wait.
    pub(super) fn later(self: &Arc<Self>, request: Parts, pending: Pending) -> Later {
        let gate = Arc::clone(self);
        match pending {
            Pending::Decided(ticket) => Box::pin(gate.settle(request, ticket)),
            #[cfg(feature = "redis")]
            Pending::Asking(question, slot) => Box::pin(async move {
                let verdict = question.ask(&request, &gate.warnings).await;
                gate.settle(request, Ticket { verdict, slot }).await
            }),
        }
    }

    /// Acts on any verdict: holds an allowed request for its delay, and answers a denied one.
    async fn settle(self: Arc<Self>, request: Parts, ticket: Ticket) -> Result<(Parts, Pass), Response<Bytes>> {
        let verdict = ticket.verdict;
        if verdict.is_allowed() {
            if !verdict.delay().is_zero() {
                tokio::time::sleep(verdict.delay()).await;
            }
            return Ok((
                request,
                Pass {
                    report: self.headers.allowed(&verdict),
                    slot: ticket.slot.map(|slot| Box::new(slot.admitted())),
                },
            ));
        }
        Err(match self.handler(&request) {
            Some(handler) => {
                let handled = handler(Limited { request, verdict }).await;
                self.refuse(&ticket, handled, |problem| problem.into_response())
            }
            None => self.refuse(&ticket, None, |problem| problem.answer(&request)),
        })
    }

    /// A gRPC client would take a handler's answer for a broken server.
    fn handler(&self, request: &Parts) -> Option<&Handler> {
        self.degrade.as_deref().filter(|_| grpc_content_type(request).is_none())
    }

    /// Counts a denial and gives it the best answer there is: the handler's, a stale one, or the
    /// problem as `render` puts it.
    fn refuse(
        &self,
        Ticket { verdict, slot }: &Ticket,
        mut handled: Option<Response<Bytes>>,
        render: impl FnOnce(Problem<'_>) -> Response<Bytes>,
    ) -> Response<Bytes> {
        // A handler that only words the refusal its own way has not served the client.
        let served = handled.as_ref().map(|response| response.status().as_u16() < 400);
        if let (Some(response), Some(true)) = (&mut handled, served) {
            degrade::mark(response.headers_mut(), "handler");
        }
        let lesser = handled.or_else(|| slot.as_ref()?.stale());
        self.limits.policy().count_denial(verdict, served.unwrap_or(lesser.is_some()));

        let mut response = lesser.unwrap_or_else(|| render(Problem::denied(verdict).expect("the verdict is a denial")));
        self.headers.write(response.headers_mut(), verdict);
        response
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("limits", &self.limits)
            .field("headers", &self.headers)
            .field("stale", &self.stale)
            .finish_non_exhaustive()
    }
}
