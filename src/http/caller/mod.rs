//! Who sent a request: from the connection, trusted proxies and the application.

mod address;
mod extras;
mod forwarded;
mod identity;

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};

use http::request::Parts;
use http::{Extensions, StatusCode, Uri};
#[cfg(feature = "redis")]
use smallvec::SmallVec;

pub use self::address::parse_address;
use self::extras::{ExtraLists, Extras};
use self::forwarded::proxy_line;
pub use self::forwarded::{AddressError, forwarded_address, forwarded_client, forwarded_identity};
pub use self::identity::Identity;
use super::response::problem::Problem;
use super::warnings::Warnings;
use crate::policy::{self, Client, Snapshot};

const NO_PEER: &str = "The rate limiter cannot see the peer's address. With axum, turn on \
    weirgate's `axum` feature and serve `app.into_make_service_with_connect_info::<SocketAddr>()`. \
    With tonic, turn on its `tonic` feature. With hyper, call `with_peer(address)` on each \
    connection's service. Otherwise put a `SocketAddr` in the request's extensions, or give the \
    client's address with `Identity::ip`.";

/// All that is known of the sender. An empty user or plan is none.
pub(super) struct Caller<'a> {
    pub(super) peer: Option<IpAddr>,
    pub(super) address: Option<IpAddr>,
    pub(super) user: &'a [u8],
    pub(super) plan: &'a [u8],
    cost: u64,
    extras: Option<&'a Extras<'a>>,
}

impl<'a> Caller<'a> {
    #[inline]
    pub(super) fn of(
        request: &'a Parts,
        peer: Option<IpAddr>,
        identity: &'a Identity<'a>,
        rules: &Snapshot,
        warnings: &Warnings,
    ) -> Result<Self, Problem<'static>> {
        let client = rules.client();
        let proxy = peer.filter(|&peer| client.trusts(peer));
        let address = match (identity.ip, proxy) {
            (Some(address), _) => Some(address),
            (None, Some(proxy)) => Some(behind(proxy, request, client, warnings)?),
            (None, None) => peer,
        };
        // Where proxies name the user, an unknown peer would silently switch the user rules off.
        if address.is_none() && (rules.needs_address() || client.has_trusted_proxies()) {
            warnings.no_peer.call_once(|| tracing::error!("{NO_PEER}"));
            return Err(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, NO_PEER));
        }

        let stated = |own: &'a Option<Cow<'a, str>>, header: Option<&str>| match own {
            Some(text) => text.as_bytes(),
            None if proxy.is_some() => proxy_line(&request.headers, header),
            None => &[],
        };
        Ok(Self {
            peer,
            address,
            user: stated(&identity.user, client.user_header()),
            plan: stated(&identity.plan, client.plan_header()),
            cost: identity.cost.unwrap_or(1),
            extras: identity.extras.as_deref(),
        })
    }

    /// What [`request`](Self::request) needs to borrow.
    #[inline]
    pub(super) fn extra_lists(&self) -> Option<ExtraLists<'a>> {
        self.extras.map(Extras::lists)
    }

    /// The request in a policy's terms.
    #[inline]
    pub(super) fn request(&self, request: &'a Parts, lists: Option<&'a ExtraLists<'a>>) -> policy::Request<'a> {
        let mut request = policy::Request::new()
            .user(self.user)
            .plan(self.plan)
            .cost(self.cost)
            .method(request.method.as_str())
            .path(sent_uri(request).path())
            .headers(&request.headers);
        if let Some(address) = self.address {
            request = request.ip(address);
        }
        if let Some(lists) = lists {
            request = lists.add_to(request);
        }
        request
    }
}

/// The client of a request that came from a trusted `proxy`.
fn behind(proxy: IpAddr, request: &Parts, client: &Client, warnings: &Warnings) -> Result<IpAddr, Problem<'static>> {
    let header = client.address_header();
    match forwarded_address(&request.headers, header, |hop| client.trusts(hop)) {
        Ok(address) => Ok(address),
        // The proxy's own health checks look like this, so it is no error.
        Err(AddressError::Missing) => {
            warnings.no_header.call_once(|| {
                tracing::warn!(
                    "the trusted proxy {proxy} sent no {header} header, so the request counts as \
                     its own; if it came from a client, have the proxy set that header, or name \
                     the one that it does set in `address_header`"
                );
            });
            Ok(proxy)
        }
        Err(error) => {
            let detail = format!("Cannot read {header}: {error}.");
            warnings.unreadable.call_once(|| tracing::warn!(%proxy, "{detail}"));
            Err(Problem::new(StatusCode::BAD_REQUEST, detail))
        }
    }
}

/// Owns what a [`Caller`] borrows, so that it can wait for Redis.
#[cfg(feature = "redis")]
pub(super) struct OwnedCaller {
    peer: Option<IpAddr>,
    address: Option<IpAddr>,
    user: SmallVec<[u8; 40]>,
    plan: SmallVec<[u8; 16]>,
    cost: u64,
    extras: Option<Box<Extras<'static>>>,
}

#[cfg(feature = "redis")]
impl OwnedCaller {
    pub(super) fn new(&Caller { peer, address, user, plan, cost, extras }: &Caller<'_>) -> Self {
        let extras = extras.map(|extras| Box::new(extras.to_static()));
        Self { peer, address, user: user.into(), plan: plan.into(), cost, extras }
    }

    pub(super) fn borrow(&self) -> Caller<'_> {
        let Self { peer, address, cost, .. } = *self;
        Caller { peer, address, user: &self.user, plan: &self.plan, cost, extras: self.extras.as_deref() }
    }
}

/// The other end of the connection, wherever the server left it.
#[inline]
pub(super) fn peer(extensions: &Extensions) -> Option<IpAddr> {
    let mut peer = None::<SocketAddr>;
    #[cfg(feature = "axum")]
    {
        use axum::extract::ConnectInfo;
        peer = peer.or_else(|| extensions.get().map(|&ConnectInfo(peer)| peer));
    }
    peer = peer.or_else(|| extensions.get().copied());
    #[cfg(feature = "tonic")]
    {
        use tonic::transport::server::TcpConnectInfo;
        peer = peer.or_else(|| extensions.get().and_then(TcpConnectInfo::remote_addr));
    }
    #[cfg(feature = "axum")]
    {
        use axum::extract::connect_info::MockConnectInfo;
        peer = peer.or_else(|| extensions.get().map(|&MockConnectInfo(peer)| peer));
    }
    peer.map(|peer| peer.ip())
}

/// The URI as the client sent it. A nested axum router sees it without its prefix.
#[inline]
pub(super) fn sent_uri(request: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = request.extensions.get() {
        return uri;
    }
    &request.uri
}
