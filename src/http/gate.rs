//! From the head of a request to its admission or its refusal, in no framework's terms.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Response, StatusCode};

use super::caller::{Caller, Identity};
use super::limits::Limits;
use super::response::headers::{LimitHeaders, PendingHeaders};
use super::response::problem::Problem;
use super::settle::{SettleGuard, Usage};
use super::warnings::Warnings;
use crate::policy::runtime::judge::Ruling;
use crate::policy::{Error, Policy, Snapshot, Verdict};

/// The layer's decisions, for a server that does not use tower: the same addresses, headers,
/// refusals and settling. It never waits and needs no runtime.
///
/// ```
/// use weirgate::http::{Gate, Identity};
///
/// let gate = Gate::new("rule = [{ name = 'r', by = ['ip'], limit = '1/min' }]".parse()?);
/// let (request, ()) = http::Request::get("/").body(())?.into_parts();
/// let peer = Some([203, 0, 113, 7].into());
///
/// let mut admission = gate.admit(&request, peer, &Identity::new()).expect("the first passes");
/// std::thread::sleep(admission.delay());
/// let mut response = http::Response::new("hello");
/// admission.respond(response.status(), response.headers_mut());
/// assert_eq!(response.headers()["x-ratelimit-remaining"], "0");
/// // Once the body has been sent:
/// drop(admission);
///
/// let refusal = gate.admit(&request, peer, &Identity::new()).unwrap_err();
/// assert_eq!(refusal.status(), 429);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Gate {
    pub(super) limits: Limits,
    pub(super) headers: LimitHeaders,
    warnings: Arc<Warnings>,
}

/// A request that a [`Gate`] has admitted. Keep it until the response has ended: dropping it
/// settles the request, and gives back its places under `concurrent` rules.
#[must_use = "dropping it settles the request"]
pub struct Admission {
    pub(super) headers: PendingHeaders,
    /// In nanoseconds.
    pub(super) delay: u64,
    pub(super) guard: Option<SettleGuard>,
}

/// Why a request does not reach the service. It is large, and so goes about in a box.
#[allow(clippy::large_enum_variant, reason = "it is boxed")]
pub(super) enum Rejection {
    /// It is not counted until its answer is known.
    Denied(Verdict),
    Undecided(Problem<'static>),
}

pub(super) type Decided = Result<Admission, Box<Rejection>>;

#[allow(clippy::result_large_err, reason = "a refusal is as common as an admission")]
impl Gate {
    /// Enforces `policy`, and sends all the limit headers.
    pub fn new(policy: Policy) -> Self {
        Self::with_limits(policy.into())
    }

    pub(super) fn with_limits(limits: Limits) -> Self {
        Self { limits, headers: LimitHeaders::ALL, warnings: Arc::new(Warnings::new()) }
    }

    /// Chooses the limit headers that responses carry.
    #[must_use]
    pub fn headers(mut self, headers: LimitHeaders) -> Self {
        self.headers = headers;
        self
    }

    /// Checks and charges a request that came from `peer`, the other end of its connection.
    ///
    /// # Errors
    ///
    /// The whole response to send in place of the application's.
    pub fn admit(
        &self,
        request: &Parts,
        peer: Option<IpAddr>,
        identity: &Identity<'_>,
    ) -> Result<Admission, Response<Bytes>> {
        let snapshot = self.limits.policy().snapshot();
        let caller = self.identify(&snapshot, request, peer, identity).map_err(|problem| problem.answer(request))?;
        self.check(&snapshot, request, &caller)
            .map_err(|rejection| self.refuse(&rejection, rejection.problem().answer(request), false))
    }

    #[inline]
    pub(super) fn identify<'a>(
        &self,
        snapshot: &Snapshot,
        request: &'a Parts,
        peer: Option<IpAddr>,
        identity: &'a Identity<'a>,
    ) -> Result<Caller<'a>, Problem<'static>> {
        Caller::of(request, peer, identity, snapshot, &self.warnings)
    }

    /// Charges the request in this process's tables.
    #[inline(always)]
    pub(super) fn check(&self, snapshot: &Snapshot, request: &Parts, caller: &Caller<'_>) -> Decided {
        let (lists, conclude) =
            (caller.extra_lists(), |ruling: &Ruling<'_>| self.conclude(ruling, snapshot, request, caller));
        snapshot
            .rules()
            .check(&caller.request(request, lists.as_ref()), conclude, |error| Err(self.bad_identity(&error)))
    }

    /// Charges the request in Redis.
    #[cfg(feature = "redis")]
    pub(super) async fn check_shared(
        &self,
        policy: &crate::redis::SharedPolicy,
        request: &Parts,
        caller: &Caller<'_>,
    ) -> Decided {
        let (snapshot, lists) = (policy.local().snapshot(), caller.extra_lists());
        let conclude = |ruling: &Ruling<'_>| self.conclude(ruling, &snapshot, request, caller);
        let decided = policy.rule_on(&snapshot, &caller.request(request, lists.as_ref()), conclude).await;
        decided.map_err(|error| self.bad_identity(&error))?
    }

    #[inline(always)]
    fn conclude(&self, ruling: &Ruling<'_>, snapshot: &Snapshot, request: &Parts, caller: &Caller<'_>) -> Decided {
        if !ruling.is_allowed {
            return Err(self.reject(ruling, snapshot, request, caller));
        }
        let guard = ruling.has_permit.then(|| SettleGuard::new(&self.limits, &self.warnings, request, ruling));
        Ok(Admission { headers: self.headers.of_ruling(ruling), delay: ruling.delay, guard })
    }

    #[inline(never)]
    fn reject(&self, ruling: &Ruling<'_>, snapshot: &Snapshot, request: &Parts, caller: &Caller<'_>) -> Box<Rejection> {
        self.warnings.on_denial(request, caller.peer, snapshot.client());
        Box::new(Rejection::Denied(ruling.verdict()))
    }

    /// Costs, limits and rules come from the application, so a mistake in them is not the client's.
    #[cold]
    fn bad_identity(&self, error: &Error) -> Box<Rejection> {
        let detail = format!("The request's `Identity` does not fit the rate-limit policy: {error}");
        self.warnings.bad_identity.log(&detail);
        Box::new(Rejection::Undecided(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, detail)))
    }

    /// Counts a denial, as `degraded` if `response` serves the client, and adds its limit headers.
    pub(super) fn refuse(
        &self,
        rejection: &Rejection,
        mut response: Response<Bytes>,
        degraded: bool,
    ) -> Response<Bytes> {
        if let Rejection::Denied(verdict) = rejection {
            self.limits.policy().count_denial(verdict, degraded);
            self.headers.write(response.headers_mut(), verdict);
        }
        response
    }
}

impl Admission {
    /// How long to hold the request before serving it: zero but under a leaky bucket.
    #[inline]
    pub fn delay(&self) -> Duration {
        Duration::from_nanos(self.delay)
    }

    /// Where the application reports what the request has used.
    pub fn usage(&self) -> Usage {
        self.guard.as_ref().map(SettleGuard::usage).unwrap_or_default()
    }

    /// Notes the response's status for settling, and adds the limit headers to its own. Without
    /// this call, a `count_status` rule stays charged.
    pub fn respond(&mut self, status: StatusCode, headers: &mut HeaderMap) {
        if let Some(guard) = &self.guard {
            guard.see_head(status, headers);
        }
        self.headers.write(headers);
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").field("delay", &self.delay()).finish_non_exhaustive()
    }
}

impl Rejection {
    pub(super) fn problem(&self) -> Problem<'_> {
        match self {
            Self::Denied(verdict) => Problem::denied(verdict).expect("the verdict is a denial"),
            Self::Undecided(problem) => problem.clone(),
        }
    }

    /// The denial, if a lesser answer may take its place. A blocked client gets none.
    pub(super) fn degradable(&self) -> Option<&Verdict> {
        match self {
            Self::Denied(verdict) if !verdict.is_blocked() => Some(verdict),
            _ => None,
        }
    }
}
