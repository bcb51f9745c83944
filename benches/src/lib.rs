//! What the benchmarks share: keys, the limiters that are compared, and interleaved timing.

pub mod keys;
pub mod policies;
pub mod rivals;
pub mod timing;
