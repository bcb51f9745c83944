//! TLS, and the names that a server's certificate may have.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::url::{Address, TlsOptions};

pub(super) struct Tls {
    connector: TlsConnector,
    /// The URL's `tls_name`, which then is the only name that is accepted.
    name: Option<String>,
    /// The URL's hosts that are DNS names.
    seed_names: Vec<String>,
    /// The host names that a cluster announces beside its members' addresses.
    pub announced: ArcSwap<HashMap<Address, String>>,
}

fn is_ip(host: &str) -> bool {
    host.parse::<IpAddr>().is_ok()
}

impl Tls {
    pub fn new(options: &TlsOptions, seeds: &[Address]) -> Result<Self, Box<dyn std::error::Error>> {
        // This fails only if the application has chosen its own provider, which then stands.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is far lighter to build than aws-lc")]
        let _ = rustls::crypto::ring::default_provider().install_default();

        let chain = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
        let mut roots = RootCertStore::empty();
        match &options.ca {
            Some(pem) => chain(pem)?.into_iter().try_for_each(|root| roots.add(root))?,
            None => drop(roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)),
        }
        let provider = CryptoProvider::get_default().ok_or("rustls has no crypto provider")?.clone();
        let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config = config.with_root_certificates(roots);
        let config = match &options.identity {
            Some((cert, key)) => config.with_client_auth_cert(chain(cert)?, PrivateKeyDer::from_pem_slice(key)?)?,
            None => config.with_no_client_auth(),
        };
        if options.name.as_deref().is_some_and(|name| ServerName::try_from(name).is_err()) {
            return Err("tls_name is not a host name".into());
        }
        Ok(Self {
            connector: Arc::new(config).into(),
            name: options.name.clone(),
            seed_names: seeds.iter().map(|seed| seed.host.clone()).filter(|host| !is_ip(host)).collect(),
            announced: ArcSwap::default(),
        })
    }

    /// The names that the certificate of the server at `address` may have, likeliest first.
    ///
    /// Cluster and Sentinel announce IP addresses, which certificates seldom hold. Such a server may
    /// also prove the name that its cluster gives it, or one that the URL has.
    pub fn names(&self, address: &Address) -> Vec<String> {
        if let Some(name) = &self.name {
            return vec![name.clone()];
        }
        let mut names = Vec::new();
        if is_ip(&address.host) {
            names.extend(self.announced.load().get(address).cloned());
            names.extend_from_slice(&self.seed_names);
        }
        names.push(address.host.clone());
        names
    }

    pub async fn handshake(&self, name: String, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.connector.connect(ServerName::try_from(name).map_err(io::Error::other)?, stream).await
    }
}

/// Whether a handshake failed only because the certificate is for another name.
pub(super) fn is_wrong_name(error: &io::Error) -> bool {
    use rustls::CertificateError::{NotValidForName, NotValidForNameContext};
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })))
}
