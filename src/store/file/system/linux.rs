//! The system calls, on Linux.

use std::{
    fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions},
    io::{self, Error, ErrorKind},
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    },
    path::Path,
};

use libc::c_int;
use rustix::{
    fs::{FallocateFlags, FlockOperation, IFlags, fallocate, flock, fstatfs, ioctl_getflags, ioctl_setflags},
    io::retry_on_intr,
    process::{Resource, getegid, geteuid, getgroups, getrlimit},
};

use crate::sync::between_system_calls;

/// The `f_type` of NFS, SMB, CIFS, SMB2 and Ceph. Machines that share a file there do not share its memory.
const NETWORK_FILE_SYSTEMS: [u32; 5] = [0x6969, 0x517B, 0xFF53_4D42, 0xFE53_4D42, 0x00C3_6400];

/// The `f_type` of Btrfs.
const BTRFS: u32 = 0x9123_683E;

/// The result of a system call, after which a test can stop the process.
fn step<T>(result: Result<T, impl Into<Error>>) -> io::Result<T> {
    between_system_calls();
    result.map_err(Into::into)
}

/// Opens an existing file for reading and writing, unless a stranger could have written to it.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let user = geteuid().as_raw();
    // Opening a device can have effects of its own, so the path is looked at first.
    ensure_trusted(&fs::metadata(path)?, user)?;
    let file = OpenOptions::new().read(true).write(true).open(path)?;
    ensure_trusted(&file.metadata()?, user)?;
    ensure_local(&file)?;
    Ok(file)
}

fn ensure_trusted(file: &Metadata, user: u32) -> io::Result<()> {
    let why = if !file.is_file() {
        "it is not a regular file".to_owned()
    } else if file.uid() != user && !(file.mode() & 0o020 != 0 && is_in_group(file.gid())) {
        format!(
            "its owner is user {}, and this process runs as user {user}; run as the owner, or use chown",
            file.uid()
        )
    } else if file.mode() & 0o002 != 0 {
        "every user can write to it; use chmod o-w".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::other(why))
}

fn is_in_group(group: u32) -> bool {
    getgroups().unwrap_or_default().into_iter().chain([getegid()]).any(|own| own.as_raw() == group)
}

fn ensure_local(file: &File) -> io::Result<()> {
    if NETWORK_FILE_SYSTEMS.contains(&(step(fstatfs(file))?.f_type as u32)) {
        return Err(Error::other("it is on a network file system; use a local one, or Redis for several machines"));
    }
    Ok(())
}

/// What tells this file from every other, or `None` if it has been removed.
pub(crate) fn inode(file: &File) -> io::Result<Option<(u64, u64)>> {
    let file = file.metadata()?;
    Ok((file.nlink() > 0).then(|| (file.dev(), file.ino())))
}

/// Whether `path` no longer leads to the file that has `id` as its [`inode`]. It needs no descriptor.
pub(crate) fn is_lost(path: &Path, id: Option<(u64, u64)>) -> io::Result<bool> {
    match fs::metadata(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(true),
        found => found.map(|file| Some((file.dev(), file.ino())) != id),
    }
}

pub(crate) fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Readies a new, empty file to be a table. It is private, unless its `directory` is set up to be shared by a group.
pub(crate) fn prepare(file: &File, directory: &Path) -> io::Result<()> {
    ensure_local(file)?;
    let is_for_group = fs::metadata(directory)?.mode() & 0o2022 == 0o2020;
    file.set_permissions(Permissions::from_mode(if is_for_group { 0o660 } else { 0o600 }))?;
    // With copy-on-write, a write to a page would need new room on the disk. Only Btrfs knows the flag.
    if step(fstatfs(file))?.f_type as u32 == BTRFS {
        let _ = ioctl_getflags(file).and_then(|flags| ioctl_setflags(file, flags | IFlags::NOCOW));
    }
    Ok(())
}

/// Gives `bytes` their room on the disk, and lengthens the file if they lie past its end. Without it, an access to a
/// mapping raises SIGBUS when the disk is full. It allocates no memory.
pub(crate) fn allocate(file: &File, bytes: Range<u64>) -> io::Result<()> {
    let has = file.metadata()?;
    if has.len() >= bytes.end && has.blocks() * 512 >= has.len() {
        return Ok(());
    }
    // Going over the limit would raise SIGXFSZ.
    if bytes.end > getrlimit(Resource::Fsize).current.unwrap_or(i64::MAX as u64) {
        return Err(ErrorKind::FileTooLarge.into());
    }
    step(retry_on_intr(|| fallocate(file, FallocateFlags::empty(), bytes.start, bytes.end - bytes.start)))
}

/// Whether the process uses under a quarter of its descriptors. The one that it `opened` last was the lowest free one.
pub(crate) fn has_descriptors_to_spare(opened: &File) -> bool {
    getrlimit(Resource::Nofile).current.is_none_or(|most| u64::from(opened.as_raw_fd().unsigned_abs()) < most / 4)
}

/// The bytes that `file` takes on its disk.
pub(crate) fn allocated(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.blocks().saturating_mul(512))
}

/// The bytes that are left on the disk of `file`. A file system that tells no size, as some tmpfs, has no bound.
pub(crate) fn room_on_disk(file: &File) -> io::Result<u64> {
    let disk = step(rustix::fs::fstatvfs(file))?;
    Ok(if disk.f_blocks == 0 { u64::MAX } else { disk.f_bavail.saturating_mul(disk.f_frsize) })
}

/// Takes or releases the exclusive lock on a whole file or directory. It is independent of the locks on bytes.
pub(crate) fn try_lock_whole(file: &File, take: bool) -> io::Result<bool> {
    unless_busy(step(flock(file, if take { FlockOperation::NonBlockingLockExclusive } else { FlockOperation::Unlock })))
}

fn unless_busy(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
        result => result.map(|()| true),
    }
}

/// These locks belong to the open file, so they also keep the threads of one process apart. rustix lacks them.
fn byte_lock(file: &File, command: c_int, kind: c_int, byte: u64, length: libc::off_t) -> io::Result<libc::flock> {
    // SAFETY: a `flock` is integers, for which zero is valid, and the call touches nothing else.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as libc::off_t & libc::off_t::MAX, length);
        let failed = libc::fcntl(file.as_raw_fd(), command, &mut lock) == -1;
        step(if failed { Err(Error::last_os_error()) } else { Ok(lock) })
    }
}

pub(crate) fn try_lock_shared(file: &File, byte: u64) -> io::Result<bool> {
    unless_busy(byte_lock(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte, 1).map(drop))
}

pub(crate) fn try_lock_exclusive(file: &File, byte: u64) -> io::Result<bool> {
    unless_busy(byte_lock(file, libc::F_OFD_SETLK, libc::F_WRLCK, byte, 1).map(drop))
}

pub(crate) fn unlock(file: &File, byte: u64) {
    let _ = byte_lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte, 1);
}

/// Whether `byte` is locked through any other open file than this one.
pub(crate) fn is_locked(file: &File, byte: u64) -> io::Result<bool> {
    Ok(c_int::from(byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1)?.l_type) != libc::F_UNLCK)
}

/// As [`is_locked`], for `byte` and all that follow it.
pub(crate) fn is_locked_from(file: &File, byte: u64) -> io::Result<bool> {
    Ok(c_int::from(byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 0)?.l_type) != libc::F_UNLCK)
}

/// A number that differs each time that the machine starts, unless `/proc` hides it.
pub(crate) fn boot() -> Option<u64> {
    let id = fs::read("/proc/sys/kernel/random/boot_id").ok().filter(|id| !id.is_empty())?;
    Some(rapidhash::v3::rapidhash_v3(id.trim_ascii()))
}

/// By how many nanoseconds, wrapping, this process's time namespace shifts the time since boot.
pub(crate) fn namespace_shift() -> io::Result<u64> {
    let offsets = match fs::read_to_string("/proc/self/timens_offsets") {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
        offsets => offsets?,
    };
    // The offsets are those of the namespace that the process's children will have.
    if fs::read_link("/proc/self/ns/time").ok() != fs::read_link("/proc/self/ns/time_for_children").ok() {
        return Err(Error::other("this process has made a time namespace and not entered it"));
    }
    let shift = offsets.lines().find_map(|line| {
        let mut words = line.strip_prefix("boottime").or(line.strip_prefix("7 "))?.split_whitespace();
        let (seconds, nanos) = (words.next()?.parse::<i64>().ok()?, words.next()?.parse::<i64>().ok()?);
        Some(seconds.wrapping_mul(1_000_000_000).wrapping_add(nanos).cast_unsigned())
    });
    shift.ok_or_else(|| Error::other("/proc/self/timens_offsets has no offset for boottime"))
}

#[test]
fn the_file_of_another_user_is_refused_unless_a_shared_group_can_write_to_it() {
    let file = tempfile::tempfile().unwrap();
    let owner = file.metadata().unwrap().uid();
    let verdict = |mode, user| {
        file.set_permissions(Permissions::from_mode(mode)).unwrap();
        ensure_trusted(&file.metadata().unwrap(), user).map_err(|error| error.to_string())
    };
    assert_eq!([verdict(0o600, owner), verdict(0o660, owner + 1)], [Ok(()), Ok(())]);
    for mode in [0o600, 0o644] {
        let expected = format!("its owner is user {owner}, and this process runs as user {}", owner + 1);
        assert!(verdict(mode, owner + 1).unwrap_err().starts_with(&expected));
    }
}
