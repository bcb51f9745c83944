//! What clients are told: the limit headers, and refusals in HTTP and in gRPC.

pub(super) mod grpc;
pub(super) mod headers;
pub(super) mod problem;
