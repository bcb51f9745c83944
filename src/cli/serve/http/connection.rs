//! One HTTP/1.1 connection, held to the limits of size and time.

use std::convert::Infallible;
use std::io::Write;
use std::net::{IpAddr, Shutdown};
use std::pin::pin;
use std::sync::Arc;

use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tracing::debug;

use super::peer::{Peer, Socket};
use super::routes::{self, Site};
use crate::serve::listener::{Connections, Draining, STALL_LIMIT};
use crate::serve::server::{Cause, HEAD_LIMIT, Server, ServerRefusal};

/// Serves the routes of `site` for as long as it is polled.
pub async fn accept(listener: TcpListener, site: Site, server: &Arc<Server>, connections: &Connections) {
    let serve = |stream, ip, draining| serve(stream, ip, site, server.clone(), draining);
    connections.accept(listener, server, serve, |stream| close(stream, Some(Cause::Overloaded))).await;
}

async fn serve(mut stream: TcpStream, ip: IpAddr, site: Site, server: Arc<Server>, mut draining: Draining) {
    let stalled = answer_requests(&mut stream, ip, site, &server, &mut draining).await;
    if stalled {
        let detail = format!("the request did not arrive within {STALL_LIMIT:?}");
        server.telemetry.report(ip, &ServerRefusal::new(Cause::Stalled, detail));
    }
    close(stream, stalled.then_some(Cause::Stalled));
}

/// Goes on until the peer leaves, a limit is passed or `draining` changes. Returns whether the
/// peer stalled in the middle of a request.
async fn answer_requests(
    stream: &mut TcpStream,
    ip: IpAddr,
    site: Site,
    server: &Server,
    draining: &mut Draining,
) -> bool {
    let (reader, writer) = stream.split();
    let peer = Peer::new(ip, writer.as_ref());
    let service = service_fn(|request| async {
        let response = routes::answer(server, site, &peer, request).await;
        peer.await_request();
        Ok::<_, Infallible>(response.map(Full::new))
    });
    let mut connection = pin!(
        http1::Builder::new()
            .max_header_size(HEAD_LIMIT)
            // hyper's own limit cannot tell an idle connection from a stalled request.
            .header_read_timeout(None)
            // A peer that has finished sending still gets its answer.
            .half_close(true)
            .writev(false)
            .serve_connection(TokioIo::new(Socket { reader, peer: &peer }), service)
    );
    let mut timeout = pin!(peer.timeout());
    let result = loop {
        tokio::select! {
            biased;
            result = &mut connection => break result,
            () = &mut timeout => return peer.is_mid_request(),
            Ok(()) = draining.changed() => connection.as_mut().graceful_shutdown(),
        }
    };

    match result {
        // hyper has answered these itself.
        Err(error) if error.is_parse() => {
            let cause = if error.is_parse_too_large() { Cause::TooLarge } else { Cause::Malformed };
            server.telemetry.report(ip, &ServerRefusal::new(cause, error));
        }
        Err(error) => debug!(peer = %ip, %error, "a connection broke"),
        Ok(()) => {}
    }
    false
}

/// Closes the connection, after the status of a refusal if sending that takes no waiting.
fn close(stream: TcpStream, refusal: Option<Cause>) {
    // Through std, because tokio does not yet know that a new socket is writable.
    let Ok(mut stream) = stream.into_std() else { return };
    if let Some(cause) = refusal {
        let (status, reason) = (cause.status(), cause.label());
        let head =
            format!("HTTP/1.1 {status}\r\nweirgate-reason: {reason}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        let _ = stream.write_all(head.as_bytes());
    }
    // With bytes unread, closing alone would send only a reset.
    let _ = stream.shutdown(Shutdown::Write);
}
