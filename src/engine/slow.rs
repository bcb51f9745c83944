//! The slow path: any verb on any key, wherever it lies or is to lie.
//!
//! The numbered steps are those of `docs/design.md`, and go on in `table/insert.rs`.

use crossbeam_utils::Backoff;

use super::Engine;
use crate::{
    Denied, WhenFull,
    algorithm::{KeyLimit, Meter, Receipt},
    operation::{Answer, Verb, When, step},
    store::Event,
    table::{Decision, Live, Lookup, Victim},
};

/// `None` if another thread got in the way, or the clock must be read more exactly. Nothing is charged then.
type Attempt = Option<(Answer, Receipt)>;

/// What becomes of a new key that has no free slot at home.
enum Placement {
    Inserted,
    /// There is no room until the state `lowest` has refilled.
    Refused {
        lowest: u64,
    },
    Retry,
}

impl Engine {
    #[inline(always)]
    pub(super) fn apply_in_table<M: Meter>(
        &self,
        hash: u64,
        verb: Verb,
        mut when: When,
        limit: KeyLimit,
    ) -> (Answer, Receipt) {
        let backoff = Backoff::new();
        loop {
            // 1. Look the key up.
            let attempt = match self.storage.table().lookup(hash) {
                Lookup::Live(live) => self.change_live::<M>(live, verb, when, limit),
                Lookup::Absent(pending) => self.change_absent::<M>(hash, pending, verb, when, limit),
            };
            match (attempt, when) {
                (Some(outcome), _) => return outcome,
                (None, When::Since(_) | When::Recent) => when = When::Now,
                // Threads that keep colliding on one key do better in turns.
                (None, When::At(_) | When::Now) => backoff.spin(),
            }
        }
    }

    /// A live key needs one CAS at most.
    #[inline(always)]
    pub(super) fn change_live<M: Meter>(&self, live: Live<'_>, verb: Verb, when: When, limit: KeyLimit) -> Attempt {
        let (meter, time) = self.settings_and_time::<M>(when, 0, limit);
        let (answer, receipt) = step(&meter, verb, live.state, time);
        let decision = Decision { next: receipt.after, time, floor: meter.floor(time) };
        let stands = match &answer {
            Ok(_) => decision.next == live.state || self.storage.table().update(live, decision),
            Err(denied) => self.denial_stands(&meter, live.state, time, denied, when),
        };
        stands.then_some((answer, receipt))
    }

    /// `pending` is a slot that another thread has begun to insert this key in.
    #[inline(always)]
    pub(super) fn change_absent<M: Meter>(
        &self,
        hash: u64,
        pending: Option<Victim>,
        verb: Verb,
        when: When,
        limit: KeyLimit,
    ) -> Attempt {
        // 2. Decide as for a key with no debt, which it is from the watermark's time on.
        let table = self.storage.table();
        let (meter, time) = self.settings_and_time::<M>(when, table.watermark.time(), limit);
        let (answer, receipt) = step(&meter, verb, 0, time);
        let decision = Decision { next: receipt.after, time, floor: meter.floor(time) };
        if decision.next == 0 {
            // A new key is denied only for a cost that can never fit, so the time does not matter.
            return Some((answer, receipt));
        }

        // 3 to 5. Insert it.
        let at_home = if pending.is_none() { table.insert_at_home(hash, decision) } else { None };
        if let Some(insertion) = at_home {
            return insertion.committed.then_some((answer, receipt));
        }
        match self.insert_anywhere::<M>(hash, pending, decision, matches!(when, When::At(_))) {
            Placement::Inserted => Some((answer, receipt)),
            Placement::Refused { lowest } => {
                Some((Err(self.table_full::<M>(lowest, time, when, limit)), Receipt::default()))
            }
            Placement::Retry => None,
        }
    }

    #[inline(never)]
    fn insert_anywhere<M: Meter>(
        &self,
        hash: u64,
        pending: Option<Victim>,
        decision: Decision,
        is_time_fixed: bool,
    ) -> Placement {
        let table = self.storage.table();
        let victim = match pending.map_or_else(|| table.free_slot(hash, decision.floor), Ok) {
            Ok(victim) => victim,
            Err(lowest) => {
                let Some(state) = lowest.state() else { return self.refuse(hash, 0) };
                // This thread may have been paused since it read the time, while a slot refilled.
                let now = if is_time_fixed { table.watermark.time() } else { self.timeline.now() }.max(decision.time);
                let meter = self.storage.settings().load::<M>(&self.timeline);
                match self.when_full {
                    _ if state <= meter.floor(now) => return Placement::Retry,
                    WhenFull::Deny => return self.refuse(hash, state),
                    WhenFull::Evict if M::RANKS_BY_STATE => lowest,
                    WhenFull::Evict => match table.lowest_ranked(hash, |state| meter.rank(state, now)) {
                        Some(victim) => victim,
                        None => return Placement::Retry,
                    },
                }
            }
        };
        let insertion = table.insert(hash, victim, decision);
        if insertion.evicted {
            self.storage.count(Event::Evicted);
        }
        if insertion.committed { Placement::Inserted } else { Placement::Retry }
    }

    #[cold]
    fn refuse(&self, hash: u64, lowest: u64) -> Placement {
        // Another thread may have given this key the last slot since step 1.
        if !matches!(self.storage.table().lookup(hash), Lookup::Absent(None)) {
            return Placement::Retry;
        }
        self.storage.count(Event::TableFull);
        Placement::Refused { lowest }
    }

    #[cold]
    fn table_full<M: Meter>(&self, lowest: u64, time: u64, when: When, limit: KeyLimit) -> Denied {
        let (meter, time) = self.settings_and_time::<M>(when, time, limit);
        let standing = meter.standing(0, lowest, time);
        Denied::table_full(standing.capacity(), standing.reset())
    }

    #[inline(always)]
    fn settings_and_time<M: Meter>(&self, when: When, not_before: u64, limit: KeyLimit) -> (M, u64) {
        let time = self.time::<M>(when).max(not_before);
        let meter = self.storage.settings().load::<M>(&self.timeline).under(limit);
        let time = time.max(meter.origin());
        (meter.ready_for(time), time)
    }

    /// To be called once the key's state has been read.
    #[inline(always)]
    pub(super) fn time<M: Meter>(&self, when: When) -> u64 {
        match when {
            When::At(time) | When::Since(time) => time,
            When::Recent if M::IS_ALIGNED => self.timeline.roughly_now(),
            When::Recent => self.timeline.clock.read(),
            When::Now => self.timeline.now(),
        }
    }

    /// Whether a more exact reading of the clock than `time` would deny too.
    #[inline(always)]
    pub(super) fn denial_stands<M: Meter>(
        &self,
        meter: &M,
        state: u64,
        time: u64,
        denied: &Denied,
        when: When,
    ) -> bool {
        match when {
            When::At(_) | When::Now => true,
            When::Recent => !meter.is_close(state, time, denied.cost()) && !self.timeline.clock.is_coarse(),
            When::Since(_) => false,
        }
    }
}
