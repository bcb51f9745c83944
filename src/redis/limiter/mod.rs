//! One quota, shared by every server that uses the same store and name.

mod builder;
mod shared;
mod wait;

pub use self::builder::SharedLimiterBuilder;
pub use self::shared::{SharedLimiter, SharedReceipt};
