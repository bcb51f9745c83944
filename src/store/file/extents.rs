//! Where the added parts of a table lie in its file, and how the file gets room for them.
//!
//! They follow the region in their order, so their places follow from their sizes. No lock is taken: processes
//! that race to add a part allocate the same bytes, and one CAS records the size that counts.

use std::{fs::File, io, ops::Range, path::PathBuf};

use memmap2::{MmapOptions, MmapRaw};

use super::{mapping::Mapping, system};
use crate::{
    Error, ErrorKind,
    memory::{Untouched, ensure_available, ensure_half},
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
    path: PathBuf,
    inode: Option<(u64, u64)>,
    mapping: Mapping,
    /// With a descriptor of its own, the table can grow after the process has dropped its privileges or run out of
    /// descriptors. A policy of very many tables would use them up, so the later ones open their path again.
    kept: Option<File>,
}

impl FileExtents {
    pub(super) fn new(path: PathBuf, file: &File, inode: Option<(u64, u64)>, mapping: Mapping) -> Self {
        Self { path, inode, mapping, kept: file.try_clone().ok().filter(system::has_descriptors_to_spare) }
    }

    /// Gives `job` the file, and the bytes of the last part in `sizes`.
    fn with_part<T>(&self, sizes: &[u64], job: impl FnOnce(&File, Range<u64>) -> io::Result<T>) -> Result<T, Error> {
        let part = extent(self.mapping.len(), sizes);
        // A program that becomes a daemon may have closed the descriptor, and its number may be another file's.
        let outcome = match self.kept.as_ref().filter(|file| system::inode(file).is_ok_and(|id| id == self.inode)) {
            Some(file) => job(file, part),
            None => system::reopen(&self.path, self.inode).and_then(|file| job(&file, part)),
        };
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

/// Refuses a part that would take too much of the disk or of the memory, which a file on tmpfs takes too.
fn ensure_room(file: &File, part: &Range<u64>, step: Step, untouched: &Untouched) -> io::Result<()> {
    let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    let (bytes, disk) = (size(part.end - part.start), size(system::room_on_disk(file)?));
    // What a racing process has allocated of this part is not needed again, so it is read last.
    let further = bytes.saturating_sub(size(system::allocated(file)?.saturating_sub(part.start)));
    match step {
        Step::Needed => ensure_half(further, disk, "disk").and_then(|()| untouched.set_aside(further)),
        Step::Asked if further > disk => return Err(io::ErrorKind::StorageFull.into()),
        Step::Asked => ensure_available(further),
    }
    .map_err(io::Error::other)
}

impl Extents for FileExtents {
    fn allocate(&self, sizes: &[u64], step: Step, untouched: &Untouched) -> Result<(), Error> {
        let outcome = self.with_part(sizes, |file, part| {
            ensure_room(file, &part, step, untouched)?;
            map(file, &part)?;
            // The disk has each step before the next: the version that allows a longer file, and then its length.
            self.mapping.mark_as_grown();
            self.mapping.flush_settings()?;
            // A hole before the part would keep the file from opening on a full disk.
            system::allocate(file, extent(self.mapping.len(), &sizes[..sizes.len() - 1]).end..part.end)?;
            self.mapping.flush_settings()
        });
        untouched.take(usize::MAX);
        outcome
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
