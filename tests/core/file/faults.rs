//! Files and places that cannot be used. Each gets a clear error and is left untouched.

use std::{
    fs::Permissions,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use weirgate::Clock;

use super::{processes::Worker, *};

const QUOTA: Quota = Quota::per_day(10);

#[track_caller]
fn assert_unusable(place: &Place, words: &str) {
    assert_refused(&place.path, ErrorKind::Storage, words, || place.try_open(QUOTA));
}

fn sound_file() -> (Place, Vec<u8>) {
    let place = Place::new();
    place.try_open(QUOTA).unwrap().check("alice").unwrap();
    let bytes = fs::read(&place.path).unwrap();
    (place, bytes)
}

#[test]
fn a_foreign_short_or_newer_file_is_refused() {
    let (place, sound) = sound_file();
    let newer = [&sound[..8], &[3], &sound[9..]].concat();
    for (bytes, words) in [
        (&b"[[rule]]\nname = 'login'\n"[..], "is not a weirgate table"),
        (&vec![0; sound.len()], "is not a weirgate table"),
        (&[], "is too short: it has 0 bytes"),
        (&sound[..5], "is too short"),
        (&sound[..100], "is too short"),
        (&sound[..sound.len() - 1], "is too short"),
        (&newer, "has format version 3"),
    ] {
        fs::write(&place.path, bytes).unwrap();
        assert_unusable(&place, words);
    }
}

#[test]
fn a_changed_bit_in_the_description_the_quota_or_the_rate_is_found() {
    let (place, sound) = sound_file();
    let (quota, rate, capacity) = (296..320, REGION + 24..REGION + 32, REGION + 48..REGION + 64);
    for (bytes, part) in [(16..256, "description"), (quota, "settings"), (rate, "settings"), (capacity, "settings")] {
        // A period that differs by nanoseconds can give the same rate.
        for at in bytes.filter(|at| *at != 304) {
            let mut damaged = sound.clone();
            damaged[at as usize] ^= 1 << (at % 8);
            fs::write(&place.path, damaged).unwrap();
            assert_unusable(&place, &format!("is damaged (in its {part})"));
        }
    }
    fs::write(&place.path, sound).unwrap();
    change_word(&place.path, OFFSET, |offset| offset.wrapping_sub(1 << 58));
    assert_unusable(&place, "is damaged (in its time)");
}

#[test]
fn a_watermark_beyond_the_end_of_time_is_found() {
    let (place, _) = sound_file();
    change_word(&place.path, 768, |_| 1 << 63);
    assert_unusable(&place, "is damaged (in its settings)");
}

#[test]
fn a_path_that_can_hold_no_table_is_named() {
    let mut place = Place::new();
    fs::create_dir(&place.path).unwrap();
    assert_unusable(&place, "limits\" cannot be used: it is not a regular file");
    place.path = place.path.join("missing/limits");
    assert_unusable(&place, "cannot be created in");
    place.path = place.directory.path().join("link");
    symlink("nowhere", &place.path).unwrap();
    assert_unusable(&place, "a link that leads nowhere");
}

#[test]
fn a_url_is_refused_as_a_path_and_is_not_printed() {
    for url in ["redis://:hunter2@host", "rediss+cluster:/hunter2", " 'file:///tmp/hunter2'"] {
        let error = builder(QUOTA).open(url).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(error.to_string().contains("is a URL") && !error.to_string().contains("hunter2"), "{error}");
    }
    let place = Place::new();
    fs::create_dir(place.directory.path().join("redis:")).unwrap();
    builder(QUOTA).open(place.directory.path().join("redis://host")).unwrap();
}

#[test]
fn a_file_is_private_unless_its_directory_is_set_up_for_a_group() {
    for (directory, file) in [(0o777, 0o600), (0o770, 0o600), (0o2777, 0o600), (0o2770, 0o660)] {
        let place = Place::new();
        fs::set_permissions(&place.directory, Permissions::from_mode(directory)).unwrap();
        place.try_open(QUOTA).unwrap();
        assert_eq!(fs::metadata(&place.path).unwrap().mode() & 0o777, file, "in {directory:o}");
        fs::set_permissions(&place.path, Permissions::from_mode(0o666)).unwrap();
        assert_unusable(&place, "every user can write to it");
    }
}

#[test]
fn a_sliding_log_and_another_clock_are_refused_by_name() {
    let place = Place::new();
    let refused = |words, builder: Builder<str>| {
        assert_refused(&place.path, ErrorKind::InvalidSetting, words, || builder.open(&place.path));
    };
    refused(
        "sliding-log cannot be kept in a file; use sliding-window",
        builder(QUOTA.with_algorithm(Algorithm::SlidingLog)),
    );
    refused("has its own clock", builder(QUOTA).clock(Clock::monotonic()));
    refused("max_keys must be at least 1", builder(QUOTA).max_keys(0));
    assert_refused(&place.path, ErrorKind::OutOfMemory, "lower max_keys", || {
        builder(QUOTA).max_keys(usize::MAX).open(&place.path)
    });
}

/// A worker that has a disk of 256 KiB at the place's directory, on which `setup` has run.
pub fn on_small_disk(place: &Place, setup: &str) -> Worker {
    let directory = place.directory.path().to_str().unwrap();
    let script = format!("mount -t tmpfs -o size=256k disk {directory} && cd {directory} && {setup} && exec \"$@\"");
    Worker::start(&["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"], &place.path)
}

#[test]
fn a_full_disk_is_an_error_and_never_a_signal() {
    let place = Place::new();
    let mut worker = on_small_disk(&place, "true");
    let error = worker.ask("open 1/day token-bucket 10000");
    assert!(error.contains("has no room") && error.contains("lower max_keys"), "{error}");
    // Nothing of that attempt is left, and a table that takes nearly all of the disk can be filled.
    assert_eq!([worker.ask("open 1/day token-bucket 6800"), worker.ask("take 6800 2")], ["ok", "6800"]);

    // A copy with holes in it, on a disk that has filled up since.
    let source = Place::new();
    builder(Quota::per_day(1)).max_keys(5_000).open(&source.path).unwrap();
    let setup = format!("cp --sparse=always {} limits && ! cat /dev/zero >rest 2>&-", source.path.display());
    assert!(on_small_disk(&place, &setup).ask("open 1/day token-bucket 5000").contains("has no room"));
    assert!(on_small_disk(&place, "ulimit -f 8").ask("open 1/day token-bucket 5000").contains("has no room"));
}
