//! Where more than one answer is right. The model then goes each way, and the store must follow one. No step is skipped.
//!
//! Of the other differences that the manual states, scripts meet none. They have no outage and fill no table, and their
//! limits are at most 10, so that a lease ("the request's cost plus a tenth of what the bucket has left") is exact.
//!
//! Redis differs in three more ways. `redis.md`, `recipes/fair-shares.md` and `redis-internals.md` state them:
//!
//! - A changed limit holds from a key's last charge, and elsewhere from the reload. `edits.rs` models both exactly.
//! - A client's count under a fair rule outlasts a change of the limit that starts it fresh in a table: see `shares.rs`.
//! - [`Leeway::RepeatLocksOut`].

/// The least and the most that a figure can be.
pub type Span = [u64; 2];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leeway {
    /// `redis-internals.md`, of a cached denial: "A settlement, refund or reset ends it at once on its own server, and
    /// goes unnoticed on the others."
    CachedDenial,
    /// `guarantees.md`, of an hour: "For as long after a reset, earlier permits give nothing back."
    OldReset,
    /// `guarantees.md`: "Some edits move a rule's usage to another table." `carry.rs` has the bounds.
    Carry,
    /// In Redis, the repeat of a settlement starts a lockout if the failures are at the limit, in case the first reply was
    /// lost. It shows once a limit has been lowered.
    RepeatLocksOut,
    /// `recipes/fair-shares.md` says when nobody is cut, and not who is cut otherwise. The stores must agree on that.
    OverShare,
}

/// The way taken at each case that one step has met.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choices {
    ways: Vec<bool>,
    met: usize,
    pub taken: Vec<Leeway>,
}

impl Choices {
    pub fn take(&mut self, leeway: Leeway) -> bool {
        self.met += 1;
        self.ways.resize(self.ways.len().max(self.met), false);
        self.taken.extend(self.ways[self.met - 1].then_some(leeway));
        self.ways[self.met - 1]
    }

    /// Whether a figure is above `level`.
    pub fn is_above(&mut self, [least, most]: Span, level: u64) -> bool {
        least > level || (most > level && self.take(Leeway::Carry))
    }

    /// The choices for another go at the same step, until all have been tried.
    pub fn next(&self) -> Option<Self> {
        let last = self.ways.iter().rposition(|way| !way)?;
        Some(Self { ways: [&self.ways[..last], &[true]].concat(), ..Self::default() })
    }
}
