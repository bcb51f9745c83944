//! An engine whose table lies in a file.

use std::path::Path;

use super::{Blueprint, Engine, with_meter};
use crate::{
    Algorithm, Clock, Error,
    algorithm::{Bucket, Fixed, Sliding},
    store::{
        file::{MeterCalls, Opening, TableFile, Upkeep},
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
        let file = Opening { path, quota, max_keys: blueprint.max_keys, manual_clock, meter, observes }.open()?;
        let (storage, timeline, upkeep) = (file.storage(), file.timeline(), Box::new(Upkeep::start(file)));
        let began = timeline.now();
        Ok(Self { upkeep: Some(upkeep), ..Self::from_parts(blueprint, timeline, began, storage, Logs::default()) })
    }

    /// The file that the table lies in, if any. It then holds the quota, and puts changes in order.
    pub(crate) fn file(&self) -> Option<&TableFile> {
        self.upkeep.as_ref().map(|upkeep| &upkeep.file)
    }
}
