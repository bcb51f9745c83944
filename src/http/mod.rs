//! A [tower](https://docs.rs/tower) layer that puts a quota or a policy in front of an HTTP or
//! gRPC service.
//!
//! Start at [`RateLimitLayer`]. For a server that does not use tower, the pieces are
//! [`forwarded_address`], [`forwarded_identity`], [`LimitHeaders`] and [`Problem`].

mod body;
mod caller;
mod degrade;
mod gate;
mod headers;
mod layer;
mod limits;
mod problem;
mod service;
#[cfg(feature = "redis")]
mod shared;
mod single_quota;
mod stale;

pub use self::body::ResponseBody;
pub use self::caller::{
    AddressError, Identity, forwarded_address, forwarded_client, forwarded_identity, parse_address,
};
pub use self::degrade::Limited;
pub use self::headers::LimitHeaders;
pub use self::layer::RateLimitLayer;
pub use self::limits::Limits;
pub use self::problem::Problem;
pub use self::service::{RateLimit, ResponseFuture};
pub use self::stale::StaleCache;
