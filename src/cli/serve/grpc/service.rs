//! `ShouldRateLimit`: from a call's bytes to the policy's decision.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use hyper::body::Incoming;
use tonic::body::Body;
use tonic::codec::{BufferSettings, Codec};
use tonic::server::{ClientStreamingService, Grpc};
use tonic::{Code, Status, Streaming};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};
use weirgate::policy::Verdict;

use super::answer;
use super::call::{Entries, Fault, Hits};
use super::proto::{RateLimitRequest, RateLimitResponse};
use crate::serve::server::{Cause, HEAD_LIMIT, Refusal, Server, require_trust};

/// A message up to this size is decoded, so that each descriptor gets a status even if the entries
/// are over their limit. A larger one is denied unread.
const MESSAGE_LIMIT: usize = 4 * HEAD_LIMIT;

pub async fn should_rate_limit(
    server: Arc<Server>,
    peer: IpAddr,
    request: hyper::Request<Incoming>,
) -> hyper::Response<Body> {
    let mut grpc = Grpc::new(SmallBuffers).max_decoding_message_size(MESSAGE_LIMIT);
    // The method is unary. Reading it as a stream lets us, not tonic, answer a message that is too large.
    grpc.client_streaming(Method { server, peer }, request).await
}

/// tonic's usual two buffers of 8 KiB for each call cost more than the decision.
struct SmallBuffers;

impl SmallBuffers {
    fn settings() -> BufferSettings {
        BufferSettings::new(512, 32 * 1024)
    }
}

impl Codec for SmallBuffers {
    type Encode = RateLimitResponse;
    type Decode = RateLimitRequest;
    type Encoder = ProstEncoder<RateLimitResponse>;
    type Decoder = ProstDecoder<RateLimitRequest>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<RateLimitResponse, RateLimitRequest>::raw_encoder(Self::settings())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<RateLimitResponse, RateLimitRequest>::raw_decoder(Self::settings())
    }
}

#[derive(Clone)]
struct Method {
    server: Arc<Server>,
    peer: IpAddr,
}

impl ClientStreamingService<RateLimitRequest> for Method {
    type Response = RateLimitResponse;
    type Future = Pin<Box<dyn Future<Output = Result<tonic::Response<RateLimitResponse>, Status>> + Send>>;

    fn call(&mut self, request: tonic::Request<Streaming<RateLimitRequest>>) -> Self::Future {
        let method = self.clone();
        Box::pin(async move {
            let unanswered = Unanswered(&method);
            let answer = method.answer(request.into_inner()).await;
            std::mem::forget(unanswered);
            answer.map(tonic::Response::new)
        })
    }
}

/// Counts a call that is cancelled. Envoy cancels one that takes too long, and admits its request.
struct Unanswered<'a>(&'a Method);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.0.report(&Refusal::new(Cause::Abandoned, "the peer cancelled a call before its answer"));
    }
}

impl Method {
    async fn answer(&self, mut messages: Streaming<RateLimitRequest>) -> Result<RateLimitResponse, Status> {
        if let Err(refusal) = require_trust(self.server.snapshot().client(), self.peer) {
            self.report(&refusal);
            return Err(Status::permission_denied(refusal.detail));
        }
        let (result, descriptors) = match read(&mut messages).await {
            Ok(call) => (self.decide(&call).await, call.descriptors.len()),
            Err(fault) => (Err(fault), 0),
        };
        result.or_else(|fault| match fault {
            Fault::Client(refusal) => {
                self.report(&refusal);
                Ok(answer::refused(refusal.cause.label(), descriptors))
            }
            Fault::SetUp(refusal) => {
                self.report(&refusal);
                Err(Status::invalid_argument(refusal.detail))
            }
        })
    }

    async fn decide(&self, call: &RateLimitRequest) -> Result<RateLimitResponse, Fault> {
        let (server, descriptors) = (&*self.server, call.descriptors.len());
        let (hits, entries) = (Hits::of(call)?, Entries::of(call)?);
        let (Hits::Charge(cost) | Hits::Refund(cost)) = hits;
        let question = entries.question(cost)?;
        let snapshot = server.snapshot();
        if question.ip.is_none() && snapshot.needs_address() {
            let detail = "the policy needs the client's address; add the action remote_address to Envoy's rate_limits";
            return Err(Fault::SetUp(Refusal::new(Cause::NoAddress, detail)));
        }
        Ok(match hits {
            Hits::Charge(0) => answer::decided(&self.standing(&entries).await?, descriptors),
            Hits::Charge(_) => {
                let verdict = server.check_for_proxy(&snapshot, self.peer, &question).await.map_err(Fault::SetUp)?;
                answer::decided(&verdict, descriptors)
            }
            Hits::Refund(_) => {
                // In an outage the charge stays, which is nothing for Envoy to act on.
                if let Err(refusal) = server.refund(&question).await {
                    self.report(&refusal);
                }
                answer::refunded(&self.standing(&entries).await?, descriptors)
            }
        })
    }

    /// Whether a request would pass, with nothing charged.
    async fn standing(&self, entries: &Entries<'_>) -> Result<Verdict, Fault> {
        Ok(self.server.peek(&entries.question(1)?).await.map_err(Fault::SetUp)?.verdict())
    }

    fn report(&self, refusal: &Refusal) {
        self.server.telemetry.report(self.peer, refusal);
    }
}

async fn read(messages: &mut Streaming<RateLimitRequest>) -> Result<RateLimitRequest, Fault> {
    let malformed = |why: &str| {
        Fault::SetUp(Refusal::new(Cause::Malformed, format!("the call is not one RateLimitRequest: {why}")))
    };
    let fault = |status: Status| match status.code() {
        Code::OutOfRange => {
            Fault::Client(Refusal::new(Cause::TooLarge, format!("the message is over {MESSAGE_LIMIT} bytes")))
        }
        _ => malformed(status.message()),
    };
    let call = messages.message().await.map_err(fault)?.ok_or_else(|| malformed("it has no message"))?;
    match messages.message().await.map_err(fault)? {
        None => Ok(call),
        Some(_) => Err(malformed("it has a second message")),
    }
}
