//! How the input was read, so that a report can say so and name its doubts.

use std::ptr;

use super::fields::ByRole;

pub const TRACE: &str = "trace";

/// A format, and the field of it that gave the client.
#[derive(Clone, Copy, PartialEq)]
pub struct Origin {
    pub format: &'static str,
    /// Empty if there is no such field.
    pub client: &'static str,
    /// A forwarded field that could be chosen instead, or nothing.
    pub alternative: &'static str,
}

impl Origin {
    pub fn is_trace(&self) -> bool {
        self.format == TRACE
    }
}

#[derive(Default)]
pub struct Survey {
    /// Each origin with its number of requests.
    pub origins: Vec<(Origin, u64)>,
    /// Requests whose time has no zone.
    pub without_zone: u64,
    /// Requests whose duration has no known unit, and the name of its field.
    pub without_unit: (u64, &'static str),
    /// Requests whose client came from a request header or a list of addresses.
    pub forwarded: u64,
    /// Requests with another address just before the client's.
    pub after_address: u64,
    /// Requests with a word just after the client's address.
    pub before_name: u64,
    /// Whether any line had a value in the field that the user chose for a role.
    pub found: ByRole<bool>,
    /// The place in `origins` of the last request.
    last: usize,
}

impl Survey {
    #[inline(always)]
    pub fn count(&mut self, origin: Origin) {
        // Most lines are like the one before, which two pointers tell.
        let same = |last: &Origin| ptr::eq(last.format, origin.format) && ptr::eq(last.client, origin.client);
        match self.origins.get_mut(self.last) {
            Some((last, requests)) if same(last) => *requests += 1,
            _ => self.count_other(origin),
        }
    }

    #[cold]
    fn count_other(&mut self, origin: Origin) {
        let same = |(known, _): &(Origin, u64)| (known.format, known.client) == (origin.format, origin.client);
        self.last = self.origins.iter().position(same).unwrap_or(self.origins.len());
        match self.origins.get_mut(self.last) {
            Some((known, _)) => *known = origin,
            None => self.origins.push((origin, 0)),
        }
        self.origins[self.last].1 += 1;
    }
}
