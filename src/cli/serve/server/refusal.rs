//! Why a request did not get the policy's decision. A denial is a decision, not a refusal.

use hyper::StatusCode;
use weirgate::policy::Error;

/// Defines each cause with its name in metrics, logs and the `Weirgate-Reason` header, and its status.
macro_rules! causes {
    ($($(#[$doc:meta])* $cause:ident: $label:literal, $status:ident;)*) => {
        /// The kinds of refusal, which are counted apart.
        #[derive(Clone, Copy, PartialEq)]
        pub enum Cause {
            $($(#[$doc])* $cause,)*
        }

        impl Cause {
            pub const LABELS: &[&str] = &[$($label),*];

            pub fn label(self) -> &'static str {
                Self::LABELS[self as usize]
            }

            pub fn status(self) -> StatusCode {
                [$(StatusCode::$status),*][self as usize]
            }
        }
    };
}

causes! {
    UntrustedPeer: "untrusted_peer", BAD_REQUEST;
    NoAddress: "no_address", BAD_REQUEST;
    Malformed: "malformed", BAD_REQUEST;
    /// It does not fit the policy: it names an unknown rule, say.
    Invalid: "invalid", BAD_REQUEST;
    TooLarge: "too_large", PAYLOAD_TOO_LARGE;
    Stalled: "stalled", REQUEST_TIMEOUT;
    Overloaded: "overloaded", SERVICE_UNAVAILABLE;
    /// It has a turn in a leaky bucket, but others took the last room to wait in the meantime.
    CannotHold: "cannot_hold", TOO_MANY_REQUESTS;
    /// The peer hung up while it was held, or cancelled a gRPC call. The proxy may have let it through.
    Abandoned: "abandoned", REQUEST_TIMEOUT;
    /// A settlement, a reset or a ban could not be stored.
    Unavailable: "unavailable", SERVICE_UNAVAILABLE;
    /// An operator's call that a web page sent.
    FromBrowser: "from_browser", FORBIDDEN;
    /// One that a web page could have sent without asking first.
    NotJson: "not_json", UNSUPPORTED_MEDIA_TYPE;
}

pub struct ServerRefusal {
    pub cause: Cause,
    /// What went wrong and how to mend it. It may quote the client.
    pub detail: String,
}

impl ServerRefusal {
    pub fn new(cause: Cause, detail: impl ToString) -> Self {
        Self { cause, detail: detail.to_string() }
    }
}

impl From<Error> for ServerRefusal {
    fn from(error: Error) -> Self {
        Self::new(if error.kind().is_bad_request() { Cause::Invalid } else { Cause::Unavailable }, error)
    }
}
