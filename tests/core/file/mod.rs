//! A limiter on a path. The tests that kill a process at every step are in `src/limiter/kill_tests.rs`.

mod containers;
mod contents;
mod deploys;
mod faults;
mod growth;
mod processes;
mod sample;
mod sharing;
mod time;

use std::{
    fs::{self, OpenOptions},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use weirgate::{Algorithm, Builder, Error, ErrorKind, Limiter, ManualClock, Quota, StableHasher};

type Subject = Limiter<str, StableHasher>;

const HOUR: Duration = Duration::from_secs(3_600);
const DAY: Duration = Duration::from_secs(86_400);

/// Offsets in a file, from `docs/file-format.md`.
const BOOT: u64 = 256;
const OFFSET: u64 = 264;
const SKEW: u64 = 280;
const CHANGING: u64 = 288;
const REGION: u64 = 512;
const SLOTS: u64 = 896;

/// A directory with one table in it, and a clock for the tests that move the time themselves.
struct Place {
    directory: tempfile::TempDir,
    path: PathBuf,
    clock: ManualClock,
}

impl Place {
    fn new() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        Self { path: directory.path().join("limits"), directory, clock: ManualClock::at(20_000 * DAY) }
    }

    fn try_open(&self, quota: Quota) -> Result<Subject, Error> {
        builder(quota).clock(self.clock.clone()).open(&self.path)
    }

    fn open(&self, limit: &str) -> Subject {
        self.try_open(limit.parse().unwrap()).unwrap()
    }

    /// Lets a second pass, in which `limiter` is used.
    fn run_on(&self, limiter: &Subject) {
        self.clock.advance(Duration::from_secs(1));
        limiter.peek("", 0).unwrap();
    }
}

fn builder(quota: Quota) -> Builder<str> {
    Limiter::builder(quota).max_keys(100)
}

fn remaining(limiter: &Subject, key: &str) -> u64 {
    limiter.peek(key, 0).unwrap().remaining()
}

/// A quota of `count` under each kind of state that a file can hold, and whether it is adjustable.
fn kinds(count: u64, period: Duration) -> impl Iterator<Item = (Quota, bool)> {
    let rates = super::every_algorithm(count, period).filter(|quota| quota.algorithm() != Algorithm::SlidingLog);
    let quotas = rates.chain([Quota::per_month(count), Quota::concurrent(count, period)]);
    quotas.flat_map(|quota| [(quota, false), (quota, true)])
}

/// Whether a file of this kind refuses another period.
fn keeps_period((quota, adjustable): (Quota, bool)) -> bool {
    adjustable && !matches!(quota.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket)
}

fn builder_of((quota, adjustable): (Quota, bool)) -> Builder<str> {
    if adjustable { builder(quota).adjustable() } else { builder(quota) }
}

fn change_word(path: &Path, offset: u64, change: impl FnOnce(u64) -> u64) {
    let (file, mut bytes) = (OpenOptions::new().read(true).write(true).open(path).unwrap(), [0; 8]);
    file.read_exact_at(&mut bytes, offset).unwrap();
    file.write_all_at(&change(u64::from_le_bytes(bytes)).to_le_bytes(), offset).unwrap();
}

/// Makes the file look as it would after the machine had been down for `down`.
fn reboot(path: &Path, down: Duration) {
    // A copy has no locks, not even those that a child of another test has inherited.
    let bytes = fs::read(path).unwrap();
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
    change_word(path, BOOT, |boot| !boot);
    change_word(path, SKEW, |skew| skew.wrapping_add(down.as_nanos() as u64));
}

/// Asserts that `open` fails with an error of `kind` that has `words`, and leaves the file as it was.
#[track_caller]
fn assert_refused(path: &Path, kind: ErrorKind, words: &str, open: impl FnOnce() -> Result<Subject, Error>) {
    let before = fs::read(path).ok();
    let error = open().unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
    assert!(fs::read(path).ok() == before, "the file was changed: {error}");
}
