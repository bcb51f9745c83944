//! The spellings of an address that proxies send.

use std::net::IpAddr;

use http::{HeaderMap, HeaderValue};
use weirgate::http::{AddressError, forwarded_address, forwarded_client, forwarded_identity};
use weirgate::policy::Policy;

use crate::harness::{policy, rule};

/// Reads one line, trusting loopback.
fn read(name: &'static str, line: impl AsRef<[u8]>) -> Result<IpAddr, AddressError> {
    let mut headers = HeaderMap::new();
    headers.insert(name, HeaderValue::from_bytes(line.as_ref()).unwrap());
    forwarded_address(&headers, name, |hop| hop.is_loopback())
}

#[test]
fn lists_of_addresses() {
    for (line, client) in [
        ("203.0.113.7", "203.0.113.7"),
        ("203.0.113.7:50123", "203.0.113.7"),
        ("\"203.0.113.7\"", "203.0.113.7"),
        ("192.0.2.1,203.0.113.7", "203.0.113.7"),
        ("192.0.2.1 ,\t203.0.113.7 , ,", "203.0.113.7"),
        ("unknown, 203.0.113.7, 127.0.0.1:80, [::1]:80, ::ffff:127.0.0.1", "203.0.113.7"),
        ("::ffff:cb00:7107", "203.0.113.7"),
        ("[::ffff:203.0.113.7]:443", "203.0.113.7"),
        ("::ffff:203.0.113.7:443", "203.0.113.7"),
        ("2001:DB8::17", "2001:db8::17"),
        ("[2001:db8::17]", "2001:db8::17"),
        ("[2001:db8::17]:4711", "2001:db8::17"),
        ("2001:db8:0:0:0:0:0:17:4711", "2001:db8::17"),
        ("2001:db8::17:50123", "2001:db8::17"),
        ("fe80::17%eth0", "fe80::17"),
        ("[fe80::17%25eth0]:80", "fe80::17"),
        ("127.0.0.9, 127.0.0.1", "127.0.0.9"),
    ] {
        assert_eq!(read("x-forwarded-for", line), Ok(client.parse().unwrap()), "{line}");
        assert_eq!(forwarded_client(line, |hop| hop.is_loopback()), Ok(client.parse().unwrap()), "{line}");
    }
}

#[test]
fn cloudfront_always_adds_a_port() {
    for (line, client) in [
        ("2001:db8::a:b:c:d:4711", "2001:db8::a:b:c:d"),
        ("2001:db8::a:b:c:d:50001", "2001:db8::a:b:c:d"),
        ("2001:db8:0:0:a:b:c:d:443", "2001:db8::a:b:c:d"),
        ("2001:db8:::443", "2001:db8::"),
        ("[2001:db8::17]:443", "2001:db8::17"),
        ("203.0.113.7:443", "203.0.113.7"),
        ("203.0.113.7", "203.0.113.7"),
    ] {
        assert_eq!(read("cloudfront-viewer-address", line), Ok(client.parse().unwrap()), "{line}");
    }
}

#[test]
fn rfc_7239() {
    for (line, client) in [
        ("for=203.0.113.7", "203.0.113.7"),
        ("proto=http; FOR = 203.0.113.7 ;by=192.0.2.1;", "203.0.113.7"),
        (r#"for=192.0.2.1, for="[2001:db8::17]:4711""#, "2001:db8::17"),
        ("for=[2001:db8::17]", "2001:db8::17"),
        ("for=2001:db8::17", "2001:db8::17"),
        (r#"for="203.0.113.7:_hidden""#, "203.0.113.7"),
        (r#"for=_hidden, for=203.0.113.7, for="[::1]""#, "203.0.113.7"),
        (r#"for=203.0.113.7;host="a, for=192.0.2.1""#, "203.0.113.7"),
        (r#"for=203.0.113.7;host="a\";for=192.0.2.1;b=\"""#, "203.0.113.7"),
        (r#"for=192.0.2.1, host="a\\";for=203.0.113.7"#, "203.0.113.7"),
        (r#"for=192.0.2.1;host="open, for=203.0.113.7"#, "203.0.113.7"),
    ] {
        assert_eq!(read("forwarded", line), Ok(client.parse().unwrap()), "{line}");
    }
}

#[test]
fn what_is_not_an_address_is_never_skipped() {
    for last in ["unknown", "unix:", "example.com:80", "203.0.113", "203.0.113.7:99999", "é", "\""] {
        let line = format!("192.0.2.1, {last}");
        assert_eq!(read("x-forwarded-for", line), Err(AddressError::Unreadable), "{last}");
    }
    for last in ["for=unknown", "for=_a", "proto=https", "for=", "for=192.0.2.2;for=192.0.2.3"] {
        let line = format!("for=192.0.2.1, {last}");
        assert_eq!(read("forwarded", line), Err(AddressError::Unreadable), "{last}");
    }
    assert_eq!(read("x-real-ip", " , "), Err(AddressError::Missing));
    let none = forwarded_address(&HeaderMap::new(), "not a name", |_| true);
    assert_eq!(none, Err(AddressError::Missing));
}

#[test]
fn nothing_that_a_client_writes_changes_the_result() {
    let pieces: [&[u8]; 10] = [b"\"", b"\\", b",", b";", b" ", b"for=", b"192.0.2.1", b"127.0.0.1", b"[", b"\xff"];
    let client = Ok("203.0.113.7".parse().unwrap());
    let mut random = fastrand::Rng::with_seed(7239);
    for _ in 0..5_000 {
        let count = random.usize(..12);
        let forged: Vec<u8> = (0..count).flat_map(|_| random.choice(pieces).unwrap()).copied().collect();
        for (name, appended) in [
            ("x-forwarded-for", ", 203.0.113.7, 127.0.0.1"),
            ("forwarded", r#", for="203.0.113.7:1";host="a", for=127.0.0.1"#),
        ] {
            let line = [&forged, appended.as_bytes()].concat();
            assert_eq!(read(name, &line), client, "{}", line.escape_ascii());
        }
    }
}

#[test]
fn a_proxy_s_own_line_names_the_user() {
    let text = format!("client.user_header = 'x-user'\n{}", rule("r", "user", "1/min"));
    let policy: Policy = policy(&text).0;
    let verdicts = [["a", "alice"], ["b", "alice"], ["b", "bob"]].map(|lines| {
        let mut headers = HeaderMap::new();
        for line in lines {
            headers.append("x-user", line.parse().unwrap());
        }
        policy.check(&forwarded_identity(&headers, policy.snapshot().client())).is_allowed()
    });
    assert_eq!(verdicts, [true, false, true]);
}
