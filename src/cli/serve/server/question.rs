//! A request to decide, in no protocol's terms.

use std::net::IpAddr;

use weirgate::policy::Request;

/// The facts that the server also reports, and the rest of the request. Empty text is absent.
#[derive(Clone, Copy, Default)]
pub struct Question<'a> {
    /// The plan, the cost and the headers. The fields below replace its own.
    pub request: Request<'a>,
    pub ip: Option<IpAddr>,
    pub user: &'a [u8],
    pub method: &'a [u8],
    pub path: &'a [u8],
}

impl<'a> Question<'a> {
    pub(super) fn to_request(self) -> Request<'a> {
        let request = self.request.user(self.user).method(self.method).path(self.path);
        self.ip.map_or(request, |ip| request.ip(ip))
    }
}
