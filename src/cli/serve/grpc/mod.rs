//! The server's gRPC side: Envoy's rate-limit service, and health checks.
//!
//! This file serves the connections. `service` decides a call, which `call` reads and `answer` replies to, in the
//! messages of `proto`. Those travel by `wire` and `socket`, within the limits of memory and time that `peer` keeps.

mod answer;
mod call;
mod health;
mod peer;
mod proto;
mod service;
mod socket;
mod wire;

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tonic::Status;
use tracing::info;

use self::peer::{Memory, Overstay, Peer};
use self::socket::{Socket, after_ready_calls};
use super::listener::{self, Connections, Draining};
use super::server::{Cause, Server, ServerRefusal, trusts};

/// Calls at a time on one connection. Envoy opens another connection for more.
const STREAMS: u32 = 1024;
/// The headers of a call. Envoy's tracers copy a client's into it, and Envoy accepts 60 KiB of those by default.
const HEADER_LIMIT: u32 = 256 << 10;
/// The headers of a peer that may only probe the server's health.
const PROBE_HEADER_LIMIT: u32 = 16 << 10;
/// How long a connection has to finish its calls when it is told to close.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);
/// The same for one that has no calls, and only has to hear of it.
const GOODBYE_LIMIT: Duration = Duration::from_millis(250);
/// A connection that has been silent this long is pinged, and closed if its peer is gone.
const PING_INTERVAL: Duration = Duration::from_secs(60);

pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = listener::bind(address, "--grpc-listen")?;
    info!(address = %listener.local_addr()?, "gRPC service");
    Ok(listener)
}

/// Serves gRPC on `listener`, if there is one, for as long as it is polled.
pub async fn accept(listener: Option<TcpListener>, server: &Arc<Server>, connections: &Connections) {
    let Some(listener) = listener else { return std::future::pending().await };
    connections.accept(listener, server, |stream, ip, draining| serve(stream, ip, server.clone(), draining), drop).await
}

async fn serve(stream: TcpStream, ip: IpAddr, server: Arc<Server>, mut draining: Draining) {
    let is_trusted = || trusts(server.snapshot().client(), ip);
    let peer = Peer::new(ip, is_trusted());
    let routes = service_fn(|request| route(server.clone(), &peer, request));
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(STREAMS)
        // Envoy resets each call that times out. Ending the connection for that would fail the others too.
        .max_pending_accept_reset_streams(STREAMS as usize)
        .max_header_list_size(if peer.was_trusted { HEADER_LIMIT } else { PROBE_HEADER_LIMIT })
        .auto_date_header(false)
        .serve_connection(TokioIo::new(Socket::new(stream, &peer)), routes);

    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        _ = after_ready_calls(&mut connection) => return,
        _ = draining.changed() => {}
        why = peer.overstay(is_trusted) => if why == Overstay::Stalled {
            return server.telemetry.report(ip, &ServerRefusal::new(Cause::Stalled, "the peer does not take its answers"));
        }
    }
    connection.as_mut().graceful_shutdown();
    _ = tokio::time::timeout(if peer.may_be_calling() { CLOSE_LIMIT } else { GOODBYE_LIMIT }, connection).await;
}

enum Method {
    ShouldRateLimit { timeout: Option<Duration> },
    Health { watch: bool },
    Unknown { is_reflection: bool },
}

/// The headers are dropped before the call's task begins, since they can be large.
fn route(
    server: Arc<Server>,
    peer: &Arc<Peer>,
    request: hyper::Request<Incoming>,
) -> impl Future<Output = Result<wire::Response, Infallible>> + use<> {
    let method = match request.uri().path() {
        proto::METHOD => Method::ShouldRateLimit { timeout: wire::timeout(request.headers()) },
        "/grpc.health.v1.Health/Check" => Method::Health { watch: false },
        "/grpc.health.v1.Health/Watch" => Method::Health { watch: true },
        path => Method::Unknown { is_reflection: path.starts_with("/grpc.reflection.") },
    };
    let (ip, memory, body) = (peer.ip, Memory::for_call(peer), request.into_body());
    async move {
        let answer = match (method, memory) {
            (_, Err(refusal)) => Err(refusal),
            (Method::ShouldRateLimit { timeout }, Ok(memory)) => service::answer(&server, body, memory, timeout).await,
            (Method::Health { watch }, Ok(memory)) => health::answer(&server, body, memory, watch).await,
            (Method::Unknown { is_reflection }, _) => {
                let detail = format!("the methods are {} and those of grpc.health.v1.Health", proto::METHOD);
                // grpcurl asks for reflection first, which is no fault of the set-up.
                if !is_reflection {
                    server.telemetry.report(ip, &ServerRefusal::new(Cause::Malformed, &detail));
                }
                Ok(Status::unimplemented(detail).into_http())
            }
        };
        Ok(answer.unwrap_or_else(|refusal| {
            server.telemetry.report(ip, &refusal);
            wire::error(refusal)
        }))
    }
}
