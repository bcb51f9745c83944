//! A [tower](https://docs.rs/tower) layer that puts a quota or a policy in front of an HTTP or
//! gRPC service.
//!
//! Start at [`RateLimitLayer`]. For a server that does not use tower, the pieces are
//! [`forwarded_address`], [`forwarded_identity`], [`LimitHeaders`] and [`Problem`].

mod body;
mod caller;
mod degrade;
mod forwarded;
mod gate;
mod headers;
mod layer;
mod lone;
mod problem;
mod service;
#[cfg(feature = "redis")]
mod shared;
mod stale;

pub use self::body::ResponseBody;
pub use self::caller::Identity;
pub use self::degrade::Limited;
pub use self::forwarded::{AddressError, forwarded_address, forwarded_identity};
pub use self::gate::Limits;
pub use self::headers::LimitHeaders;
pub use self::layer::RateLimitLayer;
pub use self::problem::Problem;
pub use self::service::{RateLimit, ResponseFuture};
pub use self::stale::StaleCache;
