//! The service that the layer makes, and its future.

use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::body::ResponseBody;
use super::pipeline::{Action, Admitted, Boxed, Pipeline, Waited};
use super::watcher::Watcher;

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer).
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    pipeline: Arc<Pipeline>,
    peer: Option<IpAddr>,
}

impl<S> RateLimit<S> {
    pub(super) fn new(inner: S, pipeline: Arc<Pipeline>) -> Self {
        Self { inner, pipeline, peer: None }
    }

    /// States the peer of all this service's requests, for a server that makes a service for each
    /// connection, as one does with hyper.
    #[must_use]
    pub fn with_peer(mut self, peer: IpAddr) -> Self {
        self.peer = Some(peer);
        self
    }

    /// Out of line, so that the inner future, which may be large, is written in its final place.
    #[inline(never)]
    fn call_inner<In>(&mut self, request: Request<In>, admitted: Admitted) -> ResponseFuture<S, In>
    where
        S: Service<Request<In>>,
    {
        ResponseFuture { state: State::Called { future: self.inner.call(request), admitted } }
    }
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    In: Body,
    Out: Body<Data = Bytes>,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline(never)]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        // Only the stale cache needs to know.
        let has_body = self.pipeline.stale.is_some() && !body.is_end_stream() && body.size_hint().exact() != Some(0);
        let state = match self.pipeline.decide(&mut head, has_body, self.peer) {
            Action::Call(admitted) => return self.call_inner(Request::from_parts(head, body), admitted),
            Action::Answer(response) => State::Answered { response },
            Action::Wait(wait) => {
                // Being ready may hold a place, under a concurrency limit say, which a waiting
                // request must not keep from others. It asks again when its wait is over.
                self.inner = self.inner.clone();
                let held = Held {
                    inner: self.inner.clone(),
                    stage: Stage::Deciding(self.pipeline.wait(head, *wait)),
                    body: Some(body),
                };
                State::Held { held: Box::new(held) }
            }
        };
        ResponseFuture { state }
    }
}

pin_project! {
    /// The response of a [`RateLimit`] service.
    pub struct ResponseFuture<S, In>
    where
        S: Service<Request<In>>,
    {
        #[pin]
        state: State<S, In>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S, In>
    where
        S: Service<Request<In>>,
    {
        Called { #[pin] future: S::Future, admitted: Admitted },
        Answered { response: Response<Bytes> },
        // A response with no body, which waits for its request to be settled.
        Settling { response: Boxed<Response<Bytes>> },
        // Boxed, so that requests that never wait do not move its bytes around.
        Held { held: Box<Held<S, In>> },
    }
}

struct Held<S, In> {
    inner: S,
    stage: Stage,
    body: Option<In>,
}

enum Stage {
    Deciding(Boxed<Waited>),
    Readying(Option<Box<(Parts, Admitted)>>),
}

impl<S: Service<Request<In>>, In> Held<S, In> {
    /// Waits for the pipeline and then for the inner service, and gives the state that follows.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<State<S, In>, S::Error>> {
        loop {
            match &mut self.stage {
                Stage::Deciding(waiting) => match ready!(waiting.as_mut().poll(cx)) {
                    Ok(passed) => self.stage = Stage::Readying(Some(Box::new(passed))),
                    Err(response) => return Poll::Ready(Ok(State::Answered { response })),
                },
                Stage::Readying(passed) => {
                    ready!(self.inner.poll_ready(cx))?;
                    let (passed, body) = passed.take().zip(self.body.take()).expect("called once");
                    let (head, admitted) = *passed;
                    let future = self.inner.call(Request::from_parts(head, body));
                    return Poll::Ready(Ok(State::Called { future, admitted }));
                }
            }
        }
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
    Out: Body<Data = Bytes>,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            match state.as_mut().project() {
                StateProjection::Called { future, admitted: Admitted { headers, watcher } } => {
                    let result = ready!(future.poll(cx));
                    let watcher = watcher.take();
                    let mut response = result?;
                    headers.write(response.headers_mut());
                    let Some(watcher) = watcher else {
                        return Poll::Ready(Ok(response.map(|body| ResponseBody::inner(body, None))));
                    };
                    match watch(response, watcher) {
                        Ok(response) => return Poll::Ready(Ok(response)),
                        Err(response) => state.set(State::Settling { response }),
                    }
                }
                StateProjection::Settling { response } => {
                    return response.as_mut().poll(cx).map(|response| Ok(response.map(ResponseBody::own)));
                }
                StateProjection::Answered { response } => {
                    return Poll::Ready(Ok(std::mem::take(response).map(ResponseBody::own)));
                }
                StateProjection::Held { held } => {
                    let next = ready!(held.poll(cx))?;
                    state.set(next);
                }
            }
        }
    }
}

/// Puts `watcher` on the response's body. No server polls an empty body, so that is settled here,
/// and `Err` gives the response once Redis has answered.
#[inline(never)]
fn watch<B: Body>(
    response: Response<B>,
    mut watcher: Box<Watcher>,
) -> Result<Response<ResponseBody<B>>, Boxed<Response<Bytes>>> {
    watcher.see_head(response.status(), response.headers(), response.body().size_hint().exact());
    if response.body().is_end_stream()
        && let Some(settling) = watcher.settle()
    {
        let response = response.map(|_| Bytes::new());
        return Err(Box::pin(async {
            settling.await;
            response
        }));
    }
    Ok(response.map(|body| ResponseBody::inner(body, Some(watcher))))
}

impl<S: Service<Request<In>>, In> fmt::Debug for ResponseFuture<S, In> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
