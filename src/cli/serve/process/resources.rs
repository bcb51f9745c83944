//! File descriptors.

use tracing::warn;

/// Descriptors kept for the listeners, the admin address's connections, Redis and the policy file.
const SPARE_FILES: usize = 256;

/// Raises the open-file limit as far as it may go, and returns how many of the `wanted` connections
/// fit under it. With more, `accept` would fail: new clients would hang, and so would a reload.
pub fn afford_connections(wanted: usize) -> usize {
    let limit = match rlimit::increase_nofile_limit(u64::MAX) {
        Ok(limit) => usize::try_from(limit).unwrap_or(usize::MAX),
        Err(error) => {
            warn!(%error, "cannot raise the open-file limit");
            return wanted;
        }
    };
    let affordable = limit - SPARE_FILES.min(limit / 2);
    if affordable < wanted {
        warn!(
            "the open-file limit of {limit} leaves room for {affordable} connections, not the {wanted} of \
             --max-connections; raise the hard limit to {} (ulimit -Hn, or LimitNOFILE under systemd)",
            wanted.saturating_add(SPARE_FILES)
        );
    }
    wanted.min(affordable)
}
