//! The formats that are read with no option. Each is described as a user would describe it.

use super::fields::Role::{Forwarded, Logger, Method, Path, Peer, Request, Status, Time, User};
use super::fields::Vocabulary;

/// nginx's variables, and the names that people and other servers give to the same things.
#[rustfmt::skip]
pub const USUAL: Vocabulary = &[
    (Time, &["msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp", "ts", "start_time", "datetime"]),
    (Peer, &[
        "remote_addr", "remote_ip", "client_ip", "clientip", "client_addr", "remoteIP", "remoteAddr",
        "downstream_remote_address", "proxy_protocol_addr", "realip_remote_addr", "client", "ip",
    ]),
    (Forwarded, &[
        "http_x_forwarded_for", "x_forwarded_for", "x-forwarded-for", "x_forward_for", "forwarded_for", "xff", "fwd",
        "proxy_add_x_forwarded_for", "http_x_real_ip", "http_cf_connecting_ip",
    ]),
    (User, &["remote_user", "user", "requester"]),
    (Request, &["request"]),
    (Method, &["request_method", "method"]),
    (Path, &["request_uri", "uri", "path", "url"]),
    (Status, &["status", "response_code", "status_code"]),
    (Logger, &["logger"]),
];

/// The columns that a `#Fields:` line can name. IIS and CloudFront write such logs.
pub const W3C: Vocabulary = &[
    (Time, &["time"]),
    (Peer, &["c-ip"]),
    (Forwarded, &["x-forwarded-for", "cs(x-forwarded-for)"]),
    (User, &["cs-username"]),
    (Method, &["cs-method"]),
    (Path, &["cs-uri-stem", "cs-uri"]),
    (Status, &["sc-status"]),
];

/// A name and a `log_format` string. What follows the last variable of interest is left out.
pub type Text = (&'static str, &'static str);

pub const TEXT: &[Text] = &[
    (
        "common or combined log",
        r#"$remote_addr - $remote_user [$time_local] "$request" $status $bytes "$referer" "$agent" "$http_x_forwarded_for""#,
    ),
    (
        "common or combined log",
        r#"$remote_addr - $remote_user [$time_local] $host "$request" $status $bytes "$referer" "$agent" "$http_x_forwarded_for""#,
    ),
    (
        "HAProxy log",
        r#"$client_ip:$port [$time] $frontend $backend $timers $status $bytes $cookie $set_cookie $state $connections $queues ${headers}"$request""#,
    ),
    ("Envoy log", r#"[$start_time] "$request" $status $flags $received $sent $duration $upstream "$x_forwarded_for""#),
    (
        "Envoy log from Istio",
        r#"[$start_time] "$request" $status $flags $details $termination "$failure" $received $sent $duration $upstream "$x_forwarded_for""#,
    ),
    // An Application Load Balancer writes the protocol first, which is skipped as a prefix.
    (
        "AWS load balancer log",
        r#"$time $elb $client:$port $target $request_time $target_time $response_time $status $target_status $received $sent "$request""#,
    ),
    ("AWS network load balancer log", "tls $version $time $elb $listener $client:$port $destination"),
    ("S3 access log", r#"$owner $bucket [$time] $remote_ip $requester $id $operation $object "$request" $status"#),
    (
        "Heroku router log",
        r#"$time heroku[router]: at=$level ${error}method=$method path="$path" host=$host ${id}fwd="$fwd" ${timings}status=$status"#,
    ),
];

/// Relatives of the common format that have fewer landmarks. They would take a prefix for a client,
/// so they are tried last, and their client must be an address.
pub const LOOSE: &[Text] = &[
    ("common log without ident and user", r#"$remote_addr [$time_local] "$request" $status"#),
    (
        "common or combined log",
        r#"$remote_addr $ident $remote_user [$time_local] "$request" $status $bytes "$referer" "$agent" "$http_x_forwarded_for""#,
    ),
    ("common log without ident", r#"$remote_addr $remote_user [$time_local] "$request" $status"#),
];

/// A line is in the first of these formats whose time and client it has.
pub const JSON: &[(&str, Vocabulary)] = &[
    (
        "Caddy JSON",
        &[
            (Time, &["ts"]),
            (Peer, &["request.client_ip", "request.remote_ip", "request.remote_addr"]),
            (Forwarded, &["request.headers.X-Forwarded-For"]),
            (User, &["user_id"]),
            (Method, &["request.method"]),
            (Path, &["request.uri"]),
            (Status, &["status"]),
            (Logger, &["logger"]),
        ],
    ),
    (
        "Traefik JSON",
        &[
            (Time, &["StartUTC", "StartLocal", "time"]),
            (Peer, &["ClientHost", "ClientAddr"]),
            (Forwarded, &["request_X-Forwarded-For"]),
            (User, &["ClientUsername"]),
            (Method, &["RequestMethod"]),
            (Path, &["RequestPath"]),
            (Status, &["DownstreamStatus"]),
        ],
    ),
    (
        "Cloudflare JSON",
        &[
            (Time, &["EdgeStartTimestamp", "EdgeEndTimestamp"]),
            (Peer, &["ClientIP"]),
            (Method, &["ClientRequestMethod"]),
            (Path, &["ClientRequestURI", "ClientRequestPath"]),
            (Status, &["EdgeResponseStatus"]),
        ],
    ),
    (
        "Google Cloud JSON",
        &[
            (Time, &["timestamp"]),
            (Peer, &["httpRequest.remoteIp"]),
            (Method, &["httpRequest.requestMethod"]),
            (Path, &["httpRequest.requestUrl"]),
            (Status, &["httpRequest.status"]),
        ],
    ),
    ("nginx-style JSON", USUAL),
];

/// Whether this is one of Caddy's loggers that name a client, but are not its access log. Its error
/// logger, for one, repeats requests.
pub fn is_other_logger(name: &[u8]) -> bool {
    matches!(name.split(|&byte| byte == b'.').next(), Some(b"admin" | b"tls" | b"http"))
        && !name.starts_with(b"http.log.access")
        && name != b"http"
}
