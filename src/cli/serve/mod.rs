//! `weirgate serve`: a policy's decisions over the network. This file starts and stops it.
//!
//! Imports point down this list:
//!
//! | Module | Subject |
//! |---|---|
//! | `http`, `grpc` | the routes for proxies, services and operators; Envoy's rate-limit service |
//! | `listener`, `reload`, `state` | accepting connections; following the policy file and the state directory |
//! | `server` | what every protocol shares: the decision, trust, limits and metrics |
//! | `args`, `redis`, `process` | flags; the log, signals and the system's limits |

mod args;
#[cfg(feature = "grpc")]
mod grpc;
mod http;
mod listener;
mod process;
mod redis;
mod reload;
mod server;
mod state;

use std::sync::Arc;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{error, info, warn};
use weirgate::policy::Config;

pub use self::args::Args;
use self::http::Site;
use self::listener::Connections;
use self::process::log::{Format, Log};
use self::process::{resources, signals};
use self::reload::PolicyFile;
use self::server::{Server, Settings};

/// How long requests under way may take after SIGTERM. Kubernetes kills after 30 s.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);
/// The admin address has connections of its own, so that it answers while the main one is full.
const ADMIN_CONNECTIONS: usize = 64;

pub fn run(args: Args) -> anyhow::Result<()> {
    let log = Log::start(args.log, args.log_format)?;

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Some(workers) = args.workers {
        runtime.worker_threads(workers.into());
    }
    let runtime = runtime.enable_all().build()?;
    let json_log = matches!(args.log_format, Format::Json) && args.log != LevelFilter::OFF;
    let result = runtime.block_on(serve(args, &log));
    // A reload may be stuck in a read of its file, and must not hold up the exit.
    runtime.shutdown_background();
    if let Some(error) = result.as_ref().err().filter(|error| json_log && !error.is::<clap::Error>()) {
        error!("{error:#}");
        log.flush();
        std::process::exit(1);
    }
    log.flush();
    result
}

async fn serve(args: Args, log: &Log) -> anyhow::Result<()> {
    // First, so that a SIGHUP during a long start does not kill the process.
    let (hangups, mut stops) = signals::listen()?;
    if args.grpc_listen.is_some() && !cfg!(feature = "grpc") {
        anyhow::bail!(
            "--grpc-listen needs the cargo feature `grpc`, which this build lacks; build with --features grpc"
        );
    }
    let store = args.redis.store()?;
    let settings = Settings {
        max_connections: resources::afford_connections(args.max_connections as usize),
        state: args.state.clone(),
        log_denials: args.log_denials,
        dropped_log_lines: log.dropped(),
    };
    let file = PolicyFile::new(&args.policy);
    let config = Config::load(&args.policy)?;
    // All that can fail comes before the policy, which puts its limits in force for every process on its directory.
    let admin_listener = args.admin_listen.map(|address| listener::bind(address, "--admin-listen")).transpose()?;
    let listener = listener::bind(args.listen, "--listen")?;
    #[cfg(feature = "grpc")]
    let grpc_listener = args.grpc_listen.map(grpc::bind).transpose()?;
    let server = Arc::new(Server::new(config, store.as_ref(), &settings)?);

    // It answers first and to the very end, so that it can report the start and the stop.
    if let Some(listener) = admin_listener {
        let address = listener.local_addr()?;
        info!(%address, "admin routes");
        if !address.ip().is_loopback() {
            warn!("anyone who can connect to {address} can reset limits and ban clients; keep that address private");
        }
        let (server, connections) = (server.clone(), Connections::new(ADMIN_CONNECTIONS, Default::default()));
        tokio::spawn(async move { http::accept(listener, Site::Admin, &server, &connections).await });
    }

    if let Some(policy) = &server.shared {
        redis::await_connection(policy).await;
    }
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && !server.snapshot().client().has_trusted_proxies() {
        warn!("only loopback peers may ask for checks; name others in [client] trusted_proxies");
    }
    server.set_ready(true);
    info!(%address, policy = &*args.policy.to_string_lossy(), "listening");
    if args.state.is_some() {
        tokio::spawn(state::watch(server.clone()));
    }
    tokio::spawn(file.follow(server.clone(), hangups, args.watch));

    let connections = Connections::new(settings.max_connections, server.telemetry.connections.clone());
    let site = Site::Main { has_admin: args.admin_listen.is_some() };
    #[cfg(feature = "grpc")]
    let accept_grpc = grpc::accept(grpc_listener, &server, &connections);
    #[cfg(not(feature = "grpc"))]
    let accept_grpc = std::future::pending::<()>();
    tokio::select! {
        () = http::accept(listener, site, &server, &connections) => {}
        () = accept_grpc => {}
        () = stops.next() => {}
    }

    server.set_ready(false);
    info!(connections = connections.count(), "draining");
    let drained = async {
        connections.drain().await;
        if let Some(store) = &store {
            redis::return_leases(store).await;
        }
    };
    tokio::select! {
        () = drained => info!("stopped"),
        () = stops.next() => warn!("stopped at once by a second signal"),
        () = tokio::time::sleep(DRAIN_LIMIT) => {
            warn!(connections = connections.count(), "stopped with requests under way");
        }
    }
    Ok(())
}
