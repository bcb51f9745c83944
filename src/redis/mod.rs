#![doc = include_str!("../../docs/redis.md")]

mod connect;
mod decide;
mod discover;
mod key;
mod limiter;
mod node;
mod notes;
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
