//! Passwords, databases, TLS, and a cluster whose slots move.

use std::process::Command;
use std::time::{Duration, Instant};

use weirgate::redis::{Store, StoreBuilder};

use crate::servers::{Cluster, REDIS, Server, id};
use crate::support::{PATIENCE, free_port};
use crate::{connected, letters, limiter, patient};

/// The permissions that the manual asks for.
fn permissions() -> &'static str {
    include_str!("../../docs/redis.md").lines().find(|line| line.starts_with("~weirgate:*")).unwrap()
}

/// Waits until the store at `url` gives `cause` as the reason that it cannot be used.
async fn assert_unusable(url: &str, cause: &str) {
    let (store, start) = (patient(url).build().unwrap(), Instant::now());
    loop {
        let message = store.connected(Duration::from_millis(20)).await.unwrap_err().to_string();
        assert!(!format!("{message} {store:?} {:?}", Store::builder(url)).contains("hunter2"), "{message}");
        if message.contains(cause) {
            return assert_eq!(letters(&limiter(&store, "1/day"), "k", 2).await, "ad");
        }
        assert!(start.elapsed() < PATIENCE, "{message}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn users_passwords_and_databases_come_from_the_url() {
    let server = Server::start(REDIS, &format!("requirepass p@ss/1\nuser app on >two {}", permissions()));
    let host = format!("127.0.0.1:{}", server.port);
    let check = async |url: String| letters(&limiter(&connected(patient(&url)).await, "1/day"), "k", 1).await;
    assert_eq!(check(format!("redis://:p%40ss%2F1@{host}/3")).await, "A");
    assert_eq!(check(format!("redis://app:two@{host}/3")).await, "D");
    assert_eq!(check(format!("redis://app:two@{host}")).await, "A");

    assert_unusable(&format!("redis://:hunter2@{host}"), "WRONGPASS").await;
    assert_unusable(&format!("redis://{host}"), "NOAUTH").await;
    assert_unusable(&format!("redis://app:two@{host}/99"), "out of range").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_quotes_the_password_does_not_get_it_logged() {
    let server = Server::start(REDIS, "rename-command AUTH \"\"");
    // It quotes only the front of a long one, and a line break as a space.
    for password in ["hunter2", &"hunter2".repeat(40), "hunter2%0Ax"] {
        assert_unusable(&format!("redis://:{password}@127.0.0.1:{}", server.port), &server.port.to_string()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_checks_the_server_and_shows_a_client_certificate() {
    let directory = tempfile::tempdir().unwrap();
    let issue = |name: &str, rest: &str| {
        let line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
             -keyout {name}.key -out {name}.pem {rest}"
        );
        let output = Command::new("openssl").args(line.split_whitespace()).current_dir(&directory).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    issue("ca", "");
    issue("stranger", "");
    issue("leaf", "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1");

    let at = directory.path().display();
    let start = |settings: &str| {
        let port = free_port();
        let files = format!("tls-cert-file {at}/leaf.pem\ntls-key-file {at}/leaf.key\ntls-ca-cert-file {at}/ca.pem");
        (Server::start(REDIS, &format!("tls-port {port}\n{files}\n{settings}")), port)
    };
    let (single, port) = start("");
    let (_sentinel, watcher) = start(&format!("tls-replication yes\nsentinel monitor main 127.0.0.1 {port} 1"));
    let (shard, shard_port) = start(&format!("tls-cluster yes\ncluster-enabled yes\ncluster-port {}", free_port()));
    shard.run("CLUSTER ADDSLOTSRANGE 0 16383");

    for (base, expected) in [
        (format!("rediss://127.0.0.1:{port}"), "AA"),
        (format!("rediss+sentinel://127.0.0.1:{watcher}/main"), "AD"),
        (format!("rediss+cluster://127.0.0.1:{shard_port}"), "AA"),
    ] {
        let url = |ca: &str| format!("{base}?ca={at}/{ca}.pem&cert={at}/leaf.pem&key={at}/leaf.key");
        assert_eq!(letters(&limiter(&connected(patient(&url("ca"))).await, "3/day"), "k", 2).await, expected);
        assert_unusable(&url("stranger"), "certificate").await;
    }
    assert_eq!([single.keys().len(), shard.keys().len()], [1, 1]);

    let not_pem = format!("rediss://127.0.0.1:{port}?cert={at}/leaf.pem&key={at}/leaf.pem");
    assert!(Store::new(&not_pem).unwrap_err().to_string().contains("TLS"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_keeps_its_count_while_its_slot_moves() {
    let settings = format!("requirepass secret\nuser app on >two {} +cluster|slots +asking", permissions());
    let cluster = Cluster::of(3, &settings);
    let url = cluster.url().replace("://", "://app:two@");
    let limiter = limiter(&connected(patient(&url)).await, "4/day");
    assert_eq!(letters(&limiter, "k", 1).await, "A");

    let holder = cluster.holder();
    let (from, to) = (&cluster.nodes[holder], &cluster.nodes[(holder + 1) % 3]);
    let key = from.keys().remove(0);
    let slot: u16 = from.query(&format!("CLUSTER KEYSLOT {key}"));
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    assert_eq!(letters(&limiter, "k", 1).await, "A");
    from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 60000 AUTH secret", to.port));
    to.run("SCRIPT FLUSH");
    assert_eq!(letters(&limiter, "k", 1).await, "A", "after ASK");
    for node in [to, from] {
        node.run(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
    }
    assert_eq!(letters(&limiter, "k", 2).await, "AD", "after MOVED");

    let plain = format!("redis://:secret@127.0.0.1:{}", from.port);
    let store = patient(&plain).build().unwrap();
    assert!(crate::limiter(&store, "4/day").reset("k").await.unwrap_err().to_string().contains("+cluster"));
}

#[test]
fn wrong_settings_are_named() {
    let url = format!("redis://127.0.0.1:{}", free_port());
    let refusal = |set: fn(StoreBuilder) -> StoreBuilder| set(Store::builder(&url)).build().unwrap_err().to_string();
    assert!(refusal(|store| store).contains("tokio runtime"));
    assert!(refusal(|store| store.prefix("{app}")).contains("one shard"));
    assert!(refusal(|store| store.prefix("")).contains("1 to 64"));
    assert!(refusal(|store| store.prefix("app\r")).contains("control"));
    assert!(refusal(|store| store.deadline(Duration::ZERO)).contains("from 1 ms"));
    assert!(refusal(|store| store.deadline(Duration::MAX)).contains("from 1 ms"));
    assert!(refusal(|store| store.outage_share(f64::NAN)).contains("at most 1"));
    assert!(refusal(|store| store.outage_share(10.0)).contains("at most 1"));
    assert!(refusal(|store| store.cached_keys(usize::MAX)).contains("at most"));
}
