//! How gRPC states an outcome: with status 200, and a code of its own in `grpc-status`.

use http::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, StatusCode};

pub(crate) const STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// The codes that have a counterpart in HTTP. Any other is a 500.
const CODES: [(&str, StatusCode); 7] = [
    ("0", StatusCode::OK),
    ("3", StatusCode::BAD_REQUEST),          // INVALID_ARGUMENT
    ("5", StatusCode::NOT_FOUND),            // NOT_FOUND
    ("7", StatusCode::FORBIDDEN),            // PERMISSION_DENIED
    ("8", StatusCode::TOO_MANY_REQUESTS),    // RESOURCE_EXHAUSTED
    ("14", StatusCode::SERVICE_UNAVAILABLE), // UNAVAILABLE
    ("16", StatusCode::UNAUTHORIZED),        // UNAUTHENTICATED
];
const INTERNAL: &str = "13";

/// The value of `grpc-status` that stands for `status`.
pub(crate) fn code(status: StatusCode) -> HeaderValue {
    HeaderValue::from_static(CODES.iter().find(|(_, other)| *other == status).map_or(INTERNAL, |(code, _)| code))
}

/// The HTTP status that stands for the `grpc-status` in `headers`, if they have one.
pub(crate) fn http_status(headers: &HeaderMap) -> Option<StatusCode> {
    let code = headers.get(STATUS)?;
    Some(CODES.iter().find(|(other, _)| code == other).map_or(StatusCode::INTERNAL_SERVER_ERROR, |(_, status)| *status))
}

/// A message's content type, if it is one of gRPC's or gRPC-Web's.
pub(crate) fn content_type(headers: &HeaderMap) -> Option<&HeaderValue> {
    headers.get(CONTENT_TYPE).filter(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// The request's content type, if it is a call.
pub(crate) fn call_content_type(request: &Parts) -> Option<&HeaderValue> {
    (request.method == Method::POST).then(|| content_type(&request.headers))?
}
