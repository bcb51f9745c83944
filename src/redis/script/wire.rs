//! What is sent to the script and what comes back. Unlike the stored values, this may change with
//! any release, since each release brings its own script.

use std::sync::LazyLock;

use smallvec::SmallVec;

use super::quota::{Kind, ScriptQuota};
use super::state::KeyState;
use crate::redis::transport::call::{Call, Script};

pub(in crate::redis) static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    let source = include_str!("script.lua");
    Script { source, digest: redis::Script::new(source).get_hash().to_owned(), reply_size: RECORD_SIZE, probe: PROBE }
});

/// `SET ... XX` of a key that does not exist fails wherever a write would, and writes nothing.
const PROBE: &str = "redis.call('TIME') redis.call('GET', KEYS[1]) redis.call('SET', KEYS[1], '', 'XX')";

/// Five bytes, then eight doubles: `STEP` in the script.
const STEP_SIZE: usize = 5 + 8 * 8;
/// Seven doubles: `RECORD` in the script.
const RECORD_SIZE: usize = 7 * 8;

pub(in crate::redis) type Records = SmallVec<[Record; 1]>;

/// A cost that is to be decided.
#[derive(Clone, Copy)]
pub(in crate::redis) struct Ask {
    pub cost: u64,
    /// Whether its refusal spares its group.
    pub shadow: bool,
    /// The longest that it may be held in a queue, in nanoseconds.
    pub max_delay: u64,
}

#[derive(Clone, Copy)]
pub(in crate::redis) enum ScriptOp {
    /// Charges the cost if it fits, and up to `extra` more for a lease.
    Take {
        ask: Ask,
        extra: u64,
    },
    /// The cost has to fit for its group to be charged, but is not charged itself.
    Condition(Ask),
    Peek(Ask),
    /// Charges units whether or not they fit.
    Charge {
        units: u64,
    },
    Refund {
        units: u64,
    },
    /// Gives back units of the charge that left the state `after`, as far as that charge still counts.
    Settle {
        units: u64,
        after: KeyState,
    },
    /// As `Settle`, but a place in a queue comes back only if nobody has lined up behind it.
    Undo {
        units: u64,
        after: KeyState,
    },
    Reset,
}

/// One operation on one key.
pub(in crate::redis) struct Step {
    key: Vec<u8>,
    packed: [u8; STEP_SIZE],
    /// Whether it only asks for admission. The others correct what a key has used.
    is_check: bool,
}

impl Step {
    /// `now` is in Unix microseconds; without it the script reads the server's clock.
    pub fn new(key: Vec<u8>, limit: &ScriptQuota, op: ScriptOp, now: Option<u64>) -> Self {
        let is_queue = limit.kind == Kind::Leaky;
        let decide = |code, ask: Ask, extra| {
            let patience = if is_queue && ask.max_delay < u64::MAX { ask.max_delay / 1_000 + 1 } else { 0 };
            (code, ask.shadow, ask.cost, [extra, patience, 0])
        };
        let (code, flag, units, [x, y, z]) = match op {
            ScriptOp::Take { ask, extra } => decide(0, ask, extra),
            ScriptOp::Condition(ask) => decide(1, ask, 0),
            ScriptOp::Peek(ask) => decide(2, ask, 0),
            ScriptOp::Charge { units } => (3, false, units, [0; 3]),
            ScriptOp::Refund { units } => (4, false, units, [0; 3]),
            ScriptOp::Settle { units, after } => (5, false, units, [after.time, after.used, after.carry]),
            ScriptOp::Undo { units, after } => (5, is_queue, units, [after.time, after.used, after.carry]),
            ScriptOp::Reset => (6, false, 0, [0; 3]),
        };
        let kind = match limit.kind {
            Kind::Bucket | Kind::Leaky | Kind::Lockout => 0,
            Kind::Fixed => 1,
            Kind::Sliding => 2,
            Kind::Concurrent => 3,
            Kind::Log => 4,
        };
        let mut packed = [0; STEP_SIZE];
        packed[..4].copy_from_slice(&[code, kind, limit.adjustable.into(), flag.into()]);
        // `units` alone can be too large to be exact, and then it is far above any capacity.
        let numbers = [limit.count, limit.period, limit.capacity, units, x, y, z].map(|n| n as f64);
        let numbers = std::iter::once(now.map_or(-1.0, |now| now as f64)).chain(numbers);
        for (bytes, number) in packed[5..].chunks_exact_mut(8).zip(numbers) {
            bytes.copy_from_slice(&number.to_le_bytes());
        }
        Self { key, packed, is_check: matches!(op, ScriptOp::Take { .. } | ScriptOp::Condition(_) | ScriptOp::Peek(_)) }
    }

    pub fn key(&self) -> &[u8] {
        &self.key
    }
}

/// The call that charges `steps` all or nothing.
pub(in crate::redis) fn group(steps: impl IntoIterator<Item = Step>) -> Call {
    let (mut call, mut steps) = (Call { sheddable: true, ..Call::default() }, steps.into_iter().peekable());
    while let Some(Step { key, mut packed, is_check }) = steps.next() {
        packed[4] = steps.peek().is_none().into();
        call.keys.push(key);
        call.argument.extend_from_slice(&packed);
        call.sheddable &= is_check;
    }
    call
}

/// What one step found, before its own charge.
#[derive(Clone, Copy)]
pub(in crate::redis) enum Record {
    /// The cost fits. These units are charged, unless another step of the group was refused.
    Fits {
        units: u64,
        before: KeyState,
    },
    Refused(KeyState),
    /// The cost fits, but would be held in the queue for longer than the caller can wait.
    TooLate(KeyState),
    /// The key holds something that the script did not write, and was left alone.
    Foreign,
}

/// The records in a reply.
pub(in crate::redis) fn records(bytes: &[u8]) -> Records {
    bytes
        .as_chunks::<RECORD_SIZE>()
        .0
        .iter()
        .map(|record| {
            let fields = record.as_chunks::<8>().0;
            let number = |index: usize| f64::from_le_bytes(fields[index]);
            let before = KeyState::from_words(std::array::from_fn(|index| number(index + 1) as u64));
            match number(0) {
                -1.0 => Record::Refused(before),
                -2.0 => Record::TooLate(before),
                units @ 0.0.. => Record::Fits { units: units as u64, before },
                _ => Record::Foreign,
            }
        })
        .collect()
}
