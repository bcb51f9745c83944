use std::hash::{BuildHasher, Hash, Hasher};

/// Hashes a limiter's keys of type `K`. Every [`BuildHasher`] does, and so does the hasher of a table in a file.
pub trait HashKey<K: ?Sized> {
    /// The hash of `key`.
    fn hash_key(&self, key: &K) -> u64;
}

impl<K: Hash + ?Sized, S: BuildHasher> HashKey<K> for S {
    #[inline(always)]
    fn hash_key(&self, key: &K) -> u64 {
        self.hash_one(key)
    }
}

/// The default hasher of keys: aHash, with a secret seed that differs for each limiter.
#[derive(Clone, Debug, Default)]
pub struct KeyHasher(ahash::RandomState);

/// Keeps aHash's type out of the public interface.
#[derive(Debug)]
pub struct State(ahash::AHasher);

impl BuildHasher for KeyHasher {
    type Hasher = State;

    #[inline(always)]
    fn build_hasher(&self) -> State {
        State(self.0.build_hasher())
    }
}

macro_rules! forward {
    ($($write:ident: $type:ty),*) => {$(
        #[inline(always)]
        fn $write(&mut self, value: $type) {
            self.0.$write(value);
        }
    )*};
}

impl Hasher for State {
    forward!(write: &[u8], write_u8: u8, write_u16: u16, write_u32: u32, write_u64: u64, write_u128: u128);
    forward!(write_usize: usize);

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0.finish()
    }
}
