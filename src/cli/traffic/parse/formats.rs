//! The formats that are read with no option. Each is described as a user would describe it.

use super::duration::Unit;
use super::fields::Role::{
    Arrival, Date, Duration, Forwarded, Logger, Method, Path, Peer, Request, Status, Time, User,
};
use super::fields::Vocabulary;
use super::request::Unreadable::{self, Message, Missing, NoTime};

/// nginx's variables, and the names that people and other servers give to the same things.
#[rustfmt::skip]
pub const USUAL: Vocabulary = &[
    (Time, &[
        "msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp", "ts", "start_time", "datetime",
        "request_date",
    ]),
    (Arrival, &["request_creation_time", "tls_connection_creation_time", "start_time", "request_date"]),
    (Duration, &["request_time", "session_time"]),
    (Peer, &[
        "remote_addr", "remote_ip", "client_ip", "clientip", "client_addr", "remoteIP", "remoteAddr",
        "downstream_remote_address", "downstream_direct_remote_address", "proxy_protocol_addr", "realip_remote_addr",
        "client", "ip",
    ]),
    (Forwarded, &[
        "http_x_forwarded_for", "x_forwarded_for", "x-forwarded-for", "x_forward_for", "forwarded_for", "xff", "fwd",
        "proxy_add_x_forwarded_for", "http_x_real_ip", "http_cf_connecting_ip",
    ]),
    (User, &["remote_user", "user", "requester"]),
    (Request, &["request", "request_line", "http_request"]),
    (Method, &["request_method", "method"]),
    (Path, &["request_uri", "uri", "path", "url", "x-envoy-origin-path"]),
    (Status, &["status", "response_code", "status_code", "elb_status_code"]),
    (Logger, &["logger"]),
];

/// The columns that a `#Fields:` line can name. IIS and CloudFront write such logs.
pub const W3C: Vocabulary = &[
    (Time, &["timestamp(ms)", "time", "timestamp"]),
    (Date, &["date", MONTH_FIRST]),
    (Duration, &["time-taken"]),
    (Peer, &["c-ip"]),
    (Forwarded, &["x-forwarded-for", "cs(x-forwarded-for)"]),
    (User, &["cs-username"]),
    (Method, &["cs-method"]),
    (Path, &["cs-uri-stem", "cs-uri"]),
    (Status, &["sc-status"]),
    (Logger, &["s-reason"]),
];

/// The name of a date such as `3/20/2025`. Only its format can tell it from one that starts with the day.
pub const MONTH_FIRST: &str = "month/day/year";

/// IIS's own format, by the names of [`W3C`].
pub const IIS: Text = (
    "IIS log",
    "${c-ip}, ${cs-username}, ${month/day/year}, $time, W3SVC${#}, $server, ${s-ip}, ${time-taken}, $received, $sent, \
     ${sc-status}, $windows_status, ${cs-method}, ${cs-uri-stem}, ",
);

/// The unit of a duration that is a whole number, by the name of its field: IIS's, and Traefik's.
pub fn unit_of_whole(name: &str) -> Option<Unit> {
    match name {
        "time-taken" => Some(Unit::MILLI),
        "Duration" => Some(Unit::NANO),
        _ => None,
    }
}

/// A name and a `log_format` string. What follows the last variable of interest is left out.
///
/// A duration is named `$request_time` only where the format's time is that of the response.
pub type Text = (&'static str, &'static str);

pub const HEROKU: &str = "Heroku router log";

/// A line of Heroku's router, which starts in several ways. Errors have more fields before the method.
macro_rules! heroku {
    ($start:literal) => {
        (
            HEROKU,
            concat!($start, "${error}method=$method path=$path host=$host ${id}fwd=$fwd ${request_time}status=$status"),
        )
    };
}

/// A line of Caddy's console log. Its `client_ip` came with version 2.7.
macro_rules! caddy {
    ($addresses:literal) => {
        (
            "Caddy console log",
            concat!(
                r#"$ts $level http.log.access${message}{"request": {"#,
                $addresses,
                r#", "proto": "$proto", "method": "$method", "host": "$host", "uri": "$uri", "#,
                r#"${...}"user_id": "$user", "duration": $request_time, "size": $size, "status": $status,"#,
            ),
        )
    };
}

/// A line of the common or the combined format, with what comes before its request and after its user agent.
macro_rules! combined {
    ($start:literal) => {
        combined!($start, r#""$http_x_forwarded_for""#)
    };
    ($start:literal, $end:literal) => {
        ("common or combined log", concat!($start, r#" "$request" $status $bytes "$referer" "$agent" "#, $end))
    };
}

/// A format comes before any that fits the start of its lines.
pub const TEXT: &[Text] = &[
    // With nginx's duration: as ingress-nginx adds it, and as nginx's own guide does.
    combined!("$remote_addr - $remote_user [$time_local]", "${#} $request_time [${#}"),
    combined!("$remote_addr - $remote_user [$time_local]", r#""$http_x_forwarded_for"${#} rt=$request_time${#}"#),
    combined!("$remote_addr - $remote_user [$time_local]", r#""$http_x_forwarded_for"${more}" rt=$request_time${#}"#),
    combined!("$remote_addr - $remote_user [$time_local]", "rt=$request_time${#}"),
    combined!("$remote_addr - $remote_user [$time_local]"),
    combined!("$remote_addr - $remote_user [$time_local] $host"),
    (
        "HAProxy log",
        r#"$client_ip:$port [$time] $frontend $backend $timers $status $bytes $cookie $set_cookie $state $connections $queues ${headers}"$request""#,
    ),
    ("HAProxy TCP log", "$client_ip:$port [$time] $frontend $backend ${#}/${#}/${#} ${#} ${#} ${#}/"),
    ("Envoy log", r#"[$start_time] "$request" $status $flags $received $sent $duration $upstream "$x_forwarded_for""#),
    (
        "Envoy log from Istio",
        r#"[$start_time] "$request" $status $flags $details $termination "$failure" $received $sent $duration $upstream "$x_forwarded_for"${...}" $cluster $source $destination $downstream_remote_address"#,
    ),
    // An Application Load Balancer writes the protocol first, which is skipped as a prefix.
    (
        "AWS load balancer log",
        r#"$time app/$elb $client:$port $target $queue_time $target_time $response_time $status $target_status $received $sent "$request"${...}" $priority $request_creation_time"#,
    ),
    (
        "AWS load balancer log",
        r#"$time ${#} $client:$port $target $queue_time $target_time $response_time $status $target_status $received $sent "$request""#,
    ),
    (
        "AWS network load balancer log",
        "tls $version $time $elb $listener $client:$port ${...} $tls_connection_creation_time",
    ),
    ("S3 access log", r#"$owner $bucket [$time] $remote_ip $requester $id $logger $object "$request" $status"#),
    heroku!("$time heroku[router]"),
    heroku!("$time heroku-router["),
    heroku!("$time $drain heroku[router]"),
    heroku!("<${#}>1 $time $drain heroku router "),
    caddy!(r#""remote_ip": "$proxy", "remote_port": "${#}", "client_ip": "$client_ip""#),
    caddy!(r#""remote_ip": "$remote_ip", "remote_port": "${#}""#),
];

/// What these servers write besides requests, and requests that lack a field, with the cause to give for each.
pub const REFUSALS: &[(&str, Unreadable)] = &[
    // The error logs of nginx; of Apache, Envoy and Gunicorn; of lighttpd; and of Werkzeug.
    ("${#}/${#}/${#} $clock [${#}] ${#}#", Message),
    ("[${#} $clock] [", Message),
    ("($file.c.${#})", Message),
    ("$client - - [$time] code ${#}, message ", Message),
    // Traefik's own log: before version 3, and since then in colour and without.
    (r#"time="$time" level="#, Message),
    ("\x1B[90m$time\x1B[0m \x1B[", Message),
    ("INF ", Message),
    ("WRN ", Message),
    ("ERR ", Message),
    // Caddy's other loggers.
    ("$level http.log.${message}{", Message),
    // HAProxy's failed connections, and its log without `option httplog` or `option tcplog`.
    ("$client [$time] $frontend/$bind: ", Message),
    ("Connect from $client to ", NoTime),
    // S3's own work, which has no request line.
    ("$owner $bucket [$time] $ip $requester $id $operation $object - ${#} ", Message),
    // Heroku.
    ("at=$level ${error}method=$method path=$path ${host}fwd=", NoTime),
    ("at=$level ${error}method=$method path=$path host=", Missing("fwd")),
    ("heroku[$dyno]: ", Message),
    // The common format, and the header of a W3C log.
    (r#"$client - $user "${#} /"#, NoTime),
    ("#Fields:", Missing("time")),
];

/// Relatives of the common format that have fewer landmarks. They would take a prefix for a client,
/// so they are tried last, and their client must be an address.
pub const LOOSE: &[Text] = &[
    ("common log without ident and user", r#"$remote_addr [$time_local] "$request" $status"#),
    combined!("$remote_addr $ident $remote_user [$time_local]"),
    ("common log without ident", r#"$remote_addr $remote_user [$time_local] "$request" $status"#),
    // Apache with `%{format}t`, which writes no brackets.
    combined!("$remote_addr - $remote_user $time_local"),
    // Gunicorn on a Unix socket, which leaves the address empty.
    combined!("${remote_addr}- $user [$time_local]"),
    ("Apache SSL request log", r#"[$time_local] $remote_addr TLSv$version $cipher "$request""#),
    ("nginx stream log", "$remote_addr [$time_local] TCP ${#} ${#} ${#} $session_time"),
    ("nginx stream log", "$remote_addr [$time_local] UDP ${#} ${#} ${#} $session_time"),
];

/// Traefik's JSON, whose fields for the arrival can be switched off.
macro_rules! traefik {
    ($($times:expr),*) => {
        (
            "Traefik JSON",
            &[
                $($times,)*
                (Peer, &["ClientHost", "ClientAddr"]),
                (Forwarded, &["request_X-Forwarded-For"]),
                (User, &["ClientUsername"]),
                (Method, &["RequestMethod"]),
                (Path, &["RequestPath"]),
                (Status, &["DownstreamStatus"]),
            ],
        )
    };
}

/// A line is in the first of these formats whose time and client it has.
pub const JSON: &[(&str, Vocabulary)] = &[
    (
        "Caddy JSON",
        &[
            (Time, &["ts"]),
            (Duration, &["duration"]),
            (Peer, &["request.client_ip", "request.remote_ip", "request.remote_addr"]),
            (Forwarded, &["request.headers.X-Forwarded-For"]),
            (User, &["user_id"]),
            (Method, &["request.method"]),
            (Path, &["request.uri"]),
            (Status, &["status"]),
            (Logger, &["logger"]),
        ],
    ),
    traefik!((Time, &["StartUTC", "StartLocal"])),
    traefik!((Time, &["time"]), (Duration, &["Duration"])),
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
    (
        "CloudFront JSON",
        &[
            (Time, &["timestamp(ms)", "time", "timestamp"]),
            (Date, &["date"]),
            (Duration, &["time-taken"]),
            (Peer, &["c-ip"]),
            (Method, &["cs-method"]),
            (Path, &["cs-uri-stem"]),
            (Status, &["sc-status"]),
        ],
    ),
    (
        "AWS WAF JSON",
        &[
            (Time, &["timestamp"]),
            (Peer, &["httpRequest.clientIp"]),
            (Method, &["httpRequest.httpMethod"]),
            (Path, &["httpRequest.uri"]),
            (Status, &["responseCodeSent"]),
        ],
    ),
    ("nginx-style JSON", USUAL),
];

/// Whether a logger of Caddy's or an operation of S3's writes something other than requests. Caddy's
/// error logger repeats them, and S3 adds a line for each object that one request copies or deletes.
/// IIS's error log has a line for each idle connection that it closes.
pub fn is_other_logger(name: &[u8]) -> bool {
    match name.split(|&byte| byte == b'.').next() {
        Some(b"http") => !name.starts_with(b"http.log.access") && name != b"http",
        Some(b"admin" | b"tls" | b"BATCH" | b"S3" | b"Timer_ConnectionIdle") => true,
        _ => matches!(name, b"REST.COPY.OBJECT_GET" | b"REST.COPY.PART_GET"),
    }
}
