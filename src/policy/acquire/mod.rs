//! Waiting until every rule admits a request, among all the processes that share its store.
//!
//! Nothing is reserved ahead, because a place comes back, and an estimate is corrected, at times that nobody
//! knows. A waiter peeks until the request fits, and then checks it. So one that gives up, or is killed,
//! leaves no debt. Two things keep the order:
//!
//! 1. In a process, the waiters for the same keys stand in a [line](Lines), and only the first looks at the store.
//! 2. A first waiter that has waited a while *claims* the key that holds it up, and other waiters leave
//!    that key alone. Those who have a claim ignore all others', so no two wait for each other.
//!
//! Claims and pauses are [marks](self::marks) in the store.

pub(crate) mod line;
mod local;
pub(crate) mod marks;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use self::line::Lines;
pub(super) use self::local::LocalMarks;
use self::marks::{Claims, Mark, Marks};
use super::{Decision, Error, ErrorKind, Policy, Request, RuleAnswer};
use crate::clock::nanos;
use crate::stable_hash::random_words;
use crate::{Algorithm, Denied, Reason};

/// A waiter looks for a place, or for the end of another's claim, after half of this to all of it. It waits this
/// long before it makes a claim itself, so that those who have waited longer go first.
const POLL: Duration = Duration::from_millis(20);
/// No waiter sleeps longer, so that it sees a refund, a reset or the step of a manual clock.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
/// The retry time of a request that has run out of time behind others.
const RETRY_HINT: Duration = Duration::from_secs(1);

/// By the process, since a forked child has none of its parent's waiters; the policy's address; and the keys.
static LINES: Lines<(u32, usize, Vec<Mark>), ()> = Lines::new();

/// Why [`Policy::acquire`] has charged nothing.
#[derive(Debug)]
pub enum AcquireError {
    /// The request cannot be admitted in time.
    Denied(Denied),
    /// The request does not fit the policy, or the store cannot be used.
    Failed(Error),
}

/// A policy's verbs, wherever it is counted.
pub(crate) trait Verbs: Sync {
    fn local(&self) -> &Policy;
    fn peek(&self, request: &Request<'_>) -> impl Future<Output = Result<Decision, Error>> + Send;
    fn try_check(&self, request: &Request<'_>) -> impl Future<Output = Result<Decision, Error>> + Send;
}

impl Policy {
    /// Waits until every rule that applies admits `request`, and charges them together. That includes a place
    /// under a `concurrent` rule. [Settle](Self::settle) the decision's permit when the call has ended.
    ///
    /// A process's waiters for the same keys go in order. Processes take turns at random, and small requests
    /// cannot keep a large one waiting. A plain [`check`](Self::check) does not queue. Dropping the future
    /// leaves nothing charged.
    ///
    /// # Errors
    ///
    /// [`AcquireError::Denied`] as soon as the wait is known to exceed `max_wait`. Otherwise as for
    /// [`try_check`](Self::try_check).
    pub async fn acquire(&self, request: &Request<'_>, max_wait: Duration) -> Result<Decision, AcquireError> {
        acquire(self, self.marks()?, request, max_wait).await
    }

    /// Holds every [`acquire`](Self::acquire) of the request's keys for `duration`, as a remote's `Retry-After` asks.
    ///
    /// It reaches all processes on the store, and those that wait already. Of pauses that overlap, the one
    /// that ends last counts. It charges nothing, and a plain [`check`](Self::check) does not see it.
    ///
    /// # Errors
    ///
    /// As for [`try_check`](Self::try_check), or if no rule applies to the request, or one that it names does not.
    pub async fn pause(&self, request: &Request<'_>, duration: Duration) -> Result<(), Error> {
        pause(self, self.marks()?, request, duration).await
    }
}

pub(crate) async fn pause(
    policy: &impl Verbs,
    marks: &impl Marks,
    request: &Request<'_>,
    duration: Duration,
) -> Result<(), Error> {
    let keys = policy.local().keys_of(request)?;
    let applies = |name: &&&str| keys.iter().any(|key| key.rule == **name);
    if let Some(name) = request.rules.into_iter().flatten().find(|name| !applies(name)) {
        return Err(ErrorKind::MissingKey.error(format!("the rule {name:?} does not apply to the request to pause")));
    } else if keys.is_empty() {
        return Err(
            ErrorKind::MissingKey.error("no rule applies to the request to pause; give the fields of its calls")
        );
    }
    // In an outage each key is still paused in this process.
    let mut result = Ok(());
    for key in &keys {
        result = result.and(marks::extend(marks, &key.pause, duration).await);
    }
    result
}

pub(crate) async fn acquire(
    policy: &impl Verbs,
    marks: &impl Marks,
    request: &Request<'_>,
    max_wait: Duration,
) -> Result<Decision, AcquireError> {
    let keys = policy.local().keys_of(request)?;
    let mut waiter = Waiter {
        policy,
        marks,
        // A queue's delay is waited out here, where a pause is seen.
        request: Request { max_delay: 0, is_waiter: true, ..*request },
        keys: &keys,
        deadline: marks.now().saturating_add(max_wait),
        claims: Claims::new(marks),
    };
    let claims = keys.iter().map(|key| key.claim.clone()).collect();
    let id = (std::process::id(), Arc::as_ptr(&policy.local().shared).addr(), claims);
    if let Look::Admitted(decision) = waiter.look(!LINES.has(&id)).await? {
        return Ok(*decision);
    }

    let line = LINES.join(id);
    let mut front = std::pin::pin!(line.front.lock());
    let _first = loop {
        match timeout(waiter.left().min(LONGEST_SLEEP), front.as_mut()).await {
            Ok(first) => break first,
            Err(_) if waiter.left().is_zero() => return Err(too_long(RETRY_HINT)),
            Err(_) => {}
        }
    };
    let result = waiter.wait_as_first().await;
    // Before the next in line looks, and finds its own process's claim.
    waiter.claims.release_all();
    result
}

/// A request's key under one rule.
pub(super) struct WaitKey {
    rule: String,
    pause: Mark,
    claim: Mark,
}

impl WaitKey {
    /// `key` is in its stored form, as is `client`: the plan's bucket, and who shares it under a fair rule. A pause
    /// holds all of those, but each waits by itself.
    pub(super) fn new(rule: &str, key: &[u8], client: &[u8]) -> Self {
        let mark = |kind: &[u8], rest| [kind, rule.as_bytes(), b"\0", key, rest].concat();
        Self { rule: rule.into(), pause: mark(b"p", &[]), claim: mark(b"c", client) }
    }
}

struct Waiter<'a, V, M: Marks> {
    policy: &'a V,
    marks: &'a M,
    request: Request<'a>,
    keys: &'a [WaitKey],
    /// On the store's clock.
    deadline: Duration,
    claims: Claims<'a, M>,
}

enum Look<'a> {
    Admitted(Box<Decision>),
    Paused(Duration),
    /// Others go first.
    Behind,
    /// The key does not have enough. The time until it has is unknown for a place.
    Short(Option<&'a WaitKey>, Option<Duration>),
}

impl<'a, V: Verbs, M: Marks> Waiter<'a, V, M> {
    fn left(&self) -> Duration {
        self.deadline.saturating_sub(self.marks.now())
    }

    async fn wait_as_first(&mut self) -> Result<Decision, AcquireError> {
        let became_first = Instant::now();
        loop {
            let poll = POLL / 2 + POLL / 2 * (random_words::<1>()[0] % 1024) as u32 / 1024;
            let rest = match self.look(true).await? {
                Look::Admitted(decision) => return Ok(*decision),
                Look::Paused(left) => left,
                Look::Behind => poll,
                Look::Short(key, retry) => {
                    let has_claim = match key.filter(|_| became_first.elapsed() >= POLL) {
                        Some(key) => self.claims.hold(&key.claim).await,
                        None => false,
                    };
                    // With its claim made, a waiter has nobody to race.
                    retry.map_or(poll, |retry| retry.min(if has_claim { poll.max(retry / 4) } else { poll }))
                }
            };
            self.claims.release_stale();
            sleep(rest.min(LONGEST_SLEEP).min(self.left())).await;
        }
    }

    /// Charges the request if it `may_go` and fits. It fails if waiting longer is of no use.
    async fn look(&self, may_go: bool) -> Result<Look<'a>, AcquireError> {
        let mut decision = self.policy.peek(&self.request).await?;
        // The marks are read last, so that no request goes long after a pause has begun.
        let paused_then_claimed = self.keys.iter().map(|key| &key.pause).chain(self.keys.iter().map(|key| &key.claim));
        let times = self.marks.times_left(paused_then_claimed.collect()).await;
        let (pauses, claims) = times.split_at(self.keys.len());
        let paused = pauses.iter().copied().max().unwrap_or_default();
        let is_behind = !may_go || (self.claims.is_empty() && claims.iter().any(|left| !left.is_zero()));

        if paused.is_zero() && !is_behind && decision.verdict().is_allowed() {
            decision = self.policy.try_check(&self.request).await?;
            if decision.verdict().is_allowed() {
                return Ok(Look::Admitted(Box::new(decision)));
            }
        }

        let (verdict, left) = (decision.verdict(), self.left());
        let retry = decision.rules().iter().filter_map(time_to_fit).max();
        match verdict.denied() {
            Some(denied) if denied.retry_after().is_none() => Err(AcquireError::Denied(denied)),
            _ if paused > left => Err(too_long(paused.max(retry.unwrap_or_default()))),
            Some(denied) if retry > Some(left) || left.is_zero() => Err(AcquireError::Denied(denied)),
            _ if left.is_zero() => Err(too_long(RETRY_HINT)),
            _ if !paused.is_zero() => Ok(Look::Paused(paused)),
            _ if is_behind => Ok(Look::Behind),
            _ => Ok(Look::Short(self.keys.iter().find(|key| verdict.rule() == Some(&key.rule)), retry)),
        }
    }
}

/// The time until a rule admits what it has denied. A place, or a store, can come back at any moment.
fn time_to_fit(rule: &RuleAnswer) -> Option<Duration> {
    let denied = rule.answer()?.err().filter(|denied| denied.reason() != Reason::Unavailable)?;
    denied.retry_after().filter(|_| !rule.is_shadow() && rule.quota().algorithm() != Algorithm::Concurrent)
}

fn too_long(retry: Duration) -> AcquireError {
    AcquireError::Denied(Denied::because(Reason::TooFast, 0, nanos(retry)))
}

impl From<Error> for AcquireError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl fmt::Display for AcquireError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(denied) => denied.fmt(f),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for AcquireError {}
