//! The layer and its settings.

mod body;
mod degrade;
mod pipeline;
mod service;
mod watcher;

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;
use http_body::Body;
use tower_layer::Layer;

pub use self::body::ResponseBody;
use self::degrade::read_whole;
pub use self::degrade::{DegradedAnswer, Limited};
use self::pipeline::Pipeline;
pub use self::service::{RateLimit, ResponseFuture};
use super::caller::Identity;
use super::limits::Limits;
use super::response::headers::LimitHeaders;
use super::response::problem::Problem;
use super::stale::{Cache, StaleCache};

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
    pipeline: Arc<Pipeline>,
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
        Self { pipeline: Arc::new(Pipeline::new(limits.into())) }
    }

    /// Takes the user, plan, costs and limits from `identify`, in place of an [`Identity`] extension.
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
        Arc::make_mut(&mut self.pipeline).identify = Some(Arc::new(identify));
        self
    }

    /// Chooses the limit headers that responses carry. The default is all.
    pub fn headers(mut self, headers: LimitHeaders) -> Self {
        Arc::make_mut(&mut self.pipeline).gate.headers = headers;
        self
    }

    /// Lets `handler` answer a denied request, other than a gRPC call or a blocked client's. If it
    /// gives `None`, the stale cache is tried, and then the request is refused.
    ///
    /// The answer gets the limit headers. With a status below 400 it also gets
    /// `Weirgate-Degraded: handler` and counts as degraded; otherwise it counts as denied. The
    /// handler is under no limit, so keep it cheap.
    ///
    /// The handler also gets the requests that are denied because Redis is down, and its status
    /// replaces their 503. [`Limited::status`] tells the two apart. To change only the wording of a
    /// refusal, use [`error_body`](Self::error_body).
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
        F: Future<Output: DegradedAnswer<B>> + Send + 'static,
    {
        Arc::make_mut(&mut self.pipeline).degrade = Some(Arc::new(move |limited| {
            let answer = handler(limited);
            Box::pin(async move {
                let reading = answer.await.read();
                reading.await
            })
        }));
        self
    }

    /// Words every refusal of an HTTP request in your own format.
    ///
    /// The body and the headers come from the response that `hook` returns, which may be one of
    /// axum's. Its status is replaced by the problem's, and `Retry-After` and the limit headers
    /// are added.
    ///
    /// ```
    /// use axum::response::{Html, IntoResponse};
    /// use weirgate::{Quota, http::RateLimitLayer};
    ///
    /// let layer = RateLimitLayer::new(Quota::per_second(20))
    ///     .error_body(|problem, _request| Html(format!("<h1>{}</h1>", problem.status())).into_response());
    /// ```
    pub fn error_body<B>(mut self, hook: impl Fn(&Problem<'_>, &Parts) -> Response<B> + Send + Sync + 'static) -> Self
    where
        B: Body<Data = Bytes> + Send + 'static,
    {
        Arc::make_mut(&mut self.pipeline).error_body =
            Some(Arc::new(move |problem, request| Box::pin(read_whole(hook(problem, request)))));
        self
    }

    /// Answers a denied `GET` with the last good response to it, marked `Weirgate-Degraded: stale`.
    /// [`StaleCache`] says what is kept and who may be given it.
    pub fn stale_cache(mut self, cache: StaleCache) -> Self {
        Arc::make_mut(&mut self.pipeline).stale = Some(Arc::new(Cache::new(cache)));
        self
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit::new(inner, Arc::clone(&self.pipeline))
    }
}
