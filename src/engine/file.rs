//! An engine whose table lies in a file.

use std::{path::Path, sync::Arc};

use super::{Blueprint, Engine, with_meter};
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
    pub(crate) fn on_file(
        blueprint: &Blueprint,
        clock: Option<Clock>,
        path: &Path,
        observes: bool,
    ) -> Result<Self, Error> {
        let quota = blueprint.quota;
        let meter = with_meter!(quota.algorithm(), M => MeterCalls::of::<M>(), log => {
            let why = "sliding-log cannot be kept in a file; use sliding-window, or keep it in Redis";
            return Err(quota.error(crate::ErrorKind::InvalidSetting, why));
        });
        blueprint.settings(0)?;
        let other_clock =
            || Error::new("a table in a file has its own clock; leave the clock out, or give a ManualClock");
        let manual_clock = clock.map(|clock| clock.into_manual().ok_or_else(other_clock)).transpose()?;
        let file =
            Arc::new(Opening { path, quota, max_keys: blueprint.max_keys, manual_clock, meter, observes }.open()?);
        // The file's time is already Unix time.
        let timeline = Timeline::new(clock_with_upkeep(Arc::clone(&file)), false);
        let (storage, began) = (file.storage(), timeline.now());
        Ok(Self { file: Some(file), ..Self::from_parts(blueprint, timeline, began, storage, Logs::default()) })
    }
}
