//! Any bytes as an access log or a trace: no panic, and what a client sends cannot change who it is.

#![no_main]

#[path = "../../src/cli/replay/parse/mod.rs"]
mod parse;
#[path = "../../src/cli/replay/source.rs"]
mod source;

use std::cell::Cell;

use libfuzzer_sys::fuzz_target;
use parse::{END_OF_TIME, Field, Parser, Request, SECOND, Unreadable};
use serde_json::json;

fn fresh(line: &[u8]) -> Result<Option<Request<'_>>, Unreadable> {
    Parser::default().parse(line)
}

/// A trace line of the same request, if JSON can hold its text.
fn as_trace(request: &Request<'_>) -> Option<String> {
    let text = |field: &Field<'_>| String::from_utf8(field.as_deref().unwrap_or_default().to_vec()).ok();
    let line = json!({
        "time": format!("{}.{:06}", request.time / SECOND, request.time % SECOND),
        "cost": request.cost,
        "ip": request.ip,
        "key": text(&request.key)?,
        "user": text(&request.user)?,
        "plan": text(&request.plan)?,
        "method": text(&request.method)?,
        "path": text(&request.path)?,
    });
    Some(line.to_string())
}

fn check_line(parser: &mut Parser, line: &[u8]) {
    let parsed = parser.parse(line);
    assert_eq!(parsed, fresh(line), "earlier lines matter");
    assert_eq!(parsed, fresh(&[b"\xEF\xBB\xBF \t", line, b" \r"].concat()), "stray spaces matter");
    let Ok(Some(request)) = parsed else { return };
    assert!(request.time < END_OF_TIME);
    if let Some(trace) = as_trace(&request) {
        let path = request.path.clone().filter(|path| !path.is_empty());
        assert_eq!(fresh(trace.as_bytes()), Ok(Some(Request { path, unknown: Vec::new(), ..request })));
    }
}

/// Logs a request that has `sent` in every field of the client's choosing, escaped as nginx does it.
fn check_forgery(sent: &[u8]) {
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' | ..b' ' | 0x7F.. => format!("\\x{byte:02X}"),
        _ => char::from(*byte).to_string(),
    };
    let text: String = sent.iter().map(escape).collect();
    let line = format!(r#"192.0.2.1 - {text} [01/Jan/1970:00:00:07 +0000] "GET /{text} HTTP/1.1" 200 1 "{text}""#);
    let request = fresh(line.as_bytes()).unwrap().unwrap();
    assert_eq!((request.ip, request.time), (Some([192, 0, 2, 1].into()), 7 * SECOND));
    let path = sent.split(|&byte| byte == b' ').next().unwrap();
    assert_eq!(request.path.unwrap()[1..], *path);
}

fuzz_target!(|data: &[u8]| {
    let (mut parser, mut lines) = (Parser::default(), Vec::new());
    let read = source::read_lines(data, &Cell::new(0), |number, line| {
        check_line(&mut parser, line);
        lines.push(line.to_vec());
        assert_eq!(number as usize, lines.len());
        Ok(())
    });
    // Neither gzip nor a byte-order mark.
    if !matches!(data, [0x1F | 0xEF | 0xFE | 0xFF, ..]) {
        read.unwrap();
        let after_cr = |at: usize| at > 0 && data[at - 1..=at] == *b"\r\n";
        let text: Vec<u8> = (0..data.len()).filter(|&at| !after_cr(at)).map(|at| data[at]).collect();
        assert!(text.split(|byte| b"\r\n".contains(byte)).eq(lines.iter().map(Vec::as_slice)));
    }
    check_forgery(data);
});
