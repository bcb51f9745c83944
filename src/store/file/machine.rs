//! The time since the machine started, as every process on it reads it.
//!
//! That is `CLOCK_BOOTTIME`, which counts suspends and is never stepped, less the shift of the process's
//! time namespace. It costs twice as much to read as the processor's counter, so each thread reads it once
//! a millisecond and counts on from there. A counter that is calibrated 0.01% wrong then puts processes
//! 0.1 µs apart.

use std::{
    cell::Cell,
    io,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use super::system;
use crate::{Clock, clock::since_boot};

/// For how many nanoseconds a thread counts on from one reading.
const ANCHOR_LIFE: u64 = 1_000_000;

/// A reading that took more nanoseconds than this was interrupted, and is not counted on from.
const QUICK: u64 = 2_000;

thread_local! {
    /// The counter and the machine's time at one moment. No counter starts near the first value.
    static ANCHOR: Cell<(u64, u64)> = const { Cell::new((3 << 62, 0)) };
}

/// The namespace's shift, and the process that read it. A forked child can be in another namespace.
static SHIFT: AtomicU64 = AtomicU64::new(0);
static SHIFT_READ_BY: AtomicU32 = AtomicU32::new(0);

#[derive(Clone)]
pub(super) struct MachineClock {
    counter: Clock,
}

impl MachineClock {
    pub(super) fn new() -> io::Result<Self> {
        SHIFT.store(system::namespace_shift()?, SeqCst);
        SHIFT_READ_BY.store(std::process::id(), SeqCst);
        Ok(Self { counter: Clock::default() })
    }

    /// In nanoseconds. Unless it is `in_order`, the reading may be taken before earlier loads finish.
    #[inline(always)]
    pub(super) fn read(&self, in_order: bool) -> u64 {
        let counter = if in_order { self.counter.read_in_order() } else { self.counter.read() };
        let (anchor, time) = ANCHOR.get();
        // A counter that has gone back, as after a suspend, wraps to a long time.
        match counter.wrapping_sub(anchor) {
            elapsed @ ..ANCHOR_LIFE => time.wrapping_add(elapsed),
            _ => self.read_anew(),
        }
    }

    #[cold]
    #[inline(never)]
    fn read_anew(&self) -> u64 {
        let process = std::process::id();
        if SHIFT_READ_BY.load(SeqCst) != process {
            // A child that can no longer read /proc is taken to be in its parent's namespace.
            if let Ok(shift) = system::namespace_shift() {
                SHIFT.store(shift, SeqCst);
            }
            SHIFT_READ_BY.store(process, SeqCst);
        }
        let before = self.counter.read_in_order();
        let time = since_boot().wrapping_sub(SHIFT.load(SeqCst));
        let after = self.counter.read_in_order();
        if after.wrapping_sub(before) < QUICK {
            ANCHOR.set((after, time));
        }
        time
    }
}
