//! A fixed window's state, unpacked.
//!
//! A state is nearly always just a height on the staircase. But the end of a window in which the
//! count was lowered clears all that the old count allowed, and a key that overdraws the new count
//! must not be let off with that. Its state also records where its overdraft begins:
//!
//! ```text
//! 110, width: u6, top: 54 - width bits, allowed: width bits
//! ```
//!
//! No other state begins with those three bits until the staircase is half spent.

use std::ops::Range;

const RECORDS: Range<u64> = 0b110 << 60..0b111 << 60;
const PAYLOAD_BITS: u32 = 54;
/// From this floor on, every state is a plain height.
const HALF_SPENT: u64 = 1 << 62;

#[derive(Clone, Copy)]
pub(super) struct Height {
    /// The floor at the time of the key's charges, plus what it has used.
    pub(super) top: u64,
    /// The units that are no overdraft, if those are fewer than the window's end clears. The count is
    /// allowed in any case.
    pub(super) allowed: Option<u64>,
}

impl Height {
    pub(super) fn plain(top: u64) -> Self {
        Self { top, allowed: None }
    }

    /// Whether `state` may be more than a plain height.
    #[inline(always)]
    pub(super) fn may_be_record(state: u64) -> bool {
        state >= RECORDS.start
    }

    pub(super) fn unpack(state: u64, floor: u64) -> Self {
        if floor >= HALF_SPENT || !RECORDS.contains(&state) {
            return Self::plain(state);
        }
        let (width, payload) = (state >> PAYLOAD_BITS & 63, state & ((1 << PAYLOAD_BITS) - 1));
        Self { top: payload >> width, allowed: Some(payload & ((1 << width) - 1)) }
    }

    /// `None` if the two numbers are too long for one word.
    pub(super) fn record(top: u64, allowed: u64) -> Option<u64> {
        let width = u64::BITS - allowed.leading_zeros();
        (top >> PAYLOAD_BITS.checked_sub(width)? == 0)
            .then(|| RECORDS.start | u64::from(width) << PAYLOAD_BITS | top << width | allowed)
    }

    /// The state for a plain height. A debt of 2^61 units or more may be rounded down.
    pub(super) fn pack(top: u64, floor: u64) -> u64 {
        if floor < HALF_SPENT && RECORDS.contains(&top) { RECORDS.start - 1 } else { top }
    }
}
