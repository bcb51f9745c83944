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
