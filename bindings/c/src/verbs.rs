//! What a limiter does to one key.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;
use std::time::Duration;

use weirgate::{Denied, Reservation};

use crate::answer::{Answer, Receipt, nanos, tell};
use crate::handle::Handle;
use crate::status::{Failure, Status, WEIRGATE_OK, guard, required};

/// Calls a method that a limiter has with and without a limit for the key.
macro_rules! under {
    ($handle:ident.$method:ident($($argument:expr),*)) => {
        match $handle.given {
            None => $handle.limiter.$method($($argument),*),
            Some(quota) => $handle.limiter.with_quota(quota)?.$method($($argument),*),
        }
    };
}

/// Runs `verb` under the guard. `key` is null or leads to `key_len` readable bytes.
#[inline(always)]
unsafe fn run(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    verb: impl FnOnce(&Handle, &[u8]) -> Result<Status, Failure>,
) -> Status {
    guard(|| {
        let key = match (key.is_null(), isize::try_from(key_len)) {
            (true, Ok(0)) => &[],
            (true, _) => return Err(Failure::argument("key", "is null")),
            (false, Err(_)) => return Err(Failure::argument("key_len", "is negative or too large")),
            // SAFETY: it is not null, its length fits an `isize`, and the caller vouches for the bytes.
            (false, Ok(_)) => unsafe { slice::from_raw_parts(key.cast(), key_len) },
        };
        verb(required("limiter", limiter)?, key)
    })
}

/// Admits and charges all of `cost`, or denies it and charges nothing. A key is any bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_check(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
    answer: Option<&mut MaybeUninit<Answer>>,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, |handle, key| Ok(tell(under!(handle.check_n(key, cost)), answer))) }
}

/// Whether `cost` would be admitted now. Nothing is charged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_peek(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
    answer: Option<&mut MaybeUninit<Answer>>,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, |handle, key| Ok(tell(under!(handle.peek(key, cost)), answer))) }
}

/// Charges `cost` whether or not it fits. It is denied only if the table has no room for the key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_charge(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
    answer: Option<&mut MaybeUninit<Answer>>,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, |handle, key| Ok(tell(under!(handle.charge(key, cost)), answer))) }
}

/// Pays `cost` back, up to the key's whole capacity.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_refund(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
) -> Status {
    let verb = |handle: &Handle, key: &[u8]| {
        under!(handle.refund(key, cost));
        Ok(WEIRGATE_OK)
    };
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, verb) }
}

/// Forgets what the key has used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_reset(limiter: Option<&Handle>, key: *const c_void, key_len: usize) -> Status {
    let verb = |handle: &Handle, key: &[u8]| {
        handle.limiter.reset(key);
        Ok(WEIRGATE_OK)
    };
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, verb) }
}

/// As `weirgate_check`, and writes a receipt for `weirgate_settle` if the request is admitted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_check_with_receipt(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
    receipt: Option<&mut MaybeUninit<Receipt>>,
    answer: Option<&mut MaybeUninit<Answer>>,
) -> Status {
    let verb = |handle: &Handle, key: &[u8]| {
        let out = required("receipt", receipt)?;
        let outcome = under!(handle.check_with_receipt(key, cost)).map(|(allowed, receipt)| {
            out.write(Receipt { words: receipt.to_words() });
            allowed
        });
        Ok(tell(outcome, answer))
    };
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, verb) }
}

/// Corrects a charge to what was `used`, once. More is always charged. Less goes back as far as the charge
/// still counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_settle(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    receipt: Option<&Receipt>,
    used: u64,
    answer: Option<&mut MaybeUninit<Answer>>,
) -> Status {
    let verb = |handle: &Handle, key: &[u8]| {
        let receipt = weirgate::Receipt::from_words(required("receipt", receipt)?.words);
        Ok(tell(under!(handle.settle(key, receipt, used)), answer))
    };
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, verb) }
}

fn reserve(handle: &Handle, key: &[u8], cost: u64, max_wait_ns: u64) -> Result<Result<Reservation, Denied>, Failure> {
    let claim = under!(handle.claim(key, cost));
    Ok(weirgate::reserve_all(&mut [claim], Duration::from_nanos(max_wait_ns)).map_err(Denied::from))
}

/// Charges `cost` for the earliest time at which it fits: go ahead after `answer->delay_ns`. It is denied if
/// that is more than `max_wait_ns` away. Here `answer` must not be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_reserve(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
    max_wait_ns: u64,
    answer: Option<&mut MaybeUninit<Answer>>,
) -> Status {
    let verb = |handle: &Handle, key: &[u8]| {
        let answer = required("answer", answer)?;
        match reserve(handle, key, cost, max_wait_ns)? {
            Ok(turn) => {
                answer.write(Answer { delay_ns: nanos(turn.delay()), ..Answer::of(&under!(handle.peek(key, 0))) });
                Ok(WEIRGATE_OK)
            }
            Err(denied) => Ok(tell(Err(denied), Some(answer))),
        }
    };
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, verb) }
}

/// As `weirgate_reserve`, and blocks this thread until the turn comes. A denial comes at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_wait(
    limiter: Option<&Handle>,
    key: *const c_void,
    key_len: usize,
    cost: u64,
    max_wait_ns: u64,
    answer: Option<&mut MaybeUninit<Answer>>,
) -> Status {
    let verb = |handle: &Handle, key: &[u8]| match reserve(handle, key, cost, max_wait_ns)? {
        Ok(turn) => {
            turn.wait();
            if let Some(answer) = answer {
                answer.write(Answer { delay_ns: 0, ..Answer::of(&under!(handle.peek(key, 0))) });
            }
            Ok(WEIRGATE_OK)
        }
        Err(denied) => Ok(tell(Err(denied), answer)),
    };
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, verb) }
}
