//! What the transport carries: calls of one script, and their replies.

use smallvec::SmallVec;

/// A Lua script that takes any number of keys and one argument, and returns one string.
///
/// Calls can be joined: given their keys and arguments end to end, it returns their replies end to end.
pub(in crate::redis) struct Script {
    pub source: &'static str,
    pub digest: String,
    /// The length of the reply for each key.
    pub reply_size: usize,
    /// A short script that changes nothing, and fails wherever `source` would.
    pub probe: &'static str,
}

/// Keys that the script must see in one run. On a sharded Redis they share a slot.
#[derive(Default)]
pub(in crate::redis) struct Call {
    pub keys: SmallVec<[Vec<u8>; 1]>,
    pub argument: Argument,
    /// Whether it is the first to be dropped, unsent, when too many calls are waiting. It is also
    /// dropped when it has waited too long, or its caller has gone.
    pub sheddable: bool,
}

pub(in crate::redis) type Argument = SmallVec<[u8; 96]>;
pub(in crate::redis) type Reply = SmallVec<[u8; 64]>;

/// Why a call has no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::redis) enum Failure {
    /// Redis is down, late or refusing. It may have run the call.
    Unavailable,
    /// This server had too many calls waiting. The call was not sent.
    Overloaded,
}
