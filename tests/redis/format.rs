//! Version 1 of the stored format. Servers of different releases share keys, so what these values
//! mean never changes: a new format gets a new version.

use std::time::Duration;

use weirgate::policy::Request;
use weirgate::redis::{SharedLimiter, Source, Store};
use weirgate::{Algorithm, ManualClock, Quota};

use crate::servers::Server;
use crate::{connected, letters, limiter, patient, policy, verdicts};

/// The start of a minute, in microseconds.
const START: u64 = 1_800_000_000_000_000;
/// `printf alice | sha256sum | cut -c 1-32`
const ALICE: &str = "2bd806c97f0e00af1a1fc3328fa763a9";

/// What 3 units at 50 s and 2 at 64 s leave under `10/min`, and what then remains.
const STATES: [(Algorithm, &str, &[[u64; 3]], u64); 5] = [
    (Algorithm::TokenBucket, "tb", &[[START + 64_000_000, 3, 20_000_000]], 7),
    (Algorithm::LeakyBucket, "lb", &[[START + 64_000_000, 3, 20_000_000]], 7),
    (Algorithm::FixedWindow, "fw", &[[START + 64_000_000, 2, 0]], 8),
    (Algorithm::SlidingWindow, "sw", &[[START + 64_000_000, 2, 3]], 5),
    (Algorithm::SlidingLog, "sl", &[[START + 50_000_000, 3, 3], [START + 64_000_000, 2, 5]], 5),
];

fn packed(numbers: &[u64; 3]) -> Vec<u8> {
    numbers.iter().flat_map(|&number| (number as f64).to_le_bytes()).collect()
}

fn api(store: &Store, algorithm: Algorithm) -> SharedLimiter {
    let quota = Quota::per_minute(10).with_algorithm(algorithm);
    let quota = if algorithm == Algorithm::LeakyBucket { quota.queue(9) } else { quota };
    SharedLimiter::builder(store, "my api", quota).max_keys(10).build().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn version_1_is_written_and_read() {
    let (server, clock) = (Server::redis(), ManualClock::new());
    let writer = connected(patient(&server.url()).clock(clock.clone())).await;
    let reader = connected(patient(&server.url()).prefix("old").clock(clock.clone())).await;
    for (algorithm, tag, state, remaining) in STATES {
        let values: Vec<_> = state.iter().map(packed).collect();
        for (seconds, cost) in [(50, 3), (64, 2)] {
            clock.set(Duration::from_micros(START) + Duration::from_secs(seconds));
            assert!(api(&writer, algorithm).check_n("alice", cost).await.is_allowed());
        }
        let key = format!("v1:my%20api:{tag}:{ALICE}");
        let stored: Vec<Vec<u8>> = match tag {
            "sl" => server.query(&format!("LRANGE weirgate:{key} 0 -1")),
            _ => vec![server.query(&format!("GET weirgate:{key}"))],
        };
        match tag {
            // The same state, as it was when the last whole token was earned.
            "tb" | "lb" => assert_eq!(stored, [packed(&[START + 62_000_000, 3, 0])]),
            _ => assert_eq!(stored, values, "{algorithm}"),
        }

        let mut write = redis::cmd(if tag == "sl" { "RPUSH" } else { "SET" });
        write.arg(format!("old:{key}")).arg(&values).exec(&mut server.connection()).unwrap();
        assert_eq!(api(&reader, algorithm).peek("alice", 0).await.result().unwrap().remaining(), remaining);
    }
    assert_eq!(server.keys().len(), 2 * STATES.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn version_1_names_the_keys_of_a_policy() {
    let server = Server::redis();
    let rules = r#"rule = [
        { name = "all", by = [], limit = "9/day" },
        { name = "ip", by = ["ip"], limit = "9/day" },
        { name = "mix", by = ["header:X-Key", "endpoint", "user"], paths = ["/u/{id}"], limit = "9/day", plans = { pro = "99/day" } },
    ]"#;
    let policy = policy(&connected(patient(&server.url())).await, rules);
    let ip: std::net::IpAddr = "2001:db8:1:2::7".parse().unwrap();
    let request = Request::new().ip(ip).user("alice").plan("pro").method("GET").path("/u/7");
    assert_eq!(verdicts(&policy, request.headers(&[("x-key", "k")]), 1).await, "A");
    assert_eq!(
        server.keys(),
        [
            "weirgate:v1:all:tb:374708fff7719dd5979ec875d56cd228",
            "weirgate:v1:ip:tb:1693151627f2810a15d34bade524eab5",
            "weirgate:v1:mix:tb:5978eb711a89a034dcdca6c6bd6943c2"
        ]
    );
    // The digests of `plain token-bucket ip` and of `rule`, beside that of `limits 9/86400000000`.
    let mut markers: Vec<String> = server.query("KEYS weirgate:v1:~shape:ip:lo:*");
    markers.retain(|key| !key.ends_with("1b6ac68832a576d20d51fc2926936dac"));
    markers.sort();
    assert_eq!(
        Vec::from_iter(markers.iter().map(|key| &key[25..])),
        ["34bcfd66d460bc6354d0205fbfe849de", "7369949b47ef2c6ba26fbbee659cedc7"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn version_1_holds_adjustable_buckets_overdrafts_places_and_lockouts() {
    let (server, clock) = (Server::redis(), ManualClock::at(Duration::from_micros(START)));
    let store = connected(patient(&server.url()).clock(clock)).await;
    let stored = |key: &str| server.query::<Vec<u8>>(&format!("GET {key}"));
    for (tag, quota, adjustable, state) in [
        ("at", Quota::per_second(7), true, [START + 1_714_285, 5, 7]),
        ("al", Quota::per_second(7).queue(3), true, [START + 1_714_285, 5, 7]),
        ("fw", Quota::per_month(7), false, [START, 12, 5]),
        ("cc", Quota::concurrent(7, Duration::from_secs(60)), false, [START, 12, 0]),
    ] {
        let builder = SharedLimiter::builder(&store, "test", quota).max_keys(10);
        let builder = if adjustable { builder.adjustable() } else { builder };
        builder.build().unwrap().charge("alice", 12).await.unwrap();
        assert_eq!(stored(&format!("weirgate:v1:test:{tag}:{ALICE}")), packed(&state), "{tag}");
    }

    server.run("FLUSHALL");
    let policy = policy(&store, "rule = [{ name = 'r', by = [], limit = '1/s', adjustable = true, lockout = '1h' }]");
    assert_eq!(verdicts(&policy, Request::new(), 2).await, "AD");
    // The digests of eight bytes of 255 and then eight of 0, and of eight bytes of 0.
    let keys =
        ["weirgate:v1:r:at:60c69a3e87bf5c4f1e546bec45f26269", "weirgate:v1:r:lo:af5570f5a1810b7af78caf4bc70a660f"];
    assert_eq!(server.keys(), keys);
    assert_eq!(stored(keys[1]), packed(&[START + 3_600_000_000, 0, 1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn any_key_has_the_same_length_in_redis() {
    let server = Server::redis();
    let limiter = limiter(&connected(patient(&server.url())).await, "1/day");
    for key in ["", "a b\r\n*", &"long".repeat(100_000)] {
        assert_eq!(letters(&limiter, key, 2).await, "AD");
    }
    assert_eq!(server.keys().iter().map(String::len).collect::<Vec<_>>(), [52; 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_foreign_value_is_left_alone_and_troubles_no_other_key() {
    let server = Server::redis();
    let limiter = limiter(&connected(patient(&server.url())).await, "1/day");
    let key = format!("weirgate:v1:test:tb:{ALICE}");
    let (lookalike, too_short) = (format!("SET {key} {}", "x".repeat(24)), format!("SET {key} x"));
    for command in [lookalike, too_short, format!("HSET {key} a b")] {
        server.run("FLUSHALL");
        server.run(&command);
        let before: Vec<u8> = server.query(&format!("DUMP {key}"));
        let (alice, bob) = tokio::join!(limiter.check("alice"), limiter.check("bob"));
        assert_eq!((alice.source(), bob.source()), (Source::Outage, Source::Redis));
        assert!(limiter.refund("alice", 1).await.is_err());
        assert_eq!(server.query::<Vec<u8>>(&format!("DUMP {key}")), before);
    }
    limiter.reset("alice").await.unwrap();
    assert_eq!(letters(&limiter, "alice", 2).await, "AD");
}
