//! What this server can answer without Redis: recent denials, and leased tokens.

mod denials;
pub(super) mod entry;
pub(super) mod leases;
pub(super) mod table;
