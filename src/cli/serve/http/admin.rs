//! The routes for operators and their tools.

use hyper::StatusCode;
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue, ORIGIN, VARY};
use prometheus_client::encoding::prometheus_text;

use super::response::{Response, ok};
use crate::serve::server::{Cause, Server, ServerRefusal};

/// Keeps a web page in an operator's browser from reaching the admin address. A browser names the
/// page's origin in every POST, and sends JSON to another origin only with that origin's consent.
pub fn refuse_browsers(headers: &HeaderMap, has_body: bool) -> Result<(), ServerRefusal> {
    if headers.contains_key(ORIGIN) {
        return Err(ServerRefusal::new(Cause::FromBrowser, "this route refuses any request with an Origin header"));
    }
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if has_body && !content_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        return Err(ServerRefusal::new(Cause::NotJson, "this route requires Content-Type: application/json"));
    }
    Ok(())
}

/// `/metrics`, in Prometheus's text format unless the scraper prefers OpenMetrics.
pub async fn metrics(server: &Server, headers: &HeaderMap) -> Response {
    let wanted = weight(headers, "application/openmetrics-text");
    let open_metrics = wanted > 0.0 && wanted >= weight(headers, "text/plain");
    let content_type = if open_metrics { weirgate::metrics::CONTENT_TYPE } else { prometheus_text::CONTENT_TYPE };
    let mut response = ok(content_type, server.telemetry.scrape(open_metrics).await);
    response.headers_mut().insert(VARY, HeaderValue::from_static("accept"));
    response
}

/// The highest `q` with which `Accept` names this media type, or zero.
fn weight(headers: &HeaderMap, media_type: &str) -> f32 {
    let lines = headers.get_all(ACCEPT).iter().filter_map(|line| line.to_str().ok());
    let weights = lines.flat_map(|line| line.split(',')).filter_map(|item| {
        let mut parts = item.split(';').map(str::trim);
        parts.next().filter(|name| name.eq_ignore_ascii_case(media_type))?;
        Some(parts.find_map(|part| part.strip_prefix(['q', 'Q'])?.strip_prefix('=')?.parse().ok()).unwrap_or(1.0))
    });
    weights.fold(0.0, f32::max)
}

/// `/readyz`.
pub fn readiness(server: &Server) -> Response {
    if *server.readiness().borrow() {
        return ok("text/plain", "ok\n");
    }
    let mut response = ok("text/plain", "starting or stopping\n");
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    response
}
