//! The rules in force, and the path that every verb takes through them:
//!
//! 1. `select` finds the rules that apply to a request.
//! 2. `plan` turns them into a list of entries: key, quota, cost and operation.
//! 3. `local` answers the list from this process's tables, or a shared store does (see `shared`).
//! 4. `conclude` turns the answers into the verdict, the counts and the permit.

pub(super) mod address;
pub(super) mod change;
mod conclude;
#[cfg(feature = "file")]
pub(super) mod directory;
pub(super) mod entry;
pub(super) mod fork;
mod inherit;
mod local;
pub(super) mod plan;
pub(super) mod reload;
#[allow(dead_code)]
mod retired;
pub(super) mod rules;
mod select;
pub(super) mod shared;
pub(super) mod stats;
pub(super) mod table;
mod tidy;
