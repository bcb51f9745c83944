//! A limiter without its key type: an algorithm, a clock and a store, addressed by hash.

mod batch;
mod fast;
#[cfg(feature = "file")]
mod file;
mod size;
mod slow;
mod time;

use std::sync::Arc;

pub(crate) use fast::Prepared;
pub(crate) use size::INITIAL_KEYS;
use size::{Sizing, sizes_from};

use crate::{
    Algorithm, Clock, Error, ErrorKind, Quota, WhenFull,
    algorithm::{Bucket, Fading, Fixed, KeyLimit, Meter, Receipt, Settings, Sliding, WORDS},
    clock::{END_OF_TIME, InlineClock, Timeline},
    operation::{Answer, Verb, When},
    quota::terms::Terms,
    store::{
        Event, Shape, Storage,
        log::{Limit, Logs},
        part_bytes,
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
pub(crate) struct Blueprint {
    pub(crate) quota: Quota,
    /// The size that the table starts at.
    pub(crate) max_keys: usize,
    /// Whether it grows by itself from there.
    pub(crate) grows: bool,
    pub(crate) when_full: Option<WhenFull>,
    pub(crate) log_budget: usize,
}

/// Evaluates `$body` with `$meter` as the type of a one-word algorithm, or else `$log`. A limit that is given
/// may ask for a count that fades.
macro_rules! with_meter {
    ($algorithm:expr, under $limit:expr, $meter:ident => $body:expr, log => $log:expr) => {
        if $limit.fades() {
            type $meter = Fading;
            $body
        } else {
            with_meter!($algorithm, $meter => $body, log => $log)
        }
    };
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
            Algorithm::SlidingWindow | Algorithm::Concurrent => {
                type $meter = Sliding;
                $body
            }
            Algorithm::SlidingLog => $log,
        }
    };
}
use with_meter;

impl Blueprint {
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

    /// Whether the limiter will take `quota` for a key.
    #[cfg(feature = "policy")]
    pub(crate) fn accepts(&self, quota: &Quota) -> Result<(), Error> {
        let own = &self.quota;
        own.validate()?;
        check_for_key(quota, own.algorithm(), own.adjustable)?;
        with_meter!(own.algorithm(), M => M::new(own, 0)?.key_limit(quota), log => Limit::new(own, 0)?.key_limit(quota))
            .map(drop)
    }

    /// The most bytes that the keys take at the first size, or once the table has `grown` all that it can by itself.
    pub(crate) fn memory(&self, grown: bool) -> Result<usize, Error> {
        self.settings(0)?;
        let added = sizes_from(self.max_keys, grown && self.grows).skip(1);
        Ok(match self.quota.algorithm() {
            Algorithm::SlidingLog => {
                let most = if self.quota.adjustable { crate::quota::MAX_CAPACITY } else { self.quota.count() };
                Logs::bytes_for(added.last().unwrap_or(self.max_keys), most, self.log_budget)
            }
            _ => added.map(part_bytes).fold(Shape::new(self.max_keys).bytes(), usize::saturating_add),
        })
    }
}

/// Refuses a quota that no limiter of `algorithm` could give to a key.
fn check_for_key(quota: &Quota, algorithm: Algorithm, adjustable: bool) -> Result<(), Error> {
    quota.validate()?;
    let fault = if !adjustable {
        "this limiter has one limit for all keys; build it with Builder::adjustable".to_owned()
    } else if quota.algorithm() != algorithm {
        format!("this is a {}, and every limit here must be a {algorithm}", quota.algorithm())
    } else {
        return Ok(());
    };
    Err(quota.error(ErrorKind::Mismatch, &fault))
}

#[derive(Debug)]
pub(crate) struct Engine {
    /// A sliding log has the smallest table, and leaves it unused. A check then needs no test for its presence.
    storage: Arc<Storage>,
    pub(crate) timeline: Timeline,
    algorithm: Algorithm,
    adjustable: bool,
    /// Only for a token bucket, whose check then needs no test of the algorithm.
    inline_clock: Option<InlineClock>,
    rest_of_check: fn(&Self, u64, u64, KeyLimit) -> Answer,
    sizing: Sizing,
    /// When the limiter was built.
    pub(crate) began: u64,
    /// The quota in force. The lock puts changes in order, and no check takes it.
    quota: Mutex<Quota>,
    /// Empty but for a sliding log.
    logs: Logs,
    /// The file that `storage` lies in, if any, with its upkeep.
    #[cfg(feature = "file")]
    upkeep: Option<Box<crate::store::file::Upkeep>>,
}

impl Engine {
    pub(crate) fn new(blueprint: &Blueprint, clock: Clock) -> Result<Self, Error> {
        let algorithm = blueprint.quota.algorithm();
        let timeline = Timeline::new(clock, algorithm.is_aligned());
        if blueprint.quota.is_monthly() {
            timeline.keep_the_date();
        }
        let began = timeline.now();
        let settings = blueprint.settings(began)?;
        let (table_keys, logs) = match algorithm {
            Algorithm::SlidingLog => (0, Logs::new(blueprint.max_keys, blueprint.log_budget, began)?),
            _ => (blueprint.max_keys, Logs::default()),
        };
        let storage = Storage::on_heap(Shape::new(table_keys))?;
        storage.settings().initialize(settings);
        Ok(Self::from_parts(blueprint, timeline, began, Arc::new(storage), logs))
    }

    fn from_parts(blueprint: &Blueprint, timeline: Timeline, began: u64, storage: Arc<Storage>, logs: Logs) -> Self {
        let (algorithm, adjustable) = (blueprint.quota.algorithm(), blueprint.quota.adjustable);
        let inline_clock = timeline.clock.inline().filter(|_| algorithm == Algorithm::TokenBucket);
        Self {
            storage,
            inline_clock,
            timeline,
            algorithm,
            adjustable,
            rest_of_check: Self::rest_of_check(algorithm, inline_clock.is_some()),
            sizing: Sizing::new(blueprint.grows, blueprint.when_full),
            began,
            quota: Mutex::new(blueprint.quota),
            logs,
            #[cfg(feature = "file")]
            upkeep: None,
        }
    }

    /// Applies any verb to any key.
    #[inline(never)]
    pub(crate) fn apply(&self, hash: u64, verb: Verb, when: When, limit: KeyLimit) -> (Answer, Receipt) {
        with_meter!(self.algorithm, under limit,
            M => self.apply_in_table::<M>(hash, verb, when, limit),
            log => self.apply_in_log(hash, verb, when, limit))
    }

    #[inline(never)]
    fn apply_in_log(&self, hash: u64, verb: Verb, when: When, limit: KeyLimit) -> (Answer, Receipt) {
        let settings_and_time = || {
            let now = if let When::At(time) = when { time } else { self.timeline.now() };
            (self.storage.settings().load::<Limit>(&self.timeline).under(limit), now)
        };
        let when_full = |size, now| (!self.make_room(|| size, now)).then(|| self.sizing.when_full(false));
        self.logs.apply(hash, verb, when_full, settings_and_time, |event, now| self.count(event, now))
    }

    pub(crate) fn quota(&self) -> Quota {
        #[cfg(feature = "file")]
        if let Some(file) = self.file() {
            return file.quota().for_limiter(false);
        }
        lock(&self.quota).for_limiter(false)
    }

    /// Whether units are places that are given back, and not a rate.
    pub(crate) fn counts_places(&self) -> bool {
        self.algorithm == Algorithm::Concurrent
    }

    /// `quota` as a limit for one key.
    #[inline(always)]
    pub(crate) fn key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error> {
        let usual = match self.algorithm {
            _ if !self.adjustable => None,
            Algorithm::TokenBucket | Algorithm::LeakyBucket => KeyLimit::of_usual_bucket(quota, self.algorithm),
            _ => self.usual_window_limit(quota),
        };
        usual.map_or_else(|| self.any_key_limit(quota), Ok)
    }

    /// The limit for a window's quota that has not been validated, if it plainly is valid and in range.
    #[inline(always)]
    fn usual_window_limit(&self, quota: &Quota) -> Option<KeyLimit> {
        let Terms { length: period, room: count } = quota.terms_as(self.algorithm)?;
        let settings = self.storage.settings();
        let fits = match self.algorithm {
            Algorithm::FixedWindow => settings.try_load::<Fixed>()?.holds(period, count),
            Algorithm::SlidingWindow | Algorithm::Concurrent => settings.try_load::<Sliding>()?.holds(period, count),
            _ => false,
        };
        fits.then(|| KeyLimit::count(count))
    }

    #[cold]
    #[inline(never)]
    fn any_key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error> {
        check_for_key(quota, self.algorithm, self.adjustable)?;
        with_meter!(self.algorithm,
            M => self.storage.settings().load::<M>(&self.timeline).key_limit(quota),
            log => self.storage.settings().load::<Limit>(&self.timeline).key_limit(quota))
    }

    pub(crate) fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        quota.validate()?;
        if quota.algorithm() != self.algorithm {
            return Err(quota.error(
                ErrorKind::Mismatch,
                &format!(
                    "this limiter is a {} and cannot become a {}; use Quota::with_algorithm, or build a new one",
                    self.algorithm,
                    quota.algorithm()
                ),
            ));
        }
        if quota.is_monthly() {
            self.timeline.keep_the_date();
        }
        let quota = quota.for_limiter(self.adjustable);
        #[cfg(feature = "file")]
        if let Some(file) = self.file() {
            return file.set_quota(quota);
        }
        let mut in_force = lock(&self.quota);
        if *in_force != quota {
            with_meter!(self.algorithm,
                M => {
                    self.storage.restate::<M>(self.timeline.now())?;
                    self.storage.settings().change::<M>(quota, &self.timeline)
                },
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
        let _ = self.storage.follow();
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
