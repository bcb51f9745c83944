//! Why a request got no decision at all. A denial is a decision, not a refusal.

use std::net::IpAddr;

use hyper::StatusCode;

/// The kinds of refusal, which are counted apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    UntrustedPeer,
    NoAddress,
    Malformed,
    TooLarge,
    Stalled,
    Overloaded,
}

impl Cause {
    pub const ALL: [Self; 6] =
        [Self::UntrustedPeer, Self::NoAddress, Self::Malformed, Self::TooLarge, Self::Stalled, Self::Overloaded];

    /// Its name in metrics, logs and the `Weirgate-Reason` header.
    pub fn label(self) -> &'static str {
        match self {
            Self::UntrustedPeer => "untrusted_peer",
            Self::NoAddress => "no_address",
            Self::Malformed => "malformed",
            Self::TooLarge => "too_large",
            Self::Stalled => "stalled",
            Self::Overloaded => "overloaded",
        }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::UntrustedPeer | Self::NoAddress | Self::Malformed => StatusCode::BAD_REQUEST,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Stalled => StatusCode::REQUEST_TIMEOUT,
            Self::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

pub struct Refusal {
    pub cause: Cause,
    /// What went wrong and how to mend it. It may quote the client.
    pub detail: String,
}

impl Refusal {
    pub fn new(cause: Cause, detail: impl ToString) -> Self {
        Self { cause, detail: detail.to_string() }
    }

    pub fn untrusted(peer: IpAddr) -> Self {
        let detail = format!(
            "{peer} is not a trusted proxy; if it should be, add it to trusted_proxies under \
             [client] in the policy"
        );
        Self::new(Cause::UntrustedPeer, detail)
    }
}
