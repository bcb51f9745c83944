//! loom models of weirgate's concurrent protocols. Run them with `scripts/loom`.
//!
//! They drive the production code through its public interface. Under `cfg(weirgate_loom)` its
//! atomics are loom's and its smallest table has four slots, all of which any key can use.

#![cfg(all(test, weirgate_loom))]

mod batches;
mod charges;
mod growth;
mod joint;
mod kinds;
mod log;
mod newcomers;
mod overflow;
mod quotas;
mod redis_cache;
mod reservations;
mod reuse;
mod rig;
