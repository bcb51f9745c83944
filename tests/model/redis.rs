//! The scripts on two servers that share a real Redis.

use std::cell::Cell;
use std::time::Duration;

use weirgate::redis::{self, SharedPolicy};

use crate::model::Store;
use crate::servers::{self, Cluster};
use crate::support::PATIENCE;

server!(SharedPolicy, .await);

fn play(url: &str, seeds: std::ops::Range<u64>) {
    let runtime = &tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _inside = runtime.enter();
    let stores = Cell::new(0);
    crate::play(Store::Redis, runtime, seeds, || {
        let prefix = stores.replace(stores.get() + 1).to_string();
        Box::new(move |config, clock| {
            let builder = redis::Store::builder(url).prefix(&prefix).clock(clock.clone());
            let store = builder.deadline(Duration::from_secs(30)).cached_keys(256).build().unwrap();
            runtime.block_on(store.connected(PATIENCE)).unwrap();
            Box::new(SharedPolicy::new(&store, config).unwrap())
        })
    });
}

#[test]
fn on_one_server() {
    play(&servers::Server::redis().url(), 2_000..2_150);
}

#[test]
fn on_valkey() {
    play(&servers::Server::start(servers::VALKEY, "").url(), 4_000..4_030);
}

#[test]
fn on_a_cluster() {
    play(&Cluster::start().url(), 3_000..3_070);
}
