//! Where a limiter's data lies: one region of plain data, and the sliding log's timestamps.

#[cfg(feature = "file")]
pub(crate) mod file;
pub(crate) mod log;
mod region;
mod settings;
mod storage;

pub(crate) use region::{Event, Shape};
pub(crate) use storage::Storage;
