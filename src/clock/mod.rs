//! Where time comes from.

mod manual;
mod timeline;
mod tsc;

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

pub use manual::ManualClock;
pub(crate) use timeline::Timeline;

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
    Tsc(tsc::Inline),
    Counter(&'static quanta::Clock),
    Monotonic(Instant),
    Manual(ManualClock),
}

impl Clock {
    /// The processor's counter (the TSC on x86-64), whether or not the kernel trusts it.
    ///
    /// It is calibrated once in each process, which takes from a millisecond to 200. On a processor
    /// without a steady counter this is the system's monotonic clock.
    pub fn tsc() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(inline) = tsc::Inline::new() {
            return Self(Source::Tsc(inline));
        }
        Self(Source::Counter(tsc::calibrated()))
    }

    /// The system's monotonic clock, as [`Instant`] reads it.
    pub fn monotonic() -> Self {
        static START: OnceLock<Instant> = OnceLock::new();
        Self(Source::Monotonic(*START.get_or_init(Instant::now)))
    }

    /// Nanoseconds since some moment. The processor may take the reading before earlier loads finish.
    #[inline(always)]
    pub(crate) fn read(&self) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if let Source::Tsc(tsc) = &self.0 {
            return tsc.read();
        }
        self.read_in_order()
    }

    /// As [`read`](Self::read), but taken after earlier loads.
    #[inline(never)]
    pub(crate) fn read_in_order(&self) -> u64 {
        match &self.0 {
            #[cfg(target_arch = "x86_64")]
            Source::Tsc(tsc) => tsc.read_in_order(),
            Source::Counter(clock) => clock.delta_as_nanos(0, clock.raw()),
            Source::Monotonic(start) => nanos(start.elapsed()),
            Source::Manual(clock) => clock.read(),
        }
    }

    /// Whether a reading of this clock is also a reading of `other`.
    #[inline]
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Source::Manual(this), Source::Manual(other)) => this.is(other),
            (this, other) => std::mem::discriminant(this) == std::mem::discriminant(other),
        }
    }

    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.0, Source::Manual(_))
    }
}

impl Default for Clock {
    fn default() -> Self {
        static TRUSTED: OnceLock<bool> = OnceLock::new();
        if *TRUSTED.get_or_init(tsc::kernel_trusts_it) { Self::tsc() } else { Self::monotonic() }
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self(Source::Manual(clock))
    }
}
