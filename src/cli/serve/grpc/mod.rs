//! The server's gRPC side: Envoy's rate-limit service, and health checks.
//!
//! This file serves the connections. `service` decides a call, which `call` reads and `answer`
//! replies to, in the messages of `proto`.

mod answer;
mod batch;
mod call;
mod health;
mod proto;
mod service;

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
use tonic::body::Body;
use tonic::codegen::Service;
use tonic_health::pb::health_server::HealthServer;
use tracing::info;

use self::batch::{Unvectored, after_ready_calls};
use self::health::Health;
use super::listener::{self, Connections, Draining};
use super::server::{Cause, Refusal, Server, trusts};

/// Calls at a time on one connection. Envoy opens another connection for more.
const STREAMS: u32 = 1024;
/// A peer that may only probe the server's health keeps its connection this long.
const PROBE_LIMIT: Duration = Duration::from_secs(10);
/// How long a connection has to finish its calls when it is told to close.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);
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
    connections
        .accept(listener, server, |stream, peer, draining| serve(stream, peer, server.clone(), draining), drop)
        .await
}

async fn serve(stream: TcpStream, peer: IpAddr, server: Arc<Server>, mut draining: Draining) {
    let routes = service_fn(|request| route(server.clone(), peer, request));
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(STREAMS)
        // Envoy resets each call that times out. Ending the connection for that would fail the others too.
        .max_pending_accept_reset_streams(STREAMS as usize)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(Unvectored(stream)), routes);
    let untrusted = async {
        tokio::time::sleep(PROBE_LIMIT).await;
        while trusts(server.snapshot().client(), peer) {
            tokio::time::sleep(PROBE_LIMIT).await;
        }
    };

    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        _ = after_ready_calls(&mut connection) => return,
        _ = draining.changed() => {}
        () = untrusted => {}
    }
    connection.as_mut().graceful_shutdown();
    _ = tokio::time::timeout(CLOSE_LIMIT, connection).await;
}

async fn route(
    server: Arc<Server>,
    peer: IpAddr,
    request: hyper::Request<Incoming>,
) -> Result<hyper::Response<Body>, Infallible> {
    let path = request.uri().path();
    if path == proto::METHOD {
        Ok(service::should_rate_limit(server, peer, request).await)
    } else if path.starts_with("/grpc.health.v1.Health/") {
        let answer = HealthServer::new(Health(server.readiness())).call(request);
        answer.await
    } else {
        let detail = format!("the methods are {} and those of grpc.health.v1.Health", proto::METHOD);
        // grpcurl asks for reflection first, which is no fault of the set-up.
        if !path.starts_with("/grpc.reflection.") {
            server.telemetry.report(peer, &Refusal::new(Cause::Malformed, &detail));
        }
        Ok(Status::unimplemented(detail).into_http())
    }
}
