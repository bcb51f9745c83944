//! What this server can answer without Redis: recent denials, and leased tokens.

pub(super) mod leases;
pub(super) mod table;
