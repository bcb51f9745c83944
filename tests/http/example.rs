//! The applications in `examples/` do what their comments say.

#[allow(dead_code, reason = "its `main` only binds a port")]
#[path = "../../examples/axum_shop.rs"]
mod axum_shop;
#[allow(dead_code, reason = "its `main` only binds a port")]
#[path = "../../examples/saas_api.rs"]
mod saas_api;

use crate::harness::{Server, letter};

fn shop() -> Server {
    Server::axum(axum_shop::shop().unwrap())
}

#[test]
fn users_get_the_limit_of_their_plan() {
    let shop = shop();
    let orders = |token| shop.curl("/orders").header(&format!("Authorization: Bearer {token}")).send();
    assert_eq!(String::from_iter(["alice-token"; 6].map(orders).map(letter)), "AAAAAD");
    assert_eq!(String::from_iter(["bob-token"; 6].map(orders).map(letter)), "AAAAAA");

    let guess = orders("guess");
    assert_eq!(guess.status, 401);
    assert_eq!(guess.header("ratelimit-policy"), Some(r#""per-address";q=20;w=1"#));
}

#[test]
fn logins_are_limited_and_health_checks_are_not() {
    let shop = shop();
    let logins = [(); 4].map(|()| letter(shop.curl("/login").post("").send()));
    assert_eq!(String::from_iter(logins), "AAAD");
    let health = shop.curl("/healthz").send();
    assert_eq!((health.status, health.header("ratelimit")), (200, None));
}

#[test]
fn expensive_routes_degrade() {
    let shop = shop();
    for (path, source, body) in
        [("/recommendations", "handler", "best sellers: pumps\n"), ("/catalog", "stale", "gates, pumps, weirs\n")]
    {
        let [first, second, third] = [(); 3].map(|()| shop.curl(path).send());
        assert_eq!([&first, &second].map(|reply| reply.header("weirgate-degraded")), [None; 2]);
        assert_eq!((third.status, third.header("weirgate-degraded")), (200, Some(source)));
        assert_eq!(third.body, body);
    }
}

#[test]
fn the_saas_api_has_all_its_limits() {
    let api = Server::axum(saas_api::api().unwrap());
    let post = |user: &str, path, body: &str| api.curl(path).header(&format!("X-User: {user}")).post(body).send();

    let guesses = ["a", "b", "open sesame", "c", "d", "e", "f", "g", "open sesame"];
    assert_eq!(
        guesses.map(|guess| post("alice", "/login", guess).status),
        [401, 401, 200, 401, 401, 401, 401, 401, 429]
    );
    assert!(post("alice", "/login", "open sesame").body.starts_with("error: Locked out"));

    // Ten estimates would not fit, so these were settled.
    assert_eq!([(); 10].map(|()| post("alice", "/v1/complete", "short").status), [200; 10]);
    let long = "x".repeat(25_000);
    assert_eq!([(); 2].map(|()| post("alice", "/v1/complete", &long).status), [200, 429]);

    let exports = [(); 3].map(|()| post("alice", "/v1/export", ""));
    assert_eq!(exports.each_ref().map(|reply| reply.header("ratelimit")), [Some(r#""exports";r=1"#); 3]);
    assert_eq!(post("mallory", "/v1/export", "").status, 403);
}
