//! `weirgate serve`: a policy's decisions over HTTP. This file is the life of the process.

mod check;
mod connection;
mod json;
mod most_denied;
mod redis;
mod refusal;
mod routes;
mod server;
mod signals;
mod telemetry;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tracing::level_filters::LevelFilter;
use tracing::{info, warn};
use weirgate::policy::Config;

use self::refusal::{Cause, Refusal};
use self::server::Server;

/// How long requests under way may take after SIGTERM. Kubernetes kills after 30 s.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

/// Answer rate-limit checks over HTTP, for proxies and for services in any language.
///
/// SIGHUP reloads the policy, keeping the state of the rules that remain. SIGTERM finishes the
/// requests under way and exits.
#[derive(clap::Args)]
pub struct Args {
    /// The policy file
    #[arg(long, env = "WEIRGATE_POLICY", value_name = "FILE")]
    policy: PathBuf,

    /// Where to listen
    #[arg(long, env = "WEIRGATE_LISTEN", value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:8080", value_parser = socket_address)]
    listen: SocketAddr,

    /// Threads that answer requests [default: one for each core]
    #[arg(long, env = "WEIRGATE_WORKERS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    workers: Option<u16>,

    /// Open connections beyond which a new one gets 503
    #[arg(long, env = "WEIRGATE_MAX_CONNECTIONS", value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,

    /// The least severe messages to log: off, error, warn, info or debug
    #[arg(long, env = "WEIRGATE_LOG", value_name = "LEVEL", default_value = "info")]
    log: LevelFilter,

    #[command(flatten)]
    redis: redis::Args,
}

/// Takes host names too, and of their addresses an IPv4 one.
fn socket_address(text: &str) -> anyhow::Result<SocketAddr> {
    let found = text.to_socket_addrs().ok().and_then(Iterator::min);
    found.context("expected an address such as 127.0.0.1:8080, 0.0.0.0:8080 or [::1]:8080")
}

pub fn run(args: Args) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(args.log)
        .with_target(false)
        // It would report a closed stderr to stderr, by a macro that panics.
        .log_internal_errors(false)
        .init();

    return_freed_tables();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Some(workers) = args.workers {
        runtime.worker_threads(workers.into());
    }
    runtime.enable_all().build()?.block_on(serve(args))
}

/// Once glibc has freed one large block, it takes the next ones from its heaps, and keeps them.
/// Reloads that replace a table then left ten tables' worth resident. A fixed threshold ends that.
fn return_freed_tables() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and no other thread has started yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 * 1024);
    }
}

async fn serve(args: Args) -> anyhow::Result<()> {
    // First, so that a SIGHUP during a long start does not kill the process.
    let (hangups, mut stops) = signals::listen()?;
    let store = args.redis.store()?;
    let server = Arc::new(Server::new(Config::load(&args.policy)?, store.as_ref())?);
    if let Some(store) = &store {
        redis::await_connection(store).await;
    }
    let listener = TcpListener::bind(args.listen)
        .await
        .with_context(|| format!("cannot listen on {}; choose with --listen", args.listen))?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && !server.policy.snapshot().client().has_trusted_proxies() {
        warn!("only loopback peers may ask for checks; name others in [client] trusted_proxies");
    }
    info!(%address, policy = ?args.policy, "listening");
    tokio::spawn(reload_on(hangups, server.clone(), args.policy));

    // Each connection holds a receiver, so the sender both counts them and tells them to finish.
    let draining = watch::Sender::new(());
    tokio::select! {
        () = accept(listener, &server, &draining, args.max_connections) => {}
        () = stops.next() => {}
    }

    info!(connections = draining.receiver_count(), "draining");
    draining.send_replace(());
    let drained = async {
        draining.closed().await;
        if let Some(store) = &store {
            redis::return_leases(store).await;
        }
    };
    tokio::select! {
        () = drained => info!("stopped"),
        () = stops.next() => warn!("stopped at once by a second signal"),
        () = tokio::time::sleep(DRAIN_LIMIT) => {
            warn!(connections = draining.receiver_count(), "stopped with requests under way");
        }
    }
    Ok(())
}

/// Accepts connections for as long as it is polled.
async fn accept(listener: TcpListener, server: &Arc<Server>, draining: &watch::Sender<()>, max: u32) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if draining.receiver_count() >= max as usize => {
                let refusal = Refusal::new(Cause::Overloaded, "--max-connections are open");
                connection::turn_away(stream, server, peer.ip(), &refusal);
            }
            Ok((stream, peer)) => {
                let peer = peer.ip().to_canonical();
                tokio::spawn(connection::serve(stream, peer, server.clone(), draining.subscribe()));
            }
            Err(error) => {
                // Mostly a lack of file descriptors, which only time mends.
                if server.telemetry.may_log("accept") {
                    warn!(%error, "cannot accept a connection");
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }
}

async fn reload_on(mut hangups: signals::Hangups, server: Arc<Server>, path: PathBuf) {
    loop {
        hangups.next().await;
        // Building a large table takes a while, and checks go on meanwhile.
        tokio::task::block_in_place(|| server.reload(&path));
    }
}
