//! Lines as servers write them and as people save them.

use serde_json::json;

use crate::{Folder, NINE, assert_fields, assert_has, log};

const LIMIT: [&str; 3] = ["in", "--limit", "1/min"];

#[test]
fn spellings_of_one_request_mean_the_same() {
    let lines: &[&[u8]] = &[
        br#"192.0.2.1 - - [10/Mar/2026:09:00:00 +0000] "GET / HTTP/1.0" 200 5"#,
        br#"192.0.2.1 - - [10/Mar/2026:04:00:00 -0500] "GET / HTTP/1.1" 200 5 "-" "cut of"#,
        br#"192.0.2.1 - - [10/mar/2026:14:30:00.000 +0530] "GET /cut"#,
        br#"192.0.2.1 - - [2026-03-10T10:00:00+01:00] "-" 408 0"#,
        br#"192.0.2.1 - "" [10/Mar/2026:09:00:00 +0000] "\x16\x03\x01" 400 0"#,
        br#"192.0.2.1 - 192.0.2.9 b [01/Jan/2000:00:00:00 +0000] [10/Mar/2026:09:00:00 +0000] "GET /""#,
        b" 192.0.2.1\t-  -  [10/Mar/2026:09:00:00 +0000]  \"GET /caf\xE9\" 200 5 \"\xFF\" ",
        b"\x00\x00\x00192.0.2.1 - - [10/Mar/2026:09:00:00 +0000] \"GET /\"",
        b"\xEF\xBB\xBF192.0.2.1 - - [10/Mar/2026:09:00:00 +0000] \"GET /\"",
        br#"192.0.2.1:50412 - - [10/Mar/2026:09:00:00 +0000] "GET /""#,
        br#"[::ffff:192.0.2.1] - - [10/Mar/2026:09:00:00 +0000] "GET /""#,
        br#"192.0.2.1, 192.0.2.9 - - [10/Mar/2026:09:00:00 +0000] "GET /""#,
        br#"shop.example:443 192.0.2.1 - - [10/Mar/2026:09:00:00 +0000] "GET /""#,
        br#"web-1  | 192.0.2.1 - - [10/Mar/2026:09:00:00 +0000] "GET /""#,
        br#"Mar 10 09:00:02 web nginx[71]: 192.0.2.1 - - [10/Mar/2026:09:00:00 +0000] "GET /""#,
        br#"{"time": 1773133200, "key": "192.0.2.1"}"#,
        br#"{"key": "\u003192.0.2.1", "cost": 1.0, "time": 1.7731332e9}"#,
        br#"{"Time": "1773133200", " key ": "192.0.2.1", "COST": "1"}"#,
        br#"{"time": "2026-03-10 09:00:00Z", "ip": "192.0.2.1", "key": null, "cost": null}"#,
        br#"{"time": 1773133199.9999998, "key": "192.0.2.1", "extra": {"time": 1}}"#,
    ];
    let folder = Folder::of(lines.join(&b'\n'));
    let decisions = folder.decisions(&["in", "--limit", "100/min"]);
    assert_eq!(decisions.len(), lines.len(), "{}", folder.replay(&LIMIT).stderr);
    for (line, decision) in (1..).zip(&decisions) {
        let expected = json!({"line": line, "key": "192.0.2.1", "time": NINE as f64, "remaining": 100 - line});
        assert_fields(decision, expected);
    }
}

#[test]
fn a_host_name_is_a_client_too() {
    let folder = Folder::of(log(&[("a.example", 0), ("b.example", 0), ("a.example", 0)]));
    assert_fields(&folder.totals(&LIMIT), json!({"keys": 2, "denied": 1}));
}

#[test]
fn encodings_and_line_ends_change_nothing() {
    let trace = "{\"time\":0,\"key\":\"é\"}\n{\"time\":1,\"key\":\"b\"}\n{\"time\":2,\"key\":\"é\"}\n";
    for clean in [trace, &log(&[("192.0.2.1", 0), ("192.0.2.2", 1), ("192.0.2.1", 2)])] {
        let expected = Folder::of(clean).decisions(&LIMIT);
        assert_eq!(crate::verdicts(&expected), "AAD");
        let marked = format!("\u{FEFF}{clean}");
        for saved in [
            marked.clone().into_bytes(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            clean.replace('\n', "\r\n").into(),
            clean.replace('\n', "\r").into(),
            clean.replace('\n', " \t\n  ").into(),
            clean.trim_end().into(),
            format!("{clean}\n \n\n").into(),
        ] {
            let run = Folder::of(&saved).replay(&[&LIMIT[..], &["--decisions"]].concat());
            assert_eq!(run.json(), expected, "{}", saved.escape_ascii());
            assert_eq!(run.stderr, "");
        }
    }
}

#[test]
fn an_unreadable_line_is_named_with_its_cause() {
    let cases: &[(&[u8], &str)] = &[
        (b"hello", "neither an access log line"),
        (br#"192.0.2.1 - - [10/Mar/2026:09:00:00 +0000] a.example 443 "GET /""#, "neither an access log line"),
        (br#"[10/Mar/2026:09:00:00 +0000] 198.51.100.9 192.0.2.1 - "GET /""#, "neither an access log line"),
        (br#"192.0.2.1 a.example - [31/Feb/2026:09:00:00 +0000] "GET /""#, "the time is not like"),
        (br#"[10/Mar/2026:09:00:00 +0000] "GET /""#, "no client address"),
        (br#"192.0.2.1 - - [31/Feb/2026:09:00:00 +0000] "GET /""#, "the time is not like"),
        (br#"192.0.2.1 - - [10/Mar/2026:09:00:00 CET] "GET /""#, "the time is not like"),
        (br#"{"time": 1"#, "not one complete JSON object"),
        (br#"{"time": 1, "key": "a"#, "not one complete JSON object"),
        (b"{\n  \"time\": 1,\n  \"list\": [\n    {}", "not one complete JSON object"),
        (b"{\"time\": 1, \"key\": \"\xE9\"}", "a trace line must be UTF-8"),
        (br#"{"at": 1}"#, "no `time` field"),
        (br#"{"ts": 1773133200, "key": "a"}"#, "no `time` field"),
        (br#"{"remote_addr": "192.0.2.1"}"#, "no `time` field"),
        (br#"{"ClientIP": "192.0.2.1"}"#, "no `EdgeStartTimestamp` field"),
        (
            br#"{"timestamp": 1773133200000, "http": {"from": "192.0.2.1"}}"#,
            "a time in `timestamp`, but no client field",
        ),
        (br#"{"time": "10/Mar/2026:09:00:00 +0000", "from": "192.0.2.1"}"#, "a time in `time`, but no client field"),
        (br#"192.0.2.1 - - "GET / HTTP/1.1" 200 5"#, "no time with a full date"),
        (
            b"Mar 10 09:00:00 lb haproxy[7]: Connect from 192.0.2.1:5000 to 192.0.2.9:80 (www/HTTP)",
            "no time with a full date",
        ),
        (
            b"Mar 10 09:00:00 shop heroku/router: at=info method=GET path=/ host=a fwd=192.0.2.1",
            "no time with a full date",
        ),
        (b"2026-03-10T09:00:00Z heroku[router]: at=info method=GET path=/ host=a dyno=web.1", "no `fwd` field"),
        (b"#Fields: date c-ip", "no `time` field"),
        (br#"{"time": "2026-03-10T09:00:00"}"#, "`time` is neither"),
        (br#"{"time": "NaN"}"#, "`time` is neither"),
        (br#"{"time": -1}"#, "the time is before 1970"),
        (br#"{"time": 1773133200000}"#, "the time is after 2199 (give seconds, not milliseconds)"),
        (br#"{"time": 1, "cost": 1.5}"#, "`cost` is not a whole number"),
        (br#"{"time": 1, "cost": -1}"#, "`cost` is not a whole number"),
        (br#"{"time": 1, "cost": 18446744073709551616}"#, "`cost` is not a whole number"),
        (br#"{"time": 1, "ip": "192.0.2"}"#, "`ip` is not an IP address"),
        (br#"{"time": 1, "key": ["a"]}"#, "`key` is neither a string nor a number"),
        (br#"{"time": 1, "time": 2}"#, "`time` is given twice"),
    ];
    for (line, cause) in cases {
        let folder = Folder::of([b"{\"time\": 0}\n\n", *line, b"\n{\"time\": 60}"].concat());
        let run = folder.replay(&["in", "--limit", "1/min", "--json"]);
        assert_fields(&run.json()[0], json!({"requests": 2, "allowed": 2, "skipped": 1}));
        assert_has(&run.stderr, &format!("in: skipped 1 unreadable line\n  line 3: {cause}"));
    }
}

#[test]
fn only_the_first_unreadable_lines_are_shown() {
    let run = Folder::of("{\"time\": 0}\n".to_owned() + &"junk\n".repeat(1000)).replay(&LIMIT);
    assert_has(run.text(), "Unreadable lines   1,000");
    assert_has(&run.stderr, "skipped 1,000 unreadable lines");
    assert_eq!(run.stderr.matches("junk").count(), 3);
}

#[test]
fn a_misspelt_field_is_pointed_out() {
    let run = Folder::of("{\"time\": 0, \"kye\": \"a\"}\n".repeat(2)).replay(&LIMIT);
    assert_has(run.text(), "(no key)");
    assert_eq!(run.stderr, "warning: in: ignored unknown fields: `kye`\n");
}

#[test]
fn spaces_around_a_text_are_kept_and_pointed_out() {
    for field in ["key", "user", "plan", "method", "path"] {
        let line = |text| format!("{{\"time\": 0, \"{field}\": \"{text}\"}}\n");
        let run = Folder::of([line("a b"), line("a b "), line(" a b")].concat()).replay(&LIMIT);
        let warning = format!("warning: in: line 2 has spaces around its `{field}`, and they count as part of it\n");
        assert_eq!(run.stderr, warning);
        assert_has(run.text(), if matches!(field, "key" | "user") { "from 3 clients" } else { "from 1 client" });
    }
}

#[test]
fn no_user_name_hides_a_client() {
    let line = |user| format!("192.0.2.1 - {user} [10/Oct/2025:13:55:36 +0000] \"GET / HTTP/1.1\" 200 1\n");
    let lines = ["", "  ", "a b", "198.51.100.1 -", "[x]"].map(line).concat();
    let with_virtual_host = format!("shop.example {}", line(" "));
    let totals = Folder::of(lines + &with_virtual_host).totals(&LIMIT);
    assert_eq!([&totals["requests"], &totals["keys"], &totals["skipped"]], [6, 1, 0]);
}

#[test]
fn a_time_does_not_depend_on_the_line_before() {
    let stamps = ["00:30 +0000", "00:07 +0000", "00:59 +0000", "01:07 +0000", "01:08 -0001", "01:09.5 -0001"];
    let line = |stamp| format!("192.0.2.1 - - [01/Jan/1970:00:{stamp}] \"GET / HTTP/1.1\" 200 1\n");
    let decisions = Folder::of(stamps.map(line).concat()).decisions(&LIMIT);
    let times: Vec<_> = decisions.iter().map(|decision| decision["time"].as_f64().unwrap()).collect();
    assert_eq!(times, [7.0, 30.0, 59.0, 67.0, 128.0, 129.5]);
}
