//! The layer and its settings.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;
use tower_layer::Layer;

use super::gate::Gate;
use super::stale::Cache;
use super::{Identity, LimitHeaders, Limited, Limits, RateLimit, StaleCache};

/// Limits the requests that reach a service. Its clones, and all the services that they wrap,
/// draw on the same buckets.
///
/// ```
/// use axum::{Router, routing::get};
/// use weirgate::{Quota, http::RateLimitLayer};
///
/// let app: Router = Router::new()
///     .route("/", get(|| async { "hello" }))
///     .layer(RateLimitLayer::new(Quota::per_second(20).burst(40)));
/// ```
///
/// The peer's address comes from axum (feature `axum`), tonic (feature `tonic`),
/// [`RateLimit::with_peer`], or a `SocketAddr` in the request's extensions. If a rule needs it
/// and there is none, the answer is a 500 that says how to mend that.
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimitLayer {
    gate: Arc<Gate>,
}

impl RateLimitLayer {
    /// Enforces a [`Quota`](crate::Quota) for each client address, or a whole
    /// [`Policy`](crate::policy::Policy), or with the feature `redis` a `SharedPolicy`. Keep a
    /// clone of the policy to reload it or to read its counts.
    ///
    /// # Panics
    ///
    /// If given a quota that no limiter can hold.
    #[track_caller]
    pub fn new(limits: impl Into<Limits>) -> Self {
        Self { gate: Arc::new(Gate::new(limits.into())) }
    }

    /// Takes the user, plan and cost from `identify`, in place of an [`Identity`] extension.
    ///
    /// ```
    /// use weirgate::{Quota, http::{Identity, RateLimitLayer}};
    ///
    /// #[derive(Clone)]
    /// struct Account { name: String }
    ///
    /// let layer = RateLimitLayer::new(Quota::per_second(20)).identify(|request| {
    ///     match request.extensions.get::<Account>() {
    ///         Some(account) => Identity::new().user(&account.name),
    ///         None => Identity::new().cost(5),
    ///     }
    /// });
    /// ```
    pub fn identify(mut self, identify: impl Fn(&Parts) -> Identity<'_> + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.gate).identify = Some(Arc::new(identify));
        self
    }

    /// Chooses the limit headers that responses carry. The default is all.
    pub fn headers(mut self, headers: LimitHeaders) -> Self {
        Arc::make_mut(&mut self.gate).headers = headers;
        self
    }

    /// Lets `handler` answer a denied request, other than a gRPC call. If it gives `None`, the
    /// stale cache is tried, and then the request is refused.
    ///
    /// The answer gets the limit headers. With a status below 400 it also gets
    /// `Weirgate-Degraded: handler` and counts as degraded; otherwise it counts as denied. The
    /// handler is under no limit, so keep it cheap.
    ///
    /// ```
    /// use weirgate::{Quota, http::RateLimitLayer};
    ///
    /// let layer = RateLimitLayer::new(Quota::per_second(20)).degrade(async |limited| {
    ///     (limited.path() == "/suggestions").then(|| http::Response::new("[]"))
    /// });
    /// ```
    pub fn degrade<F, B>(mut self, handler: impl Fn(Limited) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Option<Response<B>>> + Send + 'static,
        B: Into<Bytes>,
    {
        Arc::make_mut(&mut self.gate).degrade = Some(Arc::new(move |limited| {
            let answer = handler(limited);
            Box::pin(async move { answer.await.map(|response| response.map(Into::into)) })
        }));
        self
    }

    /// Answers a denied `GET` with the last good response to it, marked `Weirgate-Degraded: stale`.
    /// [`StaleCache`] says what is kept and who may be given it.
    pub fn stale_cache(mut self, cache: StaleCache) -> Self {
        Arc::make_mut(&mut self.gate).stale = Some(Arc::new(Cache::new(cache)));
        self
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit::new(inner, Arc::clone(&self.gate))
    }
}
