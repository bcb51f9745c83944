//! The processor's counter, as quanta calibrates it.

use std::sync::OnceLock;

pub(super) fn calibrated() -> &'static quanta::Clock {
    static CLOCK: OnceLock<quanta::Clock> = OnceLock::new();
    CLOCK.get_or_init(quanta::Clock::new)
}

/// Linux leaves the counter when it sees it drift or differ between cores. No other system says.
pub(super) fn kernel_trusts_it() -> bool {
    cfg!(target_os = "linux")
        && std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource")
            .is_ok_and(|source| matches!(source.trim(), "tsc" | "arch_sys_counter"))
}

/// Reads the TSC in line. quanta's two calls are not inlined into other crates.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub(super) struct Inline {
    /// Nanoseconds in a tick, with 64 fraction bits.
    scale: u64,
}

#[cfg(target_arch = "x86_64")]
impl Inline {
    /// `None` unless quanta chose the TSC and it runs above 1 GHz. Its system clock has a scale of
    /// exactly one, which does not fit.
    pub(super) fn new() -> Option<Self> {
        calibrated().delta_as_nanos(0, 1 << 48).checked_mul(1 << 16).map(|scale| Self { scale })
    }

    #[inline(always)]
    pub(super) fn read(self) -> u64 {
        // SAFETY: RDTSC touches no memory, and every x86-64 processor has it.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        crate::math::mul_high(ticks, self.scale)
    }

    pub(super) fn read_in_order(self) -> u64 {
        // SAFETY: LFENCE touches no memory and is part of SSE2, which every x86-64 processor has.
        unsafe { std::arch::x86_64::_mm_lfence() };
        self.read()
    }
}
