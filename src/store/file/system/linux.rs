//! The system calls, on Linux.

use std::{
    ffi::CString,
    fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions},
    io::{self, Error, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
        },
    },
    path::Path,
};

use libc::c_int;

use crate::sync::between_system_calls;

/// The `f_type` of NFS, SMB, CIFS, SMB2 and Ceph. Machines that share a file there do not share its memory.
const NETWORK_FILE_SYSTEMS: [u32; 5] = [0x6969, 0x517B, 0xFF53_4D42, 0xFE53_4D42, 0x00C3_6400];

/// The inode flag that turns copy-on-write off.
const FS_NOCOW_FL: c_int = 0x0080_0000;

fn checked(status: c_int) -> io::Result<()> {
    let result = if status == -1 { Err(Error::last_os_error()) } else { Ok(()) };
    between_system_calls();
    result
}

/// Opens an existing file for reading and writing, unless a stranger could have written to it.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    // SAFETY: this call has no arguments and cannot fail.
    let user = unsafe { libc::geteuid() };
    // Opening a device can have effects of its own, so the path is looked at first.
    ensure_trusted(&fs::metadata(path)?, user)?;
    let file = OpenOptions::new().read(true).write(true).open(path)?;
    ensure_trusted(&file.metadata()?, user)?;
    ensure_local(&file)?;
    Ok(file)
}

fn ensure_trusted(file: &Metadata, user: libc::uid_t) -> io::Result<()> {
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

fn is_in_group(group: libc::gid_t) -> bool {
    let mut groups = vec![0; 1 << 16];
    // SAFETY: the call writes at most as many ids as it is told fit.
    let (count, own) = unsafe { (libc::getgroups(groups.len() as c_int, groups.as_mut_ptr()), libc::getegid()) };
    group == own || groups[..count.max(0) as usize].contains(&group)
}

fn ensure_local(file: &File) -> io::Result<()> {
    // SAFETY: a `statfs` is integers, for which zero is valid, and the call writes only to it.
    let kind = unsafe {
        let mut facts: libc::statfs = std::mem::zeroed();
        checked(libc::fstatfs(file.as_raw_fd(), &mut facts))?;
        facts.f_type as u32
    };
    if NETWORK_FILE_SYSTEMS.contains(&kind) {
        return Err(Error::other("it is on a network file system; use a local one, or Redis for several machines"));
    }
    Ok(())
}

/// What tells this file from every other, or `None` if it has been removed.
pub(crate) fn inode(file: &File) -> io::Result<Option<(u64, u64)>> {
    let file = file.metadata()?;
    Ok((file.nlink() > 0).then(|| (file.dev(), file.ino())))
}

pub(crate) fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Creates a file that has no name, so that nothing is left of it if the process dies. It is private,
/// unless `directory` is set up to be shared by a group.
pub(crate) fn create_unnamed(directory: &Path) -> io::Result<File> {
    let created = OpenOptions::new().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(directory);
    let file = created.map_err(|error| match error.kind() {
        ErrorKind::Unsupported => Error::other("its file system lacks O_TMPFILE; use tmpfs, ext4, XFS or Btrfs"),
        _ => error,
    })?;
    ensure_local(&file)?;
    let is_for_group = fs::metadata(directory)?.mode() & 0o2022 == 0o2020;
    file.set_permissions(Permissions::from_mode(if is_for_group { 0o660 } else { 0o600 }))?;
    // With copy-on-write, a write to a page would need new room on the disk. Only Btrfs knows the flag.
    let mut flags: c_int = 0;
    // SAFETY: both requests take a pointer to one `int`.
    unsafe {
        if libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETFLAGS, &mut flags) == 0 {
            libc::ioctl(file.as_raw_fd(), libc::FS_IOC_SETFLAGS, &(flags | FS_NOCOW_FL));
        }
    }
    Ok(file)
}

/// Gives each of the first `bytes` its room on the disk. Without it, an access to a mapping raises
/// SIGBUS when the disk is full.
pub(crate) fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    if file.metadata()?.blocks() * 512 >= bytes && file.metadata()?.len() >= bytes {
        return Ok(());
    }
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes only to `limit`.
    checked(unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) })?;
    // Going over the limit would raise SIGXFSZ.
    let length = libc::off_t::try_from(bytes).ok().filter(|length| *length as libc::rlim_t <= limit.rlim_cur);
    let length = length.ok_or(ErrorKind::FileTooLarge)?;
    loop {
        // SAFETY: the call touches no memory of this process.
        match checked(unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, length) }) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Gives an unnamed file its name. Unlike a rename, this never replaces another file.
pub(crate) fn link(file: &File, path: &Path) -> io::Result<()> {
    let from = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let to = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: both strings end in a zero and outlive the call.
    checked(unsafe {
        libc::linkat(libc::AT_FDCWD, from.as_ptr(), libc::AT_FDCWD, to.as_ptr(), libc::AT_SYMLINK_FOLLOW)
    })
}

/// Takes or releases the lock that creators of files in a directory wait for.
pub(crate) fn try_lock_directory(directory: &File, take: bool) -> io::Result<bool> {
    let operation = if take { libc::LOCK_EX | libc::LOCK_NB } else { libc::LOCK_UN };
    // SAFETY: the call touches no memory of this process.
    unless_busy(checked(unsafe { libc::flock(directory.as_raw_fd(), operation) }))
}

fn unless_busy(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
        result => result.map(|()| true),
    }
}

/// These locks belong to the open file, so they also keep the threads of one process apart.
fn byte_lock(file: &File, command: c_int, kind: c_int, byte: u64, length: libc::off_t) -> io::Result<libc::flock> {
    // SAFETY: a `flock` is integers, for which zero is valid, and the call touches nothing else.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as libc::off_t & libc::off_t::MAX, length);
        checked(libc::fcntl(file.as_raw_fd(), command, &mut lock)).map(|()| lock)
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

/// A number that differs each time that the machine starts.
pub(crate) fn boot() -> io::Result<u64> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let id = fs::read(PATH).map_err(|error| Error::other(format!("{PATH} cannot be read: {error}")))?;
    Ok(rapidhash::v3::rapidhash_v3(id.trim_ascii()))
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
