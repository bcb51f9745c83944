//! A forked process is killed before each of its atomic accesses and system calls in turn. The others must
//! go on, nobody may be over-admitted, and what leaked must be won back.

use std::{
    cell::Cell,
    fs,
    os::unix::fs::FileExt,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    time::Duration,
};

use super::pause_tests::{CAPACITY, KEY, SLOTS, at_every_step, before_each_access};
use crate::{Algorithm, Limiter, ManualClock, Quota, StableHasher, WhenFull, check_all, store::file::ALGORITHMS};

type Subject = Limiter<u64, StableHasher>;

struct Machine {
    directory: tempfile::TempDir,
    clock: ManualClock,
    algorithm: Algorithm,
}

impl Machine {
    fn new(algorithm: Algorithm) -> Self {
        // A forked child must not find another thread half-way through the calibration.
        let _ = crate::Clock::default();
        Self { directory: tempfile::tempdir_in("/dev/shm").unwrap(), clock: ManualClock::new(), algorithm }
    }

    fn quota(&self, capacity: u64) -> Quota {
        match self.algorithm {
            Algorithm::LeakyBucket => Quota::per_day(capacity).queue(capacity - 1),
            algorithm => Quota::per_day(capacity).with_algorithm(algorithm),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn open(&self, name: &str, capacity: u64) -> Subject {
        let builder = Limiter::builder(self.quota(capacity)).max_keys(1).when_full(WhenFull::Deny);
        builder.clock(self.clock.clone()).open(self.path(name)).unwrap()
    }

    /// Lets a process that is already running do its upkeep a few times.
    fn run_on(&self, limiter: &Subject) {
        for _ in 0..3 {
            self.clock.advance(Duration::from_secs(1));
            limiter.peek(&KEY, 0).unwrap();
        }
    }
}

/// Runs `job` in a child that gets SIGKILL at `step`. `None` if the job ended before that.
fn kill_at(step: usize, job: impl FnOnce()) -> Option<()> {
    // SAFETY: the child takes no lock that another thread could hold, but the allocator's, which fork handles.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        before_each_access(move |access| {
            if access == step {
                // SAFETY: this ends the child, and touches no memory.
                unsafe { libc::raise(libc::SIGKILL) };
            }
        });
        // SAFETY: this ends the child before it can return into the test harness.
        unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(job)).is_err().into()) };
    }
    let mut status = 0;
    // SAFETY: the call writes only to `status`.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert!(status == 0 || status == libc::SIGKILL, "the child ended with status {status} at step {step}");
    (status != 0).then_some(())
}

fn drain(limiter: &Subject) -> u64 {
    std::iter::repeat_with(|| limiter.check(&KEY)).take_while(Result::is_ok).count() as u64
}

/// Gives `count` other keys a debt if they have room, and tells how many slots are then in use.
fn fill(limiter: &Subject, count: u64) -> u64 {
    for key in 1..=count {
        if limiter.peek(&key, CAPACITY).is_ok() {
            let _ = limiter.check(&key);
        }
    }
    limiter.keys_in_debt() as u64
}

#[test]
fn a_killed_insert_charges_its_key_whole_or_not_at_all() {
    for (algorithm, others) in ALGORITHMS.into_iter().zip([0, 9, 19, 0, 9]) {
        at_every_step(15, |step| {
            let machine = Machine::new(algorithm);
            let limiter = machine.open("a", CAPACITY);
            fill(&limiter, others);
            kill_at(step, || assert!(limiter.check_n(&KEY, 2).is_ok()))?;
            if limiter.check(&KEY).is_err() {
                // The last slot was left initializing.
                assert_eq!(others, SLOTS - 1, "{algorithm}, step {step}");
                machine.run_on(&limiter);
                assert!(limiter.check(&KEY).is_ok(), "{algorithm}, step {step}");
            }
            let left = 1 + drain(&limiter);
            assert!([CAPACITY, CAPACITY - 2].contains(&left), "{algorithm}, step {step}: {left}");
            assert_eq!(limiter.keys_in_debt() as u64, others + 1, "{algorithm}, step {step}");
            Some(())
        });
    }
}

#[test]
fn a_killed_insert_leaks_one_slot_at_most_and_it_is_won_back() {
    for (others, reopens) in [(0, true), (9, true), (0, false), (9, false)] {
        let leaks = Cell::new(0);
        at_every_step(15, |step| {
            let machine = Machine::new(Algorithm::TokenBucket);
            let limiter = machine.open("a", CAPACITY);
            fill(&limiter, others);
            kill_at(step, || assert!(limiter.check(&KEY).is_ok()))?;
            let leaked = SLOTS - fill(&limiter, SLOTS);
            assert!(leaked <= 1, "step {step}");
            leaks.set(leaks.get() + leaked);
            if reopens {
                drop(machine.open("a", CAPACITY))
            } else {
                machine.run_on(&limiter)
            }
            assert_eq!(fill(&limiter, SLOTS), SLOTS, "step {step}");
            Some(())
        });
        assert!(leaks.get() >= 2, "no step left a slot initializing and pending");
    }
}

#[test]
fn a_killed_growth_forgets_no_key_and_is_finished_by_the_next() {
    let sizes = Cell::new([false; 2]);
    at_every_step(60, |step| {
        let machine = Machine::new(Algorithm::FixedWindow);
        let open = || {
            let builder = Limiter::builder(machine.quota(CAPACITY)).initial_keys(1);
            builder.clock(machine.clock.clone()).open(machine.path("a")).unwrap()
        };
        let limiter = open();
        fill(&limiter, SLOTS);
        kill_at(step, || assert!(limiter.check_n(&KEY, 2).is_ok()))?;
        let mut seen = sizes.get();
        seen[usize::from(limiter.max_keys() == 8)] = true;
        sizes.set(seen);
        // Half of the time the next process finds the file with no other user.
        let survivor = (step % 2 == 0).then_some(limiter);
        let (next, first) = (open(), survivor.map_or(0, |it| u64::from(it.check(&KEY).is_ok())));
        let left = first + drain(&next);
        assert!([CAPACITY, CAPACITY - 2].contains(&left), "step {step}: {left}");
        let seen = (next.keys_in_debt() as u64, next.max_keys(), next.stats());
        assert_eq!(seen, (SLOTS + 1, 8, Default::default()), "step {step}");
        Some(())
    });
    assert_eq!(sizes.get(), [true; 2]);
}

#[test]
fn a_killed_recovery_is_made_good_by_the_next() {
    let machine = Machine::new(Algorithm::TokenBucket);
    let leak = |step| {
        let _ = fs::remove_file(machine.path("a"));
        let limiter = machine.open("a", CAPACITY);
        kill_at(step, || assert!(limiter.check(&KEY).is_ok())).unwrap();
        (fill(&limiter, SLOTS) < SLOTS).then_some(limiter)
    };
    // The first step that leaks leaves the slot initializing.
    let limiter = (0..).find_map(leak).unwrap();
    let (file, leaking) = (fs::File::options().write(true).open(machine.path("a")), fs::read(machine.path("a")));
    let (file, leaking) = (file.unwrap(), leaking.unwrap());
    at_every_step(60, |step| {
        file.write_all_at(&leaking, 0).unwrap();
        assert_eq!(fill(&limiter, SLOTS), SLOTS - 1);
        kill_at(step, || drop(machine.open("a", CAPACITY)))?;
        machine.open("a", CAPACITY);
        assert_eq!(fill(&limiter, SLOTS), SLOTS, "step {step}");
        Some(())
    });
}

#[test]
fn a_killed_quota_change_leaves_the_old_quota_or_the_new_and_keeps_the_usage() {
    for (algorithm, reopens) in ALGORITHMS.into_iter().zip([true, false, true, false, true]) {
        at_every_step(40, |step| {
            let machine = Machine::new(algorithm);
            let limiter = machine.open("a", CAPACITY);
            limiter.check_n(&KEY, 2).unwrap();
            kill_at(step, || limiter.set_quota(machine.quota(2 * CAPACITY)).unwrap())?;
            let capacity = limiter.quota().capacity();
            assert!([CAPACITY, 2 * CAPACITY].contains(&capacity));
            assert_eq!(2 + drain(&limiter), capacity, "{algorithm}, step {step}");

            let next = machine.quota(3 * CAPACITY);
            let _opened = reopens.then(|| machine.open("a", next.capacity()));
            if !reopens {
                limiter.set_quota(next).unwrap();
            }
            assert_eq!((limiter.quota(), capacity + drain(&limiter)), (next, 3 * CAPACITY), "{algorithm}, step {step}");
            Some(())
        });
    }
}

#[test]
fn a_process_that_is_killed_while_it_opens_with_another_quota_leaves_none_of_it_behind() {
    at_every_step(100, |step| {
        let machine = Machine::new(Algorithm::FixedWindow);
        let limiter = machine.open("a", CAPACITY);
        limiter.check_n(&KEY, 2).unwrap();
        kill_at(step, || drop(machine.open("a", 2 * CAPACITY)))?;
        machine.run_on(&limiter);
        assert_eq!((limiter.quota(), drain(&limiter)), (machine.quota(CAPACITY), CAPACITY - 2), "step {step}");
        assert_eq!(word(&machine.path("a"), CHANGING), 0, "step {step}");
        Some(())
    });
}

/// Offsets in the file.
const BOOT: u64 = 256;
const CHANGING: u64 = 288;
const FIRST_SLOT: usize = 896;

fn word(path: &Path, offset: u64) -> u64 {
    let mut bytes = [0; 8];
    fs::File::open(path).unwrap().read_exact_at(&mut bytes, offset).unwrap();
    u64::from_le_bytes(bytes)
}

#[test]
fn a_change_that_no_check_could_follow_refills_nothing_after_a_rollback() {
    const VERSION: u64 = 512;
    let cuts = Cell::new(0);
    at_every_step(40, |step| {
        let machine = Machine::new(Algorithm::TokenBucket);
        let limiter = machine.open("a", CAPACITY);
        drain(&limiter);
        kill_at(step, || limiter.set_quota(machine.quota(1_000 * CAPACITY)).unwrap())?;
        if [CHANGING, VERSION].map(|offset| word(&machine.path("a"), offset)) == [1, 0] {
            // A copy has no user.
            fs::copy(machine.path("a"), machine.path("b")).unwrap();
            machine.clock.advance(Duration::from_secs(50));
            assert_eq!(drain(&machine.open("b", CAPACITY)), 0, "step {step}");
            cuts.set(cuts.get() + 1);
        }
        Some(())
    });
    assert!(cuts.get() > 0);
}

#[test]
fn a_power_cut_in_a_quota_change_keeps_the_usage_and_makes_up_no_debt() {
    const SECTOR: usize = 512;
    let changes = [(CAPACITY, 100 * CAPACITY), (100 * CAPACITY, CAPACITY)];
    for (algorithm, (old, new)) in ALGORITHMS.into_iter().flat_map(|it| changes.map(|change| (it, change))) {
        let cuts = Cell::new(0);
        at_every_step(40, |step| {
            let machine = Machine::new(algorithm);
            let limiter = machine.open("a", old);
            limiter.charge(&1, 50).unwrap();
            kill_at(step, || limiter.set_quota(machine.quota(new)).unwrap())?;
            if word(&machine.path("a"), CHANGING) == 0 {
                return Some(());
            }
            // The disk gets the header as it is now, and the slots as they are after an hour at the faster rate.
            let early = fs::read(machine.path("a")).unwrap();
            if new > old {
                limiter.set_quota(machine.quota(new)).unwrap();
            }
            machine.clock.advance(Duration::from_secs(3_600));
            limiter.check_n(&KEY, 2).unwrap();
            limiter.set_quota(machine.quota(new)).unwrap();

            // The settings have a sector of their own, which may be early or late.
            for early_bytes in [SECTOR, FIRST_SLOT] {
                let (name, mut disk) = (early_bytes.to_string(), fs::read(machine.path("a")).unwrap());
                disk[..early_bytes].copy_from_slice(&early[..early_bytes]);
                disk[BOOT as usize] ^= 1;
                fs::write(machine.path(&name), disk).unwrap();
                let standing = |it: &Subject| {
                    [KEY, 1].map(|key| it.peek(&key, 0).map(|it| (it.remaining(), it.overdrawn())).unwrap())
                };
                let context = format!("{algorithm} from {old} to {new}, step {step}, {early_bytes} early bytes");
                assert_eq!(standing(&machine.open(&name, new)), standing(&limiter), "{context}");
            }
            cuts.set(cuts.get() + 1);
            Some(())
        });
        assert!(cuts.get() >= 20, "{algorithm}: {}", cuts.get());
    }
}

#[test]
fn a_killed_joint_request_costs_each_key_its_charge_at_most() {
    for (algorithm, known) in ALGORITHMS.into_iter().zip([0, 1, 0, 1, 0]) {
        at_every_step(20, |step| {
            let machine = Machine::new(algorithm);
            let limiters = ["a", "b"].map(|name| machine.open(name, CAPACITY));
            limiters.iter().for_each(|limiter| assert!(limiter.check_n(&KEY, known).is_ok()));
            kill_at(step, || assert!(check_all(&mut limiters.each_ref().map(|it| it.claim(&KEY, 2))).is_ok()))?;
            for left in limiters.each_ref().map(drain) {
                assert!([CAPACITY, CAPACITY - 2].contains(&(known + left)), "{algorithm}, step {step}: {left}");
            }
            Some(())
        });
    }
}

#[test]
fn a_killed_creation_leaves_a_whole_file_or_a_draft_that_the_next_one_removes() {
    let found = Cell::new([false; 3]);
    at_every_step(60, |step| {
        let machine = Machine::new(Algorithm::SlidingWindow);
        let files = || fs::read_dir(machine.directory.path()).unwrap().count();
        kill_at(step, || drop(machine.open("a", CAPACITY)))?;
        let mut seen = found.get();
        seen[files() + usize::from(machine.path("a").exists())] = true;
        found.set(seen);
        assert_eq!((drain(&machine.open("a", CAPACITY)), files()), (CAPACITY, 1), "step {step}");
        Some(())
    });
    assert_eq!(found.get(), [true; 3]);
}
