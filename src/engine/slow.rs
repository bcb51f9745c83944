//! The slow path: any verb on any key, wherever it lies or is to lie.
//!
//! The numbered steps are those of `docs/design.md`, and go on in `table/insert.rs`.

use crossbeam_utils::Backoff;

use super::{Engine, size::RETRY};
use crate::{
    Denied, WhenFull,
    algorithm::{KeyLimit, Meter, Receipt},
    operation::{Answer, Verb, When, step},
    store::Event,
    table::{Change, Live, Lookup, Probe, Room, Table, Victim},
};

/// `None` if another thread got in the way, or the clock or the settings must be read with more care.
/// Nothing is charged then.
type Attempt = Option<(Answer, Receipt)>;

/// Gives the settings and the time to decide at, which is no earlier than its argument. It is called once the
/// key's state has been read.
pub(super) trait SettingsAndTime<M>: FnOnce(u64) -> Option<(M, u64)> {}

impl<M, F: FnOnce(u64) -> Option<(M, u64)>> SettingsAndTime<M> for F {}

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
            let probe = self.storage.table().probe(hash);
            let settings_and_time = |not_before| self.settings_and_time::<M>(verb, when, not_before, limit);
            let attempt = match probe.lookup() {
                Lookup::Live(live) => self.change_live(live, verb, when, settings_and_time),
                Lookup::Absent(pending) => self.change_absent(&probe, pending, verb, when, limit, settings_and_time),
            };
            match (attempt, when) {
                (Some(outcome), _) => return outcome,
                (None, When::Since(_) | When::Recent) => when = When::Now,
                // Threads that keep colliding on one key do better in turns.
                (None, When::At(_) | When::Now) => backoff.spin(),
            }
        }
    }

    /// One attempt, compiled for a take alone and for a key that no other thread is inserting. Unless `GROWN`,
    /// `table` has no older part.
    #[inline(always)]
    pub(super) fn attempt_take<M: Meter, const GROWN: bool>(
        &self,
        table: &Table<'_>,
        (hash, cost): (u64, u64),
        when: When,
        limit: KeyLimit,
        settings_and_time: impl SettingsAndTime<M>,
    ) -> Attempt {
        let mut probe = table.probe(hash);
        probe.older = table.older.filter(|_| GROWN);
        match probe.lookup() {
            Lookup::Live(live) => self.change_live(live, Verb::Take(cost), when, settings_and_time),
            Lookup::Absent(None) => self.change_absent(&probe, None, Verb::Take(cost), when, limit, settings_and_time),
            Lookup::Absent(Some(_)) => None,
        }
    }

    /// One attempt at a take, if the key is in a home line of an older part. That needs no search of any overflow area.
    #[inline(always)]
    pub(super) fn attempt_take_in_older<M: Meter>(
        &self,
        table: &Table<'_>,
        (hash, cost): (u64, u64),
        when: When,
        settings_and_time: impl SettingsAndTime<M>,
    ) -> Attempt {
        self.change_live(table.older?.find_in_closed_parts(hash)?, Verb::Take(cost), when, settings_and_time)
    }

    /// A live key needs one CAS at most.
    #[inline(always)]
    fn change_live<M: Meter>(
        &self,
        live: Live<'_>,
        verb: Verb,
        when: When,
        settings_and_time: impl SettingsAndTime<M>,
    ) -> Attempt {
        let (meter, time) = settings_and_time(0)?;
        let (answer, receipt) = step(&meter, verb, live.state, time);
        let change = Change { next: receipt.after, time, floor: meter.floor(time) };
        let stands = match &answer {
            Ok(_) => change.next == live.state || self.storage.table().update(live, change),
            Err(denied) => self.denial_stands(&meter, live.state, time, denied, when),
        };
        stands.then_some((answer, receipt))
    }

    /// `pending` is a slot that another thread has begun to insert this key in.
    #[inline(always)]
    fn change_absent<M: Meter>(
        &self,
        probe: &Probe<'_, '_>,
        pending: Option<Victim>,
        verb: Verb,
        when: When,
        limit: KeyLimit,
        settings_and_time: impl SettingsAndTime<M>,
    ) -> Attempt {
        // The key may lie in a part that this process has yet to follow.
        let table = probe.table;
        if !table.is_open() {
            let capacity = self.follow::<M>(limit)?;
            return Some((Err(Denied::table_full(capacity, RETRY)), Receipt::default()));
        }

        // 2. Decide as for a key with no debt, which it is from the watermark's time on.
        let (meter, time) = settings_and_time(table.watermark.time())?;
        let (answer, receipt) = step(&meter, verb, 0, time);
        let change = Change { next: receipt.after, time, floor: meter.floor(time) };
        if change.next == 0 {
            // A new key is denied only for a cost that can never fit, so the time does not matter.
            return Some((answer, receipt));
        }

        // 3 to 5. Insert it. The usual case is apart, so that it is compiled for a home slot.
        if probe.older.is_some() {
            self.storage.touch_a_page_if_any_is_left();
        }
        let victim = pending.unwrap_or_else(|| probe.lowest_at_home());
        if pending.is_some() || victim.is_free(change.floor) {
            return probe.insert(victim, change).committed.then_some((answer, receipt));
        }
        let victim = match probe.room_in_overflow(victim, change.floor) {
            Room::Free(victim) => victim,
            Room::Full(_) if M::HAS_RECORDS && probe.restate(|state| meter.restated(state, time)) => return None,
            Room::Full(lowest) => {
                // This thread may have been paused since it read the time, while a slot refilled.
                let now = if let When::At(_) = when { table.watermark.time() } else { self.timeline.now() }.max(time);
                let meter = self.storage.settings().load::<M>(&self.timeline);
                match (lowest.state(), self.sizing.when_full(meter.is_monthly())) {
                    (Some(state), _) if state <= meter.floor(now) => return None,
                    _ if self.make_room(|| table.max_keys, now) || !table.is_open() => return None,
                    (Some(_), WhenFull::Evict) if M::RANKS_BY_STATE => lowest,
                    (Some(_), WhenFull::Evict) => probe.lowest_ranked(|state| meter.rank(state, now)),
                    _ => {
                        let denied = self.refuse(table, probe.hash, meter.under(limit), lowest, now)?;
                        return Some((Err(denied), Receipt::default()));
                    }
                }
            }
        };
        let insertion = probe.insert(victim, change);
        if insertion.evicted {
            self.count(Event::Evicted, time);
        }
        insertion.committed.then_some((answer, receipt))
    }

    /// Follows the table's growth. If that fails, a key that this process cannot find may be in debt, and is denied
    /// with the capacity that this gives.
    #[cold]
    #[inline(never)]
    fn follow<M: Meter>(&self, limit: KeyLimit) -> Option<u64> {
        let why = self.storage.follow().err()?;
        let (meter, now) = self.settings_and_time::<M>(Verb::Peek(0), When::Now, 0, limit)?;
        self.log_failure(&why, now);
        self.count(Event::TableFull, now);
        Some(meter.standing(0, 0, now).capacity())
    }

    /// Denies a new key, for which there is no room until the slot `lowest` has refilled.
    #[cold]
    fn refuse<M: Meter>(&self, table: &Table<'_>, hash: u64, meter: M, lowest: Victim, now: u64) -> Option<Denied> {
        // The slot may have been misread while it changed owners, or have been given to this very key since step 1.
        let probe = table.probe(hash);
        if probe.confirm(lowest).is_none() || !matches!(probe.lookup(), Lookup::Absent(None)) || !table.is_open() {
            return None;
        }
        self.count(Event::TableFull, now);
        let standing = meter.standing(0, lowest.state().unwrap_or(0), now);
        Some(Denied::table_full(standing.capacity(), standing.reset()))
    }

    #[inline(always)]
    pub(super) fn settings_and_time<M: Meter>(
        &self,
        verb: Verb,
        when: When,
        not_before: u64,
        limit: KeyLimit,
    ) -> Option<(M, u64)> {
        let (settings, time) = (self.storage.settings(), self.time::<M>(when).max(not_before));
        let meter: M = match (verb, when) {
            (Verb::Take(_), When::Recent) => settings.try_load_at(time)?,
            _ => settings.load(&self.timeline),
        };
        let time = time.max(meter.origin());
        Some((meter.under(limit).ready_for(time), time))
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
