//! Watching the files of `--state`. An idle server would not notice that one has been removed.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tracing::warn;

use super::server::Server;

const INTERVAL: Duration = Duration::from_secs(2);

/// Logs each warning when it arises, for as long as it is polled.
pub async fn watch(server: Arc<Server>) {
    let mut logged = Vec::new();
    loop {
        let warnings = block_in_place(|| server.state_warnings());
        warnings.iter().filter(|warning| !logged.contains(*warning)).for_each(|warning| warn!("{warning}"));
        logged = warnings;
        tokio::time::sleep(INTERVAL).await;
    }
}
