//! The rules in force: their tables, the decision on a request, and reloads.

mod decide;
pub(super) mod reload;
pub(super) mod select;
#[cfg(feature = "redis")]
pub(super) mod shared;
pub(super) mod stats;
