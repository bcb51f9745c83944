//! The server's HTTP/1.1 side.
//!
//! A `connection` hands each request to `routes`, which picks one of `check` (for proxies), `json`
//! (for services), `admin` and `bans` (for operators). Those build on `peer` and `response`.

mod admin;
mod bans;
mod check;
mod connection;
mod json;
mod peer;
mod response;
mod routes;

pub use self::connection::accept;
pub use self::routes::Site;
