//! Where a limiter's data lies: its settings, and the sliding log's timestamps.

pub(crate) mod log;
mod settings;

pub(crate) use settings::SettingsCell;
