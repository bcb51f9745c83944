//! Any bytes as a request's path, against a plain model of cleaning: respelling buys nothing.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use weirgate::ManualClock;
use weirgate::policy::{Policy, Request, Verdict};

const BY_PATH: &str = "rule = [{ name = 'r', by = ['endpoint'], limit = '1/s', max_keys = 20 }]";
const PATTERNS: &str = "rule = [{ name = 'r', by = [], limit = '0/s', paths = ['/a', '/b/{id}/c', '/c/{*rest}'] }]";
const EXEMPT: &str = "exempt.paths = ['/a/{*rest}']\nrule = [{ name = 'r', by = [], limit = '0/s' }]";

static CLOCK: LazyLock<ManualClock> = LazyLock::new(ManualClock::new);
static POLICIES: LazyLock<[Policy; 3]> = LazyLock::new(|| {
    [BY_PATH, PATTERNS, EXEMPT].map(|text| Policy::with_clock(text.parse().unwrap(), CLOCK.clone()).unwrap())
});

fn decode(mut text: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    while let [byte, rest @ ..] = text {
        let digit = |at: usize| char::from(*rest.get(at)?).to_digit(16);
        match (byte, digit(0), digit(1)) {
            (b'%', Some(high), Some(low)) => {
                out.push((high * 16 + low) as u8);
                text = &rest[2..];
            }
            _ => {
                out.push(*byte);
                text = rest;
            }
        }
    }
    out
}

fn resolve(decoded: &[u8]) -> Vec<&[u8]> {
    let mut segments = Vec::new();
    for segment in decoded.split(|&byte| byte == b'/') {
        match segment {
            b"" | b"." => {}
            b".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments
}

/// With every byte escaped.
fn spell(segments: &[&[u8]]) -> Vec<u8> {
    let escape = |segment: &&[u8]| segment.iter().map(|byte| format!("%{byte:02x}")).collect::<String>();
    format!("/{}", segments.iter().map(escape).collect::<Vec<_>>().join("/")).into()
}

fn check(policy: &Policy, path: &[u8]) -> Verdict {
    policy.check(&Request::new().method("GET").path(path))
}

fuzz_target!(|data: &[u8]| {
    let [by_path, patterns, exempt] = &*POLICIES;
    let _ = check(patterns, data);

    let target = [b"/", data].concat();
    let decoded = decode(target.split(|byte| b"?#".contains(byte)).next().unwrap());
    let segments = resolve(&decoded);

    CLOCK.advance(Duration::from_secs(1));
    assert!(check(by_path, &target).is_allowed());
    assert!(!check(by_path, &spell(&segments)).is_allowed(), "another spelling has another bucket");
    assert!(!check(by_path, &[b"http://host", &target[..]].concat()).is_allowed());
    assert!(check(by_path, &spell(&[&segments[..], &[b"x"]].concat())).is_allowed(), "another path has the same");

    let matches = matches!(segments[..], [b"a" | b"A"] | [b"b" | b"B", _, b"c" | b"C"] | [b"c" | b"C", _, ..]);
    assert!(!(matches && check(patterns, &target).is_allowed()), "a rule was evaded");
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'/';
    if target.iter().all(is_plain) && !target.windows(2).any(|pair| pair == b"//") {
        assert_eq!(check(patterns, &target).is_allowed(), !matches);
    }

    let was_clean = decoded[1..] == segments.join(&b'/');
    let is_below = matches!(segments[..], [b"a", _, ..]) && was_clean;
    if check(exempt, &target).is_exempt() {
        assert!(is_below && target.starts_with(b"/a/"));
        assert!(!decoded.iter().any(|byte| byte.is_ascii_control() || b"%;\\".contains(byte)));
    } else {
        assert!(!(is_below && target.iter().all(is_plain)));
    }
});
