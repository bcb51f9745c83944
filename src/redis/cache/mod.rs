//! What this server can answer without Redis: recent denials, and leased tokens.

pub(super) mod keys;
pub(super) mod leases;
pub(super) mod table;
