//! Passwords, databases, TLS, and a cluster whose slots move.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};

use weirgate::policy::Request;
use weirgate::redis::{SharedLimiter, Store, StoreBuilder};
use weirgate::{Algorithm, Quota};

use crate::servers::{Cluster, REDIS, Server, VALKEY, id};
use crate::support::{PATIENCE, eventually, free_port};
use crate::{connected, letters, limiter, patient, policy, verdicts};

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

/// A root, another that signs nothing, and a certificate for the servers and the client.
struct Certificates(tempfile::TempDir);

impl Certificates {
    fn issue(subject: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let issue = |name: &str, rest: &str| {
            let line = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
                 -keyout {name}.key -out {name}.pem {rest}"
            );
            let output =
                Command::new("openssl").args(line.split_whitespace()).current_dir(&directory).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        };
        issue("ca", "");
        issue("stranger", "");
        issue(
            "leaf",
            &format!("-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName={subject}"),
        );
        Self(directory)
    }

    /// A server and its TLS port.
    fn server(&self, settings: &str) -> (Server, u16) {
        let (at, port) = (self.0.path().display(), free_port());
        let files = format!("tls-cert-file {at}/leaf.pem\ntls-key-file {at}/leaf.key\ntls-ca-cert-file {at}/ca.pem");
        (Server::start(REDIS, &format!("tls-port {port}\n{files}\n{settings}")), port)
    }

    /// A Cluster of one shard, which announces its IP address.
    fn shard(&self, settings: &str) -> (Server, u16) {
        let cluster = format!("cluster-enabled yes\ncluster-port {}\ncluster-announce-ip 127.0.0.1", free_port());
        let (shard, port) = self.server(&format!("tls-cluster yes\n{cluster}\n{settings}"));
        shard.run("CLUSTER ADDSLOTSRANGE 0 16383");
        (shard, port)
    }

    fn query(&self, ca: &str) -> String {
        let at = self.0.path().display();
        format!("?ca={at}/{ca}.pem&cert={at}/leaf.pem&key={at}/leaf.key")
    }
}

async fn works(url: &str) -> bool {
    let key = fastrand::u64(..).to_string();
    letters(&limiter(&connected(patient(url)).await, "1/day"), &key, 2).await == "AD"
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_verifies_a_server_that_is_announced_by_address_against_a_name() {
    let named = Certificates::issue("DNS:localhost");
    let (_master, port) = named.server("");
    let (_sentinel, watcher) = named.server(&format!("tls-replication yes\nsentinel monitor main 127.0.0.1 {port} 1"));
    let (_shard, shard) = named.shard("");
    for url in [format!("rediss+sentinel://localhost:{watcher}/main"), format!("rediss+cluster://localhost:{shard}")] {
        assert!(works(&(url.clone() + &named.query("ca"))).await);
        assert_unusable(&(url.clone() + &named.query("stranger")), "certificate").await;
        let by_address = url.replace("localhost", "127.0.0.1") + &named.query("ca");
        assert_unusable(&by_address, "tls_name").await;
        assert!(works(&format!("{by_address}&tls_name=localhost")).await);
        assert_unusable(&format!("{by_address}&tls_name=other.test"), "not valid for name").await;
    }

    // The seed proves the URL's name. The shard has a name of its own, which the cluster announces.
    let own = Certificates::issue("DNS:shard.test");
    let root = |of: &Certificates| std::fs::read_to_string(of.0.path().join("ca.pem")).unwrap();
    let both = root(&named) + &root(&own);
    for certificates in [&named, &own] {
        std::fs::write(certificates.0.path().join("ca.pem"), &both).unwrap();
    }
    let (_shard, shard) = own.shard("");
    let (seed, port) = named.shard(&format!("cluster-announce-tls-port {shard}"));
    let url = format!("rediss+cluster://localhost:{port}{}", named.query("ca"));
    assert_unusable(&url, "not valid for name").await;
    seed.run("CONFIG SET cluster-announce-hostname shard.test");
    assert!(works(&url).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sharded_endpoint_has_a_url_of_its_own_and_the_others_name_it() {
    let settings = format!("cluster-enabled yes\ncluster-port {}\nuser app on >two {}", free_port(), permissions());
    let server = Server::start(REDIS, &settings);
    server.run("CLUSTER ADDSLOTSRANGE 0 16383");
    let url = |scheme: &str| format!("{scheme}://app:two@127.0.0.1:{}", server.port);
    let rules = "rule = [{ name = 'all', by = [], limit = '30/day' }, { name = 'u', by = ['user'], limit = '2/day' }]";
    let shared = policy(&connected(patient(&url("redis+sharded"))).await, rules);
    let caller = |name: u32| {
        let shared = shared.clone();
        tokio::spawn(async move { verdicts(&shared, Request::new().user(&name.to_string()), 3).await })
    };
    for task in (0..9).map(caller).collect::<Vec<_>>() {
        assert_eq!(task.await.unwrap(), "AAD");
    }
    assert_eq!(verdicts(&shared, Request::new(), 13).await, "A".repeat(12) + "D");

    assert_unusable(&url("redis"), "+sharded").await;
    assert_unusable(&url("redis+cluster"), "+sharded").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unassigned_slots_are_an_outage_for_their_own_keys() {
    let settings = format!("cluster-enabled yes\ncluster-port {}\ncluster-require-full-coverage no", free_port());
    let server = Server::start(REDIS, &settings);
    server.run("CLUSTER ADDSLOTSRANGE 8192 16383");
    let store = patient(&server.url().replace("://", "+cluster://")).build().unwrap();
    let limiter = limiter(&store, "1/day");
    let (mut seen, start) = (BTreeSet::new(), Instant::now());
    for key in 0.. {
        seen.insert(letters(&limiter, &key.to_string(), 1).await);
        if seen.len() == 2 && key >= 50 {
            break;
        }
        assert!(start.elapsed() < PATIENCE);
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    let error = store.connected(Duration::from_millis(500)).await.unwrap_err().to_string();
    assert!(error.contains("slot 0 is assigned to no shard") && !store.stats().up, "{error}");
    server.run("CLUSTER ADDSLOTSRANGE 0 8191");
    eventually("every slot has a shard", || store.stats().up);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_permission_is_named_and_is_not_taken_for_foreign_data() {
    for program in [REDIS, VALKEY] {
        let user = |name: &str, without: &str| format!("user {name} on nopass {} {without}\n", permissions());
        let server = Server::start(program, &(user("blind", "-get") + &user("listless", "-lindex")));
        // The default user may do anything, so this also shows that a user with no password logs in.
        let url = |name: &str| format!("redis://{name}:@127.0.0.1:{}", server.port);
        // Servers say "can't run this command", or "no permissions to run the 'get' command".
        assert_unusable(&url("blind"), "run th").await;

        let store = connected(patient(&url("listless"))).await;
        let quota = Quota::per_day(1).with_algorithm(Algorithm::SlidingLog);
        let log = SharedLimiter::builder(&store, "log", quota).max_keys(10).build().unwrap();
        assert_eq!(letters(&log, "k", 2).await, "ad");
        let error = store.connected(Duration::from_millis(50)).await.unwrap_err().to_string();
        assert!(!error.contains("did not write") && !store.stats().up, "{error}");
        server.run("ACL SETUSER listless +lindex");
        assert_eq!((&*letters(&log, "k", 2).await, store.stats().up), ("AD", true));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writable_replica_that_sentinel_calls_master_is_not_used() {
    let replica = Server::start(REDIS, &format!("replicaof 127.0.0.1 {}\nreplica-read-only no", free_port()));
    let sentinel = Server::start(REDIS, &format!("sentinel monitor main 127.0.0.1 {} 2", replica.port));
    let url = format!("redis+sentinel://127.0.0.1:{}/main", sentinel.port);
    assert_unusable(&url, "ROLE").await;
    replica.run("REPLICAOF NO ONE");
    assert!(works(&url).await);
    // A user who may not ask for the role is not locked out for that.
    replica.run(&format!("ACL SETUSER app on >two {}", permissions()));
    assert!(works(&url.replace("://", "://app:two@")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_checks_the_server_and_shows_a_client_certificate() {
    let certificates = Certificates::issue("IP:127.0.0.1");
    let (at, start) = (certificates.0.path().display(), |settings: &str| certificates.server(settings));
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
    assert!(refusal(|store| store.max_pending(0)).contains("at least 1"));
    assert!(refusal(|store| store.cached_keys(usize::MAX)).contains("at most"));
}
