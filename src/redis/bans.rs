//! The journal of bans in Redis, which a task follows for all the policies of a store. No check asks Redis about a ban.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::AbortHandle;

use super::script::runner::Runner;
use super::transport::side::SideConnection;
use crate::clock::nanos;
use crate::policy::bans::{Bans, Cursor, Edit, Page};
use crate::policy::{Error, ErrorKind};

const SCRIPT: &str = include_str!("bans.lua");

const INTERVAL: Duration = Duration::from_millis(500);
/// So many readings in a row may fail before the log says so.
const QUIET_FAILURES: u32 = 4;
/// The key outlives the last ban by this much.
const GRACE: Duration = Duration::from_secs(3600);
/// The lines in each element of a compacted journal.
const ELEMENT_LINES: usize = 256;

pub(super) struct Follower {
    pub journal: Arc<Journal>,
    task: AbortHandle,
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(super) struct Journal {
    pub bans: Arc<Bans>,
    key: Vec<u8>,
    /// Its lock also puts the readings in order.
    connection: Mutex<SideConnection>,
}

impl Follower {
    pub fn start(Runner { router, clock, .. }: &Runner) -> Self {
        let journal = Arc::new(Journal {
            bans: Bans::of_shared_store(clock.clone()),
            key: format!("{}~bans", router.connector.stem).into(),
            connection: Mutex::new(SideConnection::new(router.clone())),
        });
        Self { task: router.runtime.spawn(journal.clone().follow()).abort_handle(), journal }
    }
}

impl Journal {
    async fn follow(self: Arc<Self>) {
        let mut failures = 0;
        loop {
            let mut connection = self.connection.lock().await;
            match self.run(&mut connection, "read", Duration::ZERO, &[]).await {
                Ok(()) => failures = 0,
                // The store logs an outage itself.
                Err(_) if !connection.router.is_up() => {}
                Err(error) if failures == QUIET_FAILURES => {
                    failures += 1;
                    tracing::warn!("new bans are not enforced: {error}");
                }
                Err(_) => failures = failures.saturating_add(1),
            }
            drop(connection);
            tokio::time::sleep(INTERVAL).await;
        }
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        self.run(&mut *self.connection.lock().await, "read", Duration::ZERO, &[]).await
    }

    /// Returns whether `edit` changed anything.
    pub async fn write(&self, edit: &Edit) -> Result<bool, Error> {
        let connection = &mut *self.connection.lock().await;
        self.run(connection, "read", Duration::ZERO, &[]).await?;
        let Some(line) = self.bans.line_for(edit)? else { return Ok(false) };
        self.run(connection, "append", edit.duration.unwrap_or_default() + GRACE, &[line]).await?;
        edit.log();
        if let Some(text) = self.bans.compacted() {
            let lines = Vec::from_iter(text.split_inclusive('\n'));
            let elements = Vec::from_iter(lines.chunks(ELEMENT_LINES).map(<[_]>::concat));
            // If this fails, or another server has written since, a later ban tries again.
            let _ = self.run(connection, "replace", Duration::ZERO, &elements).await;
        }
        Ok(true)
    }

    /// Runs the script with `verb`, and reads the journal to its end.
    async fn run(
        &self,
        connection: &mut SideConnection,
        mut verb: &str,
        lifetime: Duration,
        mut elements: &[String],
    ) -> Result<(), Error> {
        let (mut cursor, mut page) = (self.bans.cursor(), Page::default());
        loop {
            let mut command = redis::cmd("EVAL");
            command.arg(SCRIPT).arg(1).arg(&self.key[..]).arg(verb).arg(cursor.position).arg(&cursor.last_line[..]);
            command.arg(lifetime.as_millis() as u64).arg(elements);
            let reply = connection.call(&self.key, command).await;
            let (start, end, length, seconds, micros, text): (u64, u64, u64, u64, u64, Vec<u8>) =
                reply.map_err(|why| {
                    ErrorKind::Unavailable.error(format_args!("the bans in Redis are out of reach: {why}"))
                })?;
            self.bans.set_time(nanos(Duration::from_secs(seconds).saturating_add(Duration::from_micros(micros))));
            if start != cursor.position {
                page = Page { restarts: true, ..Page::default() };
            }
            page.text.extend(&text);
            page.position = end;
            if end >= length {
                break;
            }
            let last_line = text.split_inclusive(|&byte| byte == b'\n').next_back().unwrap_or_default().into();
            (cursor, verb, elements) = (Cursor { position: end, last_line }, "read", &[]);
        }
        if page.is_news() {
            self.bans.take_in(&page);
            self.bans.ring();
        }
        Ok(())
    }
}
