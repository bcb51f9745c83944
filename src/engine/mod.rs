//! A limiter without its key type: an algorithm, a clock and a store, addressed by hash.

mod fast;
mod slow;

pub(crate) use fast::Prepared;

use crate::{
    Algorithm, Clock, Error, Quota, WhenFull,
    algorithm::{Bucket, Fixed, Meter, Receipt, Settings, Sliding, WORDS},
    clock::{END_OF_TIME, Timeline},
    operation::{Answer, Verb, When},
    store::{
        Event, Shape, Storage,
        log::{Limit, Logs},
    },
    sync::{Mutex, lock},
};

/// Counts of the times that a limiter ran short of room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Keys that were forgotten while in debt, under [`WhenFull::Evict`].
    pub evictions: u64,
    /// Requests of new keys that were denied for want of a slot, under [`WhenFull::Deny`].
    pub table_full: u64,
    /// Timestamps that a sliding log merged into the next, because its memory budget was spent.
    pub log_merges: u64,
}

/// Everything that is chosen when a limiter is built, but its clock and hasher.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub(crate) quota: Quota,
    pub(crate) max_keys: usize,
    pub(crate) when_full: WhenFull,
    pub(crate) log_budget: usize,
}

/// Evaluates `$body` with `$meter` as the type of a one-word algorithm, or else `$log`.
macro_rules! with_meter {
    ($algorithm:expr, $meter:ident => $body:expr, log => $log:expr) => {
        match $algorithm {
            Algorithm::TokenBucket => {
                type $meter = Bucket<false>;
                $body
            }
            Algorithm::LeakyBucket => {
                type $meter = Bucket<true>;
                $body
            }
            Algorithm::FixedWindow => {
                type $meter = Fixed;
                $body
            }
            Algorithm::SlidingWindow => {
                type $meter = Sliding;
                $body
            }
            Algorithm::SlidingLog => $log,
        }
    };
}
use with_meter;

impl Plan {
    /// The settings of a limiter that begins at `now`.
    fn settings(&self, now: u64) -> Result<[u64; WORDS], Error> {
        let quota = self.quota;
        quota.validate()?;
        if self.max_keys == 0 {
            return Err(Error::new("max_keys must be at least 1"));
        }
        Ok(with_meter!(quota.algorithm(),
            M => M::new(&quota, now)?.to_words(),
            log => Limit::new(&quota, now)?.to_words()))
    }

    /// The most bytes that the keys take.
    pub(crate) fn memory(&self) -> Result<usize, Error> {
        self.settings(0)?;
        Ok(match self.quota.algorithm() {
            Algorithm::SlidingLog => Logs::bytes_for(self.max_keys, self.quota.count(), self.log_budget),
            _ => Shape::new(self.max_keys).bytes(),
        })
    }
}

#[derive(Debug)]
pub(crate) struct Engine {
    /// A sliding log has the smallest table, and leaves it unused. A check then needs no test for its presence.
    storage: Storage,
    pub(crate) timeline: Timeline,
    algorithm: Algorithm,
    check_other: fn(&Self, u64, u64) -> Answer,
    when_full: WhenFull,
    /// When the limiter was built.
    pub(crate) began: u64,
    /// The quota in force. The lock puts changes in order, and no check takes it.
    quota: Mutex<Quota>,
    /// Empty but for a sliding log.
    logs: Logs,
}

impl Engine {
    pub(crate) fn new(plan: &Plan, clock: Clock) -> Result<Self, Error> {
        let algorithm = plan.quota.algorithm();
        let timeline = Timeline::new(clock, algorithm.is_aligned());
        let began = timeline.now();
        let settings = plan.settings(began)?;
        let (table_keys, logs) = match algorithm {
            Algorithm::SlidingLog => (0, Logs::new(plan.max_keys, plan.log_budget, began)?),
            _ => (plan.max_keys, Logs::default()),
        };
        let storage = Storage::on_heap(Shape::new(table_keys))?;
        storage.settings().initialize(settings);
        let (check_other, when_full) = (Self::check_of(algorithm), plan.when_full);
        Ok(Self { storage, timeline, algorithm, check_other, when_full, began, quota: Mutex::new(plan.quota), logs })
    }

    /// Applies any verb to any key.
    #[inline(never)]
    pub(crate) fn apply(&self, hash: u64, verb: Verb, when: When) -> (Answer, Receipt) {
        with_meter!(self.algorithm,
            M => self.apply_in_table::<M>(hash, verb, when),
            log => self.apply_in_log(hash, verb, when))
    }

    #[inline(never)]
    fn apply_in_log(&self, hash: u64, verb: Verb, when: When) -> (Answer, Receipt) {
        let moment = || {
            let now = if let When::At(time) = when { time } else { self.timeline.now() };
            (self.storage.settings().load(&self.timeline), now)
        };
        self.logs.apply(hash, verb, self.when_full, moment, |event| self.storage.count(event))
    }

    pub(crate) fn quota(&self) -> Quota {
        *lock(&self.quota)
    }

    pub(crate) fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        quota.validate()?;
        if quota.algorithm() != self.algorithm {
            return Err(quota.refusal(&format!(
                "this limiter is a {} and cannot become a {}; use Quota::with_algorithm, or build a new one",
                self.algorithm,
                quota.algorithm()
            )));
        }
        let mut in_force = lock(&self.quota);
        if *in_force != quota {
            with_meter!(self.algorithm,
                M => self.storage.settings().change::<M>(quota, &self.timeline),
                log => self.storage.settings().change::<Limit>(quota, &self.timeline))?;
            *in_force = quota;
        }
        Ok(())
    }

    /// Whether a request can be reserved for as late as `lead` after `now`.
    pub(crate) fn lasts(&self, now: u64, lead: u64) -> bool {
        let (origin, end) = with_meter!(self.algorithm,
            M => {
                let meter: M = self.storage.settings().load(&self.timeline);
                (meter.origin(), meter.end())
            },
            log => (0, END_OF_TIME));
        now.max(origin).saturating_add(lead) <= end.min(END_OF_TIME)
    }

    pub(crate) fn keys_in_debt(&self) -> usize {
        let now = self.timeline.now();
        with_meter!(self.algorithm,
            M => {
                let meter: M = self.storage.settings().load(&self.timeline);
                let floor = meter.floor(now);
                self.storage.table().states().filter(|state| *state > floor && meter.rank(*state, now) > 0).count()
            },
            log => self.logs.keys_in_debt(&self.storage.settings().load(&self.timeline), now))
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            evictions: self.storage.total(Event::Evicted),
            table_full: self.storage.total(Event::TableFull),
            log_merges: self.storage.total(Event::LogMerged),
        }
    }
}
