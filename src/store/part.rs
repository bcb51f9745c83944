//! One part of a table, with the memory that it lies in.

use std::ptr;

use memmap2::MmapRaw;

use crate::{
    Error,
    memory::{Untouched, advise_huge_pages},
    sync::{AtomicPtr, AtomicU64, Ordering::SeqCst},
    table::{Common, Layout, Table},
};

/// Why a table grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// `max_keys` was raised. The part may take all the room that is left, and is touched at once.
    Asked,
    /// A check found no room. The part may take half of what is left, and no check waits for all of its pages.
    Needed,
}

/// The file that a table lies in. `sizes` are the `max_keys` of its added parts, up to the one that is meant.
pub(crate) trait Extents: Send + Sync {
    /// Gives the part its room on the disk, and makes sure that this process can map it.
    fn allocate(&self, sizes: &[u64], step: Step, untouched: &Untouched) -> Result<(), Error>;

    /// Maps the part, which has its room.
    #[cfg_attr(weirgate_loom, allow(dead_code))]
    fn map(&self, sizes: &[u64]) -> Result<MmapRaw, Error>;

    /// Waits until the disk has the sizes of the parts. If it fails, the system writes them later.
    fn flush_sizes(&self);
}

/// The size of an added part. It saturates.
pub(crate) fn part_bytes(max_keys: usize) -> usize {
    Layout::new(max_keys).words().saturating_mul(size_of::<u64>())
}

/// The memory of an added part.
pub(super) struct Words {
    max_keys: usize,
    #[cfg(not(weirgate_loom))]
    memory: MmapRaw,
    /// Loom's atomics are not plain zeroes.
    #[cfg(weirgate_loom)]
    memory: Vec<AtomicU64>,
}

#[cfg(not(weirgate_loom))]
impl Words {
    /// The memory is mapped, since an allocator may clear it at once, which takes milliseconds.
    pub(super) fn on_heap(max_keys: usize, step: Step, untouched: &Untouched) -> Result<Self, Error> {
        use crate::memory::{PAGE, ensure_available, too_large};

        let bytes = part_bytes(max_keys);
        match step {
            Step::Asked => ensure_available(bytes)?,
            Step::Needed => untouched.set_aside(bytes)?,
        }
        let Ok(memory) = memmap2::MmapMut::map_anon(bytes).map(MmapRaw::from) else {
            untouched.take(bytes);
            return Err(too_large(bytes, "which the system refused"));
        };
        let words = Self { max_keys, memory };
        if step == Step::Asked {
            words.advise_huge_pages();
            (0..bytes).step_by(PAGE).for_each(|offset| words.touch(offset));
        }
        Ok(words)
    }

    pub(super) fn in_file(file: &dyn Extents, sizes: &[u64]) -> Result<Self, Error> {
        Ok(Self { memory: file.map(sizes)?, max_keys: sizes[sizes.len() - 1] as usize })
    }

    fn all(&self) -> &[AtomicU64] {
        // SAFETY: the mapping starts on a page and lives as long as `self`. Any bytes are valid words,
        // and all access to them is atomic.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / size_of::<u64>()) }
    }
}

#[cfg(weirgate_loom)]
impl Words {
    pub(super) fn on_heap(max_keys: usize, _: Step, _: &Untouched) -> Result<Self, Error> {
        Ok(Self { max_keys, memory: (0..part_bytes(max_keys) / 8).map(|_| AtomicU64::new(0)).collect() })
    }

    pub(super) fn in_file(_: &dyn Extents, _: &[u64]) -> Result<Self, Error> {
        unreachable!("no model has a file")
    }

    fn all(&self) -> &[AtomicU64] {
        &self.memory
    }
}

impl Words {
    fn advise_huge_pages(&self) {
        advise_huge_pages(self.all().as_ptr().cast_mut().cast(), size_of_val(self.all()));
    }

    /// Has the system back the page at `offset`. A word that is not zero has been written, and so has its page.
    fn touch(&self, offset: usize) {
        if let Some(word) = self.all().get(offset / size_of::<u64>()) {
            let _ = word.compare_exchange(0, 0, SeqCst, SeqCst);
        }
    }
}

pub(super) struct Part {
    /// A view that is made once. It is lent out only for as long as `self` lives.
    table: Table<'static>,
    /// Null, or a `Box` that this part owns.
    next: AtomicPtr<Part>,
    /// The first part lies in the region.
    words: Option<Words>,
}

impl Part {
    pub(super) fn first(table: Table<'static>) -> Self {
        Self { table, next: AtomicPtr::new(ptr::null_mut()), words: None }
    }

    #[inline(always)]
    pub(super) fn table(&self) -> &Table<'_> {
        &self.table
    }

    /// The part after this one, if this process has its memory.
    pub(super) fn next(&self) -> Option<&Self> {
        // SAFETY: the pointer is set once, to a box that lives as long as `self`.
        unsafe { self.next.load(SeqCst).as_ref() }
    }

    /// Makes `words` the part after this one, unless another thread has been first. Gives that part.
    ///
    /// # Safety
    /// `self` is never moved, and `common` stays valid for as long as it is used.
    pub(super) unsafe fn attach(&self, words: Words, common: &Common) -> &Self {
        // SAFETY: the new part owns `words`, whose memory does not move with it, and is owned by `self`.
        let (all, common, older) =
            unsafe { (&*ptr::from_ref(words.all()), &*ptr::from_ref(common), &*ptr::from_ref(&self.table)) };
        let table = Table::new(&Layout::new(words.max_keys), all, common, Some(older));
        let part = Box::new(Self { table, next: AtomicPtr::new(ptr::null_mut()), words: Some(words) });
        let part = Box::into_raw(part);
        match self.next.compare_exchange(ptr::null_mut(), part, SeqCst, SeqCst) {
            // SAFETY: `self` now owns the box.
            Ok(_) => unsafe { &*part },
            // SAFETY: nobody else has seen this thread's box, and `self` owns the other.
            Err(other) => unsafe {
                drop(Box::from_raw(part));
                &*other
            },
        }
    }

    /// Touches the page at `offset`. The pages come from the last to the first.
    ///
    /// Only then are huge pages asked for, which the kernel gathers in the background. A check that had to
    /// fault one in could wait for milliseconds.
    pub(super) fn touch(&self, offset: usize) {
        let Some(words) = &self.words else { return };
        words.touch(offset);
        if offset == 0 {
            words.advise_huge_pages();
        }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let next = self.next.load(SeqCst);
        if !next.is_null() {
            // SAFETY: it came from `Box::into_raw`, and whoever could use it borrowed `self`.
            drop(unsafe { Box::from_raw(next) });
        }
    }
}
