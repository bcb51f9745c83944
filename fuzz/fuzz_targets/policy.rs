//! Any policy, under any sequence of verbs, reloads and waits, answers as the model does, in memory and in files.

#![no_main]

#[path = "../../tests/model/bans.rs"]
mod bans;
#[path = "../../tests/model/carry.rs"]
mod carry;
#[path = "../../tests/model/checking.rs"]
mod checking;
#[path = "../../tests/model/compare.rs"]
mod compare;
#[path = "../../tests/model/draw.rs"]
mod draw;
#[path = "../../tests/model/edits.rs"]
mod edits;
#[path = "../../tests/model/game.rs"]
mod game;
#[path = "../../tests/model/ledger.rs"]
mod ledger;
#[path = "../../tests/model/leeway.rs"]
mod leeway;
#[path = "../../tests/model/matching.rs"]
mod matching;
#[path = "../../tests/model/model.rs"]
mod model;
#[path = "../../tests/model/script.rs"]
mod script;
#[path = "../../tests/model/settling.rs"]
mod settling;
#[path = "../../tests/model/shares.rs"]
mod shares;
#[path = "../../tests/model/stores.rs"]
mod stores;
#[path = "../../tests/model/text.rs"]
mod text;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let runtime = &stores::sleepless();
    let outcome = match data.last() {
        Some(224..) => game::judge(model::Store::Files, runtime, stores::files, data),
        _ => game::judge(model::Store::Memory, runtime, stores::memory, data),
    };
    outcome.unwrap_or_else(|script| panic!("{script}"));
});
