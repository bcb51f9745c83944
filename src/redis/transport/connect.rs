//! Opening connections, and saying what went wrong with them.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, RedisResult};
use tokio::time::Instant;

use super::url::{Address, Target};
use crate::Error;

/// A link that flaps would otherwise fill the log.
const WARNING_GAP: Duration = Duration::from_secs(5);

/// What all the connections of one store have in common.
pub(in crate::redis) struct Connector {
    pub target: Target,
    /// What every key begins with.
    pub stem: String,
    pub deadline: Duration,
    fault: Mutex<Option<Fault>>,
}

struct Fault {
    cause: String,
    warned_at: Instant,
}

impl Connector {
    pub fn new(target: Target, stem: String, deadline: Duration) -> Result<Self, Error> {
        if target.tls.is_some() {
            // The redis crate uses the process's provider, and may panic without one. This fails
            // only if the application has chosen its own, which then stands.
            #[allow(
                deprecated,
                reason = "ring has no post-quantum key exchange, but is far lighter to build than aws-lc"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let connector = Self { target, stem, deadline, fault: Mutex::new(None) };
        // Certificates that do not parse are a mistake to report now, and not an outage.
        match connector.client(&connector.target.seeds[0], &connector.target.login) {
            Ok(_) => Ok(connector),
            Err(error) => Err(Error::new(format!("bad Redis TLS settings: {error}"))),
        }
    }

    fn client(&self, address: &Address, login: &RedisConnectionInfo) -> RedisResult<Client> {
        let Address { host, port } = address.clone();
        let address = match self.target.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        };
        let info = address
            .into_connection_info()?
            .set_redis_settings(login.clone())
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        match &self.target.tls {
            Some(certificates) => Client::build_with_tls(info, certificates.clone()),
            None => Client::open(info),
        }
    }

    /// A connection that never retries or reconnects, so nothing is sent twice behind our back.
    pub async fn connect(&self, address: &Address, login: &RedisConnectionInfo) -> RedisResult<MultiplexedConnection> {
        // Callers stop waiting at the deadline. The connection is given longer, since a short
        // stall is over sooner than a new connection is made.
        let patience = Some((2 * self.deadline).max(Duration::from_secs(1)));
        let config = AsyncConnectionConfig::new().set_connection_timeout(patience).set_response_timeout(patience);
        let client = self.client(address, login)?;
        client.get_multiplexed_async_connection_with_config(&config).await
    }

    /// Records a fault and logs it, unless one was logged lately. Returns whether it was logged.
    pub fn report(&self, place: &dyn std::fmt::Display, cause: &dyn std::fmt::Display) -> bool {
        let cause = self.target.scrub(cause.to_string());
        let cause = format!("{place}: {}", cause.replace(char::is_control, " "));
        let mut fault = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        let recent = fault.as_ref().map(|fault| fault.warned_at);
        let recent = recent.filter(|at| at.elapsed() < WARNING_GAP);
        if recent.is_none() {
            tracing::warn!("Redis is failing, so the outage setting applies: {cause}");
        }
        *fault = Some(Fault { cause, warned_at: recent.unwrap_or_else(Instant::now) });
        recent.is_none()
    }

    pub fn last_fault(&self) -> Option<String> {
        let fault = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        fault.as_ref().map(|fault| fault.cause.clone())
    }
}
