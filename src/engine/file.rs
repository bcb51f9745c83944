//! An engine whose table lies in a file.

use std::{path::Path, sync::Arc};

use super::{Engine, Plan, with_meter};
use crate::{
    Algorithm, Clock, Error,
    algorithm::{Bucket, Fixed, Sliding},
    clock::Timeline,
    store::{
        file::{MeterCalls, Opening, clock_with_upkeep},
        log::Logs,
    },
};

impl Engine {
    /// Opens or creates the file at `path`. One that exists keeps the quota that it has.
    pub(crate) fn on_file(plan: &Plan, clock: Option<Clock>, path: &Path, observes: bool) -> Result<Self, Error> {
        let quota = plan.quota;
        let meter = with_meter!(quota.algorithm(), M => MeterCalls::of::<M>(), log => {
            let why = "sliding-log cannot be kept in a file; use sliding-window, or keep it in Redis";
            return Err(quota.error(crate::ErrorKind::InvalidSetting, why));
        });
        plan.settings(0)?;
        let other_clock =
            || Error::new("a table in a file has its own clock; leave the clock out, or give a ManualClock");
        let manual_clock = clock.map(|clock| clock.into_manual().ok_or_else(other_clock)).transpose()?;
        let file = Arc::new(Opening { path, quota, max_keys: plan.max_keys, manual_clock, meter, observes }.open()?);
        // The file's time is already Unix time.
        let timeline = Timeline::new(clock_with_upkeep(Arc::clone(&file)), false);
        let (storage, began) = (file.storage(), timeline.now());
        let plan = Plan { max_keys: file.description.max_keys, ..*plan };
        Ok(Self { file: Some(file), ..Self::from_parts(&plan, timeline, began, storage, Logs::default()) })
    }
}
