//! Seeded keys, made before anything is timed.

use std::{fmt::Write, hash::Hash, net::IpAddr};

/// A key that every limiter under test can take.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {
    /// The key as text, for throttlecrab, which takes nothing else.
    fn text<'a>(&'a self, buffer: &'a mut String) -> &'a str;

    /// The key as an address, for rater, which takes nothing else.
    fn address(&self) -> Option<IpAddr> {
        None
    }
}

impl Key for u64 {
    fn text<'a>(&'a self, buffer: &'a mut String) -> &'a str {
        buffer.clear();
        buffer.extend((0..11).map(|place| char::from(b'0' + (self >> (6 * place) & 63) as u8)));
        buffer
    }

    fn address(&self) -> Option<IpAddr> {
        Some(IpAddr::V4((*self as u32).into()))
    }
}

impl Key for String {
    fn text<'a>(&'a self, _: &'a mut String) -> &'a str {
        self
    }
}

impl Key for IpAddr {
    fn text<'a>(&'a self, buffer: &'a mut String) -> &'a str {
        buffer.clear();
        let _ = write!(buffer, "{self}");
        buffer
    }

    fn address(&self) -> Option<IpAddr> {
        Some(*self)
    }
}

/// The `index`th of a series of distinct keys that look random.
pub fn nth(index: usize) -> u64 {
    let mixed = (index as u64 + 1).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    (mixed ^ mixed >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93)
}

/// The first `count` keys.
pub fn distinct(count: usize) -> Vec<u64> {
    (0..count).map(nth).collect()
}

/// Uniform draws from the first `count` keys: enough of them to reach nearly every key.
pub fn uniform(count: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..(2 * count).max(1 << 16)).map(|_| nth(random.usize(..count))).collect()
}

/// Draws from the first `count` keys in which the `n`th is `n` times rarer than the first.
pub fn zipf(count: usize) -> Vec<u64> {
    let mut total = 0.0;
    let sums: Vec<f64> = (1..=count)
        .map(|rank| {
            total += 1.0 / rank as f64;
            total
        })
        .collect();
    let mut random = fastrand::Rng::with_seed(2);
    let draws = std::iter::repeat_with(|| random.f64() * total);
    draws.take(4 * count).map(|draw| nth(sums.partition_point(|sum| *sum < draw))).collect()
}

/// The same keys as strings of 20 bytes.
pub fn as_strings(keys: &[u64]) -> Vec<String> {
    keys.iter().map(|key| format!("key:{key:016x}")).collect()
}
