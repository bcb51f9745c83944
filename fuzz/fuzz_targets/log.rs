//! Any bytes as an access log or a trace: no panic, and what a client sends cannot change who it is.

#![no_main]

#[path = "../../src/cli/traffic/objects.rs"]
mod objects;
#[allow(dead_code, unused_imports)]
#[path = "../../src/cli/traffic/parse/mod.rs"]
mod parse;
#[path = "../../src/cli/traffic/source.rs"]
mod source;
#[path = "../../src/cli/traffic/unpack.rs"]
mod unpack;

use std::cell::{Cell, RefCell};

use libfuzzer_sys::fuzz_target;
use parse::{Description, END_OF_TIME, Field, Parser, Request, SECOND, Unreadable};
use serde_json::json;
use weirgate::policy::Client;

fn parser(template: Option<&'static str>, choice: Option<&str>) -> Result<Parser, String> {
    let choices = choice.map(str::parse).transpose()?.into_iter().collect();
    Parser::new(Description { template, choices, details: true }, Client::default())
}

thread_local! {
    // Building the table of formats takes longer than a run.
    static PARSERS: RefCell<[Parser; 3]> =
        RefCell::new([None, None, Some("client=http_x_forwarded_for")].map(|choice| parser(None, choice).unwrap()));
}

/// As the first line of a file.
fn fresh<'a>(parser: &mut Parser, line: &'a [u8]) -> Result<Option<Request<'a>>, Unreadable> {
    parser.start_file();
    parser.parse(line)
}

/// A trace line of the same request, if JSON can hold its text.
fn as_trace(request: &Request<'_>) -> Option<String> {
    let text = |field: &Field<'_>| String::from_utf8(field.as_deref().unwrap_or_default().to_vec()).ok();
    let line = json!({
        "time": format!("{}.{:06}", request.time / SECOND, request.time % SECOND),
        "cost": request.cost,
        "ip": request.ip,
        "status": request.status.unwrap_or(200),
        "key": text(&request.key)?,
        "user": text(&request.user)?,
        "plan": text(&request.plan)?,
        "method": text(&request.method)?,
        "path": text(&request.path)?,
    });
    Some(line.to_string())
}

fn check_line(parser: &mut Parser, line: &[u8]) {
    let parsed = fresh(parser, line);
    if line.trim_ascii_start().first() != Some(&b'#') {
        assert_eq!(parsed, parser.parse(line), "the same line again reads differently");
    }
    assert_eq!(parsed, fresh(parser, &[b"\xEF\xBB\xBF \t", line, b" \r"].concat()), "stray spaces matter");
    let Ok(Some(request)) = parsed else { return };
    assert!(request.time < END_OF_TIME);
    if let Some(trace) = as_trace(&request) {
        let (ip, status) = (request.ip.map(|ip| ip.to_canonical()), request.status.or(Some(200)));
        let path = request.path.clone().filter(|path| !path.is_empty());
        let expected = Request { ip, path, status, lacks_address: false, unknown: Vec::new(), ..request };
        assert_eq!(fresh(parser, trace.as_bytes()), Ok(Some(expected)));
    }
}

/// Logs a request that has `sent` in every field of the client's choosing, escaped as each server does it.
fn check_forgery(parser: &mut Parser, sent: &[u8]) {
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' | ..b' ' | 0x7F.. => format!("\\x{byte:02X}"),
        _ => char::from(*byte).to_string(),
    };
    let text: String = sent.iter().map(escape).collect();
    let raw = String::from_utf8_lossy(sent);
    let (time, request) = ("09/Sep/2001:01:46:40", format!("GET /{text} HTTP/1.1"));
    let combined = format!(r#"192.0.2.1 - {text} [{time} +0000] "{request}" 200 1 "{text}""#);
    let caddy =
        json!({"ts": 1e9, "request": {"client_ip": "192.0.2.1", "uri": format!("/{raw}"), "headers": {&*raw: [raw]}}});
    let lines = [
        format!("Sep  9 01:46:40 198.51.100.9 nginx: {combined}"),
        json!({"log": combined}).to_string(),
        format!(
            r#"lb haproxy[7]: 192.0.2.1:1 [{time}.000] f b 0 200 1 - - -- 0 0 {{{}}} "{request}""#,
            text.replace('\\', "#")
        ),
        format!(r#"h2 2001-09-09T01:46:40Z lb 192.0.2.1:1 - 0 0 0 200 200 1 1 "{request}" "{raw}""#),
        format!(r#"o b [{time} +0000] 192.0.2.1 - id op key "{request}" 200 "{raw}""#),
        format!(
            r#"h2 2001-09-09T02:00:00Z app/a/1 192.0.2.1:1 - 0 0 0 200 200 1 1 "{request}" "{raw}" - "-" 0 2001-09-09T01:46:40Z "-""#
        ),
        format!(
            r#"[2001-09-09T01:46:40Z] "{request}" 200 - a - "-" 0 1 2 3 "{raw}" "{raw}" "-" c - - 192.0.2.1:1 - -"#
        ),
        format!(r#"192.0.2.1 - {text} [09/Sep/2001:01:46:47 +0000] "{request}" 200 1 "-" "{text}" 9 7.500 [a] []"#),
        caddy.to_string(),
        combined,
    ];
    for line in &lines {
        let request = fresh(parser, line.as_bytes()).unwrap().unwrap();
        assert_eq!((request.ip, request.time), (Some([192, 0, 2, 1].into()), 1_000_000_000 * SECOND), "{line}");
        if !line.starts_with(r#"{"request""#) {
            assert_eq!(request.path.unwrap()[1..], *sent.split(|&byte| byte == b' ').next().unwrap(), "{line}");
        }
    }
}

/// A first line that holds a `$` describes the others.
fn check_described(lines: &[Vec<u8>]) {
    let Some(format) = lines.first().and_then(|line| str::from_utf8(line).ok()) else { return };
    if format.len() < 200 && format.contains('$') {
        let Ok(mut parser) = parser(Some(parse::from_directive(format).leak()), None) else { return };
        for request in lines.iter().filter_map(|line| parser.parse(line).ok().flatten()) {
            assert!(request.time < END_OF_TIME);
        }
    }
}

/// Objects that hold `sent` come out whole from any layout.
fn check_objects(sent: &[u8]) {
    let raw = String::from_utf8_lossy(sent);
    let object = json!({"a": [{&*raw: raw}], "b": raw});
    let pair = json!([object, object]);
    for text in
        [format!("{pair}"), format!("{pair:#}"), format!("{object}{object:#}"), json!({"events": pair}).to_string()]
    {
        let mut objects: Vec<serde_json::Value> = Vec::new();
        let keep = |_, text: &[u8]| {
            objects.push(serde_json::from_slice(text)?);
            Ok(())
        };
        source::read_lines(text.as_bytes(), &Cell::new(0), true, keep).unwrap();
        assert_eq!(json!(objects), pair);
    }
}

fuzz_target!(|data: &[u8]| {
    let mut lines = Vec::new();
    let read = source::read_lines(data, &Cell::new(0), false, |number, line| {
        lines.push(line.to_vec());
        assert_eq!(number as usize, lines.len());
        anyhow::ensure!(number < 10_000, "a bomb");
        Ok(())
    });
    // Neither an archive nor a byte-order mark.
    if !matches!(data, [0x1F | 0x28 | b'B' | 0x50..=0x5F | 0xEF | 0xFD..=0xFF, ..]) {
        read.unwrap();
        let after_cr = |at: usize| at > 0 && data[at - 1..=at] == *b"\r\n";
        let text: Vec<u8> = (0..data.len()).filter(|&at| !after_cr(at)).map(|at| data[at]).collect();
        assert!(text.split(|byte| b"\r\n".contains(byte)).eq(lines.iter().map(Vec::as_slice)));
    }
    PARSERS.with_borrow_mut(|[single, whole, chosen]| {
        whole.start_file();
        chosen.start_file();
        for line in &lines {
            check_line(single, line);
            for request in [whole.parse(line), chosen.parse(line)].into_iter().flatten().flatten() {
                assert!(request.time < END_OF_TIME);
            }
        }
        check_forgery(single, data);
        if lines.len() < 10_000 {
            let _ = source::read_lines(data, &Cell::new(0), true, |_, text| {
                check_line(single, text);
                Ok(())
            });
        }
    });
    check_objects(data);
    check_described(&lines);
});
