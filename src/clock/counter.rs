//! The processor's counter, as quanta calibrates it.

use std::sync::OnceLock;

pub(super) fn calibrated() -> &'static quanta::Clock {
    static CLOCK: OnceLock<quanta::Clock> = OnceLock::new();
    CLOCK.get_or_init(quanta::Clock::new)
}

#[inline]
pub(super) fn read(clock: &quanta::Clock) -> u64 {
    clock.delta_as_nanos(0, clock.raw())
}

/// An Arm processor may read its counter before earlier loads finish, and quanta has no barrier against that.
pub(super) fn read_in_order(clock: &quanta::Clock) -> u64 {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the barriers only wait, and every aarch64 processor has them.
    unsafe {
        std::arch::asm!("dsb ld", "isb", options(nostack, preserves_flags));
    }
    read(clock)
}

/// Linux leaves the counter when it sees it drift or differ between cores. No other system says.
pub(super) fn kernel_trusts_it() -> bool {
    cfg!(target_os = "linux")
        && std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource")
            .is_ok_and(|source| matches!(source.trim(), "tsc" | "arch_sys_counter"))
}
