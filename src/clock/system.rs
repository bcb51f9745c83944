//! The operating system's clocks, in nanoseconds. Other systems than Linux have one for all uses.

use std::{sync::OnceLock, time::Instant};

use super::nanos;

/// The monotonic clock, from the first call on.
pub(crate) fn monotonic() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    nanos(START.get_or_init(Instant::now).elapsed())
}

#[cfg(all(not(target_os = "linux"), any(target_arch = "x86_64", feature = "file")))]
pub(crate) use monotonic as since_boot;
#[cfg(not(target_os = "linux"))]
pub(crate) use {monotonic as coarse, monotonic as exact_for_coarse};

/// A monotonic clock that also counts the time in which the machine is suspended.
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", feature = "file")))]
pub(crate) fn since_boot() -> u64 {
    read(libc::CLOCK_BOOTTIME)
}

/// What [`exact_for_coarse`] showed at the kernel's last tick.
#[cfg(target_os = "linux")]
#[inline(always)]
pub(crate) fn coarse() -> u64 {
    read(libc::CLOCK_MONOTONIC_COARSE)
}

#[cfg(target_os = "linux")]
pub(super) fn exact_for_coarse() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

#[cfg(target_os = "linux")]
#[inline(always)]
fn read(clock: libc::clockid_t) -> u64 {
    // SAFETY: a timespec is integers, for which zero is valid. The call writes only to it.
    let time = unsafe {
        let mut time = std::mem::zeroed();
        libc::clock_gettime(clock, &mut time);
        time
    };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
