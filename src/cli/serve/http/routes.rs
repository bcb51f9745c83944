//! Which route answers a request.

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{ALLOW, HeaderValue};
use hyper::{Method, Request, StatusCode};
use weirgate::http::Problem;

use super::admin;
use super::bans;
use super::check::{self, Dialect};
use super::json::{self, JsonRoute};
use super::peer::Peer;
use super::response::{self, Response};
use crate::serve::server::{BODY_LIMIT, Cause, Server, ServerRefusal, require_trust};

/// Which of the server's addresses a connection came to.
#[derive(Clone, Copy)]
pub enum Site {
    Main {
        has_admin: bool,
    },
    /// Whoever can connect to it is an operator, so it has no list of trusted peers.
    Admin,
}

#[derive(Clone, Copy)]
enum Route {
    Proxy(Dialect),
    Json(JsonRoute),
    Ban,
    Unban,
    Bans,
    Top,
    Denied,
    Metrics,
    Health,
    Ready,
    Description,
}

const ROUTES: [(&str, Route); 16] = [
    ("/check", Route::Proxy(Dialect::Forward)),
    ("/check/nginx", Route::Proxy(Dialect::Nginx)),
    ("/check/ingress-nginx", Route::Proxy(Dialect::IngressNginx)),
    ("/v1/check", Route::Json(JsonRoute::Check)),
    ("/v1/peek", Route::Json(JsonRoute::Peek)),
    ("/v1/settle", Route::Json(JsonRoute::Settle)),
    ("/v1/reset", Route::Json(JsonRoute::Reset)),
    ("/v1/ban", Route::Ban),
    ("/v1/unban", Route::Unban),
    ("/v1/bans", Route::Bans),
    ("/v1/top", Route::Top),
    ("/v1/denied", Route::Denied),
    ("/metrics", Route::Metrics),
    ("/healthz", Route::Health),
    ("/readyz", Route::Ready),
    ("/openapi.json", Route::Description),
];

impl Route {
    fn is_on(self, site: Site) -> bool {
        match self {
            Self::Proxy(_) | Self::Json(JsonRoute::Check | JsonRoute::Settle) => matches!(site, Site::Main { .. }),
            Self::Json(JsonRoute::Reset) | Self::Ban | Self::Unban | Self::Bans | Self::Top => {
                matches!(site, Site::Admin)
            }
            Self::Denied => !matches!(site, Site::Main { has_admin: true }),
            Self::Json(JsonRoute::Peek) | Self::Metrics | Self::Health | Self::Ready | Self::Description => true,
        }
    }

    /// The methods that it takes, if `method` is not one of them.
    fn refuses(self, method: &Method) -> Option<&'static str> {
        match self {
            // Some proxies ask with the client's method.
            Self::Proxy(_) => None,
            Self::Json(_) | Self::Ban | Self::Unban => (method != Method::POST).then_some("POST"),
            Self::Bans | Self::Top | Self::Denied | Self::Metrics | Self::Health | Self::Ready | Self::Description => {
                (method != Method::GET && method != Method::HEAD).then_some("GET, HEAD")
            }
        }
    }
}

pub async fn answer(server: &Server, site: Site, peer: &Peer<'_>, request: Request<Incoming>) -> Response {
    let path = request.uri().path();
    let Some(&(_, route)) = ROUTES.iter().find(|(name, route)| *name == path && route.is_on(site)) else {
        return not_found(site);
    };
    if let Some(allowed) = route.refuses(request.method()) {
        return wrong_method(allowed);
    }
    run(server, site, route, peer, request).await.unwrap_or_else(|refusal| {
        server.telemetry.report(peer.ip, &refusal);
        response::refused(refusal)
    })
}

async fn run(
    server: &Server,
    site: Site,
    route: Route,
    peer: &Peer<'_>,
    mut request: Request<Incoming>,
) -> Result<Response, ServerRefusal> {
    let trust = || match site {
        Site::Main { .. } => require_trust(server.snapshot().client(), peer.ip),
        Site::Admin => Ok(()),
    };
    match route {
        Route::Proxy(dialect) => {
            peer.end_request();
            check::answer(server, peer, request.headers(), dialect).await
        }
        Route::Json(json_route) => {
            trust()?;
            if json_route == JsonRoute::Reset {
                admin::refuse_browsers(request.headers(), true)?;
            }
            let body = read_body(peer, request.body_mut()).await?;
            // Boxed, so that a proxy's check does not move this larger future.
            Box::pin(json::answer(server, json_route, &body)).await
        }
        Route::Ban | Route::Unban => {
            admin::refuse_browsers(request.headers(), true)?;
            let body = read_body(peer, request.body_mut()).await?;
            match route {
                Route::Ban => Box::pin(bans::ban(server, &body)).await,
                _ => Box::pin(bans::unban(server, &body)).await,
            }
        }
        Route::Bans => {
            admin::refuse_browsers(request.headers(), false)?;
            peer.end_request();
            Box::pin(bans::list(server)).await
        }
        Route::Top => {
            admin::refuse_browsers(request.headers(), false).map(|()| response::json(&server.senders.report()))
        }
        Route::Denied => trust().map(|()| response::json(&server.denials.report())),
        Route::Metrics => {
            peer.end_request();
            Ok(admin::metrics(server, request.headers()).await)
        }
        Route::Health => Ok(response::ok("text/plain", "ok\n")),
        Route::Ready => Ok(admin::readiness(server)),
        Route::Description => Ok(response::ok("application/json", include_str!("openapi.json"))),
    }
}

async fn read_body(peer: &Peer<'_>, body: &mut Incoming) -> Result<Bytes, ServerRefusal> {
    let too_large = || ServerRefusal::new(Cause::TooLarge, format!("the body is over {BODY_LIMIT} bytes"));
    if body.size_hint().lower() > BODY_LIMIT as u64 {
        return Err(too_large());
    }
    // The head of a pipelined request was read along with the request before it.
    peer.begin_request();
    let body = Limited::new(body, BODY_LIMIT).collect().await;
    peer.end_request();
    match body {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(ServerRefusal::new(Cause::Malformed, error)),
    }
}

fn not_found(site: Site) -> Response {
    let names = |on: &dyn Fn(Route) -> bool| {
        Vec::from_iter(ROUTES.iter().filter(|(_, route)| on(*route)).map(|(name, _)| *name)).join(", ")
    };
    let mut detail = format!("the routes here are {}", names(&|route| route.is_on(site)));
    let elsewhere = names(&|route| !route.is_on(site) && route.is_on(Site::Admin));
    if !elsewhere.is_empty() {
        detail += &format!("; the address of --admin-listen has {elsewhere}");
    }
    Problem::new(StatusCode::NOT_FOUND, detail).into_response()
}

fn wrong_method(allowed: &'static str) -> Response {
    let detail = format!("this route takes {allowed}");
    let mut response = Problem::new(StatusCode::METHOD_NOT_ALLOWED, detail).into_response();
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
}
