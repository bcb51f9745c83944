//! A request counts when it arrived, not when its response ended.

use serde_json::json;

use crate::servers::{START, keys, replay};
use crate::{Folder, assert_fields, assert_has, case};

/// The time of each request in seconds from [`START`], which must be the same under a limit and under a policy.
#[track_caller]
fn times(log: &str, options: &[&str]) -> Vec<f64> {
    let folder = Folder::of(log).with("p", "rule = [{ name = 'r', by = ['ip'], limit = '1/s' }]");
    let [limit, policy] = [["--limit", "1/s"], ["--policy", "p"]].map(|limits| {
        let decisions = folder.decisions(&[&["in"], &limits[..], options].concat());
        Vec::from_iter(decisions.iter().map(|d| ((d["time"].as_f64().unwrap() - START) * 1e6).round() / 1e6))
    });
    assert_eq!(limit, policy, "{log}");
    limit
}

const COMBINED: &str = r#"192.0.2.1 - - [10/Oct/2025:13:56:41 +0000] "GET / HTTP/1.1" 200 5 "-" "curl/8""#;

#[test]
fn a_request_counts_when_it_arrived() {
    let folder = Folder::of(case("alb-stall.log"));
    assert_fields(&folder.totals(&["in", "--limit", "1/s"]), json!({"requests": 8, "denied": 0}));
    assert_eq!(folder.totals(&["in", "--limit", "1/s", "--field", "time=time"])["denied"], 7);

    let balancer =
        |end, rest| format!("tls 2.0 2025-10-10T{end} net/lb/1 a 192.0.2.1:50001 198.51.100.9:443 5 2 - h2 {rest}\n");
    let log = balancer("13:59:00", r#""h2","http/1.1" 2025-10-10T13:55:31"#) + &balancer("13:55:31", "-");
    let decisions = replay(log, &["--decisions"]).json();
    assert_eq!(Vec::from_iter(decisions.iter().map(|decision| &decision["time"])), [START; 2]);
}

#[test]
fn a_duration_is_taken_off_the_time_of_the_response() {
    let caddy = |duration| {
        format!(r#"{{"ts":1760104601.5,"request":{{"client_ip":"192.0.2.1","uri":"/"}},"duration":{duration}}}"#)
    };
    for log in [
        &*caddy("70.5"),
        &caddy("7.05e1"),
        &caddy(r#""1m10.5s""#),
        &caddy(r#""70500000µs""#),
        r#"1760104601.5 INFO http.log.access handled request {"request": {"remote_ip": "192.0.2.1", "remote_port": "1", "proto": "HTTP/1.1", "method": "GET", "host": "a", "uri": "/", "headers": {}}, "user_id": "", "duration": 70.5, "size": 0, "status": 200, "resp_headers": {}}"#,
        r#"{"msec":"1760104601.000","remote_addr":"192.0.2.1","request":"GET /","request_time":"70.000"}"#,
        r#"{"request_time":70.999,"time_iso8601":"2025-10-10T13:56:41+00:00","remote_addr":"192.0.2.1"}"#,
        &format!("{COMBINED} 81 70.400 [shop-web-80] [] 198.51.100.9:80 5 0.100 200 3fa9"),
        &format!(r#"{COMBINED}rt=70.400 uct="0.001" uht="0.100" urt="0.100""#),
        &format!("{COMBINED} rt=70.400"),
        &format!(r#"{COMBINED} "-" rt=70.400 urt=0.100"#),
        &format!(r#"{COMBINED} "-" "a.example" sn="a" rt=70.400 ua="198.51.100.9:80""#),
        r#"2025-10-10T13:56:01.250000+00:00 heroku[router]: at=error code=H12 desc="Request timeout" method=GET path="/" host=a request_id=b fwd="192.0.2.1" dyno=web-7ms-5s connect=250ms service=30000ms status=503 bytes=0"#,
        r#"2025-10-10T13:55:36.000000+00:00 heroku[router]: at=error code=H19 desc="Backend connection timeout" method=GET path="/" host=a fwd="192.0.2.1" dyno=web.1 connect=5000ms service= status=503"#,
        "#Fields: date time c-ip sc-status time-taken\n2025-10-10 13:56:41 192.0.2.1 200 70400",
        "#Fields: date time c-ip time-taken x-forwarded-for\n2025-10-10\t13:56:41\t192.0.2.1\t70.400\t-",
        "#Fields: timestamp(ms) c-ip time-taken\n1760104532000\t192.0.2.1\t1.000",
        r#"{"date":"2025-10-10","time":"13:56:41","c-ip":"192.0.2.1","time-taken":"70.400"}"#,
        r#"{"ClientHost":"192.0.2.1","Duration":70400000000,"level":"info","msg":"","time":"2025-10-10T13:56:41Z"}"#,
    ] {
        // Later lines of a file take a shorter way than the first.
        assert_eq!(times(&format!("{log}\n{}", log.lines().last().unwrap()), &[]), [0.0; 2], "{log}");
        assert!(!replay(log, &[]).text().contains("known unit"), "{log}");
    }
}

#[test]
fn nothing_is_taken_off_a_time_of_arrival() {
    let common = r#"192.0.2.1 - - [10/Oct/2025:13:55:31 +0000] "GET / HTTP/1.1" 200 5"#;
    for log in [
        // Apache with `%D`, and Traefik.
        &*format!(r#"{common} "-" "curl/8" 70400000"#),
        &format!(r#"{common} "-" "-" 7 "web@file" "http://198.51.100.9" 70400ms"#),
        r#"{"ClientHost":"192.0.2.1","Duration":70400000000,"StartUTC":"2025-10-10T13:55:31Z","time":"2025-10-10T13:56:41Z"}"#,
        r#"{"ClientHost":"192.0.2.1","Duration":70400000000,"StartLocal":"2025-10-10T15:55:31+02:00","time":"2025-10-10T13:56:41Z"}"#,
        r#"2025-10-10T13:55:31.000000Z lb 192.0.2.1:50001 198.51.100.9:80 9.000 60.000 1.000 200 200 0 5 "GET http://a:80/ HTTP/1.1""#,
        r#"[2025-10-10T13:55:31.000Z] "GET / HTTP/1.1" 200 - 0 5 70400 70000 "192.0.2.1" "curl/8""#,
        r#"192.0.2.1:50001 [10/Oct/2025:13:55:31.000] fe be/s1 0/0/1/70000/70400 200 5 - - ---- 1/1/0/0/0 0/0 "GET / HTTP/1.1""#,
        r#"{"start_time":"2025-10-10T13:55:31.000Z","remote_addr":"192.0.2.1","request_time":70.4}"#,
        r#"{"timestamp":"2025-10-10T13:55:31Z","httpRequest":{"remoteIp":"192.0.2.1","latency":"70.4s"}}"#,
        r#"{"ClientIP":"192.0.2.1","EdgeEndTimestamp":1760104601,"EdgeStartTimestamp":1760104531}"#,
    ] {
        assert_eq!(times(log, &[]), [0.0], "{log}");
    }
    let line = "1760104531 192.0.2.1 70.400";
    assert_eq!(times(line, &["--log-format", "$start_time $remote_addr $request_time"]), [0.0]);
    assert_eq!(times(line, &["--log-format", "$msec $remote_addr $request_time", "--field", "time=msec"]), [0.0]);
    assert_eq!(times(line, &["--log-format", "$msec $remote_addr $request_time"]), [-70.0]);
}

#[test]
fn whole_seconds_lose_only_whole_seconds() {
    let format = ["--log-format", "[$time_local] $remote_addr $request_time"];
    let line = |(time, taken)| format!("[10/Oct/2025:13:55:{time} +0000] 192.0.2.1 {taken}\n");
    let steady = [("31", "0.002"), ("32", "0.999"), ("33", "0.000"), ("34", "0.600")];
    assert_eq!(times(&steady.map(line).concat(), &format), [0.0, 1.0, 2.0, 3.0]);
    let stalled = [("39", "8.300"), ("39", "7.300"), ("39", "6.300")];
    assert_eq!(times(&stalled.map(line).concat(), &format), [0.0, 1.0, 2.0]);
    // A finer time stays fine where its fraction happens to be zero.
    let fine = [("32.000", "0.750"), ("32,000", "0.500"), ("32.125", "0.250")];
    assert_eq!(times(&fine.map(line).concat(), &format), [0.25, 0.5, 0.875]);
    assert_eq!(times("#Fields: timestamp(ms) c-ip time-taken\n1760104532000 192.0.2.1 0.750", &[]), [0.25]);
}

#[test]
fn a_duration_of_unknown_unit_is_left_with_a_note_until_the_unit_is_given() {
    let line = |taken| format!(r#"{{"ts":1760104533.5,"request":{{"client_ip":"192.0.2.1"}},"duration":{taken}}}"#);
    for taken in ["2500", "1760104531.5", "1e400", r#""slow""#, r#""-3s""#] {
        assert_eq!(times(&line(taken), &[]), [2.5], "{taken}");
        assert_has(replay(line(taken), &[]).text(), "--field duration=duration:ms");
    }
    for taken in ["0", "-1", "null", r#""-""#] {
        assert_eq!(times(&line(taken), &[]), [2.5], "{taken}");
        assert!(!replay(line(taken), &[]).text().contains("known unit"), "{taken}");
    }
    for (taken, unit) in [("2.5", "s"), ("2500", "ms"), ("2500.0", "ms"), ("2500000", "us"), ("2500000000", "ns")] {
        assert_eq!(times(&line(taken), &["--field", &format!("duration=duration:{unit}")]), [0.0], "{unit}");
    }
    let gunicorn = r#"$remote_addr - $remote_user [$time_local] "$request" $status $b "$f" "$a" $D"#;
    assert_eq!(times(&format!("{COMBINED} 70400000"), &["--log-format", gunicorn, "--field", "duration=D:us"]), [0.0]);
    replay("", &["--field", "duration=D:min"]).assert_fails(2, "may end in :s, :ms, :us or :ns");
    let early = "[01/Jan/1970:00:00:01 +0000] 192.0.2.1 2.000";
    replay(early, &["--log-format", "[$time_local] $remote_addr $request_time"]).assert_fails(1, "before 1970");
}

#[test]
fn a_cut_off_line_does_not_hide_the_durations_after_it() {
    let whole = format!("{COMBINED} 81 70.400 [shop-web-80] []\n");
    assert_eq!(times(&format!("{whole}{COMBINED}\n{whole}"), &[]), [0.0, 0.0, 70.0]);
}

#[test]
fn a_duration_leaves_the_forwarded_field_before_it_readable() {
    for rest in [" rt=0.001", r#" "a.example" sn="a" rt=0.001"#, " port=443 rt=0.001"] {
        let run = replay(
            format!(r#"{COMBINED} "203.0.113.9"{rest}"#),
            &["--decisions", "--field", "client=http_x_forwarded_for"],
        );
        assert_eq!(keys(&run.json()), ["203.0.113.9"], "{rest}");
        assert!(!run.stderr.contains("known unit"), "{rest}");
    }
}
