//! Recorded traffic, read from logs and traces for `replay` and `suggest`.
//!
//! Logs are not in time order, so all input is held in memory and sorted.

mod client;
mod doubts;
mod load;
pub mod memory;
mod objects;
mod parse;
mod records;
mod source;
mod unpack;

pub use self::doubts::{doubts, formats_json, formats_text};
pub use self::load::{Input, load};
#[cfg(test)]
pub use self::parse::END_OF_TIME;
pub use self::parse::SECOND;
pub use self::records::{Record, Traffic};
