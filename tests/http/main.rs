//! The tower layer: in front of axum, hyper and tonic over real sockets, and called directly.

#[path = "../support/mod.rs"]
mod support;

mod address;
mod degrade;
mod example;
mod forwarded;
mod grpc;
mod harness;
mod headers;
mod identity;
mod pacing;
mod quota;
mod refusals;
mod servers;
mod settling;
mod stale;
