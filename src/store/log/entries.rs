//! One key's sliding log: the times at which it was admitted, and for how much.

use std::collections::VecDeque;

use super::Limit;
use crate::algorithm::{Carry, Figures, MAX_STATE, Receipt, Usage};

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    time: u64,
    /// The units of this and all earlier entries, wrapping. Sums are then differences, and a wait
    /// is a binary search.
    total: u64,
}

/// Entries in time order, each of at least one unit.
#[derive(Debug, Default)]
pub(super) struct Log {
    entries: VecDeque<Entry>,
    /// The total of the last entry that was dropped.
    dropped: u64,
}

impl Log {
    /// The time from which the log holds nothing.
    pub(super) fn expiry(&self, limit: &Limit) -> u64 {
        self.entries.back().map_or(0, |last| limit.expiry_of(last.time))
    }

    /// The units of all entries.
    pub(super) fn used(&self) -> u64 {
        self.units_before(self.entries.len())
    }

    fn units_before(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(0, |last| self.entries[last].total.wrapping_sub(self.dropped))
    }

    /// How many entries have expired at `now`.
    fn expired(&self, limit: &Limit, now: u64) -> usize {
        let is_expired = |entry: &Entry| limit.expiry_of(entry.time) <= now;
        if self.entries.front().is_some_and(is_expired) { self.entries.partition_point(is_expired) } else { 0 }
    }

    pub(super) fn trim(&mut self, limit: &Limit, now: u64) {
        self.drop_oldest(self.expired(limit, now));
    }

    pub(super) fn clear(&mut self) {
        self.drop_oldest(self.entries.len());
    }

    fn drop_oldest(&mut self, count: usize) {
        self.dropped = self.dropped.wrapping_add(self.units_before(count));
        self.entries.drain(..count);
    }

    /// The time from `now` until `cost`, which is at most the count, fits. Nobody passes a reservation.
    pub(super) fn wait_for(&self, limit: &Limit, now: u64, cost: u64) -> u64 {
        let Some(last) = self.entries.back().filter(|_| cost > 0) else { return 0 };
        let fits = match (self.used() + cost).checked_sub(limit.count) {
            None | Some(0) => 0,
            Some(excess) => {
                let frees = self.entries.partition_point(|entry| entry.total.wrapping_sub(self.dropped) < excess);
                limit.expiry_of(self.entries[frees].time)
            }
        };
        fits.max(last.time).saturating_sub(now)
    }

    pub(super) fn figures(&self, limit: &Limit, now: u64, wait: u64) -> Figures {
        let is_reserved = self.entries.back().is_some_and(|last| last.time > now);
        let used = self.used() - self.units_before(self.expired(limit, now));
        let remaining = if is_reserved { 0 } else { limit.count.saturating_sub(used) };
        let refill = self.wait_for(limit, now, (remaining + 1).min(limit.count));
        let reset = if limit.count == 0 { 0 } else { self.expiry(limit).saturating_sub(now) };
        Figures { remaining, capacity: limit.count, wait, refill, reset, overdrawn: used.saturating_sub(limit.count) }
    }

    /// The bytes set aside for entries.
    pub(super) fn bytes(&self) -> usize {
        self.entries.capacity() * size_of::<Entry>()
    }

    pub(super) fn bytes_in_use(&self) -> usize {
        self.entries.len() * size_of::<Entry>()
    }

    /// Whether an entry at `time` would need more room.
    pub(super) fn is_full_for(&self, time: u64) -> bool {
        self.entries.len() == self.entries.capacity() && self.entries.back().is_some_and(|last| last.time < time)
    }

    /// Sets room aside for `bytes` more, if the system has them.
    pub(super) fn grow(&mut self, bytes: usize) -> bool {
        self.entries.try_reserve_exact(bytes / size_of::<Entry>()).is_ok()
    }

    /// Gives back the room beyond `bytes` that is not in use.
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        self.entries.shrink_to(bytes / size_of::<Entry>());
    }

    /// Makes room in a full log for an entry at `time`, and tells how many entries that merged.
    ///
    /// Merging counts an entry's units at the next entry's time, which can only deny more. To bound
    /// the error, time is cut into three slices a period for every four entries of room, and only
    /// entries of one slice are merged. A period touches fewer slices than there are entries, so two
    /// always share one. The room is a power of two, so finer slices lie within coarser ones, and
    /// no unit ever counts as much as a third of a period too long.
    pub(super) fn merge(&mut self, limit: &Limit, time: u64) -> usize {
        let len = self.entries.len();
        let slice = |time: u64| u128::from(time) * (len / 4 * 3) as u128 / u128::from(limit.period);
        // A long log merges several at once, so that its pass is paid for by as many requests.
        let (most, mut merged) = (len.div_ceil(16), 0);
        for index in 0..len {
            let entry = self.entries[index];
            if merged < most && self.entries.get(index + 1).is_some_and(|next| slice(next.time) == slice(entry.time)) {
                merged += 1;
            } else {
                self.entries[index - merged] = entry;
            }
        }
        self.entries.truncate(len - merged);
        match self.entries.back_mut() {
            _ if merged > 0 => return merged,
            Some(last) if slice(last.time) == slice(time) => last.time = time,
            // Reservations reach more than a period ahead.
            _ => drop(self.entries.pop_front()),
        }
        1
    }

    /// Adds `cost` at `time`, or at the last entry's time if that is later. Debt saturates.
    pub(super) fn record(&mut self, time: u64, cost: u64) {
        let total = self.dropped.wrapping_add(self.used().saturating_add(cost).min(MAX_STATE));
        let is_saturated = self.used() == MAX_STATE;
        match self.entries.back_mut() {
            Some(last) if last.time >= time || is_saturated => *last = Entry { time: last.time.max(time), total },
            _ => self.entries.push_back(Entry { time, total }),
        }
    }

    /// Takes `cost` off the newest entries.
    pub(super) fn refund(&mut self, cost: u64) {
        let kept = self.used().saturating_sub(cost);
        while !self.entries.is_empty() && self.units_before(self.entries.len() - 1) >= kept {
            self.entries.pop_back();
        }
        if let Some(last) = self.entries.back_mut() {
            last.total = self.dropped.wrapping_add(kept);
        }
    }

    /// Applies `carry` at the time of `charge`, and leaves there what is to be recorded. Only a recall has figures.
    pub(super) fn carry(&mut self, carry: Carry, limit: &Limit, charge: &mut Receipt) -> Option<Figures> {
        let now = charge.time;
        let time_of = |usage: Usage| match usage.lasts {
            0 => now,
            lasts => now.saturating_add(lasts).saturating_sub(limit.period).max(limit.cutoff).min(now),
        };
        match carry {
            Carry::Raise { usage, .. } => {
                (charge.cost, charge.time) = (usage.units.saturating_sub(self.used()), time_of(usage));
            }
            // Units that were carried here lie in an entry that is no older than their charge.
            Carry::Subtract(usage) => {
                let first = self.entries.partition_point(|entry| entry.time < time_of(usage));
                let entry = self.entries.get(first).or(self.entries.back())?;
                self.take_back(entry.time, usage.units);
            }
            Carry::Recall { mark } => {
                let reset = limit.expiry_of(mark.saturating_sub(1)).saturating_sub(now);
                return Some(Figures { capacity: if reset > 0 { MAX_STATE } else { 0 }, reset, ..Figures::default() });
            }
        }
        None
    }

    /// Takes `cost` out of the entry made at `time`, if that is still there.
    pub(super) fn take_back(&mut self, time: u64, cost: u64) {
        let Ok(index) = self.entries.binary_search_by_key(&time, |entry| entry.time) else { return };
        let units = self.units_before(index + 1) - self.units_before(index);
        let back = cost.min(units);
        self.entries.range_mut(index..).for_each(|entry| entry.total = entry.total.wrapping_sub(back));
        if back == units {
            self.entries.remove(index);
        }
    }
}
