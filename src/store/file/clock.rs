//! Reads a file's time.

use std::io;

use super::{machine::MachineClock, mapping::Mapping, time::Moment};
use crate::clock::{ManualClock, TimeSource, unix_now};

#[derive(Clone)]
pub(super) struct FileClock {
    pub(super) mapping: Mapping,
    machine: MachineClock,
    /// In a test, what stands in for the file's time.
    manual: Option<ManualClock>,
}

impl FileClock {
    pub(super) fn new(mapping: Mapping, manual: Option<ManualClock>) -> io::Result<Self> {
        Ok(Self { mapping, machine: MachineClock::new()?, manual })
    }

    pub(super) fn moment(&self) -> Moment {
        let wall = unix_now();
        Moment { wall, machine: self.machine.read(true) }
    }
}

impl TimeSource for FileClock {
    fn is_manual(&self) -> bool {
        self.manual.is_some()
    }

    #[inline(always)]
    fn read(&self, in_order: bool) -> u64 {
        match &self.manual {
            None => self.mapping.header().time.at(self.machine.read(in_order)),
            Some(clock) => clock.read(),
        }
    }
}
