//! Answers a list of parts, each one key under one limit: from this server's tables, from its cache,
//! from Redis, or by the outage setting.

mod call;
pub(super) mod carry;
mod check;
pub(super) mod expiry;
mod fallback;
pub(super) mod holds;
pub(super) mod part;
mod place;
mod shapes;
mod ticket;
mod update;

pub use self::call::with_patience;
