//! `grpc.health.v1.Health`, which says what `/readyz` says.

use std::pin::Pin;

use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use super::proto::SERVICE;

/// Holds the server's readiness.
pub struct Health(pub watch::Receiver<bool>);

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = Pin<Box<dyn Stream<Item = Result<HealthCheckResponse, Status>> + Send>>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        require_known(request.get_ref())?;
        Ok(Response::new(response(*self.0.borrow())))
    }

    /// The stream ends once the server is stopping, or the stop would wait for it.
    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        require_known(request.get_ref())?;
        let until_stopping = WatchStream::new(self.0.clone()).take_while(|&ready| ready);
        let states = until_stopping.chain(tokio_stream::once(false));
        Ok(Response::new(Box::pin(states.map(|ready| Ok(response(ready))))))
    }
}

/// The empty name stands for the whole server.
fn require_known(request: &HealthCheckRequest) -> Result<(), Status> {
    match &*request.service {
        "" | SERVICE => Ok(()),
        _ => Err(Status::not_found(format!("the only service is {SERVICE}"))),
    }
}

fn response(ready: bool) -> HealthCheckResponse {
    HealthCheckResponse { status: if ready { ServingStatus::Serving } else { ServingStatus::NotServing }.into() }
}
