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
use super::gate::{Gate, Later, Pass, Step};

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer).
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    gate: Arc<Gate>,
    peer: Option<IpAddr>,
}

impl<S> RateLimit<S> {
    pub(super) fn new(inner: S, gate: Arc<Gate>) -> Self {
        Self { inner, gate, peer: None }
    }

    /// States the peer of all this service's requests, for a server that makes a service for each
    /// connection, as one does with hyper.
    #[must_use]
    pub fn with_peer(mut self, peer: IpAddr) -> Self {
        self.peer = Some(peer);
        self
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

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        match self.gate.admit_plainly(request.extensions(), self.peer) {
            Some(pass) => ResponseFuture { state: State::Called { future: self.inner.call(request), pass } },
            None => self.decide(request),
        }
    }
}

impl<S: Clone> RateLimit<S> {
    #[inline(never)]
    fn decide<In: Body>(&mut self, request: Request<In>) -> ResponseFuture<S, In>
    where
        S: Service<Request<In>>,
    {
        let (head, body) = request.into_parts();
        let has_body = !body.is_end_stream() && body.size_hint().exact() != Some(0);
        let state = match self.gate.step(&head, has_body, self.peer) {
            Step::Pass(pass) => State::Called { future: self.inner.call(Request::from_parts(head, body)), pass },
            Step::Answer(response) => State::Answered { response },
            Step::Later(pending) => {
                // Being ready may hold a place, under a concurrency limit say, which a waiting
                // request must not keep from others. It asks again when its wait is over.
                self.inner = self.inner.clone();
                let held = Held {
                    inner: self.inner.clone(),
                    wait: Wait::Gate(self.gate.later(head, pending)),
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
        Called { #[pin] future: S::Future, pass: Pass },
        Answered { response: Response<Bytes> },
        // Boxed, so that requests that never wait do not move its bytes around.
        Held { held: Box<Held<S, In>> },
    }
}

struct Held<S, In> {
    inner: S,
    wait: Wait,
    body: Option<In>,
}

enum Wait {
    Gate(Later),
    Inner(Option<Box<(Parts, Pass)>>),
}

impl<S: Service<Request<In>>, In> Held<S, In> {
    /// Waits for the gate and then for the inner service, and gives the state that follows.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<State<S, In>, S::Error>> {
        loop {
            match &mut self.wait {
                Wait::Gate(later) => match ready!(later.as_mut().poll(cx)) {
                    Ok(passed) => self.wait = Wait::Inner(Some(Box::new(passed))),
                    Err(response) => return Poll::Ready(Ok(State::Answered { response })),
                },
                Wait::Inner(passed) => {
                    ready!(self.inner.poll_ready(cx))?;
                    let (passed, body) = passed.take().zip(self.body.take()).expect("called once");
                    let (head, pass) = *passed;
                    let future = self.inner.call(Request::from_parts(head, body));
                    return Poll::Ready(Ok(State::Called { future, pass }));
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
                StateProjection::Called { future, pass: Pass { report, slot } } => {
                    let mut response = ready!(future.poll(cx))?;
                    let recording = slot
                        .take()
                        .and_then(|slot| {
                            slot.respond(response.status(), response.headers(), response.body().size_hint().exact())
                        })
                        .map(Box::new);
                    report.write(response.headers_mut());
                    return Poll::Ready(Ok(response.map(|body| ResponseBody::inner(body, recording))));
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

impl<S: Service<Request<In>>, In> fmt::Debug for ResponseFuture<S, In> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
