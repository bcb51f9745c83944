//! One key's two words, and the changes that can be made to them.

use crate::sync::{AtomicU64, Ordering};

/// The low bits of a key word, which count the slot's owners.
const GENERATION: u64 = 0xFFFF;

/// The top bit of a state word. It is never masked.
pub(super) const PENDING: u64 = 1 << 63;

/// 2^64 divided by the golden ratio: odd, and it spreads every bit upwards.
pub(crate) const MIX: u64 = 0x9E37_79B9_7F4A_7C15;

/// The 48 bits of a hash that a slot keeps, in their place in the key word.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint(u64);

impl Fingerprint {
    #[inline(always)]
    pub(super) fn of(hash: u64) -> Self {
        Self(hash << 16)
    }

    /// Shifts into `later` one bit for each of `slots`, the first lowest: whether it hints at this.
    ///
    /// Which slot matches is a coin toss, so a branch would be mispredicted. The compiler turns
    /// even an "unpredictable" selection back into one, but it leaves arithmetic alone.
    #[inline(always)]
    pub(super) fn hints(self, slots: &[Slot], later: u32) -> u32 {
        slots.iter().rev().fold(later, |bits, slot| 2 * bits + u32::from(slot.hints_at(self)))
    }

    #[inline(always)]
    fn is_in(self, key: u64) -> bool {
        key ^ self.0 <= GENERATION
    }
}

/// All zeroes is a vacant slot.
#[derive(Debug, Default)]
pub(super) struct Slot {
    /// `fingerprint: u48, generation: u16`. The generation rises with each claim.
    key: AtomicU64,
    /// `pending: u1, state: u63`, XORed with [`mask`] of the key word. So a CAS that was prepared
    /// for one owner fails under the next, even if both have the same state.
    word: AtomicU64,
}

#[inline(always)]
fn mask(key: u64) -> u64 {
    key.wrapping_mul(MIX) >> 1
}

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Vacant,
    /// The state of the key in the key word, above zero.
    Live(u64),
    /// Set aside for the key in the key word. Any thread with that key may commit or withdraw it.
    Pending,
    /// Set aside by a thread that has yet to write the key word. Only that thread can change it.
    Claimed,
}

impl Slot {
    /// Whether the key word has `fingerprint`. Only a hint until [`read`](Self::read) confirms it.
    #[inline(always)]
    pub(super) fn hints_at(&self, fingerprint: Fingerprint) -> bool {
        // Acquire pairs with the store in `claim`: who finds a key gone sees the mark left for it.
        fingerprint.is_in(self.key.load(Ordering::Acquire))
    }

    /// The state, or zero if the slot is vacant, or a value above every state if it is set aside.
    /// It can be anything while the slot changes hands, so it is only a hint.
    #[inline(always)]
    pub(super) fn glance(&self) -> u64 {
        // Acquire, as in `read`, keeps the state word from being older than the key word.
        let key = self.key.load(Ordering::Acquire);
        self.word.load(Ordering::Acquire) ^ mask(key)
    }

    /// Both words as they were at one moment, or `None` if the owner changed meanwhile.
    #[inline(always)]
    pub(super) fn read(&self) -> Option<Seen<'_>> {
        // Pairs with the store in `claim`: the state word is at least as new as this key word.
        let key = self.key.load(Ordering::Acquire);
        // Pairs with `swap`: a later owner's state word brings that owner's key word with it.
        let word = self.word.load(Ordering::Acquire);
        (self.key.load(Ordering::Acquire) == key).then_some(Seen { slot: self, key, word })
    }
}

/// A slot that a key may have.
#[derive(Clone, Copy)]
pub(crate) struct Guess<'a>(&'a Slot);

impl<'a> Guess<'a> {
    /// The first slot that hints at `fingerprint`, or else the last. A vacated slot keeps its key
    /// word, and a key that returns takes the first vacant one.
    #[inline(always)]
    pub(super) fn among<const N: usize>(slots: &'a [Slot; N], fingerprint: Fingerprint) -> Self {
        Self(&slots[fingerprint.hints(&slots[..N - 1], 1).trailing_zeros() as usize % N])
    }

    /// Whether [`confirm`](Self::confirm) is likely to succeed.
    #[inline(always)]
    pub(crate) fn is_likely(self, hash: u64) -> bool {
        self.0.hints_at(Fingerprint::of(hash))
    }

    /// The slot and its state, if the key is live in it.
    #[inline(always)]
    pub(crate) fn confirm(self, hash: u64) -> Option<(Seen<'a>, u64)> {
        let seen = self.0.read().filter(|seen| seen.belongs_to(Fingerprint::of(hash)))?;
        Some((seen, seen.state()?))
    }
}

/// A slot as it was read. Each change succeeds only if the slot is still so.
#[derive(Clone, Copy)]
pub(crate) struct Seen<'a> {
    slot: &'a Slot,
    key: u64,
    word: u64,
}

impl<'a> Seen<'a> {
    #[inline(always)]
    pub(super) fn belongs_to(&self, fingerprint: Fingerprint) -> bool {
        fingerprint.is_in(self.key)
    }

    /// What [`Slot::glance`] gives for this moment.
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
            _ => Content::Claimed,
        }
    }

    /// The state, if the slot is live.
    #[inline(always)]
    pub(super) fn state(&self) -> Option<u64> {
        (self.value().cast_signed() > 0).then_some(self.value())
    }

    /// Whether both are the same claim of the same slot.
    #[inline(always)]
    pub(super) fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.slot, other.slot) && self.key == other.key
    }

    /// Gives the slot's key a new state. Zero vacates the slot.
    #[inline(always)]
    pub(crate) fn set(&self, state: u64) -> bool {
        debug_assert!(state < PENDING);
        self.swap(state ^ mask(self.key))
    }

    /// Takes the slot from its owner and leaves it pending for `fingerprint`.
    #[inline(always)]
    pub(super) fn claim(&self, fingerprint: Fingerprint) -> Option<Seen<'a>> {
        let key = fingerprint.0 | (self.key.wrapping_add(1) & GENERATION);
        let word = PENDING ^ mask(key);
        self.swap(word).then(|| {
            // Pairs with the loads in `hints_at` and `read`.
            self.slot.key.store(key, Ordering::Release);
            Seen { slot: self.slot, key, word }
        })
    }

    #[inline(always)]
    fn swap(&self, word: u64) -> bool {
        // Release pairs with the load in `read`. A thread that loses reads the slot again.
        self.slot.word.compare_exchange(self.word, word, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn live(slot: &Slot, hash: u64, state: u64) -> Seen<'_> {
        assert!(slot.read().unwrap().claim(Fingerprint::of(hash)).unwrap().set(state));
        slot.read().unwrap()
    }

    #[test]
    fn a_change_for_one_owner_fails_under_the_next() {
        let slot = Slot::default();
        for hash in [1, 1, 2, 3] {
            let stale = live(&slot, 1, 5);
            let current = live(&slot, hash, 5);
            assert!(!stale.is(&current) && !stale.set(6));
            assert!(current.set(6));
        }
    }

    #[test]
    fn equal_claims_of_two_slots_differ() {
        let slots = <[Slot; 2]>::default();
        let (first, second) = (live(&slots[0], 1, 5), live(&slots[1], 1, 5));
        assert!(first.is(&slots[0].read().unwrap()) && !first.is(&second));
    }

    #[test]
    fn a_half_made_claim_is_no_state_of_the_last_owner() {
        let slot = Slot::default();
        for hash in 1..100 {
            let last = live(&slot, hash, 5);
            last.claim(Fingerprint::of(hash + 1_000)).unwrap();
            slot.key.store(last.key, Ordering::Relaxed);
            assert_eq!(slot.read().unwrap().content(), Content::Claimed);
        }
    }
}
