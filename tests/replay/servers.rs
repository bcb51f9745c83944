//! The logs of well-known servers, and logs that the user describes.

use serde_json::{Value, json};

use crate::{Folder, Run, assert_fields, assert_has, case, verdicts};

/// 2025-10-10 13:55:31 UTC. The cases have a request in each second from then on.
pub const START: f64 = 1_760_104_531.0;

pub fn replay(input: impl AsRef<[u8]>, args: &[&str]) -> Run {
    Folder::of(input).replay(&[&["in", "--limit", "1/min"], args].concat())
}

pub fn keys(decisions: &[Value]) -> Vec<&str> {
    decisions.iter().map(|decision| decision["key"].as_str().unwrap_or("none")).collect()
}

/// The case has `count` requests a second apart, from 192.0.2.1 and up, that a rule on `route` sees.
#[track_caller]
fn assert_case(name: &str, options: &[&str], count: usize, route: &str) -> Value {
    let (method, path) = route.split_once(' ').unwrap();
    let policy =
        format!("rule = [{{ name = 'r', by = ['ip'], methods = ['{method}'], paths = ['{path}'], limit = '1/min' }}]");
    let folder = Folder::of(case(name)).with("policy", policy);
    for limits in [["--limit", "1/min"], ["--policy", "policy"]] {
        let decisions = folder.decisions(&[&["in"], &limits[..], options].concat());
        assert_eq!(decisions.len(), count, "{name}");
        for (n, decision) in (0..).zip(&decisions) {
            assert_fields(decision, json!({"key": format!("192.0.2.{}", n + 1), "allowed": true, "remaining": 0}));
            assert_eq!(decision["time"].as_f64().unwrap().floor(), START + f64::from(n), "{name}");
        }
    }
    folder.totals(&[&["in", "--limit", "1/min"], options].concat())
}

#[test]
fn well_known_logs_need_no_option_and_the_report_names_their_format() {
    let combined = "common or combined log";
    let cases = [
        ("alb.log", 2, "GET /", "AWS load balancer log", "client"),
        ("between.log", 2, "GET /", combined, "remote_addr"),
        ("caddy.json", 2, "GET /", "Caddy JSON", "request.client_ip"),
        ("cloudflare.json", 2, "GET /", "Cloudflare JSON", "ClientIP"),
        ("docker-json.log", 2, "GET /", combined, "remote_addr"),
        ("envoy.log", 2, "GET /", "Envoy log", "x_forwarded_for"),
        ("haproxy.log", 2, "GET /", "HAProxy log", "client_ip"),
        ("heroku.log", 2, "GET /", "Heroku router log", "fwd"),
        ("iis.log", 2, "GET /", "IIS log", "c-ip"),
        ("nginx-iso.json", 3, "GET /", "nginx-style JSON", "remote_addr"),
        ("nginx-local.json", 2, "GET /", "nginx-style JSON", "remote_ip"),
        ("nginx-user-dash.json", 2, "GET /", "trace", "ip"),
        ("no-ident.log", 2, "GET /", "common log without ident and user", "remote_addr"),
        ("s3.log", 2, "GET /a", "S3 access log", "remote_ip"),
        ("ssl-request.log", 2, "GET /", "Apache SSL request log", "remote_addr"),
        ("syslog-ip-host.log", 3, "GET /", combined, "remote_addr"),
        ("traefik.json", 3, "POST /login", "Traefik JSON", "ClientHost"),
        ("vhost-ip.log", 3, "GET /", combined, "remote_addr"),
        ("w3c.log", 2, "GET /", "W3C extended log", "c-ip"),
        ("werkzeug.log", 2, "GET /", combined, "remote_addr"),
        ("xff-first.log", 3, "GET /", combined, "remote_addr"),
        ("xff-quoted.log", 2, "GET /", combined, "remote_addr"),
    ];
    for (name, count, route, format, field) in cases {
        let totals = assert_case(name, &[], count, route);
        assert_eq!(totals["formats"], json!([{"format": format, "client_field": field, "requests": count}]), "{name}");
        assert_eq!(totals["skipped"], u64::from(name == "docker-json.log"), "{name}");
    }
    assert_has(replay(case("caddy.json"), &[]).text(), "Format: Caddy JSON, client from request.client_ip\n");
}

#[test]
fn other_logs_are_refused_with_the_way_to_describe_them_and_then_read() {
    let cases = [
        (
            "npm.log",
            r#"[$time_local] $cache $up $status - $request_method $scheme $host "$request_uri" [Client $remote_addr]"#,
        ),
        (
            "uwsgi.log",
            "[$worker] $remote_addr ($remote_user) {$vars} [$time_local] $request_method $request_uri => $rest",
        ),
        ("openstack.log", r#"$date $time $pid $level $name [$context] $remote_addr "$request" status: $status"#),
    ];
    for (name, format) in cases {
        let run = replay(case(name), &[]);
        run.assert_fails(1, "--log-format '");
        assert_has(&run.stderr, String::from_utf8(case(name)).unwrap().lines().next().unwrap());
        let totals = assert_case(name, &["--log-format", format], 2, "GET /");
        assert_fields(&totals["formats"][0], json!({"format": "described by --log-format"}));
    }
}

/// Each line is `POST /login`, answered with 401, from 192.0.2.1 at 13:55:31 UTC.
const SPELLINGS: &[&str] = &[
    r#"a.log:192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"/var/log/a.log:12:192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"a.log:7:::ffff:192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401"#,
    r#""example.com" 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"<190>1 2025-10-10T13:55:31Z 198.51.100.9 nginx 7 - - 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"<190>1 - web nginx - - [meta a="b c"] 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"2025-10-10T13:55:31.1Z stdout F 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"2025-10-10 13:55:31,100 - app.main - INFO - 192.0.2.1 - - [10/Oct/2025 13:55:31] "POST /login HTTP/1.1" 401 -"#,
    r#"unknown, 192.0.2.1,198.51.100.9 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"192.0.2.1 ident frank [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"192.0.2.1 example.com - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"Oct 10 13:55:31 198.51.100.9 lighttpd: 192.0.2.1 example.com - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"192.0.2.1 - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    "192.0.2.1 - - [10/Oct/2025 13:55:31] \"\x1B[31m\x1B[1mPOST /login HTTP/1.1\x1B[0m\" 401 -",
    r#"::ffff:192.0.2.1:8080 [10/Oct/2025:13:55:31.000] fe~ be/<NOSRV> -1/-1/-1/-1/+3 401 +5 - - PR-- 1/1/0/0/0 0/0 {a b|c} {} "POST https://example.com/login HTTP/2.0""#,
    r#"[2025-10-10T13:55:31.000Z] "POST /login HTTP/1.1" 401 - via_upstream - "-" 0 5 2 1 "192.0.2.1" "curl/8" "id" "a" "b" c d e f - default"#,
    r#"2025-10-10T13:55:31.000000Z lb 192.0.2.1:2817 - -1 -1 -1 401 0 0 0 "POST http://example.com:80/login?a HTTP/1.1" "curl/8" - -"#,
    r#"2025-10-10T13:55:31+00:00 heroku[router]: at=error code=H13 desc="Connection closed" method=POST path="/login" host=a request_id=b fwd="192.0.2.1" dyno= connect= service= status=401 bytes="#,
    r#"owner bucket [10/Oct/2025:13:55:31 +0000] 192.0.2.1 arn:aws:iam::1:user/a ID REST.POST.OBJECT login "POST /login HTTP/1.1" 401 AccessDenied"#,
    "#Version: 1.0\n#Fields: date time x-edge-location sc-bytes c-ip cs-method cs(Host) cs-uri-stem sc-status cs(Referer)\n2025-10-10\t13:55:31\tFRA1\t5\t192.0.2.1\tPOST\ta.example\t/login\t401\t-",
    "#Software: IIS\n#Fields: date time c-ip\n#Date: 2025-10-10 13:55:31\n#Fields: date time s-ip cs-method cs-uri-stem cs-username c-ip cs(User-Agent) sc-status\n2025-10-10 13:55:31 198.51.100.9 POST /login - 192.0.2.1 a+b 401",
    r#"{"httpRequest":{"requestMethod":"POST","requestUrl":"https://example.com/login","status":401,"remoteIp":"192.0.2.1","serverIp":"198.51.100.9"},"timestamp":"2025-10-10T13:55:31Z"}"#,
    r#"{"ts":1.760104531e9,"logger":"http.log.access.log0","request":{"remote_ip":"198.51.100.9","client_ip":"192.0.2.1","method":"POST","uri":"/login","headers":{"X-Forwarded-For":["203.0.113.9"]}},"status":401}"#,
    r#"caddy-1  | {"ts":"2025-10-10T13:55:31.000Z","request":{"remote_addr":"192.0.2.1:50001","method":"POST","uri":"/login"},"status":401}"#,
    r#"2025-10-10T13:55:31.1Z stdout F {"ClientAddr":"192.0.2.1:50001","RequestMethod":"POST","RequestPath":"/login","DownstreamStatus":401,"StartUTC":"2025-10-10T13:55:31Z"}"#,
    r#"{"ClientIP":"192.0.2.1","ClientRequestMethod":"POST","ClientRequestPath":"/login","EdgeResponseStatus":401,"EdgeStartTimestamp":1760104531000}"#,
    r#"{"msec":"1760104531.000","remote_addr":"192.0.2.1","user":"-","request":"POST /login HTTP/1.1","uri":"/index.php","status":"401","agent":"\x22"}"#,
    r#"{"time":"10/Oct/2025:15:55:31 +0200","ip":"192.0.2.1","request_method":"POST","request_uri":"/login","status":401}"#,
    r#"{"stream":"stdout","log":"{\"time_iso8601\":\"2025-10-10T13:55:31+00:00\",\"remote_addr\":\"192.0.2.1\",\"request\":\"POST /login HTTP/1.1\",\"status\":401}\n"}"#,
    r#"{"time":1760104531,"ip":"192.0.2.1","method":"POST","path":"/login","status":401}"#,
    r#""203.0.113.9, 198.51.100.9" 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"203.0.113.9, 198.51.100.9 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"192.0.2.1 (203.0.113.9, 203.0.113.8, 198.51.100.9) - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"192.0.2.1:50412 example.com - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"120 <190>1 2025-10-10T13:55:31Z web nginx 7 - - 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"120 <190>1 2025-10-10T13:55:31Z host app web.1 - 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5"#,
    r#"haproxy[7]: 192.0.2.1:50001 [10/Oct/2025:13:55:31.000] fe~ be/s1 0/0/1/2/3 401 5 - - ---- 1/1/0/0/0 0/0 "POST /login HTTP/1.1" 0/0/0/0/0 example.com/TLSv1.3/TLS_AES_256_GCM_SHA384"#,
    r#"haproxy[7]: 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5 "" "" 50001 100 "fe" "be" "s1" 0 0 1 2 3 ---- 1 1 0 0 0 0 0 "" """#,
    r#"haproxy[7]: {"client_ip": "192.0.2.1", "request_date": "10/Oct/2025:13:55:31.000", "status_code": 401, "http_request": "POST /login HTTP/1.1"}"#,
    r#"[2025-10-10T13:55:31.000Z] "POST /login HTTP/1.1" 401 UF,URX reset{failure} - "TLS error: 1" 0 5 2 - "203.0.113.9" "curl/8" "id" "a" "-" outbound|80||a - 198.51.100.9:443 192.0.2.1:50001 example.com - trace="a""#,
    r#"{"time":"2025-10-10T13:56:00Z","start_time":"2025-10-10T13:55:31.000Z","method":"POST","path":"/login","response_code":401,"x_forwarded_for":"203.0.113.9","downstream_remote_address":"192.0.2.1:50001"}"#,
    r#"{"time":"2025-10-10T13:55:31Z","start_time":"soon","remote_addr":"192.0.2.1","request":"POST /login HTTP/1.1","status":401}"#,
    r#"h2 2025-10-10T13:56:00.000000Z app/lb/1 192.0.2.1:50001 - -1 -1 -1 401 - 9 5 "POST https://example.com:443/login HTTP/2.0" "a b" C TLSv1.3 - "Root=1-0-0" "example.com" "session-reused" -1 2025-10-10T13:55:31.000000Z "waf" "-" "-" "198.51.100.8:80 198.51.100.9:80" "502 401" "-" "-" TID_1"#,
    r#"http 2025-10-10T13:55:31.000000Z app/lb/1 192.0.2.1:50001 - -1 -1 -1 401 - 9 5 "POST http://example.com:80/login HTTP/1.1" "-" - - - "-" "-" "-" - - "-""#,
    r#"{"time":"2025-10-10T13:56:00Z","client_ip":"192.0.2.1","elb_status_code":401,"request_line":"POST /login HTTP/1.1","request_creation_time":"2025-10-10T13:55:31Z"}"#,
    r#"2025-10-10T13:55:31+00:00 heroku[router]: sock=client at=warning code=H27 desc="Client Request Interrupted" method=POST path="/login" host=a request_id=b fwd="192.0.2.1" dyno=web.1 connect=0ms service=0ms status=401 bytes=5"#,
    r#"2025-10-10T13:55:31+00:00 heroku[router]: at=error code=H99 desc="Platform error" method=POST path=/login host= fwd=192.0.2.1 dyno= connect= service= status=401 bytes="#,
    r#"2025-10-10T13:55:31+00:00 d.0123-abcd heroku[router] at=info method=POST path="/login" host=a request_id=b fwd="192.0.2.1" dyno=web.1 connect=0ms service=0ms status=401 bytes=5"#,
    r#"2025-10-10T13:55:31+00:00 heroku-router[web]: at=info method=POST path="/login" host=a fwd="192.0.2.1" dyno=web-1 status=401"#,
    r#"<158>1 2025-10-10T13:55:31+00:00 host heroku router - at=info method=POST path="/login" host=a request_id=b fwd="192.0.2.1" dyno=web.1 connect=0ms service=0ms status=401 bytes=5"#,
    r#"230 <158>1 2025-10-10T13:55:31+00:00 d.0123-abcd heroku router - - at=info method=POST path="/login" host=a request_id=b fwd="192.0.2.1" dyno=web.1 connect=0ms service=0ms status=401 bytes=5"#,
    "2025/10/10 13:55:31.000\tINFO\thttp.log.access\thandled request\t{\"request\": {\"remote_ip\": \"192.0.2.1\", \"remote_port\": \"50001\", \"proto\": \"HTTP/1.1\", \"method\": \"POST\", \"host\": \"a\", \"uri\": \"/login\", \"headers\": {\"X-Forwarded-For\": [\"203.0.113.9\"]}}, \"bytes_read\": 0, \"user_id\": \"\", \"duration\": 0, \"size\": 0, \"status\": 401, \"resp_headers\": {\"Server\": [\"Caddy\"]}}",
    "1.760104531e+12\t\x1B[31mERROR\x1B[0m\thttp.log.access.log0\thandled request\t{\"request\": {\"remote_ip\": \"198.51.100.9\", \"remote_port\": \"50001\", \"client_ip\": \"192.0.2.1\", \"proto\": \"HTTP/1.1\", \"method\": \"POST\", \"host\": \"a\", \"uri\": \"/login\", \"headers\": {\"X-Forwarded-For\": [\"203.0.113.9\"]}}, \"bytes_read\": 0, \"user_id\": \"\", \"duration\": 0, \"size\": 0, \"status\": 401, \"resp_headers\": {\"Server\": [\"Caddy\"]}}",
    "#Fields: time c-ip date cs-method cs-uri-stem sc-status\n13:55:31 192.0.2.1 2025-10-10 POST /login 401",
    "#Fields: timestamp(ms) c-ip cs-method cs-uri-stem sc-status\n1760104531000\t192.0.2.1\tPOST\t/login\t401",
    r#"{"date":"2025-10-10","time":"13:55:31","c-ip":"192.0.2.1","cs-method":"POST","cs-uri-stem":"/login","sc-status":"401","x-forwarded-for":"203.0.113.9"}"#,
    // Apache: virtual hosts, byte counts, and times of the user's spelling.
    r#"shop.example:443 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5 "-" "curl/8" 120 397"#,
    r#"shop.example 443 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 -"#,
    r#"- 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1 " 401 5 -"#,
    r#"192.0.2.1 - - [10/Oct/2025 15:55:31.000 +0200] "POST /login HTTP/1.1" 401 5"#,
    r#"shop.example 192.0.2.1 - a b 10/Oct/2025 15:55:31.000 +0200 "POST /login HTTP/1.1" 401 5"#,
    r#"192.0.2.1 - - 2025-10-10T15:55:31+0200 "POST /login HTTP/1.1" 401 5"#,
    r#"192.0.2.1 - - 1760104531000000 "POST /login HTTP/1.1" 401 5"#,
    // nginx: over syslog with a compression ratio, and ingress-nginx's older format.
    r#"<190>Oct 10 13:55:31 web nginx: 192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5 "-" "curl/8" "2.75""#,
    r#"192.0.2.1 - [192.0.2.1] - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5 "-" "curl/8" 81 0.002 [a-b-80] -"#,
    // IIS: its own format, NCSA, and W3C without a date column and as its error log.
    "192.0.2.1, -, 10/10/2025, 13:55:31, W3SVC1, WEB1, 198.51.100.9, 15, 90, 5, 401, 5, POST, /login, a=b,",
    r"192.0.2.1, SHOP\ann, 10/10/25, 13:56:41, W3SVC12, WEB1, 198.51.100.9, 70400, 90, 5, 401, 0, POST, /login, -,",
    r#"192.0.2.1 - SHOP\ann [10/Oct/2025:05:55:31 -0800] "POST /login?a=b HTTP/1.1" 401 5"#,
    "#Date: 2025-10-10 13:00:00\n#Fields: time c-ip cs-method cs-uri-stem sc-status\n13:55:31 192.0.2.1 POST /login 401",
    "#Fields: date time c-ip c-port s-ip s-port cs-version cs-method cs-uri sc-status s-siteid s-reason\n2025-10-10 13:55:31 192.0.2.1 50001 198.51.100.9 80 HTTP/1.1 POST /login?a 401 - Forbidden",
    // lighttpd, whose second field is the host that was asked for; Gunicorn; Werkzeug; Traefik.
    r#"192.0.2.1 198.51.100.9:8080 - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5 "-" "a\"b""#,
    r#"[2025-10-10 13:55:31 +0000] [7] [INFO] 192.0.2.1 - a b\"c [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/1.1" 401 5 "-" "-""#,
    r#"INFO:werkzeug:192.0.2.1 - - [10/Oct/2025 13:55:31] "POST /login?a="b HTTP/1.1" 401 -"#,
    r#"192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "POST /login HTTP/2.0" 401 5 "-" "-" 7 "web@file" "http://198.51.100.9:80" 3ms"#,
    // Google Cloud with a port, and AWS WAF as CloudWatch exports it and as its API gives it.
    r#"{"httpRequest":{"latency":"0.003s","remoteIp":"192.0.2.1:50001","requestMethod":"POST","requestUrl":"http://a/login","status":401},"jsonPayload":{"remoteIp":"192.0.2.1"},"receiveTimestamp":"2025-10-10T13:56:00Z","timestamp":"2025-10-10T13:55:31.000000000Z"}"#,
    r#"2025-10-10T13:55:40.000Z {"timestamp":1760104531000,"action":"BLOCK","responseCodeSent":401,"httpRequest":{"clientIp":"192.0.2.1","headers":[{"name":"Host","value":"a"}],"uri":"/login","args":"","httpMethod":"POST"}}"#,
    r#"{"timestamp":1760104540000,"message":"{\"timestamp\":1760104531000,\"responseCodeSent\":401,\"httpRequest\":{\"clientIp\":\"192.0.2.1\",\"uri\":\"/login\",\"httpMethod\":\"POST\"}}","ingestionTime":1760104541000}"#,
];

#[test]
fn each_format_gives_the_client_the_time_the_route_and_the_status() {
    let policy = "rule = [
        { name = 'route', by = ['ip'], methods = ['POST'], paths = ['/login'], limit = '1000/min' },
        { name = 'status', by = ['ip'], limit = '1/min', count_status = [500] },
    ]";
    let names: Vec<_> = (0..SPELLINGS.len()).map(|n| n.to_string()).collect();
    let folder = names.iter().zip(SPELLINGS).fold(Folder::new(), |folder, (name, line)| folder.with(name, line));
    let folder = folder.with("policy", policy);
    let args = [Vec::from_iter(names.iter().map(String::as_str)), vec!["--policy", "policy"]].concat();

    // A request without a status would stay charged, and the next would be denied.
    let decisions = folder.decisions(&args);
    assert_eq!(decisions.len(), SPELLINGS.len());
    for decision in &decisions {
        assert_fields(decision, json!({"key": "192.0.2.1", "time": START, "allowed": true}));
    }
    let totals = folder.totals(&args);
    assert_eq!([&totals["rules"][0]["allowed"], &totals["skipped"]], [SPELLINGS.len(), 0]);

    // No line may be taken for one in the format of an earlier line, though a W3C header claims all that fit it.
    for mut lines in [SPELLINGS.to_vec(), SPELLINGS.iter().rev().copied().collect()] {
        lines.sort_by_key(|line| line.starts_with('#'));
        let folder = Folder::of(lines.join("\n")).with("policy", policy);
        assert_eq!(folder.totals(&["in", "--policy", "policy"])["rules"][0]["allowed"], SPELLINGS.len());
        let decisions = folder.decisions(&["in", "--limit", "1/s"]);
        assert_eq!(decisions.len(), SPELLINGS.len());
        decisions.iter().for_each(|decision| assert_fields(decision, json!({"key": "192.0.2.1", "time": START})));
    }
}

#[test]
fn the_peer_wins_over_a_forwarded_list_on_the_same_line() {
    assert_eq!(keys(&replay(case("istio-sidecar.log"), &["--decisions"]).json()), ["192.0.2.7"; 2]);
    let log = String::from_utf8(case("istio-sidecar.log")).unwrap().replace(r#"1 "-""#, r#"1 "203.0.113.9""#);
    assert_eq!(keys(&replay(&log, &["--decisions"]).json()), ["192.0.2.7"; 2]);
    assert_eq!(keys(&replay(&log, &["--decisions", "--field", "client=x_forwarded_for"]).json()), ["203.0.113.9"; 2]);
}

#[test]
fn a_header_cannot_imitate_the_fields_after_it() {
    for (name, forged) in [
        ("istio-sidecar.log", r#"a" "id" "a" "b" c d e 203.0.113.9:1 - "#),
        ("istio-sidecar.log", "a\\"),
        ("alb-stall.log", r#"a" - - - "-" "-" "-" 0 2026-03-10T08:00:00.000000Z "forward"#),
    ] {
        let log = String::from_utf8(case(name)).unwrap();
        let decisions = |log: &str| replay(log, &["--decisions"]).json();
        assert_eq!(decisions(&log.replace("curl/8", forged)), decisions(&log), "{forged}");
    }
}

#[test]
fn rules_see_the_routes_of_gateways_and_firewalls() {
    let policy = "rule = [{ name = 'r', by = ['ip'], paths = ['/login', '/a'], limit = '1/min' }]";
    for (name, expected) in [("envoy-gateway.jsonl", "ADDDDD"), ("waf.jsonl", "AD"), ("heroku-unquoted.log", "AD")] {
        let decisions = Folder::of(case(name).repeat(2)).with("p", policy).decisions(&["in", "--policy", "p"]);
        assert_eq!((&*verdicts(&decisions), keys(&decisions)[0]), (expected, "192.0.2.7"), "{name}");
    }
}

#[test]
fn a_connection_counts_and_takes_no_path_from_the_requests_after_it() {
    let tcp = "Oct 10 13:55:30 lb haproxy[7]: 192.0.2.9:50001 [10/Oct/2025:13:55:30.100] fe be/s1 -1/0/+5 +212 SC 0/0/0/0/3 0/0\n";
    let policy = "rule = [{ name = 'r', by = ['ip'], paths = ['/'], limit = '1/min' }]";
    let folder = Folder::of([tcp.as_bytes(), &case("haproxy.log")].concat()).with("p", policy);
    let totals = folder.totals(&["in", "--policy", "p"]);
    assert_eq!([&totals["requests"], &totals["keys"], &totals["rules"][0]["allowed"]], [3, 3, 2]);
}

#[test]
fn errors_and_a_servers_own_work_are_named_as_such() {
    for line in [
        r#"2025/10/10 13:55:31 [error] 7#7: *1 no file, client: 192.0.2.1, server: a, request: "GET / HTTP/1.1""#,
        "[Fri Oct 10 13:55:31.100000 2025] [core:error] [pid 7] [client 192.0.2.1:50001] AH00128: no file",
        "[2025-10-10 13:55:31.100][7][info][main] starting",
        "[Fri Oct  3 13:55:31 2025] [error] [client 192.0.2.1] no file",
        "[2025-10-10 13:55:31.100000] [core:error] [R:-] [C:-] AH00128: no file",
        r#"[Fri Oct 10 13:55:31 2025] [error] [client 192.0.2.1] no file: / 203.0.113.9 - - [10/Oct/2025:13:55:31 +0000] "GET /""#,
        "[2025-10-10 13:55:31 +0000] [7] [INFO] Booting worker with pid: 7",
        r#"[2025-10-10 13:55:31 +0000] [7] [WARNING] Invalid request from ip=192.0.2.1: bad line: 'a 203.0.113.9 - - [10/Oct/2025:13:55:31 +0000] "GET /"'"#,
        "2025-10-10 13:55:31: (mod_proxy.c.12) no backend for 192.0.2.1",
        "192.0.2.1 - - [10/Oct/2025 13:55:31] code 400, message Bad request version ('x')",
        r#"time="2025-10-10T13:55:31Z" level=error msg="no such service""#,
        "\x1B[90m2025-10-10T13:55:31Z\x1B[0m \x1B[32mINF\x1B[0m Starting",
        "2025-10-10T13:55:31Z INF Starting",
        "2025-10-10T13:55:31Z WRN no certificate",
        r#"2025-10-10T13:55:31Z ERR error="no such service""#,
        r#"{"level":"error","error":"no such service","time":"2025-10-10T13:55:31Z"}"#,
        "Oct 10 13:55:31 lb haproxy[7]: 192.0.2.1:50001 [10/Oct/2025:13:55:31.100] fe/1: SSL handshake failure",
        "2025-10-10T13:55:31+00:00 heroku[web.1]: Error R14 (Memory quota exceeded)",
        r#"2025/10/10 13:55:31.100 ERROR http.log.error.log0 EOF {"request": {"remote_ip": "192.0.2.1", "remote_port": "1"}}"#,
        "owner bucket [10/Oct/2025:13:55:31 +0000] 192.0.2.1 arn ID BATCH.DELETE.OBJECT a - 204 - - 5",
        r#"owner bucket [10/Oct/2025:13:55:31 +0000] 192.0.2.1 arn ID REST.COPY.OBJECT_GET a "-" 200 - - 5"#,
        r#"owner bucket [10/Oct/2025:13:55:31 +0000] - AmazonS3 ID S3.EXPIRE.OBJECT a "-" - - - 5"#,
    ] {
        replay(line, &[]).assert_fails(1, "line 1: a message of the server's");
    }
}

#[test]
fn connections_count_without_a_path_unless_they_only_timed_out_idle() {
    for line in [
        r#"2025-10-10T13:55:31.000000Z lb 192.0.2.1:50001 198.51.100.9:80 0.001 0.001 0.001 - - 9 5 "- - - " "-" - -"#,
        "192.0.2.1 [10/Oct/2025:13:56:41 +0000] TCP 200 5 9 70.400",
        r#"192.0.2.1 [10/Oct/2025:13:55:31 +0000] UDP 200 5 9 0.001 "198.51.100.9:53""#,
        r#"{"httpRequest":{"latency":"0s","remoteIp":"192.0.2.1"},"timestamp":"2025-10-10T13:55:31Z"}"#,
    ] {
        let policy = "rule = [
            { name = 'all', by = ['ip'], limit = '1/min' },
            { name = 'paths', by = ['ip'], paths = ['/{*rest}'], limit = '1/min' },
        ]";
        let rules = &Folder::of(line).with("p", policy).totals(&["in", "--policy", "p"])["rules"];
        assert_eq!([&rules[0]["allowed"], &rules[1]["allowed"]], [1, 0], "{line}");
        assert_fields(&replay(line, &["--decisions"]).json()[0], json!({"key": "192.0.2.1", "time": START}));
    }
    let idle =
        "#Fields: date time c-ip cs-uri s-reason s-queuename\n2025-10-10 13:55:31 192.0.2.1 - Timer_ConnectionIdle -";
    replay(idle, &[]).assert_fails(1, "line 2: a message of the server's");
}

#[test]
fn iis_dates_start_with_the_month_or_come_from_the_header() {
    let times = |log: &str| Vec::from_iter(replay(log, &["--decisions"]).json().iter().map(|d| d["time"].clone()));
    let own =
        |date| format!("192.0.2.1, -, {date}, 1:55:31, W3SVC1, WEB1, 198.51.100.9, 0, 9, 5, 200, 0, GET, /, -,\n");
    let (hour, day) = (3600.0, 86_400.0);
    let expected = [915_155_731.0, START - 12.0 * hour - 7.0 * day];
    assert_eq!(times(&(own("01/01/99") + &own("10/3/2025"))), expected);
    replay(own("20/3/2025"), &[]).assert_fails(1, "the time is not like");
    replay(own("10/3/2025").replace("W3SVC", "SMTPSVC"), &[]).assert_fails(1, "no readable line");
    // Elsewhere the day may come first.
    replay("#Fields: date c-ip time\n10/03/2025 192.0.2.1 13:55:31", &[]).assert_fails(1, "the time is not like");

    let lines = "#Fields: time c-ip\n23:55:31 192.0.2.1\n00:55:31 192.0.2.1\n23:56:31 192.0.2.1\n13:55:31 192.0.2.1";
    let dated = format!("#Date: 2025-10-10 13:55:31\n{lines}");
    assert_eq!(times(&dated), [10.0 * hour, 10.0 * hour + 60.0, 11.0 * hour, day].map(|after| START + after));
    let folder = Folder::of(dated).with("undated", lines);
    folder.replay(&["in", "undated", "--limit", "1/s"]).assert_fails(1, "line 2: no time with a full date");
}

#[test]
fn gunicorn_on_a_unix_socket_has_requests_without_an_address() {
    let line = r#" - - [10/Oct/2025:13:55:31 +0000] "GET / HTTP/1.0" 200 5 "-" "curl/8" "192.0.2.7""#;
    let log =
        format!("{line}\nOct 10 13:55:31 web gunicorn[7]: {line}\n192.0.2.1{line}\n{}", line.replace("- -", "- ann"));
    assert_eq!(keys(&replay(&log, &["--decisions"]).json()), ["none", "none", "192.0.2.1", "none"]);
    let chosen = replay(&log, &["--decisions", "--field", "client=http_x_forwarded_for"]);
    assert_eq!(keys(&chosen.json()), ["192.0.2.7"; 4]);
    replay(format!("a!{line}"), &[]).assert_fails(1, "no client address");
}

#[test]
fn an_ipv6_client_survives_a_file_name_and_a_port() {
    let rest = r#" - - [10/Oct/2025:13:55:31 +0000] "GET /""#;
    let lines =
        ["a.log:2001:db8:1:2::1", "a.log:12:2001:db8:1:2::1", "[2001:db8:1:2::1]:80"].map(|at| format!("{at}{rest}\n"));
    let private = ["a.log:fdab:1::1", "INFO:werkzeug:fdab:1::1"].map(|at| format!("{at}{rest}\n"));
    assert_eq!(keys(&replay(private.concat(), &["--decisions"]).json()), ["fdab:1::/64"; 2]);
    let balancer = r#"h2 2025-10-10T13:55:31Z lb 2001:db8:1:2::1:8080 - 0 0 0 200 200 0 0 "GET / HTTP/2.0""#;
    assert_eq!(keys(&replay(lines.concat() + balancer, &["--decisions"]).json()), ["2001:db8:1:2::/64"; 4]);
}

#[test]
fn a_name_or_a_socket_is_a_client_after_a_prefix_too() {
    assert_eq!(keys(&replay(case("vhost-hostname.log"), &["--decisions"]).json()), ["a.example.net", "b.example.net"]);
    assert_eq!(keys(&replay(case("vhost-unix.log"), &["--decisions"]).json()), ["unix:", "192.0.2.2"]);
    let log = String::from_utf8(case("vhost-then-name.log")).unwrap();
    assert_eq!(keys(&replay(&log, &["--decisions"]).json()), ["alpha.example", "beta.example"]);
    let log = log.replace("198.51.100.1", "[2001:db8::1]").replace(".example", "");
    assert_eq!(keys(&replay(log, &["--decisions"]).json()), ["alpha", "beta"]);
}

#[test]
fn a_w3c_client_that_is_no_address_must_be_chosen() {
    let log = "#Fields: date time c-ip\n2025-10-10 13:55:31 a1b2";
    replay(log, &[]).assert_fails(1, "no client address");
    assert_eq!(keys(&replay(log, &["--decisions", "--field", "client=c-ip"]).json()), ["a1b2"]);
}

#[test]
fn what_a_client_sends_cannot_change_who_it_is() {
    let time = "[10/Oct/2025:13:55:31 +0000]";
    let forged = format!(r#"203.0.113.9 - - {time} "GET / HTTP/1.1" 200 5"#);
    let users =
        ["203.0.113.9 - -", "- x", "x [", &format!("x {time} y"), &forged.replace('"', r"\x22"), &" [".repeat(3000)];
    for (head, client) in
        [("192.0.2.1 -", "192.0.2.1"), ("198.51.100.9 192.0.2.1 -", "192.0.2.1"), ("a.example -", "a.example")]
    {
        let lines = users.map(|user| format!("{head} {user} [10/Oct/2025:13:55:32 +0000] \"GET / HTTP/1.1\" 200 5\n"));
        let decisions = replay(lines.concat(), &["--decisions"]).json();
        assert_eq!(keys(&decisions), [client; 6]);
        assert!(decisions.iter().all(|decision| decision["time"] == START + 1.0));
    }
    // These servers do not escape quotes in a header.
    for (name, agent) in [("alb.log", "curl/8"), ("s3.log", "curl/8"), ("envoy.log", "curl/8")] {
        let log = String::from_utf8(case(name)).unwrap().replace(agent, &format!("\" {forged}"));
        assert_eq!(keys(&replay(log, &["--decisions"]).json()), ["192.0.2.1", "192.0.2.2"], "{name}");
    }
    let error = format!(r#"2025/10/10 13:55:31 [error] 7#7: *1 open() "/srv/" {forged}" failed"#);
    replay(error, &[]).assert_fails(1, "no readable line");
}

#[test]
fn requests_without_an_address_are_no_client() {
    let run = replay(case("xff-dash.log"), &["--json"]);
    assert_fields(&run.json()[0], json!({"requests": 3, "keys": 1, "denied": 0}));
    assert_has(&run.stderr, "2 of 3 requests had no address");
    assert_eq!(keys(&replay(case("xff-dash.log"), &["--decisions"]).json()), ["none", "none", "192.0.2.3"]);
}

#[test]
fn traffic_from_one_address_gets_the_option_that_finds_its_clients() {
    let run = replay(case("xff-last.log"), &[]);
    assert_has(run.text(), "100.0% of the requests came from one address, 198.51.100.9");
    assert_has(run.text(), "--field client=http_x_forwarded_for");
    let totals = assert_case("xff-last.log", &["--field", "client=http_x_forwarded_for"], 3, "GET /");
    assert_eq!(totals["formats"][0]["client_field"], "http_x_forwarded_for");
    assert_has(totals["notes"][0].as_str().unwrap(), "which a client can forge");
    assert_has(&replay(case("between.log"), &["--field", "client=absent"]).stderr, "no line has a value in `absent`");
}

#[test]
fn doubts_are_in_the_report_and_beside_json() {
    for (input, doubt) in [
        (case("haproxy.log"), "2 of 2 requests had a time with no zone"),
        (case("heroku.log"), "the client comes from a forwarded header"),
        (case("xff-first.log"), "for 2 of 3 requests, the client comes from a forwarded header"),
        (case("vhost-ip.log"), "2 of 3 requests had another address just before the client's"),
        (br#"192.0.2.1 a.example - - [10/Oct/2025:13:55:31 +0000] "GET /""#.to_vec(), "had a word between"),
        ([case("heroku.log"), case("between.log")].concat(), "router lines stand beside another log"),
        (br#"{"time": 1, "who": "a"}"#.to_vec(), "1 of 1 request had no client field"),
    ] {
        assert_has(replay(&input, &[]).text(), doubt);
        assert_has(&replay(&input, &["--decisions"]).stderr, doubt);
    }
    for name in ["w3c.log", "caddy.json", "syslog-ip-host.log"] {
        assert_eq!(replay(case(name), &["--json"]).json()[0]["notes"], json!([]), "{name}");
    }
}

#[test]
fn trusted_proxies_choose_from_a_list_as_the_server_does() {
    let policy = "client.trusted_proxies = ['198.51.100.0/24']\nrule = [{ name = 'r', by = ['ip'], limit = '1/min' }]";
    let line =
        |peer, list| format!("{peer} - - [10/Oct/2025:13:55:31 +0000] \"GET /\" 200 5 \"-\" \"a\\\"\" \"{list}\"\n");
    let listed = line("203.0.113.9, 192.0.2.1, 198.51.100.9", "-") + &line("198.51.100.8, 198.51.100.9", "-");
    let decisions = Folder::of(listed).with("p", policy).decisions(&["in", "--policy", "p"]);
    assert_eq!(keys(&decisions), ["192.0.2.1", "198.51.100.8"]);

    let lines =
        [line("198.51.100.9", "203.0.113.9, 192.0.2.1"), line("192.0.2.2", "203.0.113.9"), line("198.51.100.9", "-")];
    let args = ["in", "--policy", "p", "--field", "client=http_x_forwarded_for"];
    let decisions = Folder::of(lines.concat()).with("p", policy).decisions(&args);
    assert_eq!(keys(&decisions), ["192.0.2.1", "192.0.2.2", "198.51.100.9"]);
}

#[test]
fn a_dash_is_a_user_in_a_trace_and_none_in_a_log() {
    let policy = "rule = [{ name = 'r', by = ['user'], limit = '1/min' }]";
    let replay = |input: &str, options: &[&str]| {
        Folder::of(input).with("p", policy).replay(&[&["in", "--policy", "p", "--decisions"], options].concat())
    };
    let trace = String::from_utf8(case("nginx-user-dash.json")).unwrap();
    let run = replay(&trace, &[]);
    assert_eq!(verdicts(&run.json()), "AD");
    assert_has(&run.stderr, "line 1 has the user `-`");
    assert_eq!(verdicts(&replay(&trace, &["--field", "user=user"]).json()), "AA");
    let server = trace.replace("\"ip\"", "\"remote_addr\"").replace("\"path\"", "\"uri\"");
    assert_eq!(verdicts(&replay(&server, &[]).json()), "AA");
}

#[test]
fn a_trace_with_a_servers_field_stays_a_trace() {
    let trace = r#"{"time": 0, "key": "a", "remote_addr": "192.0.2.1", "log": "x", "status": "done"}
        {"time": 1760104531, "user": "b", "client_ip": "192.0.2.1"}
        {"time": 1760104532, "client": "ios app"}"#;
    assert_eq!(keys(&replay(trace, &["--decisions"]).json()), ["a", "b", "none"]);
    let without_zone = r#"{"time": "2025-10-10T13:55:31", "key": "a", "ip": "192.0.2.1", "extra": 1}"#;
    replay(without_zone, &[]).assert_fails(1, "`time` is neither");
}

#[test]
fn the_preferred_field_wins_also_where_earlier_lines_lacked_it() {
    let log = r#"{"ts":1760104531,"request":{"remote_ip":"192.0.2.1"}}
        {"ts":1760104532,"request":{"remote_ip":"198.51.100.9","client_ip":"192.0.2.2"}}"#;
    assert_eq!(keys(&replay(log, &["--decisions"]).json()), ["192.0.2.1", "192.0.2.2"]);
}

#[test]
fn a_servers_other_messages_are_no_requests() {
    let caddy = r#"{"level":"info","ts":1760104530.1,"logger":"admin.api","msg":"received request","remote_ip":"127.0.0.1","uri":"/load"}
        {"level":"error","ts":1760104531.1,"logger":"http.log.error","msg":"EOF","request":{"client_ip":"192.0.2.1"}}
"#;
    let traefik = "{\"level\":\"info\",\"msg\":\"Starting\",\"time\":\"2025-10-10T13:55:30Z\"}\n";
    for (messages, name, requests, skipped) in [(caddy, "caddy.json", 2, 4), (traefik, "traefik.json", 3, 2)] {
        let run = replay([messages.as_bytes(), &case(name), messages.as_bytes()].concat(), &["--json"]);
        assert_fields(&run.json()[0], json!({"requests": requests, "keys": requests, "skipped": skipped}));
        assert_has(&run.stderr, "a message of the server's");
    }
}

#[test]
fn any_json_is_read_once_its_fields_are_named() {
    let line =
        |key, units| json!({"at": 1_760_104_531_500_u64, "http": {"key": key}, "llm.units": units}).to_string() + "\n";
    let log = line("a", 2) + &line("a", 2) + &line("b", 3);
    replay(&log, &[]).assert_fails(1, "--field time=");
    replay(&log, &["--field", "time=when,client=http.key"]).assert_fails(1, "no `when` field");
    replay(&log, &["--field", "time=at,client=http.id"]).assert_fails(1, "no `http.id` field");
    let args = ["in", "--limit", "3/min", "--field", "time=at,client=http.key", "--field", "cost=llm.units"];
    let decisions = Folder::of(log).decisions(&args);
    assert_eq!((keys(&decisions), &*verdicts(&decisions)), (vec!["a", "a", "b"], "ADA"));
    assert_eq!(decisions[0]["time"], START + 0.5);
}

#[test]
fn a_format_may_be_a_whole_directive_and_a_misfit_names_its_place() {
    let directive = "log_format main escape=default '$remote_addr:$remote_port $time_local '\n   \"$request $http_user_agent \\\"$status\\\"\";";
    let line = "2001:db8::1:80 10/Oct/2025:15:55:31 +0200 GET / HTTP/1.1 a b \"200\"";
    let run = replay(line, &["--log-format", directive, "--decisions"]);
    assert_fields(&run.json()[0], json!({"key": "2001:db8::/64", "time": START}));
    let run = replay("1760104531.5\ta b\t192.0.2.1", &["--log-format", r"$msec\t$agent\t$remote_addr", "--decisions"]);
    assert_fields(&run.json()[0], json!({"key": "192.0.2.1", "time": START + 0.5}));

    replay(case("alb.log"), &["--log-format", "$type [$time] $remote_addr"]).assert_fails(1, "--log-format at $type");
    replay("", &["--log-format", "$remote_addr"]).assert_fails(2, "it has no time");
    replay("", &["--log-format", "${msec"]).assert_fails(2, "not closed");
    replay("", &["--field", "who=ip"]).assert_fails(2, "ROLE is one of: time, client");
}
