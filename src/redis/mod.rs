//! One limit across many servers, counted in Redis, Redis Cluster or Valkey.
//!
//! A [`Store`] holds the connections, and says what to answer in an outage. On it, a
//! [`SharedLimiter`] enforces one quota and a [`SharedPolicy`] a whole policy. The manual's
//! `docs/redis.md` shows how to set it up, and what holds in an outage.
//!
//! ```no_run
//! use weirgate::Quota;
//! use weirgate::redis::{SharedLimiter, Store};
//!
//! # async fn example() -> Result<(), weirgate::Error> {
//! let store = Store::new("redis://redis.internal")?;
//! let uploads = SharedLimiter::new(&store, "uploads", Quota::per_minute(100))?;
//! if let Err(denied) = uploads.check("alice").await.result() {
//!     println!("retry after {:?}", denied.retry_after());
//! }
//! # Ok(())
//! # }
//! ```

// Imports point down this list:
//
// - `limiter`, `policy`, `acquire`: the public faces. `entries` hands a policy's entries to `decision`.
// - `bans`: the journal of bans, with a script of its own.
// - `decision`: one request's answer, from the cache, Redis or the outage setting.
// - `cache`: denials and leases that this server can answer from.
// - `script`: the Lua script, its keys, its arguments and its replies.
// - `transport`: connections, pipelines and routing.
mod acquire;
mod answer;
mod bans;
mod cache;
mod decision;
mod entries;
mod limiter;
mod policy;
mod script;
mod store;
mod transport;

pub use self::answer::{Answer, Source};
pub use self::decision::with_patience;
pub use self::limiter::{SharedLimiter, SharedLimiterBuilder, SharedReceipt};
pub use self::policy::SharedPolicy;
pub use self::store::{Store, StoreBuilder, StoreStats};
pub use crate::policy::OnOutage;
