//! The connection to Redis, which each process makes for itself.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use weirgate::redis::{Store, StoreBuilder};

use crate::arguments::{count, seconds};
use crate::error;
use crate::process::{PerProcess, Runtime};

/// How long a process's first calls wait for the connection, so that the outage setting does not answer them.
const CONNECT_LIMIT: Duration = Duration::from_secs(1);

const SETTINGS: [&str; 6] = ["prefix", "deadline", "on_outage", "outage_share", "cached_keys", "max_pending"];

pub struct Redis {
    builder: StoreBuilder,
    connection: PerProcess<Connection>,
}

pub struct Connection {
    pub store: Store,
    /// When the first call was made.
    first_call: OnceLock<Instant>,
    /// Set once nobody waits for the connection any more.
    waited: OnceLock<()>,
}

impl Redis {
    /// The store that `url` names, if it is given. Without it the `settings` are checked, and have no effect.
    pub fn new(
        py: Python<'_>,
        url: Option<&str>,
        settings: Option<&Bound<'_, PyDict>>,
        clock: Option<&weirgate::ManualClock>,
    ) -> PyResult<Option<Arc<Self>>> {
        let mut builder = Store::builder(url.unwrap_or_default());
        let size = |value| count(value).map(|size| usize::try_from(size).unwrap_or(usize::MAX));
        for (name, value) in &settings.into_iter().flatten().collect::<Vec<_>>() {
            builder = match name.extract::<&str>()? {
                name if !SETTINGS.contains(&name) => {
                    return Err(PyTypeError::new_err(format!("unexpected keyword argument {name:?}")));
                }
                _ if value.is_none() => builder,
                "prefix" => builder.prefix(value.extract()?),
                "deadline" => builder.deadline(seconds("deadline", value.extract()?)?),
                "on_outage" => builder.on_outage(value.extract::<&str>()?.parse().map_err(error::of_limiter)?),
                "outage_share" => builder.outage_share(value.extract()?),
                "cached_keys" => builder.cached_keys(size(value)?),
                _ => builder.max_pending(size(value)?),
            };
        }
        if let Some(clock) = clock {
            builder = builder.clock(clock.clone());
        }
        let redis = url.map(|_| Arc::new(Self { builder, connection: PerProcess::new() }));
        redis.iter().try_for_each(|redis| redis.connection(py).map(drop))?;
        Ok(redis)
    }

    pub fn connection(&self, py: Python<'_>) -> PyResult<Arc<Connection>> {
        let runtime = Runtime::get(py)?;
        self.connection.get(py, || {
            let _inside = runtime.tokio.enter();
            let store = self.builder.clone().build().map_err(error::of_limiter)?;
            Ok(Connection { store, first_call: OnceLock::new(), waited: OnceLock::new() })
        })
    }
}

impl Connection {
    /// Ends once a call need not race the first connection. The store logs it if that fails.
    pub async fn ready(&self) {
        if self.waited.get().is_none() {
            let waited = self.first_call.get_or_init(Instant::now).elapsed();
            _ = Box::pin(self.store.connected(CONNECT_LIMIT.saturating_sub(waited))).await;
            _ = self.waited.set(());
        }
    }
}
