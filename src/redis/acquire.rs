//! Waiting and pausing among all the servers that share a Redis.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::script::runner::Runner;
use super::{OnOutage, SharedLimiter, SharedPolicy, Source};
use crate::policy::acquire::marks::{Mark, Marks, NAME, QUOTA};
use crate::policy::acquire::{self, Verbs};
use crate::policy::{AcquireError, Decision, Error, ErrorKind, Policy, Request};
use crate::{Quota, operation::Answer};

/// In an outage the marks hold for this server alone.
pub(super) struct SharedMarks {
    limiter: SharedLimiter,
    runner: Arc<Runner>,
}

impl SharedPolicy {
    /// [`Policy::acquire`], among all servers. With nobody waiting it takes three round trips.
    pub async fn acquire(&self, request: &Request<'_>, max_wait: Duration) -> Result<Decision, AcquireError> {
        acquire::acquire(self, self.marks()?, request, max_wait).await
    }

    /// [`Policy::pause`], for all servers. If Redis does not answer, that is an error, and only this server is surely paused.
    pub async fn pause(&self, request: &Request<'_>, duration: Duration) -> Result<(), Error> {
        acquire::pause(self, self.marks()?, request, duration).await
    }

    fn marks(&self) -> Result<&SharedMarks, Error> {
        if let Some(marks) = self.marks.get() {
            return Ok(marks);
        }
        // A mark is a time, of which no server has a share.
        let limiter = SharedLimiter::builder(&self.store().with_whole_share(), NAME, QUOTA)
            .adjustable()
            .on_outage(OnOutage::Local)
            .build();
        let limiter = limiter.map_err(|why| ErrorKind::Memory.error(why))?;
        Ok(self.marks.get_or_init(|| SharedMarks { limiter, runner: self.store().runner().clone() }))
    }
}

impl Verbs for SharedPolicy {
    fn local(&self) -> &Policy {
        SharedPolicy::local(self)
    }

    async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        SharedPolicy::peek(self, request).await
    }

    async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        SharedPolicy::try_check(self, request).await
    }
}

impl Marks for SharedMarks {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.runner.clock.read())
    }

    async fn times_left(&self, marks: Vec<&Mark>) -> Vec<Duration> {
        // At a claim's cost, so that a peek which finds a mark free drops this server's denial of it. A pause
        // that is seen here holds in an outage.
        let answers = join_all(marks.into_iter().map(|mark| self.limiter.look(mark, QUOTA.capacity(), true))).await;
        answers.iter().map(|answer| answer.result().err().map_or(Duration::ZERO, |it| it.reset_after())).collect()
    }

    async fn take(&self, mark: &Mark, quota: Quota, cost: u64) -> Result<(Answer, bool), crate::Error> {
        let limiter = self.limiter.with_quota(quota)?;
        let answer = if cost == 0 { limiter.peek(mark, 0).await } else { limiter.check_n(mark, cost).await };
        Ok((answer.result(), answer.source() != Source::Outage))
    }

    fn clear(&self, mark: &Mark) {
        let (limiter, mark) = (self.limiter.clone(), mark.clone());
        self.runner.router.runtime.spawn(async move { _ = limiter.reset(mark).await });
    }
}
