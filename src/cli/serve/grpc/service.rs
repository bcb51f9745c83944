//! `ShouldRateLimit`: from a call to the policy's decision.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use weirgate::policy::Settlement;
use weirgate::redis::with_patience;

use super::answer;
use super::call::{Action, Entries, Fault, Hits};
use super::peer::Memory;
use super::proto::{RateLimitRequest, RateLimitResponse};
use super::wire::{self, Response};
use crate::serve::server::{Cause, Question, Server, ServerRefusal, require_trust};

/// Descriptors and entries together. Envoy's config decides their number, and an answer grows with it.
const ITEM_LIMIT: usize = 2048;
/// What one of those takes once it is decoded, with its part of the answer.
const ITEM_MEMORY: usize = 320;
/// For a caller that states no timeout. The store's own deadline always comes first.
const LONGEST_PATIENCE: Duration = Duration::from_secs(3600);

/// `timeout` is how long Envoy waits before it admits the request.
pub async fn answer(
    server: &Server,
    body: Incoming,
    mut memory: Memory,
    timeout: Option<Duration>,
) -> Result<Response, ServerRefusal> {
    let peer = memory.peer().ip;
    require_trust(server.snapshot().client(), peer)?;
    // The rest of the time is for the answer's way back.
    let call = Call { server, peer, patience: timeout.map_or(LONGEST_PATIENCE, |timeout| timeout / 2) };

    let unanswered = Unanswered(&call);
    let (decided, descriptors) = match read(body, &mut memory).await {
        Ok(request) => (call.decide(&request).await, request.descriptors.len()),
        Err(fault) => (Err(fault), 0),
    };
    std::mem::forget(unanswered);

    let response = match decided {
        Ok(response) => response,
        Err(Fault::SetUp(refusal)) => return Err(refusal),
        Err(Fault::Client(refusal)) => {
            call.report(&refusal);
            answer::refused(refusal.cause.label(), descriptors)
        }
    };
    Ok(wire::reply(tokio_stream::once(wire::encode(&response, Arc::new(memory)))))
}

async fn read(body: Incoming, memory: &mut Memory) -> Result<RateLimitRequest, Fault> {
    let read = wire::read::<RateLimitRequest>(body, "RateLimitRequest", memory).await;
    let request = read.map_err(|refusal| match refusal.cause {
        Cause::TooLarge | Cause::Overloaded => Fault::Client(refusal),
        _ => Fault::SetUp(refusal),
    })?;
    memory.peer().keep();
    let items: usize = request.descriptors.iter().map(|descriptor| 1 + descriptor.entries.len()).sum();
    if items > ITEM_LIMIT {
        let detail = format!("the call has over {ITEM_LIMIT} descriptors and entries");
        return Err(Fault::Client(ServerRefusal::new(Cause::TooLarge, detail)));
    }
    memory.grow(items * ITEM_MEMORY).map_err(Fault::Client)?;
    Ok(request)
}

struct Call<'a> {
    server: &'a Server,
    peer: IpAddr,
    /// How long a verdict may wait for Redis.
    patience: Duration,
}

/// Counts a call that is cancelled. Envoy cancels one that takes too long, and admits its request.
struct Unanswered<'a>(&'a Call<'a>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.0.report(&ServerRefusal::new(Cause::Abandoned, "the peer cancelled a call before its answer"));
    }
}

impl Call<'_> {
    async fn decide(&self, request: &RateLimitRequest) -> Result<RateLimitResponse, Fault> {
        let (server, descriptors, snapshot) = (self.server, request.descriptors.len(), self.server.snapshot());
        let (hits, entries) = (Hits::of(request, &snapshot)?, Entries::of(request, &snapshot)?);
        let question = entries.question(&snapshot)?;
        if let Some(unit) = hits.unknown_unit {
            // An error would have Envoy admit the request under no rule at all.
            let detail = format!("no rule has the unit {}, so its hits were left out", unit.escape_ascii());
            self.report(&ServerRefusal::new(Cause::Invalid, detail));
        }
        let costed = |cost| Question { request: question.request.cost(cost).costs(&hits.units), ..question };

        match hits.action {
            Action::Charge => {
                let question = costed(hits.plain.unwrap_or(1));
                let check = server.check_for_proxy(&snapshot, self.peer, &question);
                let verdict = with_patience(self.patience, check).await.map_err(Fault::SetUp)?;
                Ok(answer::decided(&verdict, descriptors))
            }
            // The rarer calls are boxed, so that the future of a check stays small.
            Action::Look => {
                let standing = Box::pin(with_patience(self.patience, server.peek(&question))).await;
                Ok(answer::decided(&standing.map_err(Fault::SetUp)?.verdict(), descriptors))
            }
            Action::Report => {
                Box::pin(self.correct(&question, &hits.units)).await;
                Ok(answer::reported(descriptors))
            }
            Action::Refund => {
                let refund = async {
                    let question = costed(hits.plain.unwrap_or(0));
                    _ = server.refund(&question).await.inspect_err(|refusal| self.report(refusal));
                    self.correct(&question, &Vec::from_iter(hits.units.iter().map(|&(unit, _)| (unit, 0)))).await;
                };
                Box::pin(refund).await;
                let standing = Box::pin(server.peek(&question)).await.map_err(Fault::SetUp)?;
                Ok(answer::refunded(&standing.verdict(), descriptors))
            }
        }
    }

    /// Replaces the question's costs with `used`. A failure is nothing for Envoy to act on.
    async fn correct(&self, question: &Question<'_>, used: &[(&str, u64)]) {
        if !used.is_empty()
            && let Err(refusal) = self.server.settle(question, &Settlement::new().used(used).usage_only()).await
        {
            self.report(&refusal);
        }
    }

    fn report(&self, refusal: &ServerRefusal) {
        self.server.telemetry.report(self.peer, refusal);
    }
}
