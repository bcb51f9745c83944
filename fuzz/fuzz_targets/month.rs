//! Any sequence of operations on calendar months gives what the exact model gives.

#![no_main]

#[path = "../../tests/core/usage.rs"]
mod usage;

libfuzzer_sys::fuzz_target!(|data: &[u8]| usage::run(usage::Kind::Month, data));
