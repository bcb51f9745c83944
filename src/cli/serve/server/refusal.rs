//! Why a request did not get the policy's decision. A denial is a decision, not a refusal.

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
    /// Its turn in a leaky bucket is later than the proxy waits, or too many requests are held.
    CannotHold,
    /// The peer hung up while it was held. The proxy may have let it through.
    Abandoned,
}

impl Cause {
    pub const ALL: [Self; 8] = [
        Self::UntrustedPeer,
        Self::NoAddress,
        Self::Malformed,
        Self::TooLarge,
        Self::Stalled,
        Self::Overloaded,
        Self::CannotHold,
        Self::Abandoned,
    ];

    /// Its name in metrics, logs and the `Weirgate-Reason` header.
    pub fn label(self) -> &'static str {
        match self {
            Self::UntrustedPeer => "untrusted_peer",
            Self::NoAddress => "no_address",
            Self::Malformed => "malformed",
            Self::TooLarge => "too_large",
            Self::Stalled => "stalled",
            Self::Overloaded => "overloaded",
            Self::CannotHold => "cannot_hold",
            Self::Abandoned => "abandoned",
        }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::UntrustedPeer | Self::NoAddress | Self::Malformed => StatusCode::BAD_REQUEST,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Stalled | Self::Abandoned => StatusCode::REQUEST_TIMEOUT,
            Self::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
            Self::CannotHold => StatusCode::TOO_MANY_REQUESTS,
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
}
