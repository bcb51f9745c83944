//! Answers a list of parts, each one key under one limit: from this server's tables, from its cache,
//! from Redis, or by the outage setting.

mod call;
pub(super) mod carry;
pub(super) mod check;
pub(super) mod earmarks;
pub(super) mod expiry;
mod fallback;
pub(super) mod part;
pub(super) mod shapes;
mod ticket;
mod unclaimed;
mod update;

pub use self::call::with_patience;
