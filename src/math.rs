//! Integer arithmetic that several layers share.

/// 2^64 divided by the golden ratio. It is odd, and a product with it spreads every bit upwards.
pub(crate) const MIX: u64 = 0x9E37_79B9_7F4A_7C15;

/// The high word of a product. For an evenly spread `a`, it is evenly spread below `b`.
#[inline(always)]
pub(crate) fn mul_high(a: u64, b: u64) -> u64 {
    ((u128::from(a) * u128::from(b)) >> 64) as u64
}
