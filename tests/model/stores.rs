//! Sends a script's verbs to the library.

use std::net::IpAddr;
use std::pin::Pin;
use std::time::Duration;

use tokio::runtime::Runtime;
use weirgate::policy::{self, AcquireError, Ban, BanTarget, Config, Decision, Error, Stats, Verdict};
use weirgate::{ManualClock, Quota};

use super::script::*;

pub type Call<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;
type Sent<'a> = &'a policy::Request<'a>;

/// One server's policy.
pub trait Server {
    fn check<'a>(&'a self, request: Sent<'a>) -> Call<'a, Verdict>;
    fn try_check<'a>(&'a self, request: Sent<'a>) -> Call<'a, Result<Decision, Error>>;
    fn peek<'a>(&'a self, request: Sent<'a>) -> Call<'a, Result<Decision, Error>>;
    fn settle<'a>(&'a self, request: Sent<'a>, how: &'a policy::Settlement<'a>) -> Call<'a, Result<(), Error>>;
    fn reset<'a>(&'a self, request: Sent<'a>) -> Call<'a, Result<(), Error>>;
    fn refund<'a>(&'a self, request: Sent<'a>) -> Call<'a, Result<(), Error>>;
    fn acquire<'a>(&'a self, request: Sent<'a>, max_wait: Duration) -> Call<'a, Result<Decision, AcquireError>>;
    fn pause<'a>(&'a self, request: Sent<'a>, duration: Duration) -> Call<'a, Result<(), Error>>;
    fn ban<'a>(&'a self, target: &'a BanTarget, duration: Duration) -> Call<'a, Result<Ban, Error>>;
    fn unban<'a>(&'a self, target: &'a BanTarget) -> Call<'a, Result<bool, Error>>;
    fn bans(&self) -> Call<'_, Result<Vec<Ban>, Error>>;
    fn reload(&self, config: Config) -> Result<(), Error>;
    fn stats(&self) -> Stats;
}

/// Implements [`Server`] for a type with the methods of a `Policy`. `$finish` is `.await` if they are all async.
macro_rules! server {
    (@$verb:ident($($name:ident: $type:ty),*) -> $result:ty, $($finish:tt)*) => {
        fn $verb<'a>(&'a self, $($name: $type),*) -> Call<'a, $result> {
            Box::pin(async move { Self::$verb(self, $($name),*)$($finish)* })
        }
    };
    ($type:ty, $($finish:tt)*) => {
        const _: () = {
            use std::time::Duration;
            use weirgate::policy::*;
            use $crate::stores::{Call, Server};
            impl Server for $type {
                server!(@check(request: &'a Request<'a>) -> Verdict, $($finish)*);
                server!(@try_check(request: &'a Request<'a>) -> Result<Decision, Error>, $($finish)*);
                server!(@peek(request: &'a Request<'a>) -> Result<Decision, Error>, $($finish)*);
                server!(@settle(request: &'a Request<'a>, how: &'a Settlement<'a>) -> Result<(), Error>, $($finish)*);
                server!(@reset(request: &'a Request<'a>) -> Result<(), Error>, $($finish)*);
                server!(@refund(request: &'a Request<'a>) -> Result<(), Error>, $($finish)*);
                server!(@acquire(request: &'a Request<'a>, most: Duration) -> Result<Decision, AcquireError>, .await);
                server!(@pause(request: &'a Request<'a>, duration: Duration) -> Result<(), Error>, .await);
                server!(@ban(target: &'a BanTarget, duration: Duration) -> Result<Ban, Error>, $($finish)*);
                server!(@unban(target: &'a BanTarget) -> Result<bool, Error>, $($finish)*);
                server!(@bans() -> Result<Vec<Ban>, Error>, $($finish)*);

                fn reload(&self, config: Config) -> Result<(), Error> {
                    Self::reload(self, config).map(drop)
                }

                fn stats(&self) -> Stats {
                    Self::stats(self)
                }
            }
        };
    };
}

server!(policy::Policy,);

/// Starts a server on one store.
pub type Starter<'a> = Box<dyn Fn(Config, &ManualClock) -> Box<dyn Server> + 'a>;

pub fn memory() -> Starter<'static> {
    Box::new(|config, clock| Box::new(policy::Policy::with_clock(config, clock.clone()).unwrap()))
}

#[cfg(all(feature = "file", target_os = "linux"))]
pub fn files() -> Starter<'static> {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    Box::new(move |config, clock| Box::new(policy::Policy::open_with_clock(config, &directory, clock.clone()).unwrap()))
}

/// A runtime for stores that do no I/O, on which a sleep takes no time.
pub fn sleepless() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

pub fn ban_target(target: Name) -> BanTarget {
    if target.contains(['.', ':']) { BanTarget::ip(target) } else { BanTarget::user(target) }
}

pub fn config(policy: &Policy) -> Config {
    policy.to_string().parse().unwrap_or_else(|error| panic!("{error}\n{policy}"))
}

/// Lends `request` in the library's form.
pub fn send<T>(request: &Request, to: impl FnOnce(&policy::Request<'_>) -> T) -> T {
    let quota = |limit: &Limit| match limit.kind {
        Kind::Concurrent => Quota::concurrent(limit.count, Duration::from_nanos(limit.period)),
        _ => limit.to_string().trim_matches('\'').parse().unwrap(),
    };
    let limits: Vec<_> = request.limits.iter().map(|(rule, limit)| (*rule, quota(limit))).collect();
    let (target, headers) = (request.target(), [("X-Key", request.header)]);
    let mut sent = policy::Request::new().user(request.user).plan(request.plan).method(request.method).path(&target);
    sent = sent.headers(&headers).cost(request.cost).costs(&request.costs).limits(&limits);
    sent = request.ip.parse::<IpAddr>().map_or(sent, |ip| sent.ip(ip));
    sent = request.max_delay.map_or(sent, |nanos| sent.max_delay(Duration::from_nanos(nanos)));
    sent = if request.rules.is_empty() { sent } else { sent.rules(&request.rules) };
    to(&if request.can_settle { sent } else { sent.without_settling() })
}
