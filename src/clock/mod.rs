//! Where time comes from.

mod counter;
mod manual;
mod pause;
mod system;
mod timeline;
#[cfg(target_arch = "x86_64")]
mod tsc;

use std::{
    fmt,
    panic::RefUnwindSafe,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use manual::ManualClock;
use pause::Pauses;
pub(crate) use system::coarse;
pub(crate) use timeline::Timeline;
#[cfg(feature = "file")]
pub(crate) use {system::since_boot, timeline::unix_now};

/// The clocks that a check reads without asking a [`Clock`] for its kind.
#[derive(Clone, Copy, Debug)]
pub(crate) enum InlineClock {
    #[cfg(target_arch = "x86_64")]
    Tsc(tsc::Tsc),
    Coarse,
}

/// The latest time that the core handles, in nanoseconds: the year 2262 in Unix time.
pub(crate) const END_OF_TIME: u64 = u64::MAX >> 1;

/// `duration` in nanoseconds, saturating at [`END_OF_TIME`].
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().min(u128::from(END_OF_TIME)) as u64
}

/// A limiter's source of time.
///
/// The default is the processor's counter where the Linux kernel keeps its own time by it, and the
/// system's monotonic clock elsewhere. Tests use a [`ManualClock`].
#[derive(Clone, Debug)]
pub struct Clock(Source);

#[derive(Clone, Debug)]
enum Source {
    #[cfg(target_arch = "x86_64")]
    Tsc(tsc::Tsc),
    Counter(&'static quanta::Clock),
    Monotonic,
    Coarse,
    Manual(ManualClock),
    Pausable(Arc<(Clock, Pauses)>),
    #[cfg_attr(not(feature = "file"), allow(dead_code))]
    File(Arc<dyn TimeSource>),
}

/// The time of a table in a file, which is the same in all the processes that share it.
pub(crate) trait TimeSource: Send + Sync + RefUnwindSafe {
    /// Unix time in nanoseconds. Unless it is `in_order`, the reading may be taken before earlier loads finish.
    fn read(&self, in_order: bool) -> u64;
    fn is_manual(&self) -> bool;
}

impl fmt::Debug for dyn TimeSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Clock {
    /// The processor's counter (the TSC on x86-64), whether or not the kernel trusts it.
    ///
    /// It is calibrated once in each process, which takes from a millisecond to 200. On a processor
    /// without a steady counter this is the system's monotonic clock.
    pub fn tsc() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(tsc) = tsc::Tsc::new(counter::calibrated()) {
            return Self(Source::Tsc(tsc));
        }
        Self(Source::Counter(counter::calibrated()))
    }

    /// The system's monotonic clock, as [`Instant`](std::time::Instant) reads it.
    pub fn monotonic() -> Self {
        Self(Source::Monotonic)
    }

    /// A clock that is cheaper to read, and advances in steps of 1 to 10 ms: the kernel's tick.
    ///
    /// It starts no thread. An admitted request is charged as if it had come at the last step, so
    /// in any span of time a key can get as much as its limit allows in a span one step longer.
    /// Denials stay exact, since each is confirmed on the precise clock, which makes them slower than on
    /// the default clock. So nothing is denied that would fit, and a retry after `retry_after` passes.
    ///
    /// On other systems than Linux it is the [monotonic](Self::monotonic) clock.
    pub fn coarse() -> Self {
        Self(if cfg!(target_os = "linux") { Source::Coarse } else { Source::Monotonic })
    }

    #[cfg(feature = "file")]
    pub(crate) fn from_source(source: Arc<dyn TimeSource>) -> Self {
        Self(Source::File(source))
    }

    #[cfg(feature = "file")]
    pub(crate) fn into_manual(self) -> Option<ManualClock> {
        if let Source::Manual(clock) = self.0 { Some(clock) } else { None }
    }

    /// Whether this is the time of a file. Each file has its own.
    #[inline(always)]
    pub(crate) fn is_of_file(&self) -> bool {
        cfg!(feature = "file") && matches!(self.0, Source::File(_))
    }

    /// This clock, less the time for which it is [paused](Self::pause).
    pub(crate) fn pausable(self) -> Self {
        Self(Source::Pausable(Arc::new((self, Pauses::default()))))
    }

    /// Stops a [pausable](Self::pausable) clock for `length` nanoseconds.
    pub(crate) fn pause(&self, length: u64) {
        if let Source::Pausable(pausable) = &self.0 {
            pausable.1.pause(pausable.0.read_in_order(), length);
        }
    }

    /// The nanoseconds for which this clock will still stand.
    pub(crate) fn paused_for(&self) -> u64 {
        let Source::Pausable(pausable) = &self.0 else { return 0 };
        pausable.1.apply(pausable.0.read_in_order()).1
    }

    pub(crate) fn inline(&self) -> Option<InlineClock> {
        match &self.0 {
            #[cfg(target_arch = "x86_64")]
            Source::Tsc(tsc) => Some(InlineClock::Tsc(*tsc)),
            Source::Coarse => Some(InlineClock::Coarse),
            _ => None,
        }
    }

    /// Nanoseconds since some moment. The processor may take the reading before earlier loads finish,
    /// and a [coarse](Self::is_coarse) clock is behind by up to a step.
    #[inline(always)]
    pub(crate) fn read(&self) -> u64 {
        self.read_or_else(false, |file| file.read(false))
    }

    /// As [`read`](Self::read) or [`read_in_order`](Self::read_in_order), but the time of a file is left to `of_file`.
    /// That costs the other clocks no further test.
    #[inline(always)]
    pub(crate) fn read_or_else(&self, in_order: bool, of_file: impl FnOnce(&dyn TimeSource) -> u64) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if let Source::Tsc(tsc) = &self.0 {
            return if in_order { tsc.read_in_order() } else { tsc.read() };
        } else {
            // Otherwise the compiler merges the two tests, and puts another clock first.
            crate::memory::cold_path();
        }
        match &self.0 {
            #[cfg(target_arch = "aarch64")]
            Source::Counter(clock) if !in_order => counter::read(clock),
            Source::Coarse if !in_order => system::coarse(),
            Source::File(source) if cfg!(feature = "file") => of_file(&**source),
            _ => self.read_in_order(),
        }
    }

    /// As [`read`](Self::read), but precise and taken after earlier loads.
    #[inline(never)]
    pub(crate) fn read_in_order(&self) -> u64 {
        match &self.0 {
            #[cfg(target_arch = "x86_64")]
            Source::Tsc(tsc) => tsc.read_in_order(),
            Source::Counter(clock) => counter::read_in_order(clock),
            Source::Monotonic => system::monotonic(),
            Source::Coarse => system::exact_for_coarse(),
            Source::Manual(clock) => clock.read(),
            Source::File(source) => source.read(true),
            Source::Pausable(pausable) => pausable.1.apply(pausable.0.read_in_order()).0,
        }
    }

    /// Whether a reading of this clock is also a reading of `other`.
    #[inline]
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Source::Manual(this), Source::Manual(other)) => this.is(other),
            (Source::Pausable(this), Source::Pausable(other)) => Arc::ptr_eq(this, other),
            (Source::File(this), Source::File(other)) => Arc::ptr_eq(this, other),
            (this, other) => std::mem::discriminant(this) == std::mem::discriminant(other),
        }
    }

    pub(crate) fn is_manual(&self) -> bool {
        match &self.0 {
            Source::Pausable(pausable) => pausable.0.is_manual(),
            Source::File(source) => source.is_manual(),
            source => matches!(source, Source::Manual(_)),
        }
    }

    /// Whether [`read`](Self::read) can be so far behind that it must not decide a denial.
    #[inline(always)]
    pub(crate) fn is_coarse(&self) -> bool {
        matches!(self.0, Source::Coarse)
    }
}

impl Default for Clock {
    fn default() -> Self {
        static TRUSTED: OnceLock<bool> = OnceLock::new();
        if *TRUSTED.get_or_init(counter::kernel_trusts_it) { Self::tsc() } else { Self::monotonic() }
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self(Source::Manual(clock))
    }
}
