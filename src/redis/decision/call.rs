//! One round trip to Redis on behalf of a request.

use std::pin::pin;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::task::JoinHandle;

use super::unclaimed::Unclaimed;
use crate::redis::cache::leases::Renewal;
use crate::redis::script::runner::Runner;
use crate::redis::script::wire::{self, Finding, Step};
use crate::redis::transport::call::Failure;
use crate::redis::transport::deadline::within;
use crate::redis::transport::router::{Pending, Router};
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

/// A step, and who waits for what it finds.
pub(super) struct Sending {
    pub step: Step,
    pub owner: Owner,
    /// Whether it begins a group even where all keys could share one.
    pub starts_group: bool,
}

#[derive(Default)]
pub(super) struct Owner {
    /// The index of the part that waits.
    pub part: Option<usize>,
    pub shadow: bool,
    /// Whether the step is on the record of that part's permits.
    pub of_ticket: bool,
    /// The lease that the step fetches.
    pub renewal: Option<Box<Renewal>>,
    /// The place in flight or the ticket that the step takes.
    pub unclaimed: Option<Box<Unclaimed>>,
}

/// What Redis said about one part.
pub(super) struct PartReply {
    pub part: usize,
    pub finding: Finding,
    pub of_ticket: bool,
    /// Whether its group was charged.
    pub charged: bool,
    pub unclaimed: Option<Box<Unclaimed>>,
}

/// The owners of steps that are charged all or nothing.
type Group = SmallVec<[Owner; 2]>;
type Replies = Result<SmallVec<[PartReply; 2]>, Failure>;

enum Flight {
    Awaited(Group, Pending),
    /// It moves leased tokens or takes a place or a ticket, so it must end even if the caller's future is dropped.
    Spawned(JoinHandle<Replies>),
}

impl Step {
    /// The step, for the part at this index or for nobody.
    pub(super) fn awaited_by(self, part: impl Into<Option<usize>>) -> Sending {
        self.owned_by(Owner { part: part.into(), ..Owner::default() })
    }

    pub(super) fn owned_by(self, owner: Owner) -> Sending {
        Sending { step: self, owner, starts_group: false }
    }
}

impl Sending {
    pub fn shares_slot(&self, other: &Self) -> bool {
        hashed_part(self.step.key()) == hashed_part(other.step.key())
    }
}

/// Waits for a group's reply, and keeps the leases that were granted. They stay if the request is refused after all.
async fn land(router: &Router, group: Group, pending: Pending) -> Replies {
    let findings = wire::findings(&router.receive(pending).await?);
    let refuses = |(owner, finding): (&Owner, _)| {
        matches!(finding, &(Finding::Refused(_) | Finding::TooLate(_))) && !owner.shadow
    };
    let charged = !group.iter().zip(&findings).any(refuses);
    let reply = |(Owner { part, of_ticket, renewal, unclaimed, .. }, finding)| {
        let granted =
            if let (true, Finding::Fits { units, before }) = (charged, finding) { Some((units, before)) } else { None };
        if let (Some(renewal), Some((units, before))) = (renewal, granted) {
            renewal.keep(units, before);
        }
        let unclaimed = unclaimed.zip(granted).map(|(it, (units, before))| it.granted(units, before));
        Some(PartReply { part: part?, finding, of_ticket, charged, unclaimed })
    };
    Ok(group.into_iter().zip(findings).filter_map(reply).collect())
}

/// Sends steps as one group, or on a sharded Redis as a group for each slot, all at once. Hands
/// each reply that comes in time to `receive`. Fails if any group got no reply.
pub(super) async fn run(
    runner: &Runner,
    steps: impl IntoIterator<Item = Sending>,
    receive: impl FnMut(PartReply),
) -> Result<(), Failure> {
    let replies = pin!(run_to_the_end(runner, steps, receive));
    match PATIENCE.try_get() {
        // Boxed, so that other callers do not carry a timer around.
        Ok(limit) => Box::pin(within(limit, replies)).await.unwrap_or(Err(Failure::Unavailable)),
        Err(_) => replies.await,
    }
}

async fn run_to_the_end(
    runner: &Runner,
    sendings: impl IntoIterator<Item = Sending>,
    mut receive: impl FnMut(PartReply),
) -> Result<(), Failure> {
    let (router, mut sendings) = (&runner.router, sendings.into_iter().peekable());
    if sendings.peek().is_some() {
        router.ready().await;
    }
    let (mut flights, mut group, mut steps) =
        (SmallVec::<[Flight; 1]>::new(), Group::new(), SmallVec::<[Step; 1]>::new());
    while let Some(sending) = sendings.next() {
        let joins = |next: &Sending| !next.starts_group && (!router.is_sharded() || next.shares_slot(&sending));
        let goes_on = sendings.peek().is_some_and(joins);
        group.push(sending.owner);
        steps.push(sending.step);
        if goes_on {
            continue;
        }
        let (group, pending) = (std::mem::take(&mut group), router.send(wire::group(steps.drain(..))));
        let must_end =
            |owner: &Owner| owner.unclaimed.is_some() || owner.renewal.as_ref().is_some_and(|it| it.moves_tokens());
        flights.push(match group.iter().any(must_end).then(|| router.clone()) {
            Some(router) => Flight::Spawned(runner.run_errand(async move { land(&router, group, pending).await })),
            None => Flight::Awaited(group, pending),
        });
    }
    let mut result = Ok(());
    for flight in flights {
        let replies = match flight {
            Flight::Awaited(group, pending) => land(router, group, pending).await,
            Flight::Spawned(task) => task.await.unwrap_or(Err(Failure::Unavailable)),
        };
        result = replies.map(|replies| replies.into_iter().for_each(&mut receive)).and(result);
    }
    result
}
