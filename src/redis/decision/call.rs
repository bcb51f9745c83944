//! One round trip to Redis on behalf of a request.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::task::JoinHandle;

use super::place::HeldPlace;
use crate::redis::cache::leases::Renewal;
use crate::redis::script::wire::{self, Record, Records, Step};
use crate::redis::store::StoreInner;
use crate::redis::transport::call::Failure;
use crate::redis::transport::deadline::within;
use crate::redis::transport::router::Pending;
use crate::redis::transport::topology::hashed_part;

tokio::task_local! {
    static PATIENCE: Duration;
}

/// Runs `checks` for a caller who cannot wait out the store's [deadline](crate::redis::StoreBuilder::deadline).
///
/// A check in it that has waited `patience` for Redis gets the outage answer. Redis may still charge it, and
/// does not count as down for that.
pub fn with_patience<F: Future>(patience: Duration, checks: F) -> impl Future<Output = F::Output> {
    PATIENCE.scope(patience, checks)
}

pub(super) struct StepCall {
    pub step: Step,
    /// The index of the part that waits for the step's record.
    pub part: Option<usize>,
    pub shadow: bool,
    /// Whether the step is on the record of that part's permits.
    pub of_ticket: bool,
    /// Whether it begins a group even where all keys could share one.
    pub starts_group: bool,
    /// The lease that the step fetches.
    pub renewal: Option<Renewal>,
    /// The place in flight that the step takes.
    pub place: Option<HeldPlace>,
}

impl From<Step> for StepCall {
    fn from(step: Step) -> Self {
        Self { step, part: None, shadow: false, of_ticket: false, starts_group: false, renewal: None, place: None }
    }
}

impl StepCall {
    pub fn shares_slot(&self, other: &Self) -> bool {
        hashed_part(self.step.key()) == hashed_part(other.step.key())
    }
}

/// What is needed to read the reply to one all-or-nothing group of steps.
#[derive(Default)]
struct Group {
    /// For each step, its call's `part`, `shadow` and `of_ticket`.
    owners: SmallVec<[(Option<usize>, bool, bool); 2]>,
    /// Each with the index of its step.
    renewals: Vec<(usize, Renewal)>,
    places: Vec<(usize, HeldPlace)>,
}

/// What Redis said about one part.
pub(super) struct PartReply {
    pub part: usize,
    pub record: Record,
    pub of_ticket: bool,
    /// Whether its group was charged.
    pub charged: bool,
    pub place: Option<HeldPlace>,
}

type Replies = SmallVec<[PartReply; 2]>;

enum Flight {
    Awaited(Group, Pending),
    /// It moves leased tokens or takes a place, so it must end even if the caller's future is dropped.
    Spawned(JoinHandle<Result<Replies, Failure>>),
}

impl Group {
    /// Keeps the leases that were granted. They stay if the request is refused after all.
    fn settle(mut self, records: Records) -> Replies {
        let steps = self.owners.iter().zip(&records);
        let charged = !steps
            .clone()
            .any(|((_, shadow, _), record)| matches!(record, Record::Refused(_) | Record::TooLate(_)) && !shadow);
        for (step, renewal) in self.renewals {
            if let (true, Record::Fits { units, before }) = (charged, records[step]) {
                renewal.keep(units, before);
            }
        }
        let reply = |(step, (&(part, _, of_ticket), &record))| {
            let place = self.places.extract_if(.., |(of, _)| *of == step).next().map(|(_, place)| place);
            let place = place.filter(|_| charged).and_then(|place| place.taken(record));
            Some(PartReply { part: part?, record, of_ticket, charged, place })
        };
        steps.enumerate().filter_map(reply).collect()
    }
}

impl StoreInner {
    /// Sends calls as one group, or on a sharded Redis as a group for each slot, all at once. Hands
    /// each reply that comes in time to `receive`. Returns why, if a group got no reply.
    pub(super) async fn run(
        self: &Arc<Self>,
        calls: impl IntoIterator<Item = StepCall>,
        receive: impl FnMut(PartReply),
    ) -> Option<Failure> {
        let replies = pin!(self.run_to_the_end(calls, receive));
        match PATIENCE.try_get() {
            // Boxed, so that other callers do not carry a timer around.
            Ok(limit) => Box::pin(within(limit, replies)).await.unwrap_or(Some(Failure::Unavailable)),
            Err(_) => replies.await,
        }
    }

    async fn run_to_the_end(
        self: &Arc<Self>,
        calls: impl IntoIterator<Item = StepCall>,
        mut receive: impl FnMut(PartReply),
    ) -> Option<Failure> {
        let router = &self.router;
        router.ready().await;
        let mut flights = SmallVec::<[Flight; 1]>::new();
        let (mut group, mut steps) = (Group::default(), SmallVec::<[Step; 1]>::new());
        let mut calls = calls.into_iter().peekable();
        while let Some(call) = calls.next() {
            let joins = |next: &StepCall| !next.starts_group && (!router.is_sharded() || next.shares_slot(&call));
            let goes_on = calls.peek().is_some_and(joins);
            let StepCall { step, part, shadow, of_ticket, renewal, place, .. } = call;
            group.renewals.extend(renewal.map(|renewal| (steps.len(), renewal)));
            group.places.extend(place.map(|place| (steps.len(), place)));
            group.owners.push((part, shadow, of_ticket));
            steps.push(step);
            if goes_on {
                continue;
            }
            let (group, pending) = (std::mem::take(&mut group), router.send(wire::group(steps.drain(..))));
            flights.push(
                if !group.places.is_empty() || group.renewals.iter().any(|(_, renewal)| renewal.moves_tokens()) {
                    let (store, outstanding) = (self.clone(), self.leases.subscribe());
                    Flight::Spawned(router.runtime.spawn(async move {
                        let outcome =
                            store.router.receive(pending).await.map(|reply| group.settle(wire::records(&reply)));
                        drop(outstanding);
                        outcome
                    }))
                } else {
                    Flight::Awaited(group, pending)
                },
            );
        }
        let mut failure = None;
        for flight in flights {
            let outcome = match flight {
                Flight::Awaited(group, pending) => {
                    router.receive(pending).await.map(|reply| group.settle(wire::records(&reply)))
                }
                Flight::Spawned(task) => task.await.unwrap_or(Err(Failure::Unavailable)),
            };
            match outcome {
                Ok(records) => records.into_iter().for_each(&mut receive),
                Err(cause) => failure = Some(cause),
            }
        }
        failure
    }
}
