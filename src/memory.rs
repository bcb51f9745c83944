//! What a limiter asks of the operating system and the processor.

use crate::Error;

/// Below this many bytes, neither the machine's free memory nor huge pages are worth a system call.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

pub(crate) fn too_large(bytes: usize, why: &str) -> Error {
    Error::of(
        crate::ErrorKind::OutOfMemory,
        format!("this needs {} MiB of memory, {why}; lower max_keys", bytes.div_ceil(1 << 20)),
    )
}

/// Refuses `bytes` that the machine or a control group does not have. Linux would grant them, and
/// kill the process once they were touched.
pub(crate) fn ensure_available(bytes: usize) -> Result<(), Error> {
    #[cfg(target_os = "linux")]
    if bytes >= HUGE_PAGE
        && let Some(free) = linux::available(|path| std::fs::read_to_string(path).unwrap_or_default())
        && bytes as u64 > free
    {
        return Err(too_large(bytes, &format!("and {} MiB are available", free >> 20)));
    }
    if bytes > isize::MAX as usize {
        return Err(too_large(bytes, "more than can be addressed"));
    }
    Ok(())
}

/// Asks for huge pages, which spare a large table a TLB miss on each check. A refusal is harmless.
/// If there is a whole huge page among the bytes, `_start` is aligned to one.
pub(crate) fn advise_huge_pages(_start: *mut u8, _bytes: usize) {
    #[cfg(target_os = "linux")]
    if _bytes >= HUGE_PAGE {
        // SAFETY: the range lies inside the caller's allocation, and this advice changes neither
        // its contents nor its protection.
        unsafe { libc::madvise(_start.cast(), _bytes - _bytes % HUGE_PAGE, libc::MADV_HUGEPAGE) };
    }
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

#[cfg(target_os = "linux")]
mod linux {
    use std::path::Path;

    /// Where a version of control groups is mounted, its files for the limit and the use, and its
    /// names for the file cache, which the kernel gives back before it kills.
    type Version = (&'static str, &'static str, &'static str, [&'static str; 2]);

    const V2: Version = ("/sys/fs/cgroup", "memory.max", "memory.current", ["inactive_file", "active_file"]);
    const V1: Version = (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ["total_inactive_file", "total_active_file"],
    );

    /// The least that is left, in bytes, of the machine's memory and of the limit of each control
    /// group above this process. `read` gives a file's text, or nothing.
    pub(super) fn available(read: impl Fn(&Path) -> String) -> Option<u64> {
        let machine = number_after(&read(Path::new("/proc/meminfo")), "MemAvailable:").map(|kib| kib << 10);
        let left_in = |group: &Path, (_, limit, usage, cache): Version| {
            let number = |file| read(&group.join(file)).trim().parse::<u64>().ok();
            let (limit, stat) = (number(limit)?, read(&group.join("memory.stat")));
            let cache: u64 = cache.iter().filter_map(|name| number_after(&stat, name)).sum();
            Some(limit.saturating_sub(number(usage).unwrap_or(0).saturating_sub(cache)))
        };
        let memberships = read(Path::new("/proc/self/cgroup"));
        let groups = memberships.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let version = match controllers {
                "" => V2,
                _ => controllers.split(',').any(|name| name == "memory").then_some(V1)?,
            };
            // A container may see only its own group, at the root of the mount.
            let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
            ancestors.filter_map(|group| left_in(&Path::new(version.0).join(group), version)).min()
        });
        groups.chain(machine).min()
    }

    fn number_after(text: &str, name: &str) -> Option<u64> {
        let mut lines = text.lines().map(str::split_whitespace);
        lines.find_map(|mut words| if words.next()? == name { words.next()?.parse().ok() } else { None })
    }

    #[test]
    fn the_least_that_is_left_under_any_limit_counts() {
        let left = |files: &[(&str, &str)]| {
            let machine = [("/proc/meminfo", "MemTotal:  9000 kB\nMemAvailable:    2000 kB\n")];
            let find = |path: &Path| files.iter().chain(&machine).find(|(name, _)| Path::new(name) == path);
            available(|path| find(path).map_or("", |(_, text)| text).to_owned())
        };
        assert_eq!(available(|_| String::new()), None);
        assert_eq!(left(&[("/proc/self/cgroup", "0::/\n"), ("/sys/fs/cgroup/memory.max", "max\n")]), Some(2_048_000));
        assert_eq!(left(&[("/proc/self/cgroup", "0::/\n"), ("/sys/fs/cgroup/memory.max", "4096\n")]), Some(4_096));
        let unit = [
            ("/proc/self/cgroup", "0::/system.slice/api.service\n"),
            ("/sys/fs/cgroup/system.slice/api.service/memory.max", "9000\n"),
            ("/sys/fs/cgroup/system.slice/memory.max", "10000\n"),
            ("/sys/fs/cgroup/system.slice/memory.current", "9500\n"),
            ("/sys/fs/cgroup/system.slice/memory.stat", "anon 9000\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!((left(&unit[..2]), left(&unit)), (Some(9_000), Some(1_000)));
        let container = [
            ("/proc/self/cgroup", "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("/sys/fs/cgroup/memory/memory.usage_in_bytes", "7000\n"),
            ("/sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n"),
        ];
        assert_eq!(left(&container), Some(1_500));
    }
}
