//! Any policy, under any sequence of verbs, reloads and waits, answers as the model does, in memory and in files.

#![no_main]

#[path = "../../tests/model/compare.rs"]
mod compare;
#[path = "../../tests/model/draw.rs"]
mod draw;
#[path = "../../tests/model/edits.rs"]
mod edits;
#[path = "../../tests/model/ledger.rs"]
mod ledger;
#[path = "../../tests/model/matching.rs"]
mod matching;
#[path = "../../tests/model/model.rs"]
mod model;
#[path = "../../tests/model/script.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let outcome = match data.last() {
        Some(224..) => compare::judge(model::Store::Files, compare::files, data),
        _ => compare::judge(model::Store::Memory, compare::memory, data),
    };
    outcome.unwrap_or_else(|script| panic!("{script}"));
});
