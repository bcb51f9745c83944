//! The responses that several routes give.

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use serde::Serialize;
use weirgate::http::Problem;

use crate::serve::server::ServerRefusal;
use crate::text::write_json;

pub type Response = hyper::Response<Bytes>;

/// Says why a request was not decided by its limit, for proxies that see no body.
const REASON: HeaderName = HeaderName::from_static("weirgate-reason");

pub fn ok(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json(body: &impl Serialize) -> Response {
    let mut text = Vec::with_capacity(512);
    write_json(&mut text, body).expect("plain structs serialise");
    ok("application/json", text)
}

pub fn refused(refusal: ServerRefusal) -> Response {
    let mut response = Problem::new(refusal.cause.status(), refusal.detail).into_response();
    state_reason(&mut response, refusal.cause.label());
    response
}

pub fn state_reason(response: &mut Response, reason: &'static str) {
    response.headers_mut().insert(REASON, HeaderValue::from_static(reason));
}
