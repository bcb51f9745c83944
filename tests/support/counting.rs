//! An allocator that counts what each thread asks for. Include it by `#[path]` to install it.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

#[derive(Clone, Copy, Debug)]
pub struct Used {
    pub allocations: usize,
    /// Bytes allocated less bytes freed, wrapping.
    pub held: usize,
}

thread_local! {
    static USED: Cell<Used> = const { Cell::new(Used { allocations: 0, held: 0 }) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Used { allocations, held } = USED.get();
        USED.set(Used { allocations: allocations + 1, held: held.wrapping_add(layout.size()) });
        // SAFETY: the caller keeps to the contract of `alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let used = USED.get();
        USED.set(Used { held: used.held.wrapping_sub(layout.size()), ..used });
        // SAFETY: the pointer came from `System` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `work`, and tells what this thread allocated meanwhile.
pub fn measure<T>(work: impl FnOnce() -> T) -> (T, Used) {
    let before = USED.get();
    let result = work();
    let after = USED.get();
    (result, Used { allocations: after.allocations - before.allocations, held: after.held.wrapping_sub(before.held) })
}
