//! A hash of a key's bytes that is the same in every process, language and release.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    time::SystemTime,
};

use rapidhash::v3::{RapidSecrets, rapidhash_v3_inline};

use crate::HashKey;

/// A key that is known by its bytes, so that programs in other languages can name it too.
///
/// Text is its UTF-8, an integer is little-endian, an address is its 4 or 16 octets, and `()` has no bytes.
pub trait StableKey {
    /// The key's bytes. Two keys share a limit if these are equal.
    fn key_bytes(&self) -> impl AsRef<[u8]>;
}

macro_rules! stable_keys {
    ($key:ident => $bytes:expr, for $($type:ty),*) => {$(
        impl StableKey for $type {
            #[inline(always)]
            fn key_bytes(&self) -> impl AsRef<[u8]> {
                let $key = self;
                $bytes
            }
        }
    )*};
}

stable_keys!(key => key, for str, String, [u8], Vec<u8>);
stable_keys!(key => key.to_le_bytes(), for u16, u32, u64, u128, i16, i32, i64, i128);
stable_keys!(_key => [0; 0], for ());

impl<const N: usize> StableKey for [u8; N] {
    #[inline(always)]
    fn key_bytes(&self) -> impl AsRef<[u8]> {
        self
    }
}

impl<K: StableKey + ?Sized> StableKey for &K {
    #[inline(always)]
    fn key_bytes(&self) -> impl AsRef<[u8]> {
        K::key_bytes(self)
    }
}

enum Octets {
    V4([u8; 4]),
    V6([u8; 16]),
}

impl AsRef<[u8]> for Octets {
    #[inline(always)]
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::V4(octets) => octets,
            Self::V6(octets) => octets,
        }
    }
}

impl StableKey for IpAddr {
    #[inline(always)]
    fn key_bytes(&self) -> impl AsRef<[u8]> {
        match self {
            Self::V4(address) => Octets::V4(address.octets()),
            Self::V6(address) => Octets::V6(address.octets()),
        }
    }
}

/// Hashes a [`StableKey`] with version 3 of rapidhash, which is frozen, and 512 secret bits.
///
/// A limiter on a path has the secret of its file. The default is a new random secret.
#[derive(Clone)]
pub struct StableHasher(RapidSecrets);

impl StableHasher {
    /// The first word is rapidhash's seed, and the others are its seven secrets. With the secrets
    /// that it publishes, chosen keys would collide under every seed.
    pub(crate) fn with_secret([seed, secrets @ ..]: [u64; 8]) -> Self {
        Self(RapidSecrets { seed, secrets })
    }

    /// What [`chain`](Self::chain) starts from.
    #[inline(always)]
    #[cfg(feature = "policy")]
    pub(crate) fn start(&self) -> u64 {
        self.0.seed
    }

    /// The hash of a key of several parts: of `part`, after the parts that gave `so_far`.
    #[inline(always)]
    #[cfg(feature = "policy")]
    pub(crate) fn chain(&self, so_far: u64, part: &[u8]) -> u64 {
        // Only a long part needs all the secrets copied beside the seed.
        #[inline(never)]
        fn long(secrets: &RapidSecrets, seed: u64, part: &[u8]) -> u64 {
            rapidhash_v3_inline::<true, false, false>(part, &RapidSecrets { seed, ..*secrets })
        }
        if part.len() > 16 {
            return long(&self.0, so_far, part);
        }
        rapidhash_v3_inline::<true, false, false>(part, &RapidSecrets { seed: so_far, ..self.0 })
    }
}

impl<K: StableKey + ?Sized> HashKey<K> for StableHasher {
    #[inline(always)]
    fn hash_key(&self, key: &K) -> u64 {
        rapidhash_v3_inline::<true, false, false>(key.key_bytes().as_ref(), &self.0)
    }
}

impl Default for StableHasher {
    fn default() -> Self {
        Self::with_secret(random_words())
    }
}

/// Leaves the secret out.
impl fmt::Debug for StableHasher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StableHasher").finish_non_exhaustive()
    }
}

/// Words that nobody can guess. Forked processes share the standard library's random keys, so the
/// process and the time go in too.
pub(crate) fn random_words<const N: usize>() -> [u64; N] {
    let (keys, here) = (RandomState::new(), (std::process::id(), SystemTime::now()));
    std::array::from_fn(|index| keys.hash_one((here, index)))
}
