//! The rules in force, and the one path that every call takes through them:
//!
//! 1. `select` finds the rules that apply to a request, and `validate` refuses one that has a mistake.
//! 2. `entries` lists what is to be done to each key. For a settlement, `settle` does.
//! 3. A store answers the list: `local` from this process's tables, or Redis (see `shared`).
//! 4. `judge` says which lockouts start, which the store then starts.
//! 5. `judge` turns the answers into the verdict, the counts and the permit.
//!
//! Only steps 2, 4 and 5 know what a rule means. `record` is the local store's record of permits, and `carry`
//! brings a key's usage over from the tables that an edit has left behind.

pub(crate) mod carry;
pub(super) mod change;
#[cfg(feature = "file")]
pub(super) mod directory;
pub(crate) mod entries;
pub(crate) mod entry;
pub(crate) mod fair;
pub(super) mod fork;
mod inherit;
pub(crate) mod judge;
mod local;
pub(crate) mod record;
mod relatives;
pub(super) mod reload;
mod retired;
pub(crate) mod rules;
mod select;
mod settle;
#[cfg(feature = "redis")]
pub(crate) mod shared;
pub(super) mod stats;
pub(super) mod table;
mod tidy;
mod validate;
