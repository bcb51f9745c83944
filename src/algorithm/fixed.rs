//! The fixed window: the bucket's step on a clock that rises by one step as each window begins.
//!
//! A state is that staircase's height when the key was charged, plus what it has used.
//!
//! - In a plain limiter the step is the count. Use beyond the count, from a reservation or a late
//!   charge, therefore falls into the following windows.
//! - In an adjustable limiter the step is above every count. A state then holds only a window and
//!   the use of it, and means the same under any count.

use super::height::Height;
use super::{CLOCK_END, CLOSE_BITS, KeyLimit, MAX_STATE, Meter, Receipt, Settings, Standing, WORDS, Windows};
use crate::{Error, Quota, quota::TEN_YEARS};

/// The step of an adjustable limiter whose windows are few enough. It is just above 10^15.
const HIGHEST_STEP: u64 = 1 << 50;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fixed {
    windows: Windows,
    count: u64,
    /// What the end of a window clears.
    step: u64,
    /// The staircase's height in window 0.
    base: u64,
    /// What the end of window 0 clears besides, after the step was lowered in that window.
    /// So what the old count allowed is not carried into the next.
    extra: u64,
    /// A time and its window. It is no part of the stored settings.
    located: Option<(u64, u64)>,
    /// Whether the state at hand is known to be a plain height, as is any that a take makes of it. Not stored either.
    is_plain: bool,
}

/// The step for a valid quota. An adjustable one leaves room for the windows of ten years.
fn step_for(quota: &Quota) -> u64 {
    if quota.adjustable { HIGHEST_STEP.min(CLOCK_END / (TEN_YEARS / quota.period_nanos() + 2)) } else { quota.count() }
}

fn check_count(quota: &Quota, step: u64) -> Result<(), Error> {
    if quota.count() < step {
        return Ok(());
    }
    Err(quota.refusal(&format!("an adjustable fixed window counts up to {} in this period", step.saturating_sub(1))))
}

impl Fixed {
    /// Whether these adjustable settings can give a key `count` for each `period`.
    #[inline(always)]
    pub(crate) fn holds(&self, period: u64, count: u64) -> bool {
        period == self.windows.period && count < self.step
    }

    #[inline(always)]
    fn window(&self, now: u64) -> u64 {
        match self.located {
            Some((time, window)) if time == now => window,
            _ => self.windows.number(now),
        }
    }

    /// What the end of the window that holds `now` clears.
    #[inline(always)]
    fn step_after(&self, now: u64) -> u64 {
        self.step + if self.window(now) == 0 { self.extra } else { 0 }
    }

    /// `state` as of `now`. Once its window has ended, an overdraft is a plain height again.
    #[cold]
    #[inline(never)]
    fn height(self, state: u64, now: u64) -> Height {
        match Height::unpack(state, self.floor(now)) {
            // An adjustable limiter has no records, and its reservations can reach their range.
            _ if self.step != self.count => Height::plain(state),
            Height { top, allowed: Some(_) } if top <= self.base => Height::plain(top),
            Height { top, allowed: Some(allowed) } if self.window(now) > 0 => Height::plain(self.lifted(top, allowed)),
            height => height,
        }
    }

    /// The plain height that carries the same overdraft out of window 0.
    fn lifted(&self, top: u64, allowed: u64) -> u64 {
        top.saturating_add((self.step + self.extra).saturating_sub(allowed.max(self.count))).min(MAX_STATE)
    }

    /// The state of a key at `top`, whose use beyond `allowed` units is an overdraft.
    fn state(&self, top: u64, allowed: Option<u64>, now: u64) -> u64 {
        if self.step != self.count {
            return top;
        }
        let floor = self.floor(now);
        let is_lowered = |allowed: &u64| *allowed < self.step_after(now);
        let allowed = allowed.map(|allowed| allowed.max(self.count)).filter(is_lowered);
        let Some(allowed) = allowed.filter(|allowed| top.saturating_sub(floor) > *allowed) else {
            return Height::pack(top, floor);
        };
        // Where there is no room for a record, the overdraft is still right, but the use reads too high.
        Height::record(top, allowed)
            .or_else(|| Height::record(top, 0).filter(|_| allowed == self.count))
            .unwrap_or_else(|| Height::pack(self.lifted(top, allowed), floor))
    }

    /// The units in use at `now`, and how many of them the end of that window clears.
    #[inline(always)]
    fn used(&self, state: u64, now: u64) -> (u64, u64) {
        let height =
            if !self.is_plain && Height::may_be_record(state) { self.height(state, now) } else { Height::plain(state) };
        let cleared = height.allowed.map_or(u64::MAX, |allowed| allowed.max(self.count)).min(self.step_after(now));
        (height.top.saturating_sub(self.floor(now)), cleared)
    }
}

impl Settings for Fixed {
    fn new(quota: &Quota, now: u64) -> Result<Self, Error> {
        let step = step_for(quota);
        if quota.adjustable {
            check_count(quota, step)?;
        }
        Ok(Self {
            windows: Windows::new(Windows::period_of(quota), now),
            count: quota.count(),
            step,
            base: 0,
            extra: 0,
            located: None,
            is_plain: false,
        })
    }

    fn changed(&self, quota: &Quota) -> Result<Self, Error> {
        Self::new(quota, 0)
    }

    fn continuing(self, before: &Self, at: u64) -> Self {
        let windows = Windows::new(self.windows.period, at.max(before.windows.start));
        Self { windows, base: before.floor(at), extra: before.step_after(at).saturating_sub(self.step), ..self }
    }

    fn key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error> {
        self.windows.check_period(quota)?;
        check_count(quota, self.step).map(|()| KeyLimit::count(quota.count()))
    }

    #[inline(always)]
    fn under(self, limit: KeyLimit) -> Self {
        // A limit from before a change of period may be above the present step.
        if limit.is_given() { Self { count: limit.room.min(self.step.saturating_sub(1)), ..self } } else { self }
    }

    fn to_words(&self) -> [u64; WORDS] {
        let Windows { start, period, reciprocal } = self.windows;
        [start, period, reciprocal, self.count, self.step, self.base, self.extra]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        Self {
            windows: Windows { start: word(0), period: word(1), reciprocal: word(2) },
            count: word(3),
            step: word(4),
            base: word(5),
            extra: word(6),
            located: None,
            is_plain: false,
        }
    }
}

impl Meter for Fixed {
    #[inline(always)]
    fn ready_for(&self, now: u64) -> Self {
        Self { located: Some((now, self.window(now))), ..*self }
    }

    #[inline(always)]
    fn floor(&self, now: u64) -> u64 {
        match self.window(now) {
            0 => self.base,
            window => window.saturating_mul(self.step).saturating_add(self.base + self.extra).min(CLOCK_END),
        }
    }

    #[inline(always)]
    fn take(&self, state: u64, now: u64, cost: u64) -> Option<u64> {
        let used = self.used(state, now).0;
        (used <= self.count.checked_sub(cost)?).then(|| self.floor(now) + used + cost)
    }

    fn charge(&self, state: u64, now: u64, cost: u64) -> u64 {
        let (floor, Height { top: state, allowed }) = (self.floor(now), self.height(state, now));
        let most = if self.step == self.count {
            MAX_STATE
        } else {
            // The top of the key's window, which is a later one after a reservation.
            let top = floor + self.step_after(now);
            (top + state.saturating_sub(top).next_multiple_of(self.step.max(1))).min(MAX_STATE)
        };
        // What the key has used so far was within the count of its time.
        let allowed = allowed.or(Some(state.saturating_sub(floor)));
        self.state(state.max(floor).saturating_add(cost).min(most), allowed, now)
    }

    fn refund(&self, state: u64, now: u64, cost: u64) -> u64 {
        let Height { top, allowed } = self.height(state, now);
        self.state(top - cost.min(top.saturating_sub(self.floor(now))), allowed, now)
    }

    fn settle(&self, state: u64, now: u64, cost: u64, mark: u64) -> u64 {
        self.refund(state, now, cost.min(self.used(mark, now).0))
    }

    fn undo(&self, state: u64, now: u64, receipt: &Receipt) -> u64 {
        let floor = self.floor(now);
        if receipt.reserved || self.used(state, now).0 > self.count {
            receipt.leave_queue(state)
        } else if floor <= receipt.floor {
            self.refund(state, now, receipt.cost)
        } else {
            state
        }
    }

    #[inline(always)]
    fn standing(&self, _found: u64, state: u64, now: u64) -> Standing {
        let (used, first_step) = self.used(state, now);
        Standing::Fixed(Stair {
            used,
            count: self.count,
            first_step,
            step: self.step,
            now: now.max(self.windows.start),
            period: self.windows.period,
        })
    }

    #[inline(always)]
    fn is_close(&self, _state: u64, now: u64, _cost: u64) -> bool {
        self.window(now + (1 << CLOSE_BITS)) != self.window(now)
    }

    #[inline(always)]
    fn origin(&self) -> u64 {
        self.windows.start
    }

    #[inline(always)]
    fn is_monthly(&self) -> bool {
        self.windows.period == super::windows::MONTHS
    }

    fn end(&self) -> u64 {
        self.windows.end_of(CLOCK_END.saturating_sub(self.base + self.extra).div_ceil(self.step.max(1)))
    }

    #[cfg(feature = "file")]
    fn is_for(&self, quota: &Quota) -> bool {
        let Self { windows: Windows { start, .. }, base, extra, .. } = *self;
        start <= crate::clock::END_OF_TIME
            && base <= CLOCK_END
            && extra <= crate::quota::MAX_CAPACITY
            && Self::new(quota, start).is_ok_and(|same| Self { base, extra, ..same }.to_words() == self.to_words())
    }

    fn rank(&self, state: u64, now: u64) -> u64 {
        self.used(state, now).0
    }

    const HAS_RECORDS: bool = true;

    #[inline(always)]
    fn for_plain(&self, state: u64) -> Option<Self> {
        (!Height::may_be_record(state)).then_some(Self { is_plain: true, ..*self })
    }

    /// A record is read by the settings of its window 0, which only a change in that window passes on.
    fn has_expired_records(&self, now: u64) -> bool {
        self.step == self.count && self.window(now) > 0
    }

    #[inline(always)]
    fn restated(&self, state: u64, now: u64) -> u64 {
        match Height::may_be_record(state).then(|| self.height(state, now)) {
            Some(Height { top, allowed: None }) => top,
            _ => state,
        }
    }
}

/// One key's window at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stair {
    pub(super) used: u64,
    pub(super) count: u64,
    /// What the end of this window clears.
    first_step: u64,
    /// What the end of each later window clears.
    step: u64,
    now: u64,
    period: u64,
}

impl Stair {
    #[cfg(feature = "redis")]
    pub(super) fn new(quota: &Quota, used: u64, overdraft: u64, now: u64) -> Self {
        let (count, period) = (quota.count(), Windows::period_of(quota));
        Self { used, count, first_step: used.saturating_sub(overdraft).max(count), step: count, now, period }
    }

    #[inline]
    pub(super) fn remaining(&self) -> u64 {
        self.count.saturating_sub(self.used)
    }

    pub(super) fn overdrawn(&self) -> u64 {
        match self.used.checked_sub(self.first_step + 1) {
            // A later window is reserved. Each window before it stands for one count, not one step.
            Some(ahead) if self.step > self.count => ahead / self.step * self.count + ahead % self.step + 1,
            _ => self.used.saturating_sub(self.count),
        }
    }

    /// `cost` is from 1 to the count.
    pub(super) fn wait_for(&self, cost: u64) -> u64 {
        match (self.used + cost).saturating_sub(self.count) {
            0 => 0,
            excess => {
                let more_windows = excess.saturating_sub(self.first_step).div_ceil(self.step);
                Windows::new(self.period, self.now).end_of(more_windows) - self.now + 1
            }
        }
    }
}
