//! Connections, pipelines and routing. It carries calls of one Lua script, and knows no limit.

mod breaker;
pub(super) mod call;
pub(super) mod connect;
mod connection;
pub(super) mod deadline;
mod node;
mod pipeline;
pub(super) mod router;
pub(super) mod side;
mod tls;
pub(super) mod topology;
pub(super) mod url;
