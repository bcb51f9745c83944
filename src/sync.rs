//! Every atomic of the core comes through here, so that loom can swap it and a test can pause at it.

pub(crate) use std::sync::atomic::Ordering;

#[cfg(weirgate_loom)]
pub(crate) use loom::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicPtr, AtomicU64, fence},
};
#[cfg(not(weirgate_loom))]
pub(crate) use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicPtr, fence},
};

#[cfg(all(not(weirgate_loom), test))]
pub(crate) use pausable::AtomicU64;
#[cfg(all(not(weirgate_loom), not(test)))]
pub(crate) use std::sync::atomic::AtomicU64;

/// Stands where earlier `SeqCst` accesses must come before the `SeqCst` loads that follow. The memory model
/// promises that, but loom takes those accesses for `AcqRel`, and orders them only with a fence.
#[inline(always)]
pub(crate) fn seq_cst_for_loom() {
    #[cfg(weirgate_loom)]
    fence(Ordering::SeqCst);
}

/// A step between two system calls, at which a test can stop a process as it can at an atomic access.
#[cfg(feature = "file")]
pub(crate) fn between_system_calls() {
    #[cfg(all(not(weirgate_loom), test))]
    pausable::BEFORE_ACCESS.with_borrow_mut(|hook| hook.as_mut().map(|hook| hook()));
}

/// Locks `mutex`. No user code runs under the core's locks, so poison carries no news.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(all(not(weirgate_loom), test))]
pub(crate) mod pausable {
    use std::{cell::RefCell, ops::Deref, sync::atomic};

    thread_local! {
        /// Runs before each atomic access of this thread.
        pub(crate) static BEFORE_ACCESS: RefCell<Option<Box<dyn FnMut()>>> = const { RefCell::new(None) };
    }

    #[derive(Debug, Default)]
    pub(crate) struct AtomicU64(atomic::AtomicU64);

    impl AtomicU64 {
        pub(crate) const fn new(value: u64) -> Self {
            Self(atomic::AtomicU64::new(value))
        }
    }

    impl Deref for AtomicU64 {
        type Target = atomic::AtomicU64;

        fn deref(&self) -> &Self::Target {
            BEFORE_ACCESS.with_borrow_mut(|hook| hook.as_mut().map(|hook| hook()));
            &self.0
        }
    }
}
