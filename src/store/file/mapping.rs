//! A table file's bytes in memory, shared with every process that maps them.

use std::{fs::File, io, ptr::NonNull, sync::Arc};

use memmap2::{MmapOptions, MmapRaw};

use super::format::{DESCRIPTION_BYTES, Description, GROWN, Header, REGION_OFFSET, VERSION_OFFSET};
use crate::{
    store::{Shape, Storage, part::Extents},
    sync::{AtomicU64, Ordering::SeqCst, between_system_calls},
};

/// While a mapping lives, so do the locks that were taken on the file that it was made from, even
/// if that is closed. A forked child inherits both.
#[derive(Clone)]
pub(super) struct Mapping {
    map: Arc<MmapRaw>,
    /// The address of the header in `map`, to spare each reading of the time a load.
    header: NonNull<Header>,
    shape: Shape,
}

// SAFETY: the header lies in `map`, which this keeps alive, and holds only atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a file that has the length which `description` calls for, and loads its pages.
    pub(super) fn new(file: &File, description: &Description) -> io::Result<Self> {
        let map = MmapOptions::new().len(description.file_bytes()).populate().map_raw(file)?;
        let header = NonNull::new(map.as_mut_ptr().wrapping_add(DESCRIPTION_BYTES).cast());
        let header = header.ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { map: Arc::new(map), header, shape: Shape::new(description.max_keys) })
    }

    #[inline(always)]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: the mapping starts on a page and reaches beyond the header. Any bytes are a valid
        // header, and every process changes them only through atomics.
        unsafe { self.header.as_ref() }
    }

    #[cfg(feature = "policy")]
    pub(super) fn ban_signal(&self) -> &std::sync::atomic::AtomicU64 {
        // SAFETY: this is an aligned word of the mapping, and all access to it is atomic.
        unsafe { &*self.map.as_ptr().add(super::format::BAN_SIGNAL_OFFSET).cast() }
    }

    /// The bytes up to the end of the region.
    pub(super) fn len(&self) -> u64 {
        self.map.len() as u64
    }

    /// Gives the file the format that lets it be longer than its region, which earlier releases refuse.
    pub(super) fn mark_as_grown(&self) {
        // SAFETY: this is an aligned word of the mapping, and only this store ever changes it.
        unsafe { &*self.map.as_ptr().add(VERSION_OFFSET).cast::<AtomicU64>() }.store(GROWN.to_le(), SeqCst);
    }

    /// The region. `extents` makes the file's `Extents` from a clone of this mapping, which they must keep.
    pub(super) fn storage<E: Extents + 'static>(&self, extents: impl FnOnce(Self) -> E) -> Storage {
        // SAFETY: the region has `Shape::bytes` from this offset, which is a multiple of its alignment.
        // The storage keeps the mapping alive.
        unsafe {
            Storage::borrowing(self.map.as_mut_ptr().add(REGION_OFFSET), self.shape, Box::new(extents(self.clone())))
        }
    }

    /// Makes the region all zeroes: an empty table with no settings.
    pub(super) fn clear_region(&self) {
        // SAFETY: these are the region's words, and all access to them is atomic.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(REGION_OFFSET).cast(), self.shape.bytes() / 8) };
        words.iter().for_each(|word| word.store(0, SeqCst));
    }

    /// Waits until the disk has the file's length, and its first page, with the header and the settings.
    pub(super) fn flush_settings(&self) -> io::Result<()> {
        between_system_calls();
        self.map.flush_range(0, REGION_OFFSET)
    }

    /// Waits until the disk has everything.
    pub(super) fn flush(&self) -> io::Result<()> {
        between_system_calls();
        self.map.flush()
    }
}
