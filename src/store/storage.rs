//! Owns the memory that a region lies in.

use std::{
    alloc::{Layout, alloc, dealloc},
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    ptr::{NonNull, slice_from_raw_parts_mut},
};

use super::{
    region::{Event, PADDING, Region, Shape},
    settings::SettingsCell,
};
use crate::{
    Error,
    memory::{HUGE_PAGE, advise_huge_pages, ensure_available, too_large},
    sync::AtomicU64,
    table::{Table, Watermark},
};

pub(crate) struct Storage {
    region: NonNull<Region>,
    /// A view of the region, made once. It is lent out only for as long as `self` lives.
    table: Table<'static>,
    shape: Shape,
    memory: Memory,
}

enum Memory {
    Heap(Layout),
    /// What keeps a mapping alive.
    #[cfg(feature = "file")]
    Mapped {
        _owner: std::sync::Arc<dyn Send + Sync>,
    },
}

// SAFETY: this owns its region as a `Box` would, and a region holds only atomics.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}
impl UnwindSafe for Storage {}
impl RefUnwindSafe for Storage {}

impl Storage {
    /// An empty region on the heap. Every page has been written, so that no later access faults.
    pub(crate) fn on_heap(shape: Shape) -> Result<Self, Error> {
        let bytes = shape.bytes();
        ensure_available(bytes)?;
        let refused = || too_large(bytes, "which the system refused");
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { PADDING };
        let allocation = Layout::from_size_align(bytes, alignment).map_err(|_| refused())?;
        // SAFETY: the size is above zero. `black_box` keeps the compiler from turning this and the
        // writes below into a request for lazily zeroed pages.
        let start = NonNull::new(std::hint::black_box(unsafe { alloc(allocation) })).ok_or_else(refused)?;
        advise_huge_pages(start.as_ptr(), bytes);

        let region = slice_from_raw_parts_mut(start.as_ptr().cast::<AtomicU64>(), shape.words()) as *mut Region;
        // SAFETY: `Shape::bytes` is the size of a region of this many words, the allocation is aligned
        // for it, and each field is written before anything refers to it.
        unsafe {
            (&raw mut (*region).settings).write(SettingsCell::default());
            (&raw mut (*region).watermark).write(Watermark::default());
            let words = (&raw mut (*region).words).cast::<AtomicU64>();
            (0..shape.words()).for_each(|at| words.add(at).write(AtomicU64::new(0)));
            Ok(Self::new(region, shape, Memory::Heap(allocation)))
        }
    }

    /// The region at `start`, with whatever it holds.
    ///
    /// # Safety
    /// `start` is aligned for a region. For as long as `owner` lives, [`Shape::bytes`] from there are
    /// readable and writable, and all access to them is atomic.
    #[cfg(feature = "file")]
    pub(super) unsafe fn borrowing(start: *mut u8, shape: Shape, owner: std::sync::Arc<dyn Send + Sync>) -> Self {
        let region = slice_from_raw_parts_mut(start.cast::<AtomicU64>(), shape.words()) as *mut Region;
        // SAFETY: the caller vouches for the memory, and any bytes are a valid region.
        unsafe { Self::new(region, shape, Memory::Mapped { _owner: owner }) }
    }

    /// # Safety
    /// `region` is initialized, and stays valid for as long as `memory` lives.
    unsafe fn new(region: *mut Region, shape: Shape, memory: Memory) -> Self {
        // SAFETY: the caller vouches for it.
        unsafe { Self { region: NonNull::new_unchecked(region), table: (*region).table(&shape), shape, memory } }
    }

    #[inline(always)]
    fn region(&self) -> &Region {
        // SAFETY: the region is initialized, lives as long as `self`, and is only ever shared.
        unsafe { self.region.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn settings(&self) -> &SettingsCell {
        &self.region().settings
    }

    #[inline(always)]
    pub(crate) fn table(&self) -> &Table<'_> {
        &self.table
    }

    #[inline]
    pub(crate) fn count(&self, event: Event) {
        self.region().count(&self.shape, event);
    }

    pub(crate) fn total(&self, event: Event) -> u64 {
        self.region().total(&self.shape, event)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        match self.memory {
            // SAFETY: `on_heap` allocated it so, and atomics need no drop.
            Memory::Heap(allocation) => unsafe { dealloc(self.region.as_ptr().cast(), allocation) },
            #[cfg(feature = "file")]
            Memory::Mapped { .. } => {}
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage").field("shape", &self.shape).finish_non_exhaustive()
    }
}
