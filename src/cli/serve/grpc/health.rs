//! `grpc.health.v1.Health`, which says what `/readyz` says.

use std::sync::Arc;

use hyper::body::Incoming;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::Status;

use super::peer::Memory;
use super::proto::{HealthCheckRequest, HealthCheckResponse, SERVICE, Serving};
use super::wire::{self, Response};
use crate::serve::server::{Server, ServerRefusal};

/// Answers `Check` or `Watch`.
pub async fn answer(
    server: &Server,
    body: Incoming,
    mut memory: Memory,
    watch: bool,
) -> Result<Response, ServerRefusal> {
    let request: HealthCheckRequest = wire::read(body, "HealthCheckRequest", &mut memory).await?;
    // The empty name stands for the whole server.
    if !["", SERVICE].contains(&&*request.service) {
        return Ok(Status::not_found(format!("the only service is {SERVICE}")).into_http());
    }
    let (memory, readiness) = (Arc::new(memory), server.readiness());
    let encode = move |ready| {
        let status = if ready { Serving::Yes } else { Serving::No };
        wire::encode(&HealthCheckResponse { status: status.into() }, memory.clone())
    };
    Ok(if watch {
        // The stream ends once the server is stopping, or the stop would wait for it.
        let until_stopping = WatchStream::new(readiness).take_while(|&ready| ready);
        wire::reply(until_stopping.chain(tokio_stream::once(false)).map(encode))
    } else {
        wire::reply(tokio_stream::once(encode(*readiness.borrow())))
    })
}
