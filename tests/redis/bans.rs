//! Bans that a fleet shares.

use std::time::Duration;

use weirgate::policy::{BanTarget, ErrorKind, Request};
use weirgate::redis::SharedPolicy;

use crate::servers::{Cluster, Server};
use crate::support::PATIENCE;
use crate::{connected, patient, policy};

const HOUR: Duration = Duration::from_secs(3600);

async fn join(url: &str) -> SharedPolicy {
    policy(&connected(patient(url)).await, "rule = [{ name = 'r', by = ['ip'], limit = '9/s', max_keys = 9 }]")
}

async fn blocks(policy: &SharedPolicy, user: &str) -> bool {
    policy.check(&Request::new().user(user)).await.is_blocked()
}

async fn follows(policy: &SharedPolicy, user: &str, is_blocked: bool) {
    let followed = async {
        while blocks(policy, user).await != is_blocked {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(PATIENCE, followed).await.expect("the other server follows");
}

#[tokio::test]
async fn a_ban_and_its_lifting_reach_every_server() {
    let (server, cluster) = (Server::redis(), Cluster::start());
    for url in [server.url(), cluster.url()] {
        let (one, other, mallory) = (join(&url).await, join(&url).await, BanTarget::user("mallory"));
        one.ban(&mallory, HOUR).await.unwrap();
        assert!(blocks(&one, "mallory").await);
        follows(&other, "mallory", true).await;

        let late = join(&url).await;
        late.state_warnings().await;
        assert!(blocks(&late, "mallory").await);
        assert!((HOUR - PATIENCE..HOUR + Duration::from_secs(1)).contains(&late.bans().await.unwrap()[0].ends_in));
        assert_eq!(late.local().unban(&mallory).unwrap_err().kind(), ErrorKind::BadRequest);

        assert!(other.unban(&mallory).await.unwrap() && !late.unban(&mallory).await.unwrap());
        follows(&one, "mallory", false).await;
        one.ban(&mallory, Duration::from_millis(200)).await.unwrap();
        follows(&one, "mallory", false).await;
    }
    assert!(server.query::<u64>("TTL weirgate:v1:~bans") > 3600);
}

#[tokio::test]
async fn a_long_journal_is_read_whole_and_is_compacted() {
    let server = Server::redis();
    let (one, other) = (join(&server.url()).await, join(&server.url()).await);
    let ban = async |user: usize| drop(one.ban(&BanTarget::user(user.to_string()), HOUR).await.unwrap());
    for user in 0..300 {
        ban(user).await;
    }
    assert_eq!(join(&server.url()).await.bans().await.unwrap().len(), 300);
    assert!(other.unban(&BanTarget::user("299")).await.unwrap());
    for _ in 0..470 {
        ban(0).await;
    }
    assert!(server.query::<u64>("LLEN weirgate:v1:~bans") < 10);
    assert_eq!(other.bans().await.unwrap().len(), 299);
    assert!(blocks(&other, "298").await && !blocks(&other, "299").await);
}

#[tokio::test]
async fn bans_hold_in_an_outage_and_new_ones_are_refused() {
    let mut server = Server::redis();
    let policy = join(&server.url()).await;
    policy.ban(&BanTarget::user("mallory"), HOUR).await.unwrap();
    server.process.kill();
    assert_eq!(policy.ban(&BanTarget::user("eve"), HOUR).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(blocks(&policy, "mallory").await && !blocks(&policy, "eve").await);

    // Without persistence they go as usage does.
    server.restart();
    follows(&policy, "mallory", false).await;
}

#[cfg(feature = "tower")]
#[tokio::test]
async fn the_layer_refuses_a_banned_client() {
    use tower::{Layer, ServiceExt, service_fn};

    let server = Server::redis();
    let policy = join(&server.url()).await;
    policy.ban(&BanTarget::ip("192.0.2.0/24"), HOUR).await.unwrap();
    let hello = service_fn(async |_| Ok::<_, std::convert::Infallible>(http::Response::new(String::new())));
    let service = weirgate::http::RateLimitLayer::new(policy).layer(hello).with_peer([192, 0, 2, 1].into());
    assert_eq!(service.oneshot(http::Request::new(String::new())).await.unwrap().status(), 403);
}
