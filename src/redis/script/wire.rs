//! What is sent to the script and what comes back. Unlike the stored values, this may change with
//! any release, since each release brings its own script.

use std::sync::LazyLock;

use redis::{Cmd, Value};
use smallvec::SmallVec;

use super::state::{KeyState, Kind, ScriptQuota};

const SOURCE: &str = include_str!("script.lua");
static DIGEST: LazyLock<String> = LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// Four bytes, then eight doubles: `STEP` in the script.
const STEP_SIZE: usize = 4 + 8 * 8;
/// Seven doubles: `RECORD` in the script.
const RECORD_SIZE: usize = 7 * 8;

pub(in crate::redis) type Steps = Vec<Step>;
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
    Probe,
}

/// One operation on one key.
pub(in crate::redis) struct Step {
    key: Vec<u8>,
    packed: [u8; STEP_SIZE],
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
            Op::Probe => (5, 0, [0; 3]),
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
        Self { key, packed }
    }

    pub fn probe(key: Vec<u8>) -> Self {
        let shape = ScriptQuota { kind: Kind::Bucket, count: 1, period: 1, capacity: 1 };
        Self::new(key, &shape, Op::Probe, None)
    }

    pub fn key(&self) -> &[u8] {
        &self.key
    }

    pub fn end_group(&mut self) {
        self.packed[3] = 1;
    }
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

#[derive(Clone, Copy)]
pub(in crate::redis) enum Script {
    Digest,
    /// Also leaves the script in the server's cache.
    Source,
}

pub(in crate::redis) fn command<'a>(script: Script, steps: impl Iterator<Item = &'a Step> + Clone) -> Cmd {
    let (verb, script) = match script {
        Script::Digest => ("EVALSHA", DIGEST.as_str()),
        Script::Source => ("EVAL", SOURCE),
    };
    let count = steps.clone().count();
    let size: usize = steps.clone().map(|step| step.key.len() + STEP_SIZE).sum();
    let mut command = Cmd::with_capacity(count + 4, size + script.len() + 16);
    let mut packed = Vec::with_capacity(count * STEP_SIZE);
    command.arg(verb).arg(script).arg(count);
    for step in steps {
        command.arg(&step.key[..]);
        packed.extend_from_slice(&step.packed);
    }
    command.arg(packed);
    command
}

/// The records in a reply; none if it is of another type.
pub(in crate::redis) fn records(reply: &Value) -> impl Iterator<Item = Record> {
    let bytes = match reply {
        Value::BulkString(bytes) => &bytes[..],
        _ => &[],
    };
    bytes.as_chunks::<RECORD_SIZE>().0.iter().map(|record| {
        let fields = record.as_chunks::<8>().0;
        let number = |index: usize| f64::from_le_bytes(fields[index]);
        let before = KeyState::from_words(std::array::from_fn(|index| number(index + 1) as u64));
        match number(0) {
            -1.0 => Record::Refused(before),
            units @ 0.0.. => Record::Fits { units: units as u64, before },
            _ => Record::Foreign,
        }
    })
}
