//! What a limiter does to one key.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::slice;
use std::time::Duration;

use weirgate::{Allowed, Denied, Reservation};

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
    // SAFETY: the caller vouches for the key.
    guard(|| verb(required("limiter", limiter)?, unsafe { array(["key", "key_len"], key.cast(), key_len) }?))
}

/// The array at `start`, which is null or leads to `len` readable items. `names` are those of the two arguments.
#[inline(always)]
unsafe fn array<'a, T>(names: [&'static str; 2], start: *const T, len: usize) -> Result<&'a [T], Failure> {
    match (start.is_null(), len) {
        (true, 0) => Ok(&[]),
        (true, _) => Err(Failure::argument(names[0], "is null")),
        _ if len > isize::MAX as usize / size_of::<T>() => Err(Failure::argument(names[1], "is negative or too large")),
        // SAFETY: it is not null, its size fits an `isize`, and the caller vouches for the items.
        _ => Ok(unsafe { slice::from_raw_parts(start, len) }),
    }
}

/// One request of a batch.
#[repr(C)]
pub struct Request {
    pub key: *const c_void,
    pub key_len: usize,
    pub cost: u64,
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

/// Checks `count` requests in order, at one time. In a large table that is several times faster than single checks.
/// Gives WEIRGATE_DENIED if any is denied. `admitted` and `answers` may each be null, or have room for `count`.
/// After an error nothing is charged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_check_batch(
    limiter: Option<&Handle>,
    requests: *const Request,
    count: usize,
    admitted: *mut bool,
    answers: *mut Answer,
) -> Status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (handle, requests) =
            (required("limiter", limiter)?, unsafe { array(["requests", "count"], requests, count) }?);
        // SAFETY: the crate's contract.
        let key = |request: &Request| unsafe { array::<u8>(["key", "key_len"], request.key.cast(), request.key_len) };
        requests.iter().try_for_each(|request| key(request).map(drop))?;
        let (takes, mut status) = (requests.iter().map(|it| (key(it).unwrap_or_default(), it.cost)), WEIRGATE_OK);
        let each = |at: usize, outcome: Result<Allowed, Denied>| {
            // SAFETY: `at` is below `count`, and the caller vouches that an array which is not null has that room.
            let (flag, answer) = unsafe { (place(admitted, at), place(answers, at)) };
            flag.map(|flag| flag.write(outcome.is_ok()));
            status = status.max(tell(outcome, answer));
        };
        under!(handle.check_batch_n(takes, each));
        Ok(status)
    })
}

/// Item `at` of the array at `start`, which is null or has room for it.
#[inline(always)]
unsafe fn place<'a, T>(start: *mut T, at: usize) -> Option<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller vouches for the room.
    (!start.is_null()).then(|| unsafe { &mut *start.add(at).cast() })
}

/// Starts to fetch the key's memory and changes nothing, so that a later check does not wait for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_prefetch(limiter: Option<&Handle>, key: *const c_void, key_len: usize) -> Status {
    let verb = |handle: &Handle, key: &[u8]| {
        handle.limiter.prefetch(key);
        Ok(WEIRGATE_OK)
    };
    // SAFETY: the crate's contract.
    unsafe { run(limiter, key, key_len, verb) }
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
