//! Any bytes as forwarded headers: no panic, and nothing to the left of a proxy's entry matters.

#![no_main]

use std::net::{IpAddr, Ipv4Addr};

use http::{HeaderMap, HeaderValue};
use libfuzzer_sys::fuzz_target;
use weirgate::http::forwarded_address;

fn read(name: &'static str, text: &[u8]) -> Option<IpAddr> {
    let mut headers = HeaderMap::new();
    for line in text.split(|&byte| byte == b'\n') {
        headers.append(name, HeaderValue::from_bytes(line).expect("control bytes are gone"));
    }
    forwarded_address(&headers, name, |hop| hop.is_loopback()).ok()
}

fuzz_target!(|data: &[u8]| {
    // A server refuses these before any layer sees them.
    let mut text = data.to_vec();
    text.retain(|byte| !byte.is_ascii_control() || matches!(byte, b'\t' | b'\n'));

    for (name, before, after) in [("x-forwarded-for", "", ""), ("forwarded", "for=\"", "\"")] {
        if let Some(client) = read(name, &text) {
            assert_eq!(client, client.to_canonical());
            assert_eq!(read(name, format!("{before}{client}{after}").as_bytes()), Some(client));
        }
        for joint in [", ", "\n"] {
            let hops = format!("{joint}{before}203.0.113.7:1{after}{joint}{before}[::1]{after}");
            let appended = [&text, hops.as_bytes()].concat();
            assert_eq!(read(name, &appended), Some(Ipv4Addr::new(203, 0, 113, 7).into()));
        }
    }

    // Where the standard library can read every entry, it is the model.
    let entries = str::from_utf8(&text).ok().and_then(|text| {
        let entries = text.split([',', '\n']).map(|entry| entry.trim_ascii().parse().ok());
        entries.collect::<Option<Vec<IpAddr>>>()
    });
    if let Some(entries) = entries {
        let mut hops = entries.iter().map(IpAddr::to_canonical);
        let expected = hops.clone().rfind(|hop| !hop.is_loopback()).or(hops.next());
        assert_eq!(read("x-forwarded-for", &text), expected);
    }
});
