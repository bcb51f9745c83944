//! One limit for all who open a path, with the answers of a limiter on the heap.

use std::net::IpAddr;

use weirgate::{Reason, Receipt, StableKey, check_all};

use super::{processes::Worker, *};

#[test]
fn processes_that_start_together_create_one_file_and_admit_exactly_the_limit() {
    for algorithm in ["token-bucket", "sliding-window"] {
        let place = Place::new();
        let mut workers: Vec<_> = (0..4).map(|_| Worker::start(&[], &place.path)).collect();
        for order in [&format!("open 5/300days {algorithm} 2000"), "take 2000 3"] {
            workers.iter_mut().for_each(|worker| worker.send(order));
        }
        assert!(workers.iter_mut().all(|worker| worker.answer() == "ok"));
        let admitted: u64 = workers.iter_mut().map(|worker| worker.answer().parse::<u64>().unwrap()).sum();
        assert_eq!((admitted, fs::read_dir(&place.directory).unwrap().count()), (5 * 2_000, 1));
    }
}

#[test]
fn usage_survives_sigkill() {
    let place = Place::new();
    for admitted in ["6", "4", "0"] {
        let mut worker = Worker::start(&[], &place.path);
        assert_eq!([worker.ask("open 10/day token-bucket 10"), worker.ask("take 1 6")], ["ok", admitted]);
    }
}

#[test]
fn every_verb_answers_as_on_the_heap_through_quota_changes_and_restarts() {
    for (kind @ (quota, adjustable), seed) in kinds(20, HOUR).zip(1..) {
        let (place, mut random) = (Place::new(), fastrand::Rng::with_seed(seed));
        let heap = builder_of(kind).hasher(StableHasher::default()).clock(place.clock.clone()).build().unwrap();
        let open = || builder_of((heap.quota(), adjustable)).clock(place.clock.clone()).open(&place.path).unwrap();
        let (mut files, mut receipt) = ([open(), open()], Receipt::undated(0));
        for step in 0..1_500 {
            let (key, cost, verb) = (random.u8(..4).to_string(), random.u64(..8), random.u8(..24));
            let other = kinds(random.u64(1..40), HOUR * if keeps_period(kind) { 1 } else { random.u32(1..4) })
                .find(|(other, _)| (other.algorithm(), other.is_monthly()) == (quota.algorithm(), quota.is_monthly()));
            let other = other.unwrap().0;
            let earlier = receipt;
            let mut apply = |limiter: &Subject| match verb {
                0 => format!("{:?}", limiter.set_quota(other)),
                1 => format!("{:?}", limiter.charge(&key, 5 * cost)),
                2 => format!("{:?}", limiter.refund(&key, cost)),
                3 => format!("{:?}", limiter.reset(&key)),
                4 => format!("{:?}", limiter.settle(&key, earlier, cost)),
                5 => format!("{:?}", limiter.reserve(&key, cost, HOUR).map(|turn| turn.delay())),
                6 => format!("{:?}", limiter.with_quota(other).map(|it| it.check_n(&key, cost))),
                7 => format!("{:?}", check_all(&mut [limiter.claim(&key, cost), limiter.claim("0", 1)])),
                8 => format!("{:?}", limiter.check_with_receipt(&key, cost).inspect(|it| receipt = it.1)),
                9 => format!("{:?} {}", limiter.peek(&key, cost), limiter.keys_in_debt()),
                _ => format!("{:?}", limiter.check_n(&key, cost)),
            };
            assert_eq!(apply(&files[step % 2]), apply(&heap), "{kind:?}, step {step}, verb {verb}");
            assert_eq!(files[1 - step % 2].quota(), heap.quota());
            match random.u8(..40) {
                0 => files[step % 2] = open(),
                1 if quota.is_monthly() => place.clock.advance(9 * DAY),
                1..10 => place.clock.advance(Duration::from_secs(random.u64(..900))),
                _ => {}
            }
        }
    }
}

#[test]
fn a_lockout_holds_in_every_process_and_after_a_restart() {
    let place = Place::new();
    let open = || Limiter::<str>::lockout(HOUR).max_keys(10).clock(place.clock.clone()).open(&place.path).unwrap();
    assert!(open().check("mallory").is_ok());
    place.clock.advance(HOUR / 4);
    let denied = open().peek("mallory", 1).unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::TooFast, Some(HOUR * 3 / 4)));
}

#[test]
fn keys_of_any_type_are_one_key_if_their_bytes_are_equal() {
    fn left_after_check<K: StableKey + std::hash::Hash + ?Sized>(place: &Place, key: &K) -> u64 {
        Limiter::builder(Quota::per_day(10)).max_keys(9).open(&place.path).unwrap().check(key).unwrap().remaining()
    }
    let place = &Place::new();
    let left = [
        left_after_check(place, "abcd"),
        left_after_check(place, &"abcd".to_owned()),
        left_after_check(place, &b"abcd"[..]),
        left_after_check(place, b"abcd"),
        left_after_check(place, &0x6463_6261_u32),
        left_after_check(place, &IpAddr::from([97, 98, 99, 100])),
        left_after_check(place, &0x6463_6261_u64),
        left_after_check(place, &()),
        left_after_check(place, ""),
    ];
    assert_eq!(left, [9, 8, 7, 6, 5, 4, 9, 9, 8]);
}

#[test]
fn each_file_has_a_secret_of_its_own_which_is_never_printed() {
    let places = [Place::new(), Place::new()];
    let secrets = places.each_ref().map(|place| {
        let limiter = place.open("1/day");
        let secret = fs::read(&place.path).unwrap()[72..136].to_vec();
        let seed = u64::from_le_bytes(*secret.first_chunk().unwrap());
        assert!(!format!("{limiter:?}").contains(&seed.to_string()));
        secret
    });
    assert!(secrets[0].chunks(8).all(|word| !secrets[1].chunks(8).any(|other| other == word)));
}
