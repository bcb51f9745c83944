//! Connections, pipelines and routing.

pub(super) mod connect;
mod node;
pub(super) mod router;
mod topology;
pub(super) mod url;
