//! What a file needs of its algorithm, with the algorithm's type erased.

use crate::{
    Error, Quota,
    algorithm::{Meter, WORDS},
    clock::Timeline,
    store::{Storage, settings::SettingsCell},
};

#[derive(Clone, Copy)]
pub(crate) struct MeterCalls {
    /// The settings of a table that begins with this quota at this time.
    pub(super) first_settings: fn(&Quota, u64) -> Result<[u64; WORDS], Error>,
    /// Whether a table that began with the first quota can change to the second.
    pub(super) can_change: fn(&Quota, &Quota) -> Result<(), Error>,
    pub(super) is_sound: fn(&SettingsCell, &Quota, Option<Quota>) -> bool,
    pub(super) floor_after: fn(&SettingsCell, &Quota, u64, u64) -> Option<u64>,
    pub(super) restate: fn(&Storage, u64) -> Result<bool, Error>,
    pub(super) change: fn(&SettingsCell, Quota, &Timeline) -> Result<(), Error>,
    pub(super) finish_change: fn(&SettingsCell, &Timeline),
}

impl MeterCalls {
    pub(crate) fn of<M: Meter>() -> Self {
        Self {
            first_settings: |quota, now| Ok(M::new(quota, now)?.to_words()),
            can_change: |first, quota| M::new(first, 0)?.changed(quota).map(drop),
            is_sound: SettingsCell::is_sound::<M>,
            floor_after: SettingsCell::floor_after::<M>,
            restate: Storage::restate::<M>,
            change: SettingsCell::change::<M>,
            finish_change: SettingsCell::finish_change::<M>,
        }
    }
}
