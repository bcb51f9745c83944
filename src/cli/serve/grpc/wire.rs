//! gRPC's framing of a call and of its answer. tonic's own cannot count the memory that a call holds.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use http_body_util::{BodyExt, StreamBody};
use hyper::HeaderMap;
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use prost::Message;
use tokio_stream::{Stream, StreamExt};
use tonic::body::Body;
use tonic::{Code, Status};

use super::peer::{Memory, Unsent};
use crate::serve::listener::STALL_LIMIT;
use crate::serve::server::{Cause, HEAD_LIMIT, ServerRefusal};

pub type Response = hyper::Response<Body>;

/// A message up to this size is decoded, so that each descriptor gets a status even if the entries
/// are over their limit.
const MESSAGE_LIMIT: usize = 4 * HEAD_LIMIT;
/// Before each message: a byte that says whether it is compressed, and four for its length.
const PREFIX: usize = 5;

/// How long the caller waits for the answer, if it says so.
pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, count) = headers.get("grpc-timeout")?.as_bytes().split_last()?;
    let unit = match unit {
        b'n' => Duration::from_nanos(1),
        b'u' => Duration::from_micros(1),
        b'm' => Duration::from_millis(1),
        b'S' => Duration::from_secs(1),
        b'M' => Duration::from_secs(60),
        b'H' => Duration::from_secs(3600),
        _ => return None,
    };
    unit.checked_mul(str::from_utf8(count).ok()?.parse().ok()?)
}

/// The one message of a call, which is to be a `name`.
pub async fn read<M: Message + Default>(
    mut body: Incoming,
    name: &str,
    memory: &mut Memory,
) -> Result<M, ServerRefusal> {
    let malformed = |why: &dyn ToString| {
        ServerRefusal::new(Cause::Malformed, format!("the call is not one {name}: {}", why.to_string()))
    };
    let mut bytes = Vec::new();
    let receive = async {
        while let Some(frame) = body.frame().await {
            let Ok(data) = frame.map_err(|error| malformed(&error))?.into_data() else { break };
            if bytes.len() + data.len() > PREFIX + MESSAGE_LIMIT {
                return Err(ServerRefusal::new(Cause::TooLarge, format!("the message is over {MESSAGE_LIMIT} bytes")));
            }
            // A vector takes up to twice its length.
            memory.grow(2 * data.len())?;
            bytes.extend_from_slice(&data);
        }
        Ok(())
    };
    let stalled = |_| ServerRefusal::new(Cause::Stalled, format!("the call did not arrive within {STALL_LIMIT:?}"));
    tokio::time::timeout(STALL_LIMIT, receive).await.map_err(stalled)??;

    match bytes.split_first_chunk::<PREFIX>() {
        Some((&[0, length @ ..], message)) if u32::from_be_bytes(length) as usize == message.len() => {
            M::decode(Bytes::from(bytes).slice(PREFIX..)).map_err(|error| malformed(&error))
        }
        Some(([1, ..], _)) => Err(malformed(&"it is compressed")),
        _ => Err(malformed(&"it has no whole message, or a second one")),
    }
}

/// A message that keeps its call's memory until h2 has written it.
struct Encoded {
    bytes: Vec<u8>,
    _held: (Arc<Memory>, Unsent),
}

impl AsRef<[u8]> for Encoded {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn encode(message: &impl Message, memory: Arc<Memory>) -> Bytes {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX + length);
    bytes.put_u8(0);
    bytes.put_u32(length as u32);
    message.encode_raw(&mut bytes);
    let unsent = Unsent::new(memory.peer());
    Bytes::from_owner(Encoded { bytes, _held: (memory, unsent) })
}

/// The answer of a call that succeeds, with these [encoded](encode) messages.
pub fn reply(messages: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    let mut trailers = HeaderMap::with_capacity(1);
    trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
    let frames = messages.map(Frame::data).chain(tokio_stream::once(Frame::trailers(trailers)));
    let mut response = Response::new(Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>))));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

/// The answer of a call that fails.
pub fn error(refusal: ServerRefusal) -> Response {
    let code = match refusal.cause {
        Cause::UntrustedPeer => Code::PermissionDenied,
        Cause::Stalled => Code::DeadlineExceeded,
        Cause::Overloaded | Cause::TooLarge => Code::ResourceExhausted,
        _ => Code::InvalidArgument,
    };
    Status::new(code, refusal.detail).into_http()
}
