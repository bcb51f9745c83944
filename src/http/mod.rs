//! A [tower](https://docs.rs/tower) layer that puts a quota or a policy in front of an HTTP or
//! gRPC service.
//!
//! Start at [`RateLimitLayer`]. A server that does not use tower gets the same behaviour from a
//! [`Gate`], or can build on [`forwarded_address`], [`forwarded_identity`], [`LimitHeaders`] and
//! [`Problem`].

// Imports point one way: `layer` and `async_gate`; `gate` and `stale`; `settle`; `limits`;
// `caller`; `response` and `warnings`.
mod async_gate;
mod caller;
mod gate;
mod layer;
mod limits;
mod response;
mod settle;
mod stale;
mod warnings;

pub use self::async_gate::AsyncGate;
pub use self::caller::{
    AddressError, Identity, forwarded_address, forwarded_client, forwarded_identity, parse_address,
};
pub use self::gate::{Admission, Gate};
pub use self::layer::{DegradedAnswer, Limited, RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};
pub use self::limits::Limits;
pub use self::response::headers::LimitHeaders;
pub use self::response::problem::Problem;
pub use self::settle::Usage;
pub use self::stale::StaleCache;
