//! What is sent to the script and what comes back. Unlike the stored values, this may change with
//! any release, since each release brings its own script.

use std::sync::LazyLock;

use smallvec::SmallVec;

use super::quota::{Kind, ScriptQuota};
use super::state::KeyState;
use crate::Clock;
use crate::limiter::share::Curve;
use crate::policy::permit::Ticket;
use crate::redis::transport::call::{Argument, Call, Script};

pub(in crate::redis) static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    let source = include_str!("script.lua");
    Script { source, digest: redis::Script::new(source).get_hash().to_owned(), reply_size: FINDING_SIZE, probe: PROBE }
});

/// `SET ... XX` of a key that does not exist fails wherever a write would, and writes nothing.
const PROBE: &str = "redis.call('TIME') redis.call('GET', KEYS[1]) redis.call('SET', KEYS[1], '', 'XX')";

/// Seven doubles.
const FINDING_SIZE: usize = 7 * 8;

pub(in crate::redis) type Findings = SmallVec<[Finding; 1]>;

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
    /// Makes the key hold at least this state, unless its window has ended. A time of zero is now.
    Raise(KeyState),
    /// Scans a batch of the keys that begin as this one does before its hash tag, and makes each last until the limit
    /// has refilled it. The finding's `frees` is the next cursor.
    Prolong {
        cursor: u64,
    },
    /// Adds a ticket to a record of permits, if that has room and the group is charged.
    Issue(Ticket),
    Withdraw(Ticket),
    /// Removes a ticket. If that is a repeat, the rest of the group changes nothing. If the bucket has been reset
    /// since the check, it gives nothing back.
    Redeem(Ticket),
    /// Notes a reset in a record of permits, if it has any tickets or `always`.
    Mark {
        always: bool,
    },
}

/// Reads where a key stands.
pub(in crate::redis) const LOOK: ScriptOp = ScriptOp::Peek(Ask { cost: 0, shadow: false, max_delay: u64::MAX });

/// One operation on one key.
#[derive(Clone)]
pub(in crate::redis) struct Step {
    key: Vec<u8>,
    pub limit: ScriptQuota,
    pub op: ScriptOp,
    /// In Unix microseconds. Without it the script reads the server's clock.
    now: Option<u64>,
    /// For the count of a fair rule's client: the points of its curve, and the client's handicap.
    curve: Option<Box<[f64; 4]>>,
}

impl Step {
    pub fn new(key: Vec<u8>, limit: &ScriptQuota, op: ScriptOp) -> Self {
        Self { key, limit: *limit, op, now: None, curve: None }
    }

    /// Gives the step the time of `clock`, if that is manual.
    pub fn now(self, clock: &Clock) -> Self {
        Self { now: clock.is_manual().then(|| clock.read() / 1_000), ..self }
    }

    /// Makes this the step of a client's count. Where it decides a cost, it has to follow that of the shared bucket.
    pub fn on_curve(self, &(Curve { low, high, slope, .. }, handicap): &(Curve, f32)) -> Self {
        Self { curve: Some(Box::new([low, high, slope, handicap.into()])), ..self }
    }

    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Appends the step as the script's loop unpacks it. The `last` one ends its group.
    fn pack(&self, last: bool, bytes: &mut Argument) {
        let ScriptQuota { kind, adjustable, count, period, capacity } = self.limit;
        let kind_name = match kind {
            Kind::Bucket | Kind::Leaky | Kind::Lockout => "bucket",
            Kind::Fixed => "fixed",
            Kind::Sliding => "sliding",
            Kind::Concurrent => "concurrent",
            Kind::Log => "log",
            Kind::Permits => "permits",
            Kind::Fading => "fading",
        };
        let of = |cost| Ask { cost, shadow: false, max_delay: u64::MAX };
        let of_charge = |after: KeyState| [after.time, after.used, after.carry];
        let of_ticket = |ticket: Ticket| [ticket.id >> 12, ticket.mark, ticket.until];
        let (op_name, ask, extra, charge) = match self.op {
            ScriptOp::Take { ask, extra } => ("take", ask, extra, None),
            ScriptOp::Condition(ask) => ("condition", ask, 0, None),
            ScriptOp::Peek(ask) => ("peek", ask, 0, None),
            // An adjustable bucket keeps the time that it owes, and units take none at a rate of zero.
            ScriptOp::Charge { .. } if adjustable && kind_name == "bucket" && count == 0 => ("charge", of(0), 0, None),
            ScriptOp::Charge { units } => ("charge", of(units), 0, None),
            ScriptOp::Refund { units } => ("refund", of(units), 0, None),
            ScriptOp::Undo { units, after } if kind == Kind::Leaky => ("leave", of(units), 0, Some(of_charge(after))),
            ScriptOp::Settle { units, after } | ScriptOp::Undo { units, after } => {
                ("settle", of(units), 0, Some(of_charge(after)))
            }
            ScriptOp::Raise(state) => ("raise", of(1), 0, Some(of_charge(state))),
            ScriptOp::Prolong { cursor } => ("prolong", of(1), cursor, None),
            ScriptOp::Reset => ("reset", of(0), 0, None),
            ScriptOp::Issue(ticket) => ("take", Ask { shadow: true, ..of(1) }, 0, Some(of_ticket(ticket))),
            ScriptOp::Withdraw(ticket) => ("withdraw", of(1), 0, Some(of_ticket(ticket))),
            ScriptOp::Redeem(ticket) => ("redeem", of(1), 0, Some(of_ticket(ticket))),
            ScriptOp::Mark { always } => ("mark", of(1), always.into(), Some([0; 3])),
        };
        let patience = (kind == Kind::Leaky && ask.max_delay < u64::MAX).then_some(ask.max_delay / 1_000);
        // A cost alone can be too large to be exact, and then it is far above any capacity.
        let numbers = [self.now, Some(count), Some(period), Some(capacity), Some(ask.cost), Some(extra), patience];
        let double = |number: Option<u64>| number.map_or(-1.0, |number| number as f64).to_le_bytes();
        let start = bytes.len();
        bytes.push(0);
        bytes.extend_from_slice(numbers.map(double).as_flattened());
        for name in [op_name, kind_name] {
            bytes.extend_from_slice(name.as_bytes());
            bytes.push(0);
        }
        bytes.extend([adjustable, ask.shadow, last, self.curve.is_some()].map(u8::from));
        if let Some(charge) = charge {
            bytes.extend_from_slice(charge.map(Some).map(double).as_flattened());
        }
        if let Some(curve) = &self.curve {
            bytes.extend_from_slice(curve.map(f64::to_le_bytes).as_flattened());
        }
        let is_plain = op_name == "take" && kind_name == "bucket" && !adjustable && extra == 0 && patience.is_none();
        if is_plain && start == 0 && last && ask.cost > 0 && count > 0 {
            // It asks for the script's short path.
            bytes[start] = bytes.len() as u8;
        }
    }
}

/// The call that charges `steps` all or nothing.
pub(in crate::redis) fn group(steps: impl IntoIterator<Item = Step>) -> Call {
    let (mut call, mut steps) = (Call { sheddable: true, ..Call::default() }, steps.into_iter().peekable());
    while let Some(step) = steps.next() {
        step.pack(steps.peek().is_none(), &mut call.argument);
        // The other operations correct what a key has used.
        call.sheddable &=
            matches!(step.op, ScriptOp::Take { .. } | ScriptOp::Condition(_) | ScriptOp::Peek(_) | ScriptOp::Raise(_));
        call.keys.push(step.key);
    }
    call
}

/// What one step found, before its own charge.
#[derive(Clone, Copy)]
pub(in crate::redis) enum Finding {
    /// The cost fits. These units are charged, unless another step of the group was refused.
    Fits {
        units: u64,
        before: KeyState,
    },
    Refused(KeyState),
    /// The cost fits, but would be held in the queue for longer than the caller can wait.
    TooLate(KeyState),
    /// The ticket had been handed in before.
    Repeat(KeyState),
    /// The key holds something that the script did not write, and was left alone.
    Foreign,
}

/// What each step found, from a reply.
pub(in crate::redis) fn findings(bytes: &[u8]) -> Findings {
    bytes
        .as_chunks::<FINDING_SIZE>()
        .0
        .iter()
        .map(|finding| {
            let fields = finding.as_chunks::<8>().0;
            let number = |index: usize| f64::from_le_bytes(fields[index]);
            let before = KeyState::from_words(std::array::from_fn(|index| number(index + 1) as u64));
            match number(0) {
                -1.0 => Finding::Refused(before),
                -2.0 => Finding::TooLate(before),
                -4.0 => Finding::Repeat(before),
                units @ 0.0.. => Finding::Fits { units: units as u64, before },
                _ => Finding::Foreign,
            }
        })
        .collect()
}
