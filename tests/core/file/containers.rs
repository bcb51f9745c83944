//! What containers and sandboxes lack: `O_TMPFILE`, a rename that never replaces, and the kernel's boot id.

use std::os::unix::fs::OpenOptionsExt;

use super::{processes::Worker, *};

/// Has the kernel refuse `feature` to this thread, as a file system does that lacks it. Gives the error of a try.
pub fn refuse(feature: &str) -> String {
    let (call, argument, flag, errno) = match feature {
        "O_TMPFILE" => (libc::SYS_openat, 2, libc::O_TMPFILE & !libc::O_DIRECTORY, libc::EOPNOTSUPP),
        _ => (libc::SYS_renameat2, 4, libc::RENAME_NOREPLACE as i32, libc::EINVAL),
    };
    let step = |code: u32, k: u32, skip: u8| libc::sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 3),
        step(libc::BPF_LD | libc::BPF_ABS, 16 + 8 * argument, 0),
        step(libc::BPF_JMP | libc::BPF_JSET, flag as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the calls only read `program`, which outlives them.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &program), 0);
    }
    let error = match feature {
        "O_TMPFILE" => OpenOptions::new().write(true).custom_flags(libc::O_TMPFILE).open("/dev/shm").unwrap_err(),
        _ => rustix::fs::renameat_with(rustix::fs::CWD, "", rustix::fs::CWD, "", rustix::fs::RenameFlags::NOREPLACE)
            .unwrap_err()
            .into(),
    };
    format!("{:?}", error.kind())
}

#[test]
fn racing_creators_share_one_file_on_a_file_system_that_lacks_features() {
    let lacks = [("refuse O_TMPFILE", "Unsupported"), ("refuse RENAME_NOREPLACE", "InvalidInput")];
    for lacks in [&lacks[..1], &lacks] {
        let place = Place::new();
        let mut workers: Vec<_> = (0..4).map(|_| Worker::start(&[], &place.path)).collect();
        for (order, answer) in lacks.iter().chain(&[("open 5/300days token-bucket 2000", "ok")]) {
            workers.iter_mut().for_each(|worker| worker.send(order));
            workers.iter_mut().for_each(|worker| assert_eq!(worker.answer(), *answer));
        }
        let admitted: u64 = workers.iter_mut().map(|worker| worker.ask("take 1 3").parse::<u64>().unwrap()).sum();
        assert_eq!((admitted, fs::read_dir(&place.directory).unwrap().count()), (5, 1));
    }
}

#[test]
fn a_creator_removes_abandoned_drafts_and_no_other_file() {
    let place = Place::new();
    let paths = [".weirgate-draft-1-a", ".weirgate-draft-2-b", ".other"].map(|name| place.directory.path().join(name));
    let files =
        paths.each_ref().map(|path| OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).unwrap());
    rustix::fs::flock(&files[1], rustix::fs::FlockOperation::LockExclusive).unwrap();
    place.open("1/day");
    assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
}

#[test]
fn a_restart_and_a_reboot_are_told_apart_whichever_process_lacks_the_boot_id() {
    let hidden =
        ["unshare", "--map-root-user", "--mount", "sh", "-c", "mount -t tmpfs none /proc/sys && exec \"$@\"", "sh"];
    for (first, second) in [(&hidden[..], &hidden[..]), (&hidden, &[]), (&[], &hidden)] {
        let place = Place::new();
        let run = |wrapper: &[&str]| {
            let mut worker = Worker::start(wrapper, &place.path);
            assert_eq!(worker.ask("open 24/day token-bucket 10"), "ok");
            worker.ask("take 1 30")
        };
        assert_eq!(run(first), "24");
        assert_eq!(fs::read(&place.path).unwrap()[BOOT as usize..][..8] == [0; 8], first == hidden);
        // The machine had been up for an hour longer than it is now, and was then down for five.
        let hours = |count: u64| count * HOUR.as_nanos() as u64;
        change_word(&place.path, OFFSET, |offset| offset.wrapping_sub(hours(1)));
        change_word(&place.path, SKEW, |skew| skew.wrapping_add(hours(5)));
        assert_eq!([run(second), run(first), run(second)], ["5", "0", "0"]);
        // An unfinished change costs the usage only after a reboot.
        for wrapper in [first, second] {
            change_word(&place.path, CHANGING, |_| 1);
            assert_eq!(run(wrapper), "0");
        }
    }
}
