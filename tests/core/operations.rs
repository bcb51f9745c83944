//! Runs a sequence of operations, spelled in bytes, through a limiter and the exact model.
//!
//! The property tests feed it seeded random bytes, and the fuzz targets feed it theirs.

use std::time::Duration;

use weirgate::{Algorithm, Allowed, Denied, Limiter, ManualClock, Quota, Reason, WhenFull};

use super::model::Ledger;

const MS: u64 = 1_000_000;
const PERIODS_MS: [u64; 10] = [2, 10, 250, 1_000, 3_000, 14_000, 60_000, 3_600_000, 86_400_000, 31_536_000_000];

/// Four times the slots of the smallest table, so that slots are reused and sometimes run out.
const KEYS: usize = 80;

/// The run stops at the ten years that every limiter lasts.
const LIFETIME: u64 = 315_360_000_000 * MS;

struct Bytes<'a>(std::slice::Iter<'a, u8>);

impl Bytes<'_> {
    fn byte(&mut self) -> u64 {
        self.0.next().copied().unwrap_or(0).into()
    }

    fn below(&mut self, bound: u64) -> u64 {
        (self.byte() << 8 | self.byte()) % bound
    }

    /// A number up to about `most`, with the edges likelier than the middle.
    fn up_to(&mut self, most: u64) -> u64 {
        match self.byte() % 8 {
            0 => most + self.below(2),
            1 => self.below(3),
            2 | 3 => self.below(most + 1),
            4 => most / 2,
            _ => 1,
        }
    }
}

struct Run {
    limiter: Limiter<usize, ahash::RandomState>,
    clock: ManualClock,
    quota: Quota,
    now: u64,
    ledgers: Vec<Ledger>,
    grows: bool,
}

fn quota_of(algorithm: Algorithm, count: u64, period_ms: u64, bytes: &mut Bytes) -> Quota {
    let quota = Quota::new(count, Duration::from_millis(period_ms)).with_algorithm(algorithm);
    match algorithm {
        Algorithm::TokenBucket if count > 0 => quota.burst(bytes.up_to(2 * count).max(1)),
        Algorithm::LeakyBucket if count > 0 => quota.queue(bytes.up_to(2 * count)),
        _ => quota,
    }
}

/// Panics if the limiter and the model ever differ.
pub fn run(algorithm: Algorithm, data: &[u8]) {
    let bytes = &mut Bytes(data.iter());
    let period_ms = PERIODS_MS[bytes.byte() as usize % PERIODS_MS.len()];
    let most = [3, 20, 1_000][bytes.byte() as usize % 3];
    let count = 1 + bytes.below(most);
    let keys = [1, 3, KEYS as u64][bytes.byte() as usize % 3];
    let quota = quota_of(algorithm, count, period_ms, bytes);
    let began = (bytes.below(2) * 1_800_000_000_000 + bytes.below(65_536)) * MS;
    let clock = ManualClock::at(Duration::from_nanos(began));
    let hasher = ahash::RandomState::with_seeds(bytes.byte(), 1, 2, 3);
    let grows = bytes.byte() % 2 == 1;
    let builder = Limiter::builder(quota).when_full(WhenFull::Deny).clock(clock.clone()).hasher(hasher);
    let builder = if grows { builder.initial_keys(1) } else { builder.max_keys(1) };
    let ledgers = vec![Ledger::default(); KEYS];
    let mut run = Run { limiter: builder.build().unwrap(), clock, quota, now: began, ledgers, grows };

    while bytes.0.len() > 0 && run.now < began + LIFETIME / 2 {
        let key = bytes.below(keys) as usize;
        let cost = bytes.up_to(run.quota.capacity());
        match bytes.byte() % 32 {
            0..=3 => run.advance(bytes.up_to(period_ms.div_ceil(count))),
            4 | 5 => run.advance(period_ms * bytes.below(9) / 4),
            6 => run.advance(period_ms - run.now / MS % period_ms - bytes.below(2)),
            7 | 8 => run.peek(key, cost),
            9 | 10 => run.refund(key, cost),
            11 => run.charge(key, cost),
            12 => run.reset(key),
            13..=15 => run.reserve(key, cost, bytes.below(4) * period_ms / 2 * MS + MS / 2, bytes.below(3) == 0),
            16 => {
                // A window's period is left alone: where its windows then begin is a case of its own.
                let halved =
                    !matches!(algorithm, Algorithm::FixedWindow | Algorithm::SlidingWindow) && bytes.below(2) == 0;
                let count = bytes.below(1 + (4 * count).min(1_000));
                run.change(quota_of(algorithm, count, period_ms >> u32::from(halved), bytes));
            }
            17 => run.check(key, u64::MAX - bytes.byte()),
            18 if bytes.below(16) == 0 && run.limiter.max_keys() < 8 => {
                run.limiter.set_max_keys(run.limiter.max_keys() + 1).unwrap();
                run.grows = false;
            }
            19 => {
                let (count, capacity) = (bytes.below(40), run.quota.capacity());
                run.batch(&Vec::from_iter((0..count).map(|_| (bytes.below(keys) as usize, bytes.up_to(capacity)))));
            }
            _ => run.check(key, cost),
        }
    }
    let in_debt = run.in_debt();
    assert!(run.quota.count() == 0 || run.limiter.keys_in_debt() == in_debt, "{in_debt} keys are in debt");
    assert_eq!(run.limiter.stats().evictions, 0);
}

impl Run {
    fn advance(&mut self, ms: u64) {
        self.now += ms * MS;
        self.clock.set(Duration::from_nanos(self.now));
    }

    fn in_debt(&self) -> usize {
        self.ledgers.iter().filter(|ledger| !ledger.fits(&self.quota, self.now, self.quota.capacity())).count()
    }

    /// A bucket may quote a time a little early, by less than it takes to earn a few of its ticks.
    #[track_caller]
    fn assert_time(&self, quoted: Duration, exact: u64) {
        if exact > LIFETIME / 4 {
            return assert!(quoted.as_nanos() > u128::from(LIFETIME / 5));
        }
        let is_bucket = matches!(self.quota.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket);
        let slack = if is_bucket { MS } else { 0 };
        let quoted = quoted.as_nanos() as u64;
        assert!(quoted <= exact && exact - quoted <= slack, "{}: quoted {quoted}, exact {exact}", self.quota);
    }

    /// Compares what an answer says of the key's standing.
    fn assert_standing(&self, key: usize, answer: &Result<Allowed, Denied>) {
        let (remaining, capacity, refill, reset) = match answer {
            Ok(it) => (it.remaining(), it.capacity(), it.refill_after(), it.reset_after()),
            Err(it) => (it.remaining(), it.capacity(), it.refill_after(), it.reset_after()),
        };
        let (ledger, quota) = (&self.ledgers[key], &self.quota);
        assert_eq!((remaining, capacity), (ledger.remaining(quota, self.now), quota.capacity()), "{quota}");
        self.assert_time(refill, ledger.wait_for(quota, self.now, capacity.min(remaining + 1)).unwrap());
        self.assert_time(reset, ledger.wait_for(quota, self.now, capacity).unwrap());
    }

    fn assert_verdict(&self, key: usize, cost: u64, answer: &Result<Allowed, Denied>) {
        let (ledger, quota) = (&self.ledgers[key], &self.quota);
        match (answer, ledger.wait_for(quota, self.now, cost)) {
            (Ok(allowed), Some(0)) => {
                self.assert_time(allowed.delay(), if cost == 0 { 0 } else { ledger.queued(quota, self.now) })
            }
            (Err(denied), None) => assert_eq!((denied.reason(), denied.retry_after()), (Reason::NeverFits, None)),
            (Err(denied), Some(wait @ 1..)) => {
                assert_eq!(denied.reason(), Reason::TooFast);
                self.assert_time(denied.retry_after().unwrap(), wait);
            }
            (_, wait) => panic!("{quota}, cost {cost}: {answer:?}, but the model waits {wait:?}: {ledger:?}"),
        }
    }

    /// Whether the key found no room, which may happen only when a table that does not grow has 20 keys in debt.
    fn found_no_room(&self, denied: Option<&Denied>) -> bool {
        let is_full = denied.is_some_and(|denied| denied.reason() == Reason::TableFull);
        // A key whose sliding window was refunded in part can keep its slot for one window more.
        let is_exact = self.quota.count() > 0 && self.quota.algorithm() != Algorithm::SlidingWindow;
        assert!(!is_full || !self.grows && (!is_exact || self.in_debt() >= 20));
        is_full
    }

    fn check(&mut self, key: usize, cost: u64) {
        let limiter = &self.limiter;
        let answer =
            if key.is_multiple_of(2) { limiter.check_n(&key, cost) } else { limiter.prefetched(&key).check_n(cost) };
        self.follow(key, cost, answer);
    }

    fn batch(&mut self, takes: &[(usize, u64)]) {
        let mut answers = Vec::new();
        self.limiter.check_batch_n(takes.iter().map(|(key, cost)| (key, *cost)), |at, it| answers.push((at, it)));
        assert!(answers.iter().map(|(at, _)| *at).eq(0..takes.len()));
        takes.iter().zip(answers).for_each(|(&(key, cost), (_, answer))| self.follow(key, cost, answer));
    }

    /// Compares the answer to a check with the model's, and charges the model too.
    fn follow(&mut self, key: usize, cost: u64, answer: Result<Allowed, Denied>) {
        if self.found_no_room(answer.as_ref().err()) {
            return;
        }
        self.assert_verdict(key, cost, &answer);
        if answer.is_ok() {
            self.ledgers[key].charge(&self.quota, self.now, self.now, cost);
        }
        self.assert_standing(key, &answer);
    }

    fn peek(&self, key: usize, cost: u64) {
        let answer = self.limiter.peek(&key, cost);
        self.assert_verdict(key, cost, &answer);
        self.assert_standing(key, &answer);
    }

    fn refund(&mut self, key: usize, cost: u64) {
        self.limiter.refund(&key, cost);
        self.ledgers[key].refund(&self.quota, self.now, cost);
    }

    fn reset(&mut self, key: usize) {
        self.limiter.reset(&key);
        self.ledgers[key].reset(&self.quota, self.now);
    }

    fn charge(&mut self, key: usize, cost: u64) {
        // Far more debt than this would saturate a sliding window's counter.
        let is_spent = self.ledgers[key].wait_for(&self.quota, self.now, 1).is_none_or(|wait| wait > 0);
        if is_spent && self.quota.algorithm() != Algorithm::FixedWindow {
            return;
        }
        let answer = self.limiter.charge(&key, cost);
        if !self.found_no_room(answer.as_ref().err()) {
            self.ledgers[key].charge(&self.quota, self.now, self.now, cost);
            self.assert_standing(key, &Ok(answer.unwrap()));
        }
    }

    fn reserve(&mut self, key: usize, cost: u64, patience: u64, cancel: bool) {
        let ledger = &self.ledgers[key];
        let queued = if cost == 0 { 0 } else { ledger.queued(&self.quota, self.now) };
        let wait = ledger.wait_for(&self.quota, self.now, cost).map(|wait| wait.max(queued));
        match self.limiter.reserve(&key, cost, Duration::from_nanos(patience)) {
            Err(denied) if self.found_no_room(Some(&denied)) => {}
            Err(_) => assert!(wait.is_none_or(|wait| wait > patience), "refused a wait of {wait:?}"),
            Ok(reservation) => {
                let wait = wait.expect("it can never fit");
                assert!(reservation.delay() <= Duration::from_nanos(patience));
                self.assert_time(reservation.delay(), wait);
                if cancel {
                    reservation.cancel();
                } else {
                    self.ledgers[key].charge(&self.quota, self.now, self.now + wait, cost);
                }
            }
        }
    }

    fn change(&mut self, quota: Quota) {
        // Only a sliding window's counters are narrow enough to refuse one of these.
        if self.limiter.set_quota(quota).is_ok() {
            self.ledgers.iter_mut().for_each(|ledger| ledger.leave(&self.quota, self.now));
            self.quota = quota;
        } else {
            assert_eq!(quota.algorithm(), Algorithm::SlidingWindow);
        }
    }
}
