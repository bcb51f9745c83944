//! A request to decide, in no protocol's terms.

use std::borrow::Cow;
use std::net::IpAddr;

use weirgate::policy::Request;

/// The bytes of a client's text that a line of the log shows.
const LOGGED_TEXT: usize = 256;

/// The facts that the server also reports, and the rest of the request. Empty text is absent.
#[derive(Clone, Copy, Default)]
pub struct Question<'a> {
    /// The plan, costs, limits and headers. The fields below replace its own.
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

    /// The user, the method and the path. A query can hold credentials, so it is left out.
    pub(super) fn for_log(&self) -> [Cow<'a, str>; 3] {
        let path = self.path.split(|&byte| byte == b'?').next().unwrap_or_default();
        [self.user, self.method, path].map(|text| String::from_utf8_lossy(&text[..text.len().min(LOGGED_TEXT)]))
    }
}
