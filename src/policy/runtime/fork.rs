//! Keeps a child that is forked during another thread's reload from waiting for that thread, which it does not have.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// A lock that holds the id of its holder's process, or zero. So a child takes over what its parent held.
#[derive(Default)]
pub(crate) struct ProcessLock(AtomicU32);

pub(crate) struct Held<'a>(&'a ProcessLock);

impl ProcessLock {
    pub(crate) fn lock(&self) -> Held<'_> {
        let process = std::process::id();
        // Acquire pairs with the store in `unlock`.
        while self.0.swap(process, Ordering::Acquire) == process {
            std::thread::sleep(Duration::from_micros(200));
        }
        Held(self)
    }

    #[cfg(feature = "file")]
    pub(crate) fn try_lock(&self) -> Option<Held<'_>> {
        let process = std::process::id();
        (self.0.swap(process, Ordering::Acquire) != process).then(|| Held(self))
    }

    fn unlock(&self) {
        self.0.store(0, Ordering::Release);
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.unlock();
    }
}

/// Runs `work` while no thread forks. It is for short work under a lock that a child could not take over,
/// such as that of a limiter's quota.
pub(crate) fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    static FORKS: ProcessLock = ProcessLock(AtomicU32::new(0));
    #[cfg(unix)]
    {
        use std::sync::atomic::AtomicBool;
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        unsafe extern "C" {
            fn pthread_atfork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) -> i32;
        }
        extern "C" fn before() {
            std::mem::forget(FORKS.lock());
        }
        extern "C" fn after() {
            FORKS.unlock();
        }
        if !IS_REGISTERED.swap(true, Ordering::Relaxed) {
            // SAFETY: that is the function's signature, and the handlers do not unwind. The child's only stores a word.
            unsafe { pthread_atfork(before, after, after) };
        }
    }
    let _held = FORKS.lock();
    work()
}
