//! Where a limiter's data lies: one region of plain data, the parts that its table gains, and the sliding log's timestamps.

#[cfg(feature = "file")]
pub(crate) mod file;
pub(crate) mod log;
mod part;
mod region;
mod settings;
mod storage;

pub(crate) use part::{Step, part_bytes};
pub(crate) use region::{Event, Shape};
pub(crate) use storage::Storage;
