//! Bounds on a key's usage once an edit has moved it to another table, as a change of `adjustable` does.
//!
//! The usage moves when the key next comes, and until then refills where it lies. So the manual fixes no one figure, but
//! says that it "is kept", that it "is summed" over plans and that "going back, each plan starts from that sum, if the
//! key came in between". The key's history is played twice: at the fastest limit that it has met, and at the slowest.
//! Where those are alike, the bounds meet.

use std::collections::BTreeMap;

use super::ledger::{Ledger, Mark, Meter};
use super::script::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// The key came.
    Look,
    Charge(u64),
    /// With the place in the history of the charge that it is for.
    Refund(u64, Option<usize>),
    Clear,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    pub time: u64,
    /// As in a bucket's id.
    pub plan: Option<Name>,
    pub limit: Limit,
    /// Whether the rule had plans.
    pub has_plans: bool,
    pub change: Change,
}

/// What has happened to one key, under all the plans of its rule.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub events: Vec<Event>,
    /// The events before this one no longer count.
    pub first: usize,
    pub limits: Vec<Limit>,
    pub has_moved: bool,
}

impl History {
    /// The least and the most that the key has used at its latest event, as `meter` reads them.
    pub fn bounds(&self, meter: Meter) -> [Ledger; 2] {
        let plan = self.events.last().expect("the key has come").plan;
        [false, true].map(|is_most| {
            let ledger = self.play(is_most).remove(&plan).expect("the key has come");
            let limit = Limit { capacity: meter.limit.capacity, ..ledger.meter.limit };
            let read =
                if meter.is_bucket() { Meter { adjustable: true, ..meter } } else { Meter { limit, ..ledger.meter } };
            ledger.under(read, |window| window)
        })
    }

    pub fn has_refilled(&self, now: u64) -> bool {
        self.play(true).values().all(|ledger| ledger.at(self.slowed(now, ledger.meter)).is_empty())
    }

    /// A move rounds a bucket's debt up by some nanoseconds, so the most refills a millionth more slowly.
    fn slowed(&self, time: u64, meter: Meter) -> u64 {
        time - if meter.is_bucket() { (time - self.events[self.first].time) / 1_000_000 } else { 0 }
    }

    fn play(&self, is_most: bool) -> BTreeMap<Option<Name>, Ledger> {
        let (events, limits) = (&self.events[self.first..], || self.limits.iter().copied());
        let (Some(fastest), Some(slowest)) =
            (limits().min_by_key(Limit::slowness), limits().max_by_key(Limit::slowness))
        else {
            return BTreeMap::new();
        };
        let (is_alike, is_log) = (fastest.slowness() == slowest.slowness(), slowest.kind == Kind::SlidingLog);
        let mut meter = Meter { limit: if is_most { slowest } else { fastest }, adjustable: true };
        // A plain fixed window carries an overdraft on, and takes over no more than its count.
        let count = limits().map(|limit| limit.count).min().expect("it has limits");
        let is_fixed = matches!(slowest.kind, Kind::FixedWindow | Kind::Month);
        if is_fixed && is_most {
            meter = Meter { limit: Limit { count, ..slowest }, adjustable: false };
        }
        // In a window of another length, the units of the one before fade at another pace.
        if is_most && !is_alike && slowest.kind == Kind::SlidingWindow {
            meter.limit.kind = Kind::Concurrent;
        }

        let (mut ledgers, mut marks) = (BTreeMap::<_, Ledger>::new(), BTreeMap::<usize, Mark>::new());
        let (longest, mut table, mut is_base_lost) = (limits().map(|limit| limit.span()).max(), None, false);
        for (place, &Event { time, plan, limit, has_plans, change }) in (self.first..).zip(events) {
            // A request that is denied may not have reached the store.
            if !is_most && change == Change::Look && place + 1 < self.events.len() {
                continue;
            }
            // `policies.md`: "Is kept, unless a shorter period needs another table."
            let is_elsewhere = table.replace((plan.is_none(), limit.span())) != Some((plan.is_none(), limit.span()));
            if !is_most && is_elsewhere && Some(limit.span()) < longest {
                ledgers.clear();
            }
            let time = if is_most { self.slowed(time, meter) } else { time };
            ledgers.values_mut().for_each(|ledger| *ledger = ledger.at(time));
            let base = ledgers.entry(None).or_insert(Ledger::new(meter).at(time)).clone();
            let is_new = !ledgers.contains_key(&plan);
            let mut own = ledgers.remove(&plan).unwrap_or(base.clone());
            if is_base_lost && (is_new || plan.is_none()) {
                own.clear();
            }
            // The time that the key owed becomes units here, which a later limit can price otherwise.
            if is_new && self.events[place..].iter().any(|later| later.limit != limit) {
                let [fast, slow] = [fastest, slowest].map(|limit| limit.slowness());
                if is_most { own.scale(slow, fast) } else { own.scale(fast, slow) }
            }
            if plan.is_none() {
                let plans = std::mem::take(&mut ledgers).into_iter();
                plans
                    .filter(|(plan, _)| is_most || has_plans || *plan == Some(""))
                    .for_each(|(_, it)| own.add(&it, &base));
            }
            // `guarantees.md`: "A sliding log then counts all its units from its newest entry."
            if let Some(newest) = own.newest().filter(|_| is_log && is_most) {
                own = own.under(meter, |_| newest);
            }
            if is_fixed && !is_most && plan.is_some() {
                own.refund(own.used_after(0).saturating_sub(count), None);
            }
            match change {
                Change::Look => {}
                Change::Charge(units) => _ = marks.insert(place, own.charge(units)),
                Change::Refund(..) if !is_alike && is_most => {}
                Change::Refund(..) if !is_alike => own.clear(),
                Change::Refund(units, Some(charge)) if is_most || !is_log => {
                    marks.get(&charge).into_iter().for_each(|mark| own.refund(units, Some(*mark)));
                }
                Change::Refund(units, _) => own.refund(units, None),
                Change::Clear => own.clear(),
            }
            // What one plan gives back, those that have not come since may lose too.
            let gives_back = matches!(change, Change::Refund(..) | Change::Clear);
            is_base_lost = !is_most && plan.is_some() && (is_base_lost || gives_back);
            ledgers.insert(plan, own);
        }
        ledgers
    }
}
