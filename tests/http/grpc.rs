//! A tonic client against a tonic server behind the layer.

use std::convert::Infallible;
use std::net::Ipv4Addr;

use bytes::{Buf, BufMut, Bytes};
use http::uri::PathAndQuery;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Request, Response, Status};
use tower::service_fn;
use weirgate::http::{Identity, RateLimitLayer};

use crate::harness::{call, hello, layer, rule};

/// Messages as plain bytes, which spares the test a protobuf compiler.
struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

async fn connect(layer: RateLimitLayer) -> Channel {
    let echo = service_fn(|request: http::Request<tonic::body::Body>| async {
        let method = service_fn(|request: Request<Bytes>| async { Ok(Response::new(request.into_inner())) });
        Ok::<_, Infallible>(tonic::server::Grpc::new(Raw).unary(method, request).await)
    });
    let incoming = TcpIncoming::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    tokio::spawn(Server::builder().layer(layer).serve_with_incoming(echo, incoming));
    Channel::from_shared(url).unwrap().connect().await.unwrap()
}

async fn echo(channel: &Channel, method: &'static str) -> Result<Response<Bytes>, Status> {
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await.unwrap();
    client.unary(Request::new("ping".into()), PathAndQuery::from_static(method), Raw).await
}

#[tokio::test]
async fn a_denied_call_is_resource_exhausted() {
    let layer = layer(&(rule("r", "ip", "1/min") + "paths = ['/echo.Echo/Say']"));
    let channel = connect(layer.degrade(async |_| Some(http::Response::new("not gRPC")))).await;

    let allowed = echo(&channel, "/echo.Echo/Say").await.unwrap();
    assert_eq!(allowed.get_ref(), "ping");
    assert_eq!(allowed.metadata().get("x-ratelimit-remaining").unwrap(), "0");

    let denied = echo(&channel, "/echo.Echo/Say").await.unwrap_err();
    assert_eq!(denied.code(), Code::ResourceExhausted);
    assert_eq!(denied.message(), "Too many requests. Retry in 60 s.");
    assert_eq!(denied.metadata().get("retry-after").unwrap(), "60");
    assert_eq!(denied.metadata().get("grpc-retry-pushback-ms").unwrap(), "60000");

    assert_eq!(echo(&channel, "/echo.Echo/Other").await.unwrap().get_ref(), "ping");
}

#[tokio::test]
async fn a_call_that_never_fits_is_not_to_be_retried() {
    let channel = connect(layer(&rule("r", "ip", "1/min")).identify(|_| Identity::new().cost(2))).await;
    let denied = echo(&channel, "/echo.Echo/Say").await.unwrap_err();
    assert_eq!(denied.code(), Code::ResourceExhausted);
    assert_eq!(denied.metadata().get("grpc-retry-pushback-ms").unwrap(), "-1");
}

#[tokio::test]
async fn other_refusals_speak_grpc_too() {
    let layer = layer(&rule("r", "ip", "1/min"));
    let without_peer = http::Request::post("/").header("content-type", "application/grpc-web+proto");
    let reply = call(&layer, &hello(), without_peer).await;
    assert_eq!((reply.status, reply.header("grpc-status"), &*reply.body), (200, Some("13"), ""));
    assert_eq!(reply.header("content-type"), Some("application/grpc-web+proto"));
    assert!(reply.header("grpc-message").unwrap().contains("`tonic` feature"));
}
