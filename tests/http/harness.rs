//! Two ways to put a request through the layer: over a socket, and by calling it.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::any;
use http::Request;
use http_body_util::BodyExt;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tower::{Layer, ServiceExt};
use weirgate::ManualClock;
use weirgate::http::RateLimitLayer;
use weirgate::policy::Policy;

use crate::support::curl::{Curl, Reply};

/// A policy whose time stands still until the test moves it.
pub fn policy(text: &str) -> (Policy, ManualClock) {
    let clock = ManualClock::at(Duration::from_secs(1_800_000_000));
    (Policy::with_clock(text.parse().unwrap(), clock.clone()).unwrap(), clock)
}

pub fn layer(text: &str) -> RateLimitLayer {
    RateLimitLayer::new(policy(text).0)
}

/// The text of a small rule.
pub fn rule(name: &str, by: &str, limit: &str) -> String {
    let by = if by.is_empty() { String::new() } else { format!("{by:?}") };
    format!("[[rule]]\nname = {name:?}\nby = [{by}]\nlimit = {limit:?}\nmax_keys = 1000\n")
}

pub fn hello() -> Router {
    Router::new().fallback(any("hello"))
}

/// A server on a loopback port, stopped on drop.
pub struct Server {
    pub port: u16,
    _runtime: Runtime,
}

impl Server {
    pub fn start<F>(serve: impl FnOnce(TcpListener) -> F) -> Self
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        runtime.spawn(serve(listener));
        Self { port, _runtime: runtime }
    }

    pub fn axum(app: Router) -> Self {
        let app = app.into_make_service_with_connect_info::<SocketAddr>();
        Self::start(async |listener| axum::serve(listener, app).await)
    }

    pub fn curl(&self, path: &str) -> Curl {
        Curl::new(self.port, path)
    }
}

/// A GET whose peer is 192.0.2.1. No socket is involved.
pub fn get(path: &str) -> http::request::Builder {
    Request::get(path).extension(peer("192.0.2.1"))
}

pub fn peer(address: &str) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), 4711)
}

pub async fn call(layer: &RateLimitLayer, app: &Router, request: http::request::Builder) -> Reply {
    let request = request.body(Body::empty()).unwrap();
    let (head, body) = layer.layer(app.clone()).oneshot(request).await.unwrap().into_parts();
    Reply {
        status: head.status.as_u16(),
        headers: (head.headers.iter())
            .map(|(name, value)| (name.to_string(), value.to_str().unwrap().to_owned()))
            .collect(),
        body: String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap(),
    }
}

/// A for 200 and D for 429.
pub fn letter(reply: Reply) -> char {
    match reply.status {
        200 => 'A',
        429 => 'D',
        _ => panic!("{reply:?}"),
    }
}

/// All that is logged, by any test of this binary.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<(std::thread::ThreadId, u8)>>>);

impl Log {
    /// One subscriber for the process: tracing remembers for all threads which events nobody wants.
    pub fn start() -> Self {
        static LOG: std::sync::LazyLock<Log> = std::sync::LazyLock::new(|| {
            let log = Log::default();
            let writer = log.clone();
            tracing_subscriber::fmt().with_writer(move || writer.clone()).init();
            log
        });
        LOG.clone()
    }

    /// How often this thread has logged `text`.
    pub fn count(&self, text: &str) -> usize {
        let me = std::thread::current().id();
        let log = self.0.lock().unwrap();
        let bytes = log.iter().filter(|(thread, _)| *thread == me).map(|(_, byte)| *byte);
        String::from_utf8(bytes.collect()).unwrap().matches(text).count()
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let me = std::thread::current().id();
        self.0.lock().unwrap().extend(bytes.iter().map(|&byte| (me, byte)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
