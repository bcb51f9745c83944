//! Settling a request that the layer has admitted: once, when its response ends.

mod charge;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http::request::Parts;
use http::{Extensions, HeaderMap, StatusCode};

pub(super) use self::charge::Settling;
use self::charge::{Amounts, Charge, Ending};
use super::limits::Limits;
use super::response::grpc;
use super::warnings::Warnings;
use crate::policy::runtime::judge::Ruling;

/// Where a handler reports what its request has really used, for rules that have a `unit`.
///
/// In axum, take it as an argument of the handler. Elsewhere, use [`Usage::of`]. Move it, or a
/// clone, into a body that is still streaming: the request is settled when the body ends. What is
/// reported after that is settled when the last clone is dropped.
///
/// A unit that is never reported is charged the estimate from
/// [`Identity::unit_cost`](super::Identity::unit_cost).
///
/// ```
/// use weirgate::http::Usage;
///
/// async fn complete(usage: Usage, prompt: String) -> String {
///     let reply = prompt.to_uppercase();
///     usage.add("tokens", reply.len() as u64);
///     reply
/// }
/// ```
#[derive(Clone, Default)]
pub struct Usage(Option<Arc<Account>>);

impl Usage {
    /// The one in a request's extensions. If no rule needs to settle the request, it does nothing.
    pub fn of(extensions: &Extensions) -> Self {
        extensions.get::<Self>().cloned().unwrap_or_default()
    }

    /// Adds to the total of `unit`, which starts at zero and replaces the estimate.
    pub fn add(&self, unit: &str, amount: u64) {
        self.update(unit, |total| total.saturating_add(amount));
    }

    /// States the total of `unit`.
    pub fn set(&self, unit: &str, total: u64) {
        self.update(unit, |_| total);
    }

    /// Has `count_status` and `reset_status` go by `status`, and not by that of the response. Use
    /// it where a failed login is answered with 200 or a redirect.
    pub fn set_status(&self, status: StatusCode) {
        self.accounts().for_each(|account| account.lock().stated_status = Some(status));
    }

    fn update(&self, unit: &str, update: impl Fn(u64) -> u64) {
        let mut is_known = false;
        for account in self.accounts().filter(|account| account.charge.limits.policy().snapshot().has_unit(unit)) {
            is_known = true;
            let used = &mut account.lock().used;
            match used.iter_mut().find(|(name, _)| name == unit) {
                Some((_, total)) => *total = update(*total),
                None => used.push((unit.into(), update(0))),
            }
        }
        if let (false, Some(account)) = (is_known, &self.0) {
            let message = format_args!("a handler reported a use of {unit:?}, but no rule has that `unit`");
            account.charge.warnings.bad_usage.log(message);
        }
    }

    /// One for each layer that has to settle the request.
    fn accounts(&self) -> impl Iterator<Item = &Account> {
        std::iter::successors(self.0.as_deref(), |account| account.outer.0.as_deref())
    }
}

impl fmt::Debug for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Usage").finish_non_exhaustive()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Usage {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        Ok(Self::of(&request.extensions))
    }
}

/// Settles its request when it is dropped, which covers errors, panics and hang-ups.
pub(super) struct SettleGuard {
    account: Arc<Account>,
}

impl SettleGuard {
    #[inline(never)]
    pub(super) fn new(limits: &Limits, warnings: &Arc<Warnings>, request: &Parts, ruling: &Ruling<'_>) -> Self {
        let charge = Charge::new(limits, warnings, ruling.permit().unwrap_or_default());
        let account =
            Account { charge: Arc::new(charge), outer: Usage::of(&request.extensions), report: Mutex::default() };
        Self { account: Arc::new(account) }
    }

    pub(super) fn usage(&self) -> Usage {
        Usage(Some(Arc::clone(&self.account)))
    }

    /// Notes the status. A gRPC call that fails has status 200 too, so only `grpc-status` tells.
    pub(super) fn see_head(&self, status: StatusCode, headers: &HeaderMap) {
        let is_grpc = grpc::content_type(headers).is_some();
        self.account.lock().status = if is_grpc { grpc::http_status(headers) } else { Some(status) };
    }

    pub(super) fn see_trailers(&self, trailers: &HeaderMap) {
        let status = &mut self.account.lock().status;
        *status = status.or_else(|| grpc::http_status(trailers));
    }

    /// Only the first call does anything.
    pub(super) fn settle(&self) -> Option<Settling> {
        let (status, used) = {
            let mut report = self.account.lock();
            if report.settled.is_some() {
                return None;
            }
            let ending = (report.stated_status.or(report.status), report.used.clone());
            report.settled.insert(ending).clone()
        };
        self.account.charge.settle(Ending { status, used, corrects: None })
    }
}

impl Drop for SettleGuard {
    fn drop(&mut self) {
        self.settle();
    }
}

/// What the guard and the handler's [`Usage`] share.
struct Account {
    charge: Arc<Charge>,
    /// That of a layer further out, which gets the same reports.
    outer: Usage,
    report: Mutex<Report>,
}

#[derive(Default)]
struct Report {
    status: Option<StatusCode>,
    stated_status: Option<StatusCode>,
    used: Amounts,
    /// The status and the amounts that the request was settled with.
    settled: Option<(Option<StatusCode>, Amounts)>,
}

impl Account {
    fn lock(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Settles what was reported late, so that a client gains nothing by hanging up before the report.
impl Drop for Account {
    fn drop(&mut self) {
        let Report { used, settled, .. } = std::mem::take(&mut *self.lock());
        if let Some((status, settled)) = settled.filter(|(_, settled)| *settled != used) {
            self.charge.settle(Ending { status, used, corrects: Some(settled) });
        }
    }
}
