//! The command line of `weirgate serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::Context;
use clap::builder::BoolishValueParser;
use tracing::level_filters::LevelFilter;
use weirgate::Quota;

use super::process::log::Format;
use super::redis;

/// Answer rate-limit checks over HTTP, for proxies and for services in any language.
///
/// SIGHUP reloads the policy, keeping the state of the rules that remain. SIGTERM finishes the
/// requests under way and exits.
#[derive(clap::Args)]
pub struct Args {
    /// The policy file
    #[arg(long, env = "WEIRGATE_POLICY", value_name = "FILE")]
    pub(super) policy: PathBuf,

    /// Reload the policy file when it changes
    #[arg(long, env = "WEIRGATE_WATCH", value_parser = BoolishValueParser::new())]
    pub(super) watch: bool,

    /// Keep the counts in this directory, where they survive restarts and other processes can share them
    #[arg(long, env = "WEIRGATE_STATE", value_name = "DIR", conflicts_with = "redis")]
    pub(super) state: Option<PathBuf>,

    /// Where to listen
    #[arg(long, env = "WEIRGATE_LISTEN", value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:8080", value_parser = socket_address)]
    pub(super) listen: SocketAddr,

    /// Where to serve resets, bans, /v1/top and /v1/denied, to anyone who can connect
    #[arg(long, env = "WEIRGATE_ADMIN_LISTEN", value_name = "HOST:PORT", value_parser = socket_address)]
    pub(super) admin_listen: Option<SocketAddr>,

    /// Where to serve Envoy's rate-limit service and gRPC health checks; needs the cargo feature `grpc`
    #[arg(long, env = "WEIRGATE_GRPC_LISTEN", value_name = "HOST:PORT", value_parser = socket_address)]
    pub(super) grpc_listen: Option<SocketAddr>,

    /// Threads that answer requests [default: one for each core]
    #[arg(long, env = "WEIRGATE_WORKERS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) workers: Option<u16>,

    /// Open connections beyond which a new one gets 503
    #[arg(long, env = "WEIRGATE_MAX_CONNECTIONS", value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) max_connections: u32,

    /// The least severe messages to log: off, error, warn, info or debug
    #[arg(long, env = "WEIRGATE_LOG", value_name = "LEVEL", default_value = "info")]
    pub(super) log: LevelFilter,

    /// How to write each line of the log
    #[arg(long, env = "WEIRGATE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub(super) log_format: Format,

    /// Log denials, no more often than this limit allows [default with no value: 10/s]
    #[arg(long, env = "WEIRGATE_LOG_DENIALS", value_name = "LIMIT", num_args = 0..=1, default_missing_value = "10/s")]
    pub(super) log_denials: Option<Quota>,

    #[command(flatten)]
    pub(super) redis: redis::Args,
}

/// Takes host names too, and of their addresses an IPv4 one.
fn socket_address(text: &str) -> anyhow::Result<SocketAddr> {
    let found = text.to_socket_addrs().ok().and_then(Iterator::min);
    found.context("expected an address such as 127.0.0.1:8080, 0.0.0.0:8080 or [::1]:8080")
}
