//! A lock-free rate limiter that is exact, fast and of bounded size.
//!
//! ```
//! use weirgate::{Limiter, Quota};
//!
//! let limiter = Limiter::new(Quota::per_second(100).burst(200));
//! match limiter.check("alice") {
//!     Ok(allowed) => println!("{} left", allowed.remaining()),
//!     Err(denied) => println!("retry after {:?}", denied.retry_after()),
//! }
//! ```
//!
//! Start at [`Limiter`] and [`Quota`], or read the [guide]. The default build is the core alone:
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | waiting for a turn without blocking a thread |
//! | `tracing` | a line in the log when a table is full or cannot grow; `file` and `policy` include it |
//! | `file` | one limit for all the processes of a machine, which survives restarts (Linux) |
//! | `policy` | named rules by address, user, endpoint or header, in code or TOML |
//! | `tower` | a layer for HTTP and gRPC services |
//! | `axum`, `tonic` | that layer, reading the peer's address from these servers |
//! | `metrics` | a policy's counts for Prometheus |
//! | `redis` | one limit across many servers |
//! | `cli` | the `weirgate` binary: `replay`, `suggest`, `validate`, `serve` and `bench` |
//! | `grpc` | that binary, with Envoy's rate-limit service |

#![warn(missing_docs, missing_debug_implementations)]

mod algorithm;
mod answer;
mod calendar;
mod clock;
mod counter;
mod engine;
mod error;
mod hasher;
#[cfg(feature = "tower")]
pub mod http;
mod limiter;
mod math;
mod memory;
#[cfg(feature = "metrics")]
pub mod metrics;
mod operation;
#[cfg(feature = "policy")]
pub mod policy;
mod quota;
#[cfg(feature = "redis")]
pub mod redis;
// The loom models reach the Redis cache's table here, without the rest of that feature.
#[cfg(weirgate_loom)]
#[allow(missing_docs)]
#[path = "redis/cache/table.rs"]
pub mod redis_cache;
#[cfg(any(feature = "file", feature = "policy"))]
mod stable_hash;
mod store;
mod sync;
mod table;
mod when_full;

pub use answer::{Allowed, Denied, Reason};
pub use clock::{Clock, ManualClock};
pub use engine::Stats;
pub use error::{Error, ErrorKind};
pub use hasher::{HashKey, KeyHasher};
pub use limiter::{
    Builder, Claim, FairLimiter, FairReceipt, Limiter, Pacer, Prefetched, Receipt, Refusal, Reservation, WithQuota,
    check_all, reserve_all,
};
pub use quota::{Algorithm, Quota};
#[cfg(feature = "file")]
pub use stable_hash::{StableHasher, StableKey};
pub use when_full::WhenFull;

/// The manual's pages on the core.
#[cfg(any(doc, doctest))]
pub mod guide {
    #[doc = include_str!("../docs/algorithms.md")]
    pub mod algorithms {}
    #[doc = include_str!("../docs/embedding.md")]
    pub mod embedding {}
    #[doc = include_str!("../docs/guarantees.md")]
    pub mod guarantees {}
    #[cfg(feature = "file")]
    #[doc = include_str!("../docs/processes.md")]
    pub mod processes {}
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../docs/recipes/outbound-calls.md")]
struct OutboundCalls;

#[cfg(all(doctest, feature = "policy"))]
#[doc = include_str!("../docs/policies.md")]
struct PoliciesDocs;

#[cfg(all(doctest, feature = "policy"))]
mod policy_recipes {
    #[doc = include_str!("../docs/recipes/logins.md")]
    struct Logins;
    #[doc = include_str!("../docs/recipes/monthly-quotas.md")]
    struct MonthlyQuotas;
    #[doc = include_str!("../docs/recipes/llm-tokens.md")]
    struct LlmTokens;
    #[doc = include_str!("../docs/recipes/fair-shares.md")]
    struct FairShares;
    #[doc = include_str!("../docs/recipes/exports.md")]
    struct Exports;
    #[doc = include_str!("../docs/recipes/unblocking.md")]
    struct Unblocking;
}

#[cfg(all(doctest, feature = "metrics"))]
#[doc = include_str!("../docs/operating.md")]
struct OperatingDocs;

#[cfg(all(doctest, feature = "redis", feature = "tower"))]
#[doc = include_str!("../docs/redis.md")]
struct RedisDocs;

#[cfg(all(doctest, feature = "axum", feature = "tonic"))]
#[doc = include_str!("../docs/http.md")]
struct HttpDocs;
