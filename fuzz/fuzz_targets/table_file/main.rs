//! Opens a table file with any contents, and uses it.

#![no_main]

mod case;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    case::run(format!("/dev/shm/weirgate-fuzz-{}", std::process::id()).as_ref(), input);
});
