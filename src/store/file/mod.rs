//! A region in a mapped file, shared by all the processes of a machine.
//!
//! Checks run the same code on it as on the heap. What is here is the rest: the file's format, its creation,
//! one time for all processes, and changes of the quota by processes that can die at any step.

mod clock;
mod draft;
mod extents;
mod format;
mod machine;
mod mapping;
mod meter;
mod open;
mod system;
mod table;
mod time;
mod upkeep;
#[cfg(feature = "policy")]
mod users;

#[cfg(all(test, target_os = "linux", not(weirgate_loom)))]
pub(crate) use format::ALGORITHMS;
pub(crate) use meter::MeterCalls;
pub(crate) use open::Opening;
#[cfg(feature = "policy")]
pub(crate) use open::ensure_not_url;
#[cfg(feature = "policy")]
pub(crate) use system::{Exclusive, create_directory, open as open_trusted, prepare};
pub(crate) use table::TableFile;
pub(crate) use upkeep::Upkeep;
#[cfg(feature = "policy")]
pub(crate) use users::{first_quota, has_users, remove_unused, users};
