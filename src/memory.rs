//! What a limiter asks of the operating system and the processor.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::Error;

/// The smallest page of any system.
pub(crate) const PAGE: usize = 4 << 10;

/// Below this many bytes, neither the machine's free memory nor huge pages are worth a system call.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A smaller block is left to the allocator, which soon has another use for it.
#[cfg(target_os = "linux")]
const LARGE_BLOCK: usize = 128 << 10;

pub(crate) fn too_large(bytes: usize, why: &str) -> Error {
    Error::of(
        crate::ErrorKind::OutOfMemory,
        format!("this needs {} MiB of memory, {why}; lower max_keys", bytes.div_ceil(1 << 20)),
    )
}

/// Refuses `bytes` that the machine or a control group does not have. Linux would grant them, and
/// kill the process once they were touched.
pub(crate) fn ensure_available(bytes: usize) -> Result<(), Error> {
    if bytes > isize::MAX as usize {
        return Err(too_large(bytes, "more than can be addressed"));
    }
    match available(bytes).unwrap_or(usize::MAX).saturating_sub(ALL_UNTOUCHED.load(SeqCst)) {
        left if bytes > left => Err(too_large(bytes, &format!("and {} MiB are available", left >> 20))),
        _ => Ok(()),
    }
}

/// What the system says is left. It has no bound where the system does not say, or `_bytes` are too few to ask.
/// It fails if the system could say but cannot be asked now, as when a flood has used up the descriptors.
fn available(_bytes: usize) -> io::Result<usize> {
    #[cfg(target_os = "linux")]
    if _bytes >= HUGE_PAGE {
        let failure = std::cell::Cell::new(None);
        let free = linux::available(|path| {
            std::fs::read_to_string(path).unwrap_or_else(|why| {
                if !matches!(why.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) {
                    failure.set(Some(why));
                }
                String::new()
            })
        });
        return failure.take().map_or(Ok(free.and_then(|free| free.try_into().ok()).unwrap_or(usize::MAX)), Err);
    }
    Ok(usize::MAX)
}

/// Refuses a step of a table's own growth that would take more than half of the memory or disk that is `left`.
pub(crate) fn ensure_half(bytes: usize, left: usize, of: &str) -> Result<(), Error> {
    if bytes <= left / 2 {
        return Ok(());
    }
    let (bytes, left) = (bytes.div_ceil(1 << 20), left >> 20);
    let why = format!("its next step takes {bytes} MiB, which is over half of the {left} MiB of {of} that are left");
    Err(Error::of(crate::ErrorKind::OutOfMemory, why))
}

/// The sum of every [`Untouched`] of this process.
static ALL_UNTOUCHED: AtomicUsize = AtomicUsize::new(0);

/// The bytes that one table has grown into and may not have touched yet. The system does not count them as used,
/// so several tables could each be granted the same memory.
#[derive(Debug, Default)]
pub(crate) struct Untouched(AtomicUsize);

impl Untouched {
    /// Sets `bytes` aside, if they are at most half of what is left. Threads that race for one step count it once.
    pub(crate) fn set_aside(&self, bytes: usize) -> Result<(), Error> {
        let unknown =
            |why| Error::of(crate::ErrorKind::OutOfMemory, format!("the memory that is left is unknown: {why}"));
        let available = available(bytes).map_err(unknown)?;
        // The sum rises first and falls last, so it is never too low.
        let others = ALL_UNTOUCHED.fetch_add(bytes, SeqCst).saturating_sub(self.0.load(SeqCst));
        let verdict = ensure_half(bytes, available.saturating_sub(others), "memory");
        let counted_twice = if verdict.is_ok() { self.0.fetch_max(bytes, SeqCst).min(bytes) } else { bytes };
        ALL_UNTOUCHED.fetch_sub(counted_twice, SeqCst);
        verdict
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.load(SeqCst) == 0
    }

    /// Counts up to `bytes` as touched, and gives how many are then left, unless there were none.
    pub(crate) fn take(&self, bytes: usize) -> Option<usize> {
        let before = self.0.fetch_update(SeqCst, SeqCst, |left| (left > 0).then(|| left.saturating_sub(bytes))).ok()?;
        ALL_UNTOUCHED.fetch_sub(before.min(bytes), SeqCst);
        Some(before.saturating_sub(bytes))
    }
}

impl Drop for Untouched {
    fn drop(&mut self) {
        self.take(usize::MAX);
    }
}

/// Asks for huge pages, which spare a large table a TLB miss on each check. A refusal is harmless.
/// If there is a whole huge page among the bytes, `_start` is aligned to a page.
pub(crate) fn advise_huge_pages(_start: *mut u8, _bytes: usize) {
    #[cfg(target_os = "linux")]
    if _bytes >= HUGE_PAGE {
        // SAFETY: the range lies inside the caller's allocation, and this advice changes neither
        // its contents nor its protection.
        unsafe { libc::madvise(_start.cast(), _bytes - _bytes % HUGE_PAGE, libc::MADV_HUGEPAGE) };
    }
}

/// Gives the pages of a block that is about to be freed back to the system. Once glibc has freed one large block, it
/// takes the next ones from heaps that it keeps.
///
/// # Safety
/// The caller owns the bytes, and has no more use for what they hold.
pub(crate) unsafe fn give_back(_start: *mut u8, _bytes: usize) {
    #[cfg(target_os = "linux")]
    if _bytes >= LARGE_BLOCK {
        // SAFETY: it takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let skipped = _start.addr().next_multiple_of(page) - _start.addr();
        let length = _bytes.saturating_sub(skipped) / page * page;
        // SAFETY: these are whole pages inside the block. They stay mapped, and read as zeroes from now on.
        unsafe { libc::madvise(_start.wrapping_add(skipped).cast(), length, libc::MADV_DONTNEED) };
    }
}

/// Has the compiler lay out the code, and share out the registers, in favour of the caller's other branches.
#[cold]
#[inline(always)]
pub(crate) fn cold_path() {}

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

    /// The least that is left, in bytes, of the machine's memory, of this process's own limits and of the limit
    /// of each control group above it. `read` gives a file's text, or nothing.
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
        let limits = read(Path::new("/proc/self/limits"));
        let own = [("Max address space", "VmSize:"), ("Max data size", "VmData:")].map(|(limit, usage)| {
            let used = || number_after(&read(Path::new("/proc/self/status")), usage).unwrap_or(0) << 10;
            Some(number_after(&limits, limit)?.saturating_sub(used()))
        });
        groups.chain(machine).chain(own.into_iter().flatten()).min()
    }

    fn number_after(text: &str, name: &str) -> Option<u64> {
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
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
        let limits = "Max data size  unlimited  unlimited  bytes\nMax address space  9000  unlimited  bytes\n";
        assert_eq!(left(&[("/proc/self/limits", limits), ("/proc/self/status", "VmSize:\t  2 kB\n")]), Some(6_952));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn memory_that_one_table_has_not_touched_is_not_granted_to_another() {
    // Nothing is mapped, and what other tests need is small beside the rest.
    let step = available(HUGE_PAGE).unwrap() / 5 * 2;
    let [first, second] = [(); 2].map(|()| Untouched::default());
    assert!(first.set_aside(step).is_ok() && first.set_aside(step).is_ok());
    assert!(second.set_aside(step).unwrap_err().to_string().contains("over half"));
    assert_eq!(first.take(PAGE), Some(step - PAGE));
    drop(first);
    assert!(second.set_aside(step).is_ok());
}
