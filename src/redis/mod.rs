//! One limit across many servers, counted in Redis, Redis Cluster or Valkey.
//!
//! A [`Store`] holds the connections, and says what to answer in an outage. On it, a
//! [`SharedLimiter`] enforces one quota and a [`SharedPolicy`] a whole policy. The manual's
//! `docs/redis.md` has the guarantees, the measured figures and the stored format.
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

mod connect;
mod decide;
mod discover;
mod errand;
mod holds;
mod key;
mod limiter;
mod node;
mod notes;
mod part;
mod policy;
mod reading;
mod recall;
mod router;
mod store;
mod url;
mod wire;

pub use self::limiter::{Answer, SharedLimiter, SharedLimiterBuilder, Source};
pub use self::policy::SharedPolicy;
pub use self::store::{OnOutage, Store, StoreBuilder, StoreStats};
