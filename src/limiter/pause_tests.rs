//! Tests of lock-freedom: a thread is paused before each of its atomic accesses in turn, and the
//! others must finish meanwhile.

use std::{cell::Cell, rc::Rc, sync::mpsc, thread, time::Duration};

use crate::{Algorithm, Limiter, ManualClock, Quota, WhenFull, check_all, sync::pausable::BEFORE_ACCESS};

type Subject = Limiter<u64, ahash::RandomState>;

pub(super) const KEY: u64 = 0;
pub(super) const CAPACITY: u64 = 6;

/// More debt than the keys of a full table have, so that they are evicted first.
const COST: u64 = 2;

/// The slots of the smallest table, all of which any key can use.
pub(super) const SLOTS: u64 = 20;

/// An insert makes at least this many atomic accesses.
const INSERT: usize = 20;

/// A thread that makes more atomic accesses than this is spinning. An eviction makes about a hundred.
const MOST_ACCESSES: usize = 5_000;

/// A thread that takes longer than this is blocked.
const PATIENCE: Duration = Duration::from_secs(120);

/// What the table holds when the key arrives.
#[derive(Clone, Copy, Debug)]
enum Table {
    Empty,
    Refilled,
    InDebt,
}

fn quota(algorithm: Algorithm, capacity: u64) -> Quota {
    match algorithm {
        Algorithm::LeakyBucket => Quota::per_second(capacity).queue(capacity - 1),
        _ => Quota::per_second(capacity).with_algorithm(algorithm),
    }
}

fn lock_free_algorithms() -> impl Iterator<Item = Algorithm> {
    Algorithm::ALL.iter().copied().filter(|algorithm| *algorithm != Algorithm::SlidingLog)
}

fn limiter(algorithm: Algorithm, table: Table, when_full: WhenFull) -> Subject {
    let clock = ManualClock::new();
    let builder = Limiter::builder(quota(algorithm, CAPACITY)).max_keys(1).when_full(when_full).clock(clock.clone());
    let limiter = builder.hasher(ahash::RandomState::with_seeds(1, 2, 3, 4)).build().unwrap();
    if !matches!(table, Table::Empty) {
        assert!((1..=SLOTS).all(|key| limiter.check(&key).is_ok()));
    }
    if matches!(table, Table::Refilled) {
        clock.advance(Duration::from_secs(10));
    }
    limiter
}

/// Runs `job`, which stands still before its atomic access number `step` until `others` has ended
/// on another thread. `None` if it makes too few accesses.
fn pause_at<A, B: Send + 'static>(
    step: usize,
    limiter: &Subject,
    job: impl FnOnce(&Subject) -> A,
    others: impl FnOnce(&Subject) -> B + Send + 'static,
) -> Option<(A, B)> {
    let outcome = Rc::new(Cell::new(None));
    let (mut waiting, slot) = (Some((others, limiter.clone())), Rc::clone(&outcome));
    before_each_access(move |access| {
        if let Some((others, limiter)) = waiting.take_if(|_| access == step) {
            let (sender, receiver) = mpsc::channel();
            thread::spawn(move || {
                before_each_access(|_| ());
                sender.send(others(&limiter))
            });
            let ended = receiver.recv_timeout(PATIENCE);
            slot.set(Some(ended.unwrap_or_else(|why| panic!("the others did not finish at step {step}: {why}"))));
        }
    });
    let own = job(limiter);
    BEFORE_ACCESS.set(None);
    Some((own, outcome.take()?))
}

/// Gives `hook` the number of each atomic access of this thread, and panics if the thread spins.
pub(crate) fn before_each_access(mut hook: impl FnMut(usize) + 'static) {
    let mut accesses = 0..MOST_ACCESSES;
    BEFORE_ACCESS.set(Some(Box::new(move || hook(accesses.next().expect("this thread is spinning")))));
}

/// Calls `attempt` with each step until it finds the job over. The job must have at least `least`.
pub(super) fn at_every_step(least: usize, attempt: impl Fn(usize) -> Option<()>) {
    let steps = (0..).map_while(attempt).count();
    assert!(steps >= least, "only {steps} steps were reached");
}

/// The units that one request for the key gets.
fn request(limiter: &Subject) -> u64 {
    limiter.check_n(&KEY, COST).map_or(0, |_| COST)
}

/// The units that the key gets before it is denied.
fn drain(limiter: &Subject) -> u64 {
    std::iter::repeat_with(|| request(limiter)).take_while(|units| *units > 0).sum()
}

#[test]
fn a_paused_insert_holds_up_no_request_for_its_key() {
    for algorithm in lock_free_algorithms() {
        for table in [Table::Empty, Table::Refilled, Table::InDebt] {
            at_every_step(INSERT, |step| {
                let limiter = limiter(algorithm, table, WhenFull::Evict);
                let (paused, others) = pause_at(step, &limiter, request, drain)?;
                assert_eq!((paused + others, request(&limiter)), (CAPACITY, 0), "{algorithm}, {table:?}, step {step}");
                Some(())
            });
        }
    }
}

#[test]
fn a_paused_insert_keeps_one_slot_at_most_from_other_keys() {
    let fill = |limiter: &Subject| (100..101 + SLOTS).filter(|key| limiter.check(key).is_ok()).count() as u64;
    for algorithm in lock_free_algorithms() {
        for table in [Table::Empty, Table::Refilled] {
            at_every_step(INSERT, |step| {
                let limiter = limiter(algorithm, table, WhenFull::Deny);
                let (paused, others) = pause_at(step, &limiter, request, fill)?;
                assert_eq!(paused / COST + others, SLOTS, "{algorithm}, {table:?}, step {step}");
                Some(())
            });
        }
    }
}

/// Two overflow slots of one group have their tags in one word.
#[test]
fn a_paused_insert_in_the_overflow_area_hides_no_other_key() {
    let fill = |limiter: &Subject| (100..112).for_each(|key| assert!(limiter.check(&key).is_ok()));
    at_every_step(INSERT, |step| {
        let limiter = limiter(Algorithm::TokenBucket, Table::Empty, WhenFull::Deny);
        assert!((1..=4).all(|key| limiter.check(&key).is_ok()));
        pause_at(step, &limiter, request, fill)?;
        let is_charged = |key| limiter.peek(&key, 0).unwrap().remaining() < CAPACITY;
        assert!((100..112).chain([KEY]).all(is_charged), "step {step}");
        Some(())
    });
}

#[test]
fn a_key_that_got_the_last_slot_from_another_thread_is_not_refused() {
    at_every_step(INSERT, |step| {
        let limiter = limiter(Algorithm::TokenBucket, Table::Empty, WhenFull::Deny);
        assert!((1..SLOTS).all(|key| limiter.check(&key).is_ok()));
        assert_eq!(pause_at(step, &limiter, request, request)?.0, COST, "step {step}");
        assert_eq!(limiter.keys_in_debt() as u64, SLOTS, "step {step}");
        Some(())
    });
}

#[test]
fn a_paused_eviction_spares_a_key_that_has_gone_deep_into_debt() {
    for algorithm in lock_free_algorithms() {
        at_every_step(INSERT, |step| {
            let limiter = limiter(algorithm, Table::Empty, WhenFull::Evict);
            assert!((1..=SLOTS).all(|key| limiter.check_n(&key, key.min(3)).is_ok()));
            pause_at(step, &limiter, request, |it| it.check_n(&1, CAPACITY - 1).unwrap())?;
            assert!(limiter.peek(&1, 0).unwrap().remaining() <= 1, "{algorithm}, step {step}");
            Some(())
        });
    }
}

#[test]
fn two_paused_inserts_of_one_key_hold_up_no_third() {
    at_every_step(INSERT, |first| {
        for second in 0.. {
            let limiter = limiter(Algorithm::TokenBucket, Table::Empty, WhenFull::Deny);
            let (one, rest) = pause_at(first, &limiter, request, move |it| pause_at(second, it, request, drain))?;
            let Some((two, three)) = rest else { break };
            assert_eq!((one + two + three, limiter.keys_in_debt()), (CAPACITY, 1), "steps {first} and {second}");
        }
        Some(())
    });
}

/// A limiter that grows, and whose first part has `in_debt` keys.
fn growing(algorithm: Algorithm, in_debt: u64) -> Subject {
    let builder = Limiter::builder(quota(algorithm, CAPACITY)).initial_keys(1).clock(ManualClock::new());
    let limiter = builder.hasher(ahash::RandomState::with_seeds(1, 2, 3, 4)).build().unwrap();
    assert!((1..=in_debt).all(|key| limiter.check(&key).is_ok()));
    limiter
}

#[test]
fn a_paused_growth_holds_up_no_request_and_forgets_no_key() {
    for algorithm in lock_free_algorithms() {
        at_every_step(3 * INSERT, |step| {
            let limiter = growing(algorithm, SLOTS);
            let (paused, others) = pause_at(step, &limiter, request, drain)?;
            let seen = (paused + others, limiter.keys_in_debt() as u64, limiter.max_keys(), limiter.stats());
            assert_eq!(seen, (CAPACITY, SLOTS + 1, 8, Default::default()), "{algorithm}, step {step}");
            Some(())
        });
    }
}

#[test]
fn an_insert_that_is_paused_while_the_table_grows_twice_gives_its_key_no_second_bucket() {
    let grow_and_drain = |limiter: &Subject| {
        [2, 3].into_iter().for_each(|max_keys| limiter.set_max_keys(max_keys).unwrap());
        drain(limiter)
    };
    for in_debt in [0, 9, SLOTS] {
        at_every_step(INSERT, |step| {
            let limiter = growing(Algorithm::TokenBucket, in_debt);
            let (paused, others) = pause_at(step, &limiter, request, grow_and_drain)?;
            assert_eq!((paused + others, limiter.keys_in_debt() as u64), (CAPACITY, in_debt + 1), "step {step}");
            Some(())
        });
    }
}

#[test]
fn a_paused_raise_reaches_its_size_whoever_else_grows_the_table() {
    at_every_step(5, |step| {
        let limiter = growing(Algorithm::TokenBucket, SLOTS);
        let ((), admitted) = pause_at(step, &limiter, |it| it.set_max_keys(20).unwrap(), drain)?;
        let seen = (admitted + drain(&limiter), limiter.keys_in_debt() as u64, limiter.max_keys());
        assert_eq!(seen, (CAPACITY, SLOTS + 1, 20), "step {step}");
        Some(())
    });
}

#[test]
fn a_paused_quota_change_holds_up_no_check() {
    for algorithm in lock_free_algorithms() {
        at_every_step(10, |step| {
            let limiter = limiter(algorithm, Table::Empty, WhenFull::Deny);
            let raise = |limiter: &Subject| limiter.set_quota(quota(algorithm, 2 * CAPACITY)).unwrap();
            let ((), during) = pause_at(step, &limiter, raise, drain)?;
            assert!([CAPACITY, 2 * CAPACITY].contains(&during), "{algorithm}, step {step}: {during}");
            assert_eq!(during + drain(&limiter), 2 * CAPACITY, "{algorithm}, step {step}");
            Some(())
        });
    }
}

#[test]
fn a_paused_joint_request_holds_up_no_check() {
    let joint = |it: &Subject| check_all(&mut [it.claim(&1, COST), it.claim(&KEY, COST)]).map_or(0, |_| COST);
    for algorithm in lock_free_algorithms() {
        at_every_step(INSERT, |step| {
            let limiter = limiter(algorithm, Table::Empty, WhenFull::Deny);
            let (paused, others) = pause_at(step, &limiter, joint, drain)?;
            let spent = CAPACITY - limiter.peek(&1, 0).unwrap().remaining();
            assert_eq!((paused + others, spent), (CAPACITY, paused), "{algorithm}, step {step}");
            Some(())
        });
    }
}
