//! Which rules apply to a request, and under which key: paths, networks and clients.

mod by;
mod client;
mod key;
pub(super) mod networks;
mod path;
mod paths;
mod pattern;
mod routes;
mod scope;
mod shortcuts;
mod text;

pub use self::by::By;
pub use self::client::Client;
pub(super) use self::key::{Key, KeyParts, KeySource};
pub(super) use self::networks::Networks;
pub(super) use self::path::Buffer;
pub(super) use self::paths::{Hits, Paths};
pub(super) use self::pattern::Pattern;
pub(super) use self::scope::{Clients, Method, Methods};
