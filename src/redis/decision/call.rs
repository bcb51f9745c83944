//! One round trip to Redis on behalf of a request.

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::task::JoinHandle;

use crate::redis::cache::leases::Renewal;
use crate::redis::script::wire::{Record, Records, Step};
use crate::redis::store::StoreInner;
use crate::redis::transport::router::Pending;

pub(in crate::redis) struct StepCall {
    pub step: Step,
    /// The place of the part that waits for the step's record.
    pub part: Option<usize>,
    pub shadow: bool,
    /// The lease that the step fetches.
    pub renewal: Option<Renewal>,
}

impl From<Step> for StepCall {
    fn from(step: Step) -> Self {
        Self { step, part: None, shadow: false, renewal: None }
    }
}

/// What is needed to read the reply to one all-or-nothing group of steps.
#[derive(Default)]
struct Group {
    /// For each step, its errand's `part` and `shadow`.
    owners: SmallVec<[(Option<usize>, bool); 2]>,
    /// With the place of their steps.
    renewals: Vec<(usize, Renewal)>,
}

/// Each part's record, and whether its group was charged.
type Outcome = SmallVec<[(usize, Record, bool); 2]>;

enum Flight {
    Awaited(Group, Pending),
    /// It moves leased tokens, so it must end even if the caller's future is dropped.
    Spawned(JoinHandle<Option<Outcome>>),
}

impl Group {
    /// Keeps the leases that were granted. They stay if the request is refused after all.
    fn settle(self, records: Records) -> Outcome {
        let steps = self.owners.iter().zip(&records);
        let charged = !steps.clone().any(|((_, shadow), record)| matches!(record, Record::Refused(_)) && !shadow);
        for (place, renewal) in self.renewals {
            if let (true, Record::Fits { units, before }) = (charged, records[place]) {
                renewal.keep(units, before);
            }
        }
        steps.filter_map(|((part, _), record)| Some(((*part)?, *record, charged))).collect()
    }
}

impl StoreInner {
    /// Sends calls as one group, or on Cluster as a group for each key, all at once. Hands each
    /// record that comes in time to `receive`, with its part and whether its group was charged.
    pub async fn run(
        self: &Arc<Self>,
        calls: impl IntoIterator<Item = StepCall>,
        mut receive: impl FnMut(usize, Record, bool),
    ) {
        let router = &self.router;
        let deadline = router.prepare().await;
        let mut flights = SmallVec::<[Flight; 1]>::new();
        let (mut group, mut steps) = (Group::default(), Vec::with_capacity(1));
        let mut calls = calls.into_iter().peekable();
        while let Some(StepCall { step, part, shadow, renewal }) = calls.next() {
            let goes_on = calls.peek().is_some_and(|next| !router.is_cluster() || next.step.key() == step.key());
            group.renewals.extend(renewal.map(|renewal| (steps.len(), renewal)));
            group.owners.push((part, shadow));
            steps.push(step);
            if goes_on {
                continue;
            }
            let (group, pending) = (std::mem::take(&mut group), router.send(std::mem::take(&mut steps), deadline));
            flights.push(if group.renewals.iter().any(|(_, renewal)| renewal.moves_tokens()) {
                let (store, outstanding) = (self.clone(), self.leases.subscribe());
                Flight::Spawned(router.runtime.spawn(async move {
                    let outcome = store.router.receive(pending, deadline).await.map(|records| group.settle(records));
                    drop(outstanding);
                    outcome
                }))
            } else {
                Flight::Awaited(group, pending)
            });
        }
        for flight in flights {
            let outcome = match flight {
                Flight::Awaited(group, pending) => {
                    router.receive(pending, deadline).await.map(|records| group.settle(records))
                }
                Flight::Spawned(task) => task.await.ok().flatten(),
            };
            outcome.into_iter().flatten().for_each(|(part, record, charged)| receive(part, record, charged));
        }
    }
}
