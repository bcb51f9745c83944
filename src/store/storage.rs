//! Owns the memory of a region and of its table's parts, and adds parts.

use std::{
    alloc::{Layout, alloc, dealloc},
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    ptr::{self, NonNull, slice_from_raw_parts_mut},
    sync::Arc,
};

use super::{
    part::{Extents, Part, Step, Words},
    region::{Event, PADDING, Region, Shape},
    settings::SettingsCell,
};
use crate::{
    Error,
    algorithm::Meter,
    memory::{HUGE_PAGE, PAGE, Untouched, advise_huge_pages, ensure_available, give_back, too_large},
    sync::{AtomicPtr, AtomicU64, Ordering::SeqCst, seq_cst_for_loom},
    table::{Common, MOST_PARTS, Table},
};

pub(crate) struct Storage {
    region: NonNull<Region>,
    /// The newest part that this process has followed. Another thread or process may have added a newer one.
    newest: AtomicPtr<Part>,
    /// Lies in the region, and owns the later parts.
    first: Arc<Part>,
    untouched: Untouched,
    shape: Shape,
    memory: Memory,
}

enum Memory {
    Heap(Layout),
    /// The file, which keeps its mapping alive.
    #[cfg_attr(not(feature = "file"), allow(dead_code))]
    File(Box<dyn Extents>),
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
            (&raw mut (*region).common).write(Common::default());
            let words = (&raw mut (*region).words).cast::<AtomicU64>();
            (0..shape.words()).for_each(|at| words.add(at).write(AtomicU64::new(0)));
            Ok(Self::new(region, shape, Memory::Heap(allocation)))
        }
    }

    /// The region at `start`, with whatever it holds.
    ///
    /// # Safety
    /// `start` is aligned for a region. For as long as `file` lives, [`Shape::bytes`] from there are
    /// readable and writable, and all access to them is atomic.
    #[cfg(feature = "file")]
    pub(super) unsafe fn borrowing(start: *mut u8, shape: Shape, file: Box<dyn Extents>) -> Self {
        let region = slice_from_raw_parts_mut(start.cast::<AtomicU64>(), shape.words()) as *mut Region;
        // SAFETY: the caller vouches for the memory, and any bytes are a valid region.
        unsafe { Self::new(region, shape, Memory::File(file)) }
    }

    /// # Safety
    /// `region` is initialized, and stays valid for as long as `memory` lives.
    unsafe fn new(region: *mut Region, shape: Shape, memory: Memory) -> Self {
        // SAFETY: the caller vouches for it.
        let (table, region) = unsafe { ((*region).table(&shape), NonNull::new_unchecked(region)) };
        let first = Arc::new(Part::first(table));
        let newest = AtomicPtr::new(Arc::as_ptr(&first).cast_mut());
        Self { region, newest, first, untouched: Untouched::default(), shape, memory }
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
    fn newest(&self) -> &Part {
        // SAFETY: `first` owns every part that this has pointed to, and frees none before it is dropped.
        unsafe { &*self.newest.load(SeqCst) }
    }

    /// The table, from the newest part that this process has followed. A key that is live there is live nowhere
    /// else. But a key that is absent may lie in a newer part, unless this one [is open](Table::is_open).
    #[inline(always)]
    pub(crate) fn table(&self) -> &Table<'_> {
        self.newest().table()
    }

    /// The size of the newest part, which this follows first if it can.
    pub(crate) fn max_keys(&self) -> usize {
        let _ = self.follow();
        self.table().max_keys
    }

    /// Makes [`table`](Self::table) start from the open part. It fails if a part of a file cannot be mapped.
    pub(crate) fn follow(&self) -> Result<(), Error> {
        loop {
            let part = self.newest();
            let Some(max_keys) = part.table().next_size() else { return Ok(()) };
            let next = match (part.next(), &self.memory) {
                (Some(next), _) => next,
                (None, Memory::File(file)) => {
                    let words = Words::in_file(&**file, &self.sizes_with(part, max_keys))?;
                    // SAFETY: the region outlives its parts.
                    unsafe { part.attach(words, &self.region().common) }
                }
                (None, Memory::Heap(_)) => unreachable!("on the heap, a part is attached before the last is closed"),
            };
            seq_cst_for_loom();
            let [part, next] = [part, next].map(|part| ptr::from_ref(part).cast_mut());
            let _ = self.newest.compare_exchange(part, next, SeqCst, SeqCst);
        }
    }

    /// Adds a part for `max_keys`, unless the newest no longer has the size `from`. No thread waits for another:
    /// each that comes here prepares a part, and one CAS picks the one that counts.
    pub(crate) fn grow(&self, from: usize, max_keys: usize, step: Step) -> Result<(), Error> {
        let part = self.newest();
        if part.table().max_keys == from && part.table().is_open() {
            match self.prepare(part, max_keys, step) {
                Ok(max_keys) => part.table().close(max_keys as u64),
                // The room may have gone to the part that another thread has added.
                Err(error) if part.table().is_open() => return Err(error),
                Err(_) => {}
            }
            if let Memory::File(file) = &self.memory {
                file.flush_sizes();
            }
        }
        self.follow()
    }

    /// Gets the memory for the part after `part`, and gives the size to record for it.
    fn prepare(&self, part: &Part, max_keys: usize, step: Step) -> Result<usize, Error> {
        if part.table().parts().count() == MOST_PARTS {
            return Err(Error::new(format!("a table can grow {} times, and this one has", MOST_PARTS - 1)));
        }
        match (&self.memory, part.next()) {
            (Memory::File(file), _) => {
                file.allocate(&self.sizes_with(part, max_keys as u64), step, &self.untouched).map(|()| max_keys)
            }
            (Memory::Heap(_), Some(next)) => Ok(next.table().max_keys),
            (Memory::Heap(_), None) => {
                let words = Words::on_heap(max_keys, step, &self.untouched)?;
                // SAFETY: the region outlives its parts.
                Ok(unsafe { part.attach(words, &self.region().common) }.table().max_keys)
            }
        }
    }

    /// Readies the states for a change of the quota at `now` or later, and tells whether any had to be rewritten.
    /// It may read the whole table. The caller keeps other changes out.
    pub(crate) fn restate<M: Meter>(&self, now: u64) -> Result<bool, Error> {
        let Some(meter) = self.settings().try_load::<M>().filter(|meter| meter.has_expired_records(now)) else {
            return Ok(false);
        };
        self.follow()?;
        Ok(self.table().restate(|state| meter.restated(state, now)))
    }

    /// The sizes of the added parts up to `last`, and then `next`.
    fn sizes_with(&self, last: &Part, next: u64) -> Vec<u64> {
        let added =
            std::iter::successors(self.first.next(), |part| part.next()).map(|part| part.table().max_keys as u64);
        added.take(last.table().parts().count() - 1).chain([next]).collect()
    }

    /// The sizes that the region records for added parts, or `None` if they make no sense.
    #[cfg(feature = "file")]
    pub(super) fn added_sizes(&self) -> Option<Vec<u64>> {
        self.region().common.added_sizes()
    }

    /// Touches one more page of a part that was left to be faulted in, so that it soon counts in the memory in use.
    #[inline(always)]
    pub(crate) fn touch_a_page_if_any_is_left(&self) {
        if !self.untouched.is_empty() {
            self.touch_a_page();
        }
    }

    #[cold]
    fn touch_a_page(&self) {
        if let Some(offset) = self.untouched.take(PAGE) {
            self.newest().touch(offset);
        }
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
            // SAFETY: `on_heap` allocated it so, nothing reads it again, and atomics need no drop.
            Memory::Heap(allocation) => unsafe {
                give_back(self.region.as_ptr().cast(), allocation.size());
                dealloc(self.region.as_ptr().cast(), allocation);
            },
            Memory::File(_) => {}
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage").field("shape", &self.shape).finish_non_exhaustive()
    }
}
