//! What a limiter asks of the operating system and the processor.

use crate::Error;

/// Below this many bytes, neither the machine's free memory nor huge pages are worth a system call.
#[cfg(target_os = "linux")]
const HUGE_PAGE: usize = 2 << 20;

/// `len` default values whose pages have all been written, so that no later access faults.
pub(crate) fn resident<T: Default>(len: usize) -> Result<Box<[T]>, Error> {
    let bytes = len.saturating_mul(size_of::<T>());
    ensure_available(bytes)?;
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| too_large(bytes, "which the system refused"))?;
    // The compiler must not turn what follows into a request for lazily zeroed pages.
    let _start: *mut T = std::hint::black_box(values.as_mut_ptr());
    #[cfg(target_os = "linux")]
    advise_huge_pages(_start.cast(), bytes);
    values.resize_with(len, T::default);
    Ok(values.into_boxed_slice())
}

fn too_large(bytes: usize, why: &str) -> Error {
    Error::new(format!("this needs {} MiB of memory, {why}; lower max_keys", bytes.div_ceil(1 << 20)))
}

/// Refuses `bytes` that the machine or the container does not have. Linux would grant them, and
/// kill the process once they were touched.
pub(crate) fn ensure_available(bytes: usize) -> Result<(), Error> {
    #[cfg(target_os = "linux")]
    if bytes >= HUGE_PAGE {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        if let Some(free) = available(&read("/proc/meminfo"), &read("/sys/fs/cgroup/memory.max"))
            && bytes as u64 > free
        {
            return Err(too_large(bytes, &format!("and {} MiB are available", free >> 20)));
        }
    }
    if bytes > isize::MAX as usize {
        return Err(too_large(bytes, "more than can be addressed"));
    }
    Ok(())
}

/// The lower of the machine's available memory and the container's limit, in bytes.
#[cfg(target_os = "linux")]
fn available(meminfo: &str, cgroup_max: &str) -> Option<u64> {
    let kib = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    let machine = kib.and_then(|kib| kib.trim().parse::<u64>().ok()).map(|kib| kib << 10);
    machine.into_iter().chain(cgroup_max.trim().parse().ok()).min()
}

/// Asks for huge pages, which spare a large table a TLB miss on each check. A refusal is harmless.
#[cfg(target_os = "linux")]
fn advise_huge_pages(start: *mut u8, bytes: usize) {
    if let Some(pages) = huge_pages_within(start.addr(), bytes) {
        // SAFETY: the range lies inside the caller's allocation, and this advice changes neither
        // its contents nor its protection.
        unsafe { libc::madvise(start.with_addr(pages.start).cast(), pages.len(), libc::MADV_HUGEPAGE) };
    }
}

/// The addresses of the whole huge pages among `bytes` from `start`, if there are any.
#[cfg(target_os = "linux")]
fn huge_pages_within(start: usize, bytes: usize) -> Option<std::ops::Range<usize>> {
    let pages = start.checked_next_multiple_of(HUGE_PAGE)?..(start + bytes) / HUGE_PAGE * HUGE_PAGE;
    (!pages.is_empty()).then_some(pages)
}

/// Starts to load the cache line of `_value`, on processors where stable Rust can.
#[inline(always)]
pub(crate) fn prefetch<T>(_value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no visible effect, and is part of SSE, which every x86-64 processor has.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(_value).cast());
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_lower_of_machine_and_container_counts() {
        let meminfo = "MemTotal:  9000 kB\nMemAvailable:    2000 kB\n";
        assert_eq!(available(meminfo, "max\n"), Some(2_048_000));
        assert_eq!(available(meminfo, "4096\n"), Some(4096));
        assert_eq!(available("", ""), None);
    }

    #[test]
    fn advice_stays_inside_the_allocation() {
        const PAGE: usize = HUGE_PAGE;
        assert_eq!(huge_pages_within(PAGE, PAGE), Some(PAGE..2 * PAGE));
        assert_eq!(huge_pages_within(PAGE + 1, 4 * PAGE), Some(2 * PAGE..5 * PAGE));
        assert_eq!(huge_pages_within(PAGE + 1, 2 * PAGE - 2), None);
        assert_eq!(huge_pages_within(PAGE + 1, 64), None);
    }
}
