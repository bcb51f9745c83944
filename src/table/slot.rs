//! One key's two words, and the changes that can be made to them.
//!
//! | State | The state word holds | Who may change it, and to what |
//! |---|---|---|
//! | vacant | zero | any insert: initializing |
//! | initializing | the pending bit, masked for a key word that is yet to be written | the thread that took it over: pending |
//! | pending | the pending bit alone | any thread with that key: live or vacant |
//! | live | a state above zero | any thread with that key: live or vacant; any insert: initializing |

use crate::{
    math::MIX,
    sync::{AtomicU64, Ordering::SeqCst},
};

/// The low bits of a key word, which count the slot's owners.
const GENERATION: u64 = 0xFFFF;

/// The top bit of a state word. It is never masked.
pub(super) const PENDING: u64 = 1 << 63;

/// The key word and the state word.
///
/// - The key word is `fingerprint: u48, generation: u16`. The generation rises with each owner.
/// - The state word is `pending: u1, state: u63`, XORed with [`mask`] of the key word. So a CAS that was
///   prepared for one owner fails under the next, even if both have the same state.
pub(super) type SlotWords = [AtomicU64; 2];

#[inline(always)]
fn mask(key: u64) -> u64 {
    key.wrapping_mul(MIX) >> 1
}

/// The 48 bits of a hash that a slot keeps, in their place in the key word.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    #[inline(always)]
    pub(super) fn of(hash: u64) -> Self {
        Self(hash << 16)
    }

    /// The byte that stands for this fingerprint in a word of tags.
    #[inline(always)]
    pub(super) fn tag(self) -> u8 {
        (self.0.wrapping_mul(MIX) >> 56) as u8
    }

    /// The first slot whose fingerprint matches, or else the last.
    ///
    /// A vacated slot keeps its key word. But a key that returns takes the first vacant slot, so a stale
    /// match seldom hides a live one.
    #[inline(always)]
    pub(super) fn likely_slot<const N: usize>(self, slots: &[SlotWords; N]) -> Slot<'_> {
        // Which slot matches is a coin toss, so a branch would be mispredicted. The compiler turns even an
        // "unpredictable" selection back into a branch, but it leaves a bit mask alone. The last slot's bit is the seed.
        // Subtracting a match takes fewer instructions than adding it, and gives the same trailing zeros.
        let mask = slots[..N - 1].iter().rev().fold(1, |later: i32, slot| 2 * later - i32::from(self.matches(slot)));
        Slot(&slots[mask.trailing_zeros() as usize % N])
    }

    /// Whether the slot's key word has this fingerprint. Only a hint, until [`Slot::load`] confirms it.
    #[inline(always)]
    pub(super) fn matches(self, [key, _]: &SlotWords) -> bool {
        self.is_in(key.load(SeqCst))
    }

    #[inline(always)]
    fn is_in(self, key: u64) -> bool {
        key ^ self.0 <= GENERATION
    }
}

#[derive(Clone, Copy)]
pub(super) struct Slot<'a>(pub(super) &'a SlotWords);

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Vacant,
    Initializing,
    Pending,
    Live(u64),
}

impl<'a> Slot<'a> {
    /// Both words as they were at one moment, or `None` if the owner changed meanwhile.
    #[inline(always)]
    pub(super) fn load(self) -> Option<SlotSnapshot<'a>> {
        let [key_word, state_word] = self.0;
        let (key, word) = (key_word.load(SeqCst), state_word.load(SeqCst));
        (key_word.load(SeqCst) == key).then_some(SlotSnapshot { slot: self, key, word })
    }

    /// The [value](SlotSnapshot::value), which can be anything if the owner changes meanwhile.
    #[inline(always)]
    pub(super) fn load_racy(self) -> u64 {
        let [key_word, state_word] = self.0;
        mask(key_word.load(SeqCst)) ^ state_word.load(SeqCst)
    }
}

/// A slot as it was read. Each change succeeds only if the slot is still so.
#[derive(Clone, Copy)]
pub(crate) struct SlotSnapshot<'a> {
    slot: Slot<'a>,
    key: u64,
    word: u64,
}

impl<'a> SlotSnapshot<'a> {
    #[inline(always)]
    pub(super) fn belongs_to(&self, fingerprint: Fingerprint) -> bool {
        fingerprint.is_in(self.key)
    }

    #[cfg(feature = "file")]
    pub(super) fn key_word(&self) -> u64 {
        self.key
    }

    /// The unmasked state word: zero if vacant, the state if live, and otherwise above every state.
    #[inline(always)]
    pub(super) fn value(&self) -> u64 {
        self.word ^ mask(self.key)
    }

    #[inline(always)]
    pub(super) fn content(&self) -> Content {
        match self.value() {
            0 => Content::Vacant,
            state @ 1..PENDING => Content::Live(state),
            PENDING => Content::Pending,
            _ => Content::Initializing,
        }
    }

    /// The state, if the slot is live.
    #[inline(always)]
    pub(super) fn state(&self) -> Option<u64> {
        (self.value().cast_signed() > 0).then_some(self.value())
    }

    /// Gives the slot's key a new state. Zero vacates the slot.
    #[inline(always)]
    pub(crate) fn set(&self, state: u64) -> bool {
        debug_assert!(state < PENDING);
        self.replace_state_word(state ^ mask(self.key))
    }

    /// Takes the slot from its owner and leaves it pending for `fingerprint`.
    ///
    /// `initialize` runs in between, while no other insert can take the slot.
    #[inline(always)]
    pub(super) fn take_over(&self, fingerprint: Fingerprint, initialize: impl FnOnce(&Self)) -> Option<Self> {
        let key = fingerprint.0 | (self.key.wrapping_add(1) & GENERATION);
        let pending = Self { slot: self.slot, key, word: PENDING ^ mask(key) };
        self.replace_state_word(pending.word).then(|| initialize(&pending))?;
        // A `SeqCst` store would cost as much. This cannot overwrite a later owner, should the slot
        // be recovered from a process that was taken for dead.
        self.slot.0[0].compare_exchange(self.key, key, SeqCst, SeqCst).ok()?;
        Some(pending)
    }

    /// Whether the state word is still as it was.
    #[inline(always)]
    pub(super) fn is_current(&self) -> bool {
        self.slot.0[1].load(SeqCst) == self.word
    }

    #[inline(always)]
    fn replace_state_word(&self, word: u64) -> bool {
        self.slot.0[1].compare_exchange(self.word, word, SeqCst, SeqCst).is_ok()
    }
}

#[cfg(all(test, not(weirgate_loom)))]
mod tests {
    use super::*;

    fn live(words: &SlotWords, hash: u64, state: u64) -> SlotSnapshot<'_> {
        assert!(Slot(words).load().unwrap().take_over(Fingerprint::of(hash), |_| ()).unwrap().set(state));
        Slot(words).load().unwrap()
    }

    #[test]
    fn a_change_for_one_owner_fails_under_the_next() {
        let words = SlotWords::default();
        for hash in [1, 1, 2, 3] {
            let stale = live(&words, 1, 5);
            let current = live(&words, hash, 5);
            assert!(!stale.set(6));
            assert!(current.set(6));
        }
    }

    #[test]
    fn an_initializing_slot_is_no_state_of_the_last_owner() {
        let words = SlotWords::default();
        for hash in 1..100 {
            let check =
                |_: &SlotSnapshot<'_>| assert_eq!(Slot(&words).load().unwrap().content(), Content::Initializing);
            live(&words, hash, 5).take_over(Fingerprint::of(hash + 1_000), check).unwrap();
        }
    }
}
