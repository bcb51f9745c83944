//! A tonic server that decodes each `ShouldRateLimit` call and answers OK, as generated code with
//! tonic's defaults would. `benches/serve/grpc` measures `weirgate serve` beside it.
//!
//! ```text
//! bare_grpc PORT WORKERS
//! ```

#[allow(dead_code, reason = "it fills in only the overall code")]
#[path = "../../../src/cli/serve/grpc/proto.rs"]
mod proto;

use std::convert::Infallible;
use std::error::Error;
use std::hint::black_box;
use std::net::Ipv4Addr;

use proto::{Code, RateLimitRequest, RateLimitResponse};
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

async fn answer(request: Request<RateLimitRequest>) -> Result<Response<RateLimitResponse>, Status> {
    black_box(request);
    Ok(Response::new(RateLimitResponse { overall_code: Code::Ok.into(), ..RateLimitResponse::default() }))
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, port, workers] = &Vec::from_iter(std::env::args())[..] else { return Err("expected PORT WORKERS".into()) };
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(Grpc::new(ProstCodec::new()).unary(service_fn(answer), request).await)
    });
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers.parse()?).enable_all().build()?;
    let serving = Server::builder().serve((Ipv4Addr::LOCALHOST, port.parse()?).into(), service);
    Ok(runtime.block_on(serving)?)
}
