//! The server as a process of the operating system. Nothing here knows about policies.

pub mod log;
pub mod resources;
pub mod signals;
