//! What is sent to the script and what comes back. Unlike the stored values, this may change with
//! any release, since each release brings its own script.

use std::sync::LazyLock;

use smallvec::SmallVec;

use super::state::{KeyState, Kind, ScriptQuota};
use crate::redis::transport::call::{Call, Script};

pub(in crate::redis) static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    let source = include_str!("script.lua");
    Script { source, digest: redis::Script::new(source).get_hash().to_owned(), reply_size: RECORD_SIZE, probe: PROBE }
});

/// `SET ... XX` of a key that does not exist fails wherever a write would, and writes nothing.
const PROBE: &str = "redis.call('TIME') redis.call('GET', KEYS[1]) redis.call('SET', KEYS[1], '', 'XX')";

/// Four bytes, then eight doubles: `STEP` in the script.
const STEP_SIZE: usize = 4 + 8 * 8;
/// Seven doubles: `RECORD` in the script.
const RECORD_SIZE: usize = 7 * 8;

pub(in crate::redis) type Records = SmallVec<[Record; 1]>;

#[derive(Clone, Copy)]
pub(in crate::redis) enum Op {
    /// Charges `cost`, and up to `extra` more for a lease. A shadow's refusal spares its group.
    Take {
        cost: u64,
        extra: u64,
        shadow: bool,
    },
    Peek {
        cost: u64,
    },
    Refund {
        units: u64,
    },
    /// Gives back units of the charge that left the state `after`, as far as that is safe.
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
    pub fn new(key: Vec<u8>, shape: &ScriptQuota, op: Op, now: Option<u64>) -> Self {
        let (code, units, [x, y, z]) = match op {
            Op::Take { cost, extra, .. } => (0, cost, [extra, 0, 0]),
            Op::Peek { cost } => (1, cost, [0; 3]),
            Op::Refund { units } => (2, units, [0; 3]),
            Op::Undo { units, after } => (3, units, [after.time, after.used, after.carry]),
            Op::Reset => (4, 0, [0; 3]),
        };
        let kind = match shape.kind {
            Kind::Bucket | Kind::Leaky => 0,
            Kind::Fixed => 1,
            Kind::Sliding => 2,
            Kind::Log => 3,
        };
        let flag = matches!((op, shape.kind), (Op::Take { shadow: true, .. }, _) | (Op::Undo { .. }, Kind::Leaky));
        let mut packed = [0; STEP_SIZE];
        packed[..3].copy_from_slice(&[code, kind, flag.into()]);
        // `units` alone can be too large to be exact, and then it is far above any capacity.
        let numbers = [shape.count, shape.period, shape.capacity, units, x, y, z].map(|n| n as f64);
        let numbers = std::iter::once(now.map_or(-1.0, |now| now as f64)).chain(numbers);
        for (bytes, number) in packed[4..].chunks_exact_mut(8).zip(numbers) {
            bytes.copy_from_slice(&number.to_le_bytes());
        }
        Self { key, packed, is_check: matches!(op, Op::Take { .. } | Op::Peek { .. }) }
    }

    pub fn key(&self) -> &[u8] {
        &self.key
    }
}

/// The call that charges `steps` all or nothing.
pub(in crate::redis) fn group(steps: impl IntoIterator<Item = Step>) -> Call {
    let (mut call, mut steps) = (Call { sheddable: true, ..Call::default() }, steps.into_iter().peekable());
    while let Some(Step { key, mut packed, is_check }) = steps.next() {
        packed[3] = steps.peek().is_none().into();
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
                units @ 0.0.. => Record::Fits { units: units as u64, before },
                _ => Record::Foreign,
            }
        })
        .collect()
}
