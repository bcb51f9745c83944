//! A [tower](https://docs.rs/tower) layer that puts a quota or a policy in front of an HTTP or
//! gRPC service.
//!
//! Start at [`RateLimitLayer`]. A server that does not use tower gets the same behaviour from a
//! [`Gate`], or can build on [`forwarded_address`], [`forwarded_identity`], [`LimitHeaders`] and
//! [`Problem`].

mod body;
mod caller;
mod degrade;
mod gate;
mod grpc;
mod headers;
mod layer;
mod limits;
mod pipeline;
mod problem;
mod service;
mod single_quota;
mod stale;
mod usage;
mod warnings;
mod watcher;

pub use self::body::ResponseBody;
pub use self::caller::{
    AddressError, Identity, forwarded_address, forwarded_client, forwarded_identity, parse_address,
};
pub use self::degrade::{DegradedAnswer, Limited};
pub use self::gate::{Admission, Gate};
pub use self::headers::LimitHeaders;
pub use self::layer::RateLimitLayer;
pub use self::limits::Limits;
pub use self::problem::Problem;
pub use self::service::{RateLimit, ResponseFuture};
pub use self::stale::StaleCache;
pub use self::usage::Usage;
