//! On other systems than Linux no file can be opened, so the calls that take one are never reached.

use std::{fs::File, io, ops::Range, path::Path};

macro_rules! unsupported {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {$(
        pub(crate) fn $name($(_: $argument),*) -> io::Result<$result> {
            Err(io::Error::other("a table in a file needs Linux"))
        }
    )*};
}

unsupported! {
    open(&Path) -> File;
    inode(&File) -> Option<(u64, u64)>;
    is_lost(&Path, Option<(u64, u64)>) -> bool;
    create_directory(&Path) -> ();
    prepare(&File, &Path) -> ();
    allocate(&File, Range<u64>) -> ();
    allocated(&File) -> u64;
    room_on_disk(&File) -> u64;
    try_lock_whole(&File, bool) -> bool;
    try_lock_shared(&File, u64) -> bool;
    try_lock_exclusive(&File, u64) -> bool;
    is_locked(&File, u64) -> bool;
    is_locked_from(&File, u64) -> bool;
    namespace_shift() -> u64;
}

pub(crate) fn boot() -> Option<u64> {
    None
}

pub(crate) fn has_descriptors_to_spare(_: &File) -> bool {
    false
}

pub(crate) fn unlock(_: &File, _: u64) {}
