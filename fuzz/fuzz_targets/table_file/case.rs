//! One case: a sound file is changed as the input says, and must then be refused untouched or be usable.

use std::{fs, path::Path, time::Duration};

use weirgate::{Algorithm, Allowed, Denied, Limiter, ManualClock, Quota, Receipt, StableHasher, WhenFull, check_all};

const HOUR: Duration = Duration::from_secs(3_600);

/// Where the description's checksum lies, and the words that end with the sizes of the parts.
const CHECKSUM: usize = 248;
const HEADER_WORDS: usize = 102;

fn quota(kind: u8, count: u64, period: Duration) -> Quota {
    match kind % 6 {
        0 => Quota::new(count, period),
        1 => Quota::new(count, period).queue(count),
        2 => Quota::new(count, period).with_algorithm(Algorithm::FixedWindow),
        3 => Quota::new(count, period).with_algorithm(Algorithm::SlidingWindow),
        4 => Quota::concurrent(count, period),
        _ => Quota::per_month(count),
    }
}

/// Tells whether the changed file was opened. The first byte chooses the limiter, and each further 11 a change.
pub fn run(path: &Path, input: &[u8]) -> bool {
    let (&kind, changes) = input.split_first().unwrap_or((&0, &[]));
    let clock = ManualClock::at(500_000 * HOUR);
    let open = |count| {
        let when_full = if kind & 0x40 == 0 { WhenFull::Evict } else { WhenFull::Deny };
        let builder = Limiter::builder(quota(kind, count, HOUR)).when_full(when_full);
        let builder = if kind & 0x08 == 0 { builder.max_keys(4) } else { builder.initial_keys(1) };
        let builder = if kind & 0x80 == 0 { builder } else { builder.adjustable() };
        if kind & 0x20 == 0 { builder.clock(clock.clone()) } else { builder }.open(path)
    };
    let limiter = open(5).unwrap();
    (0..22).for_each(|key| look_at(limiter.check(&key)));
    // Adjustable windows refuse another period.
    limiter.set_quota(quota(kind, 7, 2 * HOUR)).or_else(|_| limiter.set_quota(quota(kind, 7, HOUR))).unwrap();
    drop(limiter);

    let mut bytes = fs::read(path).unwrap();
    changes.as_chunks().0.iter().for_each(|change| apply(&mut bytes, change));
    // With a right checksum, the description's own checks are reached.
    if kind & 0x10 == 0 {
        let checksum = rapidhash::v3::rapidhash_v3(&bytes[..CHECKSUM]);
        bytes[CHECKSUM..CHECKSUM + 8].copy_from_slice(&checksum.to_le_bytes());
    }
    fs::write(path, &bytes).unwrap();

    let opened = open(6).map(|limiter| use_every_verb(&limiter, &clock, kind));
    assert!(opened.is_ok() || fs::read(path).unwrap() == bytes, "a refused file was changed: {opened:?}");
    fs::remove_file(path).unwrap();
    opened.is_ok()
}

fn apply(bytes: &mut [u8], &[how, low, high, ref value @ ..]: &[u8; 11]) {
    let words = bytes.as_chunks_mut().0;
    let among = if how & 0x80 == 0 { words.len() } else { HEADER_WORDS };
    let word = &mut words[usize::from(u16::from_le_bytes([low, high])) % among];
    let (old, value) = (u64::from_le_bytes(*word), u64::from_le_bytes(*value));
    *word = match how % 6 {
        0 => value,
        1 => old ^ 1 << (value % 64),
        2 => value >> (value % 64),
        3 => u64::MAX >> (value % 64),
        4 => old.wrapping_add(value % 3).wrapping_sub(1),
        _ => 0,
    }
    .to_le_bytes();
}

/// An answer works its figures out only when they are asked for.
fn look_at(answer: Result<Allowed, Denied>) {
    std::hint::black_box(match answer {
        Ok(it) => (it.remaining(), it.overdrawn(), it.reset_after(), Some(it.delay())),
        Err(it) => (it.to_string().len() as u64, it.overdrawn(), it.reset_after(), it.retry_after()),
    });
}

fn use_every_verb(limiter: &Limiter<u64, StableHasher>, clock: &ManualClock, kind: u8) {
    for (round, wait) in [HOUR / 3, 900 * HOUR].into_iter().enumerate() {
        for key in &Vec::from_iter(0..24) {
            look_at(limiter.check(key));
            look_at(limiter.peek(key, 3));
            match (key + round as u64) % 6 {
                0 => look_at(limiter.charge(key, u64::MAX >> key)),
                1 => limiter.refund(key, 2),
                2 => look_at(limiter.settle(key, Receipt::from_words([2, u64::MAX >> key]), 0)),
                3 => drop(limiter.reserve(key, 6, Duration::MAX).map(|turn| turn.cancel())),
                4 => look_at(check_all(&mut [limiter.claim(key, 1), limiter.claim(&0, 1)]).map_err(Denied::from)),
                _ => limiter.with_quota(quota(kind, 9, HOUR)).iter().for_each(|it| look_at(it.check(key))),
            }
        }
        limiter.check_batch(&[1, 2, 99], |_, answer| look_at(answer));
        limiter.reset(&1);
        std::hint::black_box((limiter.keys_in_debt(), limiter.stats(), limiter.quota()));
        let _ = limiter.set_quota(quota(kind, 3, wait));
        clock.advance(wait);
    }
}
