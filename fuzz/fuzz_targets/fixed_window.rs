//! Any sequence of operations on a fixed window gives what the exact model gives.

#![no_main]

#[path = "../../tests/core/model.rs"]
mod model;
#[path = "../../tests/core/operations.rs"]
mod operations;

libfuzzer_sys::fuzz_target!(|data: &[u8]| operations::run(weirgate::Algorithm::FixedWindow, data));
