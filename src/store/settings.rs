//! A limiter's settings, which can change while checks read them.
//!
//! The settings are several words behind a version, as in a sequence lock, but a reader never waits
//! for the writer. While the version is odd the writer is replacing `current`, and readers work out
//! the same result from `before` and `after`. The time at which the new quota takes over is set by
//! whichever thread comes first once the version is odd. So it is later than every reading that
//! was used with the old quota, and the token clock bends without going back.

use crate::{
    Error, Quota,
    algorithm::{Meter, Settings, WORDS},
    clock::{END_OF_TIME, Timeline},
    sync::{AtomicU64, Ordering, fence},
};

#[derive(Debug, Default)]
#[repr(transparent)]
struct Words([AtomicU64; WORDS]);

// Relaxed is enough here: the fences around the version order these accesses.
impl Words {
    #[inline(always)]
    fn load<S: Settings>(&self) -> S {
        S::from_words(|at| self.0[at].load(Ordering::Relaxed))
    }

    fn store(&self, values: [u64; WORDS]) {
        for (word, value) in self.0.iter().zip(values) {
            word.store(value, Ordering::Relaxed);
        }
    }
}

#[derive(Debug, Default)]
#[repr(C, align(64))] // The version and the current settings share one cache line.
pub(crate) struct SettingsCell {
    version: AtomicU64,
    current: Words,
    before: Words,
    after: Words,
    /// When `after` takes over, or [`undecided`] for the version.
    switch: AtomicU64,
}

/// A sentinel that is no time, and is unique to this version. It prevents ABA: a stalled reader's CAS
/// fails on any later change.
fn undecided(version: u64) -> u64 {
    END_OF_TIME + 1 + version
}

impl SettingsCell {
    /// Sets the first settings, before any other thread can read them.
    pub(crate) fn initialize(&self, words: [u64; WORDS]) {
        self.current.store(words);
    }

    /// The settings for a time that was read before this call, unless they are being changed.
    #[inline(always)]
    pub(crate) fn try_load<S: Settings>(&self) -> Option<S> {
        let version = self.version();
        Some(self.current.load()).filter(|_| self.is_still(version & !1))
    }

    /// As [`try_load`](Self::try_load), for [the time `now` alone](Meter::from_words_at).
    #[inline(always)]
    pub(crate) fn try_load_at<M: Meter>(&self, now: u64) -> Option<M> {
        let version = self.version();
        M::from_words_at(|at| self.current.0[at].load(Ordering::Relaxed), now).filter(|_| self.is_still(version & !1))
    }

    #[inline(always)]
    fn version(&self) -> u64 {
        // Acquire pairs with the stores of the version in `change`.
        self.version.load(Ordering::Acquire)
    }

    /// The settings for a time that was read before this call.
    #[inline(always)]
    pub(crate) fn load<S: Settings>(&self, timeline: &Timeline) -> S {
        self.try_load().unwrap_or_else(|| self.load_during_change(timeline))
    }

    #[cold]
    fn load_during_change<S: Settings>(&self, timeline: &Timeline) -> S {
        loop {
            let version = self.version();
            let found = if version % 2 == 1 { self.switch_over(version, timeline) } else { self.try_load() };
            if let Some(settings) = found {
                return settings;
            }
        }
    }

    /// The outcome of the change with the odd `version`, or `None` if it has ended meanwhile.
    fn switch_over<S: Settings>(&self, version: u64, timeline: &Timeline) -> Option<S> {
        let (before, after): (S, S) = (self.before.load(), self.after.load());
        let now = timeline.now();
        let at = self.switch.compare_exchange(undecided(version), now, Ordering::Relaxed, Ordering::Relaxed).err();
        self.is_still(version).then(|| after.continuing(&before, at.unwrap_or(now)))
    }

    #[inline(always)]
    fn is_still(&self, version: u64) -> bool {
        // Pairs with the fences in `change`: who read a word of a later change sees a later version.
        fence(Ordering::Acquire);
        self.version.load(Ordering::Relaxed) == version
    }

    /// Puts `quota` in force. The caller keeps other writers out.
    pub(crate) fn change<S: Settings>(&self, quota: Quota, timeline: &Timeline) -> Result<(), Error> {
        let before: S = self.current.load();
        let after = before.changed(&quota)?;
        let version = self.version.load(Ordering::Relaxed) + 1;
        fence(Ordering::Release);
        self.before.store(before.to_words());
        self.after.store(after.to_words());
        self.switch.store(undecided(version), Ordering::Relaxed);
        self.version.store(version, Ordering::Release);
        self.finish_change::<S>(timeline);
        Ok(())
    }

    /// Completes the change that is under way, if there is one. The caller keeps other writers out.
    pub(crate) fn finish_change<S: Settings>(&self, timeline: &Timeline) {
        let version = self.version.load(Ordering::Relaxed);
        if version % 2 == 1 {
            // Besides releasing, this makes the odd version visible before the clock is read.
            fence(Ordering::SeqCst);
            self.current.store(self.load_during_change::<S>(timeline).to_words());
            self.version.store(version + 1, Ordering::Release);
        }
    }
}

#[cfg(feature = "file")]
impl SettingsCell {
    /// How many changes have come into force.
    pub(crate) fn changes(&self) -> u64 {
        // Acquire pairs with the stores of the version: who counts a change sees what was written before it.
        self.version.load(Ordering::Acquire).div_ceil(2)
    }

    /// The number of the change that is under way, or else of the next.
    pub(crate) fn next_to_finish(&self) -> u64 {
        // Only a writer asks, and it keeps the others out.
        self.version.load(Ordering::Relaxed) / 2 + 1
    }

    /// The floor at `now`, if that change is to `quota` and takes over at `switch`. `None` if it cannot be made.
    pub(crate) fn floor_after<M: Meter>(&self, quota: &Quota, switch: u64, now: u64) -> Option<u64> {
        let before: M = self.try_load().unwrap_or_else(|| self.before.load());
        Some(before.changed(quota).ok()?.continuing(&before, switch).floor(now))
    }

    /// Whether the words, which may be anything, are settings for `quota`, or a change to it from `earlier`.
    /// The caller keeps writers out.
    pub(crate) fn is_sound<M: Meter>(&self, quota: &Quota, earlier: Option<Quota>) -> bool {
        let (version, switch) = (self.version.load(Ordering::Relaxed), self.switch.load(Ordering::Relaxed));
        let (before, after): (M, M) = (self.before.load(), self.after.load());
        match version {
            _ if version > END_OF_TIME / 2 => false,
            _ if version % 2 == 0 => self.current.load::<M>().is_for(quota),
            _ => {
                earlier.is_some_and(|earlier| before.is_for(&earlier))
                    && before.changed(quota).is_ok_and(|changed| changed.to_words() == after.to_words())
                    && (switch <= END_OF_TIME || switch == undecided(version))
            }
        }
    }
}
