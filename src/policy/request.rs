//! What a policy is told about a request.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use super::verdict::Name;
use crate::Quota;
use crate::clock::nanos;

/// The facts about one request, borrowed.
///
/// Every fact is optional, and empty text counts as absent. A rule that needs a
/// fact skips the requests that lack it.
///
/// ```
/// # use weirgate::policy::Request;
/// let request = Request::new()
///     .ip([203, 0, 113, 7])
///     .user("alice")
///     .method("POST")
///     .path("/search?q=weir")
///     .headers(&[("X-Api-Key", "k-123")]);
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Request<'a> {
    pub(crate) ip: Option<IpAddr>,
    pub(crate) user: &'a [u8],
    pub(crate) plan: &'a [u8],
    pub(crate) method: &'a [u8],
    pub(crate) path: &'a [u8],
    pub(super) mount: &'a [u8],
    pub(super) trusts_mount: bool,
    pub(crate) cost: u64,
    pub(crate) headers: Option<&'a dyn Headers>,
    pub(super) costs: &'a [(&'a str, u64)],
    pub(super) limits: &'a [(&'a str, Quota)],
    pub(super) rules: Option<&'a [&'a str]>,
    pub(super) except: &'a [&'a str],
    /// In nanoseconds.
    pub(super) max_delay: u64,
    pub(super) can_settle: bool,
    pub(super) reports_usage: bool,
    /// Whether a denial only makes the caller wait on, so that it starts no lockout.
    pub(super) is_waiter: bool,
}

impl<'a> Request<'a> {
    /// A request of cost 1 about which nothing is known yet.
    #[inline]
    pub const fn new() -> Self {
        Self {
            ip: None,
            user: &[],
            plan: &[],
            method: &[],
            path: &[],
            mount: &[],
            trusts_mount: false,
            cost: 1,
            headers: None,
            costs: &[],
            limits: &[],
            rules: None,
            except: &[],
            max_delay: u64::MAX,
            can_settle: true,
            reports_usage: false,
            is_waiter: false,
        }
    }

    /// The client's address. The policy [groups](super::Client::group) it.
    #[inline]
    pub fn ip(mut self, ip: impl Into<IpAddr>) -> Self {
        self.ip = Some(ip.into());
        self
    }

    /// The authenticated user, compared byte for byte.
    #[inline]
    pub fn user(mut self, user: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.user = user.as_ref();
        self
    }

    /// The user's plan, compared byte for byte.
    #[inline]
    pub fn plan(mut self, plan: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.plan = plan.as_ref();
        self
    }

    /// The method, in any letter case.
    #[inline]
    pub fn method(mut self, method: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.method = method.as_ref();
        self
    }

    /// The path as it was sent, not decoded, with or without its query.
    #[inline]
    pub fn path(mut self, path: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.path = path.as_ref();
        self
    }

    /// What stands in front of the [`path`](Self::path) where the application is mounted below a prefix, such as `/api`.
    ///
    /// A rule matches the path with the prefix or without, in one bucket. An exemption matches with it only if it
    /// is `trusted`: no client can have chosen it.
    #[inline]
    pub fn mount(mut self, prefix: &'a (impl AsRef<[u8]> + ?Sized), trusted: bool) -> Self {
        (self.mount, self.trusts_mount) = (prefix.as_ref(), trusted);
        self
    }

    /// What the request costs. Each rule multiplies it by its own cost.
    #[inline]
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = cost;
        self
    }

    /// Where rules by `header:NAME` find their header.
    #[inline]
    pub fn headers(mut self, headers: &'a impl Headers) -> Self {
        self.headers = Some(headers);
        self
    }

    /// What the request costs in each unit, for rules that have a `unit`. A cost may be an estimate,
    /// which [`settle`](super::Policy::settle) corrects.
    ///
    /// A rule whose unit is missing here, or has a cost of zero, charges nothing, and denies the
    /// request while the key has nothing left.
    #[inline]
    pub fn costs(mut self, costs: &'a [(&'a str, u64)]) -> Self {
        self.costs = costs;
        self
    }

    /// This key's limit under each of the named rules, which must be `adjustable`. A limit takes its
    /// rule's algorithm.
    #[inline]
    pub fn limits(mut self, limits: &'a [(&'a str, Quota)]) -> Self {
        self.limits = limits;
        self
    }

    /// Lets only the named rules apply. `[deny]` and `[exempt]` still do. An empty list is an error.
    ///
    /// If the request gives no path, or no method, it is taken to match theirs. For a rule by `endpoint` that is an error.
    #[inline]
    pub fn rules(mut self, rules: &'a [&'a str]) -> Self {
        self.rules = Some(rules);
        self
    }

    /// Leaves out the named rules, which another check of the same request applies. An unknown name is ignored.
    #[inline]
    pub fn except_rules(mut self, rules: &'a [&'a str]) -> Self {
        self.except = rules;
        self
    }

    /// Says that the request will never be settled, as when a proxy asks. Rules that have to be
    /// settled then skip it, and [count](super::Counts::skipped) that.
    #[inline]
    pub fn without_settling(mut self) -> Self {
        self.can_settle = false;
        self
    }

    /// Says that a caller [without settling](Self::without_settling) can still report what was used, as
    /// Envoy does. Rules with a `unit` then apply, unless they also need a status or a permit.
    #[inline]
    pub fn reporting_usage(mut self) -> Self {
        self.reports_usage = true;
        self
    }

    /// The longest that the caller can hold the request. A leaky bucket that would delay it longer
    /// denies it as too fast.
    #[inline]
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.max_delay = nanos(delay);
        self
    }

    /// Whether the request names a unit or a rule.
    #[inline(always)]
    pub(super) fn has_names(&self) -> bool {
        !self.costs.is_empty() || !self.limits.is_empty() || self.rules.is_some() || !self.except.is_empty()
    }

    /// Whether the rule of this name may apply.
    #[inline(always)]
    pub(super) fn selects(&self, rule: &Name) -> bool {
        self.rules.is_none_or(|rules| rule.is_among(rules))
    }

    /// The value of a header, or nothing.
    pub(super) fn header(&self, name: &str) -> &'a [u8] {
        let value = self.headers.and_then(|headers| headers.header(name));
        value.unwrap_or_default().trim_ascii()
    }
}

impl Default for Request<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// Leaves out the headers, which hold credentials.
impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = String::from_utf8_lossy;
        f.debug_struct("Request")
            .field("ip", &self.ip)
            .field("user", &text(self.user))
            .field("plan", &text(self.plan))
            .field("method", &text(self.method))
            .field("path", &text(self.path))
            .field("mount", &text(self.mount))
            .field("cost", &self.cost)
            .field("costs", &self.costs)
            .field("limits", &self.limits)
            .field("rules", &self.rules)
            .finish_non_exhaustive()
    }
}

/// The value that `list` gives for `name`.
pub(super) fn named<'a, T>(list: &'a [(&str, T)], name: &str) -> Option<&'a T> {
    list.iter().find(|(given, _)| *given == name).map(|(_, value)| value)
}

/// A request's headers. Arrays, slices and vectors of `(name, value)` pairs implement it.
pub trait Headers: Sync {
    /// The first value of the header `name`, which is given in lower case.
    fn header(&self, name: &str) -> Option<&[u8]>;
}

/// Implements [`Headers`] for lists of pairs.
macro_rules! pairs {
    ($list:ty $(, $length:ident)?) => {
        impl<N, V $(, const $length: usize)?> Headers for $list
        where
            N: AsRef<str> + Sync,
            V: AsRef<[u8]> + Sync,
        {
            fn header(&self, name: &str) -> Option<&[u8]> {
                self.iter()
                    .find(|(sent, _)| sent.as_ref().eq_ignore_ascii_case(name))
                    .map(|(_, value)| value.as_ref())
            }
        }
    };
}

pairs!([(N, V); LENGTH], LENGTH);
pairs!(&[(N, V)]);
pairs!(Vec<(N, V)>);
