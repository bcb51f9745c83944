//! Collections that grow with the input. Where the system refuses memory, that is an error and not an abort.

use std::hash::Hash;

use anyhow::{Error, Result, anyhow};
use indexmap::IndexSet;

#[cold]
pub fn exhausted<Cause>(_: Cause) -> Error {
    anyhow!("out of memory: all requests are held to be sorted, so give fewer files or a shorter log")
}

#[inline]
pub fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    list.try_reserve(1).map_err(exhausted)?;
    list.push(item);
    Ok(())
}

pub fn filled<T: Clone>(value: T, length: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(length).map_err(exhausted)?;
    list.resize(length, value);
    Ok(list)
}

pub fn copy(text: &[u8]) -> Result<Box<[u8]>> {
    let mut copy = filled(0, text.len())?;
    copy.copy_from_slice(text);
    Ok(copy.into())
}

/// The index of `item`, which is added if it is new.
#[inline]
pub fn insert<T: Hash + Eq>(set: &mut IndexSet<T, ahash::RandomState>, item: T) -> Result<usize> {
    if set.len() == set.capacity() {
        set.try_reserve(set.len().max(1)).map_err(exhausted)?;
    }
    Ok(set.insert_full(item).0)
}
