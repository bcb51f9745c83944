//! The time stamp counter (TSC) of x86-64, read in line and kept going across a suspend.
//!
//! Some sleep states set the TSC back to zero. To notice that cheaply, time is cut into *epochs* of
//! 2^32 ticks, one to four seconds. A read compares its epoch with the last one seen. The first read
//! in another epoch compares the TSC with the system's clock, and corrects it if it has jumped.

use std::sync::{
    Once,
    atomic::{AtomicU64, Ordering},
};

use super::system::since_boot;
use crate::math::mul_high;

/// How far, in nanoseconds, the TSC may part from the system's clock between two comparisons.
const TOLERANCE: u64 = 100_000_000;

/// A comparison that took longer than this many nanoseconds was interrupted, and measures nothing.
const QUICK: u64 = 1_000_000;

/// The process has one TSC, so all its limiters share one correction.
static CORRECTION: Correction = Correction::new();

/// Each word is valid alone and publishes nothing, so all access is Relaxed.
struct Correction {
    /// What is added to the TSC, wrapping. Its low 16 bits are also those of the last epoch seen, so
    /// that one load gives both. That adds one tick in each epoch.
    offset: AtomicU64,
    /// The time shown less the system's time, wrapping, when the two last agreed.
    lead: AtomicU64,
}

/// One reading of the TSC, between two of the system's clock.
struct Sample {
    before: u64,
    ticks: u64,
    after: u64,
}

impl Correction {
    const fn new() -> Self {
        Self { offset: AtomicU64::new(0), lead: AtomicU64::new(0) }
    }

    /// Moves on to the epoch of a new sample, and gives the time of that sample.
    fn enter_epoch(&self, scale: u64, sample: impl FnOnce() -> Sample) -> u64 {
        let (offset, lead) = (self.offset.load(Ordering::Relaxed), self.lead.load(Ordering::Relaxed));
        let Sample { before, ticks, after } = sample();
        let shown = mul_high(ticks.wrapping_add(offset), scale);
        let (earliest, latest) = (before.wrapping_add(lead), after.wrapping_add(lead));
        let expected = shown.max(earliest).min(latest);
        let corrected = if shown.abs_diff(expected) > TOLERANCE {
            (((u128::from(expected) << 64) / u128::from(scale)) as u64).wrapping_sub(ticks)
        } else {
            if after.wrapping_sub(before) < QUICK {
                self.lead.store(shown.wrapping_sub(after), Ordering::Relaxed);
            }
            offset
        };
        let to_epoch = ((ticks >> 32) as u16).wrapping_sub(corrected as u16).cast_signed();
        let next = corrected.wrapping_add_signed(to_epoch.into());
        // If another thread came first, its offset is as good.
        let _ = self.offset.compare_exchange(offset, next, Ordering::Relaxed, Ordering::Relaxed);
        mul_high(ticks.wrapping_add(next), scale)
    }
}

/// The TSC as a clock. quanta's own two calls are not inlined into other crates.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tsc {
    /// Nanoseconds in a tick, with 64 fraction bits.
    scale: u64,
}

impl Tsc {
    /// `None` unless quanta chose the TSC and it runs above 1 GHz. Its system clock has a scale of
    /// exactly one, which does not fit.
    pub(super) fn new(calibrated: &quanta::Clock) -> Option<Self> {
        static FIRST: Once = Once::new();
        let scale = calibrated.delta_as_nanos(0, 1 << 48).checked_mul(1 << 16)?;
        FIRST.call_once(|| {
            let Sample { ticks, after, .. } = sample();
            CORRECTION.lead.store(mul_high(ticks, scale).wrapping_sub(after), Ordering::Relaxed);
        });
        (scale > 0).then_some(Self { scale })
    }

    /// The time, or `None` at the start of an epoch, until some thread has called [`read`](Self::read).
    #[inline(always)]
    pub(crate) fn try_read(&self) -> Option<u64> {
        let offset = CORRECTION.offset.load(Ordering::Relaxed);
        let (epoch, low) = rdtsc();
        (epoch as u16 == offset as u16).then(|| mul_high((epoch << 32 | low).wrapping_add(offset), self.scale))
    }

    #[inline(always)]
    pub(crate) fn read(self) -> u64 {
        self.try_read().unwrap_or_else(|| self.read_in_new_epoch())
    }

    pub(super) fn read_in_order(self) -> u64 {
        await_loads();
        self.read()
    }

    #[cold]
    #[inline(never)]
    fn read_in_new_epoch(self) -> u64 {
        CORRECTION.enter_epoch(self.scale, sample)
    }
}

fn sample() -> Sample {
    let before = since_boot();
    await_loads();
    let (epoch, low) = rdtsc();
    Sample { before, ticks: epoch << 32 | low, after: since_boot() }
}

/// The high and the low half of the TSC. The intrinsic would join them, at two more instructions a read.
#[inline(always)]
fn rdtsc() -> (u64, u64) {
    let (high, low);
    // SAFETY: RDTSC writes these two registers and nothing else, and every x86-64 processor has it.
    unsafe { std::arch::asm!("rdtsc", out("rdx") high, out("rax") low, options(nomem, nostack, preserves_flags)) };
    (high, low)
}

fn await_loads() {
    // SAFETY: LFENCE touches no memory and is part of SSE2, which every x86-64 processor has.
    unsafe { std::arch::x86_64::_mm_lfence() };
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const DAY: u64 = 86_400 * SECOND;

    /// Two ticks a nanosecond.
    const SCALE: u64 = 1 << 63;

    /// What a read gives when the system's clock shows `time` and the TSC `ticks`.
    fn read(correction: &Correction, time: u64, ticks: u64) -> u64 {
        let offset = correction.offset.load(Ordering::Relaxed);
        if (ticks >> 32) as u16 == offset as u16 {
            return mul_high(ticks.wrapping_add(offset), SCALE);
        }
        correction.enter_epoch(SCALE, || Sample { before: time, ticks, after: time })
    }

    #[test]
    fn time_goes_on_when_a_suspend_resets_the_counter() {
        for restart in [0, 7 * SECOND, 900 * DAY] {
            let correction = Correction::new();
            assert!(read(&correction, 30 * DAY, 60 * DAY).abs_diff(30 * DAY) < 20_000);
            let resumed = 30 * DAY + 3_600 * SECOND;
            for later in (0..10 * SECOND).step_by(10_000_000) {
                let shown = read(&correction, resumed + later, restart + 2 * later);
                assert!(shown.abs_diff(resumed + later) < 100_000, "{later} ns after a restart at {restart}");
            }
        }
    }

    #[test]
    fn a_counter_that_only_drifts_is_left_alone() {
        let correction = Correction::new();
        for time in (0..DAY).step_by(SECOND as usize) {
            let drifted = time + time / 10_000;
            assert!((drifted..drifted + 30_000).contains(&read(&correction, time, 2 * drifted)));
        }
    }

    #[test]
    fn cores_that_disagree_do_not_push_the_time_on() {
        for skew in [SECOND / 20, 3 * SECOND] {
            let correction = Correction::new();
            for step in 0..100_000 {
                let time = 10 * SECOND + step * 1_000_000;
                let shown = read(&correction, time, 2 * (time - step % 2 * skew));
                assert!(shown.abs_diff(time) <= skew + 100_000, "step {step}");
            }
        }
    }
}
