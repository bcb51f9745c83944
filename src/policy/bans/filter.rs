//! A Bloom filter of one hash, which tells in a few instructions that a client is not banned.
//!
//! A network is entered as its subnets at the next whole byte, which is its *level*. So an IPv4 address takes at most
//! four probes, however many lengths of prefix are banned.
//!
//! All access is Relaxed. The signal orders a new ban's bits before the checks that must find them.

use std::hash::{BuildHasher, Hasher};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::target::Target;
use crate::policy::matching::networks::embedded_ipv4;
use crate::policy::request::Request;
use crate::stable_hash::random_words;

/// 128 KiB, in which 10,000 bans send one probe in a hundred on to the list.
const INDEX_BITS: u32 = 20;
const WORDS: usize = 1 << (INDEX_BITS - 6);

/// In `levels`, a bit for users, and one for each number of bytes that a level leaves out of an address.
const IPV4: u32 = 0xf;
const IPV6_SHIFT: u32 = 8;
const USERS: u32 = 1 << 4;

pub(super) struct Filter {
    bits: Box<[AtomicU64; WORDS]>,
    levels: AtomicU32,
    /// Odd and secret.
    factor: u64,
    hasher: ahash::RandomState,
}

impl Filter {
    pub(super) fn new() -> Self {
        Self::with(random_words::<1>()[0] | 1, ahash::RandomState::new())
    }

    fn with(factor: u64, hasher: ahash::RandomState) -> Self {
        let bits: Box<[_]> = (0..WORDS).map(|_| AtomicU64::new(0)).collect();
        Self { bits: bits.try_into().expect("it has that length"), levels: 0.into(), factor, hasher }
    }

    /// Mixed twice, since a product alone sends whole runs of addresses to the bits of another run.
    #[inline(always)]
    fn place(&self, key: u64) -> (&AtomicU64, u64) {
        let hash = key.wrapping_mul(self.factor).swap_bytes().wrapping_mul(self.factor);
        (&self.bits[(hash >> (64 - INDEX_BITS + 6)) as usize], 1 << (hash >> 32 & 63))
    }

    #[inline(always)]
    fn has(&self, key: u64) -> bool {
        let (word, bit) = self.place(key);
        word.load(Relaxed) & bit != 0
    }

    fn ipv6_key(&self, address: u128, bytes: u32) -> u64 {
        let kept = address >> (8 * bytes);
        ((kept >> 64) as u64).wrapping_mul(self.factor) ^ kept as u64
    }

    /// `hash_one` would also hash the length, which `write` has already.
    #[inline(always)]
    fn user_key(&self, user: &[u8]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(user);
        hasher.finish()
    }

    pub(super) fn add(&self, target: &Target) {
        let set = |key, level| {
            let (word, bit) = self.place(key);
            word.fetch_or(bit, Relaxed);
            self.levels.fetch_or(level, Relaxed);
        };
        match target {
            Target::User(name) => set(self.user_key(name.as_bytes()), USERS),
            Target::Network(network) => {
                let level = network.prefix_len().next_multiple_of(8);
                let bytes = u32::from(network.max_prefix_len() - level) / 8;
                network.subnets(level).into_iter().flatten().for_each(|subnet| match subnet.network() {
                    IpAddr::V4(ip) => set((ip.to_bits() >> (8 * bytes)).into(), 1 << bytes),
                    IpAddr::V6(ip) => set(self.ipv6_key(ip.to_bits(), bytes), 1 << (IPV6_SHIFT + bytes)),
                });
            }
        }
    }

    /// Forgets all but `targets`, which it has already. At no moment does it lack one of them.
    pub(super) fn keep_only<'a>(&self, targets: impl Iterator<Item = &'a Target>) {
        let fresh = Self::with(self.factor, self.hasher.clone());
        targets.for_each(|target| fresh.add(target));
        self.bits.iter().zip(&*fresh.bits).for_each(|(word, fresh)| word.store(fresh.load(Relaxed), Relaxed));
        self.levels.store(fresh.levels.into_inner(), Relaxed);
    }

    pub(super) fn has_users(&self) -> bool {
        self.levels.load(Relaxed) & USERS != 0
    }

    #[inline(always)]
    pub(super) fn may_catch(&self, request: &Request<'_>) -> bool {
        let levels = self.levels.load(Relaxed);
        let by_address = match &request.ip {
            Some(IpAddr::V4(ip)) => self.has_ipv4(ip.to_bits(), levels),
            Some(IpAddr::V6(ip)) => self.has_ipv6(ip, levels),
            None => false,
        };
        by_address || levels & USERS != 0 && !request.user.is_empty() && self.has_user(request.user)
    }

    #[inline(always)]
    fn has_ipv4(&self, address: u32, levels: u32) -> bool {
        any_level(levels & IPV4, |bytes| self.has((address >> (8 * bytes)).into()))
    }

    #[inline(never)]
    fn has_ipv6(&self, ip: &std::net::Ipv6Addr, levels: u32) -> bool {
        embedded_ipv4(ip).is_some_and(|ip| self.has_ipv4(ip.to_bits(), levels))
            || any_level(levels >> IPV6_SHIFT, |bytes| self.has(self.ipv6_key(ip.to_bits(), bytes)))
    }

    #[inline(never)]
    fn has_user(&self, user: &[u8]) -> bool {
        self.has(self.user_key(user))
    }
}

#[inline(always)]
fn any_level(mut levels: u32, has: impl Fn(u32) -> bool) -> bool {
    while levels != 0 {
        if has(levels.trailing_zeros()) {
            return true;
        }
        levels &= levels - 1;
    }
    false
}
