//! What the verbs write back.

use std::mem::MaybeUninit;
use std::time::Duration;

use weirgate::{Allowed, Denied, Reason};

use crate::status::{Status, WEIRGATE_DENIED, WEIRGATE_OK};

/// A time that never comes, or a wait without a bound.
pub const WEIRGATE_NEVER: u64 = 0xffff_ffff_ffff_ffff;

/// The request is admitted.
pub const WEIRGATE_REASON_NONE: u32 = 0;
/// The key has used its limit for now.
pub const WEIRGATE_REASON_TOO_FAST: u32 = 1;
/// The cost is above the capacity, so waiting will not help.
pub const WEIRGATE_REASON_NEVER_FITS: u32 = 2;
/// The key is new, and the table has no room for it.
pub const WEIRGATE_REASON_TABLE_FULL: u32 = 3;

/// Where a key stands. Times count from the decision. A verb's `answer` may be null, which saves working them out.
#[repr(C)]
pub struct Answer {
    /// The whole units that the key can still spend.
    pub remaining: u64,
    /// The most that an idle key can spend at once.
    pub capacity: u64,
    /// The units that the key owes beyond its capacity.
    pub overdrawn: u64,
    /// The time until the same request is admitted: zero if it is now, and WEIRGATE_NEVER if it cannot be.
    pub retry_after_ns: u64,
    /// The time until the whole capacity remains.
    pub reset_after_ns: u64,
    /// How long to hold an admitted request: zero but for a leaky bucket or a reservation.
    pub delay_ns: u64,
    /// One of WEIRGATE_REASON_*.
    pub reason: u32,
    /// Zero.
    pub reserved: [u32; 3],
}

/// The record of a charge, for `weirgate_settle`. It is plain data, and good in any process on the same file.
#[repr(C)]
pub struct Receipt {
    pub words: [u64; 2],
}

pub(crate) fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(WEIRGATE_NEVER)
}

impl Answer {
    pub(crate) fn of(outcome: &Result<Allowed, Denied>) -> Self {
        let denied = outcome.as_ref().err();
        Self {
            remaining: outcome.as_ref().map_or_else(Denied::remaining, Allowed::remaining),
            capacity: outcome.as_ref().map_or_else(Denied::capacity, Allowed::capacity),
            overdrawn: outcome.as_ref().map_or_else(Denied::overdrawn, Allowed::overdrawn),
            retry_after_ns: denied.map_or(0, |denied| denied.retry_after().map_or(WEIRGATE_NEVER, nanos)),
            reset_after_ns: nanos(outcome.as_ref().map_or_else(Denied::reset_after, Allowed::reset_after)),
            delay_ns: outcome.as_ref().map_or(0, |allowed| nanos(allowed.delay())),
            reason: match denied.map(Denied::reason) {
                None => WEIRGATE_REASON_NONE,
                Some(Reason::NeverFits) => WEIRGATE_REASON_NEVER_FITS,
                Some(Reason::TableFull) => WEIRGATE_REASON_TABLE_FULL,
                Some(_) => WEIRGATE_REASON_TOO_FAST,
            },
            reserved: [0; 3],
        }
    }
}

#[inline(always)]
pub(crate) fn tell(outcome: Result<Allowed, Denied>, answer: Option<&mut MaybeUninit<Answer>>) -> Status {
    if let Some(answer) = answer {
        answer.write(Answer::of(&outcome));
    }
    if outcome.is_ok() { WEIRGATE_OK } else { WEIRGATE_DENIED }
}
