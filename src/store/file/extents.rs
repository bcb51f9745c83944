//! Where the added parts of a table lie in its file, and how the file gets room for them.
//!
//! They follow the region in their order, so their places follow from their sizes. No lock is taken: processes
//! that race to add a part allocate the same bytes, and one CAS records the size that counts.

use std::{fs::File, io, ops::Range, path::PathBuf};

use memmap2::{MmapOptions, MmapRaw};

use super::{mapping::Mapping, system};
use crate::{
    Error, ErrorKind,
    memory::{ensure_available, ensure_half, left_for},
    store::{
        Step,
        part::{Extents, part_bytes},
    },
};

/// Each part starts on a multiple of this, which is a whole page on every Linux.
const ALIGNMENT: u64 = 64 << 10;

/// The bytes of the last of the added parts that have these `sizes`, in a file whose region ends at `end`.
/// With no part, that is the region's end. It saturates.
pub(super) fn extent(end: u64, sizes: &[u64]) -> Range<u64> {
    sizes.iter().fold(end..end, |last, &max_keys| {
        let start = last.end.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
        start..start.saturating_add(part_bytes(max_keys.try_into().unwrap_or(usize::MAX)) as u64)
    })
}

pub(super) struct FileExtents {
    pub(super) path: PathBuf,
    pub(super) inode: Option<(u64, u64)>,
    pub(super) mapping: Mapping,
}

impl FileExtents {
    /// Opens the file for `job`, which is given the part's bytes. Keeping it open would cost a descriptor a table.
    fn with_part<T>(&self, sizes: &[u64], job: impl FnOnce(&File, Range<u64>) -> io::Result<T>) -> Result<T, Error> {
        let outcome =
            system::reopen(&self.path, self.inode).and_then(|file| job(&file, extent(self.mapping.len(), sizes)));
        outcome.map_err(|why| {
            why.downcast().unwrap_or_else(|why| {
                let (path, max_keys) = (&self.path, sizes[sizes.len() - 1]);
                Error::of(ErrorKind::Storage, format!("the table file {path:?} cannot have {max_keys} keys: {why}"))
            })
        })
    }
}

fn map(file: &File, bytes: &Range<u64>) -> io::Result<MmapRaw> {
    let length = usize::try_from(bytes.end - bytes.start).map_err(|_| io::ErrorKind::OutOfMemory)?;
    MmapOptions::new().offset(bytes.start).len(length).map_raw(file)
}

/// Refuses a part that would take too much of the memory or of the disk.
fn ensure_room(file: &File, part: &Range<u64>, step: Step) -> io::Result<()> {
    let bytes = usize::try_from(part.end - part.start).unwrap_or(usize::MAX);
    let (memory, disk) = (left_for(bytes), system::room_on_disk(file)?);
    // What a racing process has allocated of this part was left too, so it is read last.
    let allocated = system::allocated(file)?.saturating_sub(part.start);
    let [memory, disk] =
        [memory as u64, disk].map(|left| left.saturating_add(allocated).min(usize::MAX as u64) as usize);
    match step {
        Step::Needed => ensure_half(bytes, memory, "memory").and(ensure_half(bytes, disk, "disk")),
        Step::Asked if bytes > disk => return Err(io::ErrorKind::StorageFull.into()),
        Step::Asked => ensure_available(bytes.saturating_sub(allocated as usize)),
    }
    .map_err(io::Error::other)
}

impl Extents for FileExtents {
    fn allocate(&self, sizes: &[u64], step: Step) -> Result<(), Error> {
        self.with_part(sizes, |file, part| {
            ensure_room(file, &part, step)?;
            map(file, &part)?;
            // The disk has each step before the next: the version that allows a longer file, and then its length.
            self.mapping.mark_as_grown();
            self.mapping.flush_settings()?;
            system::allocate(file, part)?;
            self.mapping.flush_settings()
        })
    }

    fn map(&self, sizes: &[u64]) -> Result<MmapRaw, Error> {
        self.with_part(sizes, |file, part| match file.metadata()?.len() {
            length if length < part.end => Err(io::Error::other("it has been cut short")),
            _ => map(file, &part),
        })
    }

    fn flush_sizes(&self) {
        let _ = self.mapping.flush_settings();
    }
}
