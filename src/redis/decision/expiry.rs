//! Puts off the expiry of a rule's keys once its limit has become slower. Each key expires when the limit that it was
//! charged under would have refilled it, so an idle one would otherwise be forgotten too early.

use std::sync::Arc;
use std::time::Duration;

use crate::policy::runtime::rules::ActiveRule;
use crate::redis::script::key::{self, Identity, SharedKey};
use crate::redis::script::quota::{Kind, ScriptQuota};
use crate::redis::script::runner::Runner;
use crate::redis::script::wire::{Finding, ScriptOp};

/// The pause after each batch of about 250 keys, which takes Redis a millisecond or two.
const PAUSE: Duration = Duration::from_millis(10);

/// A batch that gets no reply is sent again, a second later, this many times in all.
const RETRIES: usize = 60;

/// The slowest of the rule's limits for each kind of key. An adjustable bucket keeps the time that it owes, so only
/// the keys of its other shape are looked at.
pub(in crate::redis) fn slowest_limits(rule: &ActiveRule) -> Vec<ScriptQuota> {
    let mut limits = Vec::from_iter(rule.plans.iter().map(|plan| plan.limit.quota));
    let slowness = |quota: &crate::Quota| match ScriptQuota::of(quota, false).kind {
        Kind::Bucket | Kind::Leaky => quota.period().as_nanos() * 1_000_000 / u128::from(quota.count().max(1)),
        _ => quota.period().as_nanos(),
    };
    limits.sort_by_key(|quota| (quota.algorithm().name(), std::cmp::Reverse(slowness(quota))));
    limits.dedup_by_key(|quota| quota.algorithm());
    limits.iter().map(|quota| ScriptQuota::of(quota, false)).collect()
}

/// Scans each shard once, in the background.
pub(in crate::redis) fn put_off_expiry(runner: &Arc<Runner>, name: &str, limits: Vec<ScriptQuota>) {
    let (runtime, runner, name) = (&runner.router.runtime, runner.clone(), name.to_owned());
    runtime.spawn(async move {
        runner.router.ready().await;
        for limit in limits {
            let any = SharedKey { name: &name, limit, lease: false, identity: Identity::Digest(0), id: 0 };
            let start = key::without_digest(runner.key_of(&any));
            let shards = runner.router.a_key_on_each_shard(&start);
            let scans = futures_util::future::join_all(shards.into_iter().map(|key| scan(&runner, key, &limit))).await;
            if scans.is_empty() || scans.contains(&false) {
                tracing::warn!(
                    "rule {name:?} may forget keys that stay idle until its old limit would have refilled them, \
                         since Redis was not scanned to the end; it has to be up, and to allow this user SCAN"
                );
            }
        }
    });
}

/// Returns whether it came to the end.
async fn scan(runner: &Runner, key: Vec<u8>, limit: &ScriptQuota) -> bool {
    let (mut cursor, mut retries) = (0, 0..RETRIES);
    loop {
        match runner.send(runner.step(key.clone(), limit, ScriptOp::Prolong { cursor })).await {
            Ok(Finding::Fits { before, .. }) if before.frees == 0 => return true,
            Ok(Finding::Fits { before, .. }) => cursor = before.frees,
            Err(_) if retries.next().is_some() => tokio::time::sleep(Duration::from_secs(1)).await,
            _ => return false,
        }
        tokio::time::sleep(PAUSE).await;
    }
}
