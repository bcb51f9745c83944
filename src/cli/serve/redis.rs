//! The flags that make a fleet of servers count in one Redis.

use std::time::Duration;

use anyhow::Context;
use clap::error::ErrorKind;
use jiff::SignedDuration;
use tracing::{info, warn};
use weirgate::redis::{OnOutage, SharedPolicy, Store};

/// How long the start waits for Redis, so that the first checks do not race the connection.
const CONNECT_LIMIT: Duration = Duration::from_secs(1);
/// How long the stop waits for leased tokens to go back, which they do after half a second.
const LEASE_LIMIT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "fleet")]
#[command(next_help_heading = "One limit across many servers")]
pub struct Args {
    /// Count in Redis or Valkey: redis:// or rediss://, with +cluster, +sentinel or +sharded for those
    ///
    /// For example redis://:password@host:6379/0, redis+cluster://a:7000,b:7000 or
    /// redis+sentinel://a,b,c/mymaster. The variable keeps a password out of `ps`.
    #[arg(long, env = "WEIRGATE_REDIS", value_name = "URL", hide_env_values = true, verbatim_doc_comment)]
    redis: Option<String>,

    /// What every key in Redis begins with
    #[arg(long, env = "WEIRGATE_REDIS_PREFIX", value_name = "TEXT", default_value = "weirgate", requires = "redis")]
    redis_prefix: String,

    /// How long a check waits for Redis; one from Envoy also waits at most half of Envoy's timeout
    #[arg(long, env = "WEIRGATE_REDIS_DEADLINE", value_name = "TIME", default_value = "50ms", requires = "redis")]
    #[arg(value_parser = duration)]
    redis_deadline: Duration,

    /// Checks that may wait to be sent to one Redis server; further ones get the outage answer
    #[arg(long, env = "WEIRGATE_REDIS_MAX_PENDING", value_name = "N", default_value_t = 16_384, requires = "redis")]
    redis_max_pending: usize,

    /// What to answer while Redis does not: local, allow or deny
    #[arg(long, env = "WEIRGATE_ON_OUTAGE", value_name = "WHAT", default_value = "local", requires = "redis")]
    on_outage: OnOutage,

    /// The part of each limit that this server enforces under `local`: 0.1 for one of ten
    #[arg(long, env = "WEIRGATE_OUTAGE_SHARE", value_name = "SHARE", default_value = "1.0", requires = "redis")]
    outage_share: f64,
}

fn duration(text: &str) -> anyhow::Result<Duration> {
    let duration = text.trim().parse::<SignedDuration>().ok().and_then(|signed| signed.try_into().ok());
    duration.context("expected a time with its unit, such as 50ms or 1s")
}

impl Args {
    /// The store that the flags describe, if they name one. It begins to connect at once.
    pub fn store(&self) -> Result<Option<Store>, clap::Error> {
        let build = |url| {
            Store::builder(url)
                .prefix(&self.redis_prefix)
                .deadline(self.redis_deadline)
                .max_pending(self.redis_max_pending)
                .on_outage(self.on_outage)
                .outage_share(self.outage_share)
                .build()
                .map_err(|error| clap::Error::raw(ErrorKind::ValueValidation, format!("{error}\n")))
        };
        self.redis.as_deref().map(build).transpose()
    }
}

pub async fn await_connection(policy: &SharedPolicy) {
    match policy.store().connected(CONNECT_LIMIT).await {
        Ok(()) => {
            info!("counting in Redis");
            policy.state_warnings().await.iter().for_each(|warning| warn!("{warning}"));
        }
        Err(error) => warn!("starting under --on-outage: {error}"),
    }
}

pub async fn return_leases(store: &Store) {
    if tokio::time::timeout(LEASE_LIMIT, store.drain()).await.is_err() {
        warn!("leased tokens stay charged in Redis until they refill");
    }
}
