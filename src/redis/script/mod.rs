//! The Lua script, the keys that it works on, and what it is sent and replies.

pub(super) mod key;
pub(super) mod quota;
pub(super) mod runner;
pub(super) mod state;
pub(super) mod wire;
