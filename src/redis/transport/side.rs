//! A connection for rare commands whose replies may be long. They hold up no check, and open no breaker.

use std::sync::Arc;

use redis::{Cmd, FromRedisValue, RedisResult};

use super::connection::Connection;
use super::router::Router;
use super::url::{Address, Layout};

pub(in crate::redis) struct SideConnection {
    pub router: Arc<Router>,
    open: Option<(Address, Connection)>,
}

impl SideConnection {
    pub fn new(router: Arc<Router>) -> Self {
        Self { router, open: None }
    }

    /// Sends `command` to the server that holds `key`, or says why it cannot. The command may be run twice.
    pub async fn call<T: FromRedisValue>(&mut self, key: &[u8], command: Cmd) -> Result<T, String> {
        let router = self.router.clone();
        router.ready().await;
        let down = || router.connector.last_fault().unwrap_or_else(|| "it has not answered yet".into());
        let address = router.holder(key).ok_or_else(down)?;
        let (was_open, is_cluster) = (self.open.is_some(), matches!(router.connector.target.layout, Layout::Cluster));
        let mut reply = self.exchange(&address, false, &command).await;
        if let Err(error) = &reply {
            if let Some((elsewhere, _)) = address.redirect(error).filter(|_| is_cluster) {
                reply = self.exchange(&elsewhere, true, &command).await;
            } else if was_open && !error.is_timeout() {
                reply = self.exchange(&address, false, &command).await;
            }
        }
        reply.map_err(|error| router.connector.target.scrub(router.connector.explain(&error)))
    }

    /// The connection is kept only after a reply that is no error.
    async fn exchange<T: FromRedisValue>(&mut self, address: &Address, asking: bool, command: &Cmd) -> RedisResult<T> {
        let connector = &self.router.connector;
        let mut connection = match self.open.take() {
            Some((peer, connection)) if peer == *address => connection,
            _ => connector.connect(address, &connector.target.login).await?,
        };
        let mut commands = redis::pipe();
        if asking {
            commands.cmd("ASKING");
        }
        commands.add_command(command.clone());
        connector.query(&mut connection, &commands).await.inspect(|_| self.open = Some((address.clone(), connection)))
    }
}
