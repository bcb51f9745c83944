//! Opening, changing and closing a limiter.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use weirgate::{Algorithm, Builder, Limiter, Quota, StableHasher, WhenFull};

use crate::status::{Failure, Status, WEIRGATE_OK, guard, required};

/// Lets each key have a limit of its own: see `weirgate_with_limit`.
pub const WEIRGATE_ADJUSTABLE: u64 = 1;
/// Denies new keys when the table is full. That is the default for a calendar month.
pub const WEIRGATE_DENY_WHEN_FULL: u64 = 2;
/// Forgets the least indebted key when the table is full. That is the default for every other limit.
pub const WEIRGATE_EVICT_WHEN_FULL: u64 = 4;

/// A rate limit for each key.
pub struct Handle {
    pub(crate) limiter: Limiter<[u8], StableHasher>,
    /// The limit that this handle gives with each call.
    pub(crate) given: Option<Quota>,
}

/// How to open a limiter. Set all of it to zero first, which gives the defaults, as a null pointer does.
#[repr(C)]
pub struct Options {
    /// The file that all processes share, which is created if it is missing. Null is this process's memory.
    pub path: *const c_char,
    /// "token-bucket", "leaky-bucket", "fixed-window", "sliding-window" or, in memory, "sliding-log".
    pub algorithm: *const c_char,
    /// How many keys can be in debt at one time. With zero the table grows as keys need it. A file never shrinks.
    pub max_keys: u64,
    /// WEIRGATE_ADJUSTABLE and one of WEIRGATE_*_WHEN_FULL, joined with `|`.
    pub flags: u64,
    /// Must be zero.
    pub reserved: [u64; 4],
}

const DEFAULTS: Options =
    Options { path: ptr::null(), algorithm: ptr::null(), max_keys: 0, flags: 0, reserved: [0; 4] };

/// The state of a limiter's table.
#[repr(C)]
pub struct Stats {
    /// How many keys it holds in debt at its present size.
    pub max_keys: u64,
    /// Keys that have less than their whole capacity now.
    pub keys_in_debt: u64,
    /// Keys that were forgotten while in debt.
    pub evictions: u64,
    /// Requests that were denied for want of room.
    pub table_full: u64,
    /// Zero.
    pub reserved: [u64; 4],
}

/// `pointer` is null, or leads to bytes that end in a zero and last for `'a`.
unsafe fn c_str<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: it is not null, and the caller vouches for the rest.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

fn parse<T: std::str::FromStr<Err = weirgate::Error>>(name: &str, text: Option<&CStr>) -> Result<T, Failure> {
    Ok(required(name, text)?.to_str().map_err(|_| Failure::argument(name, "is not UTF-8"))?.parse()?)
}

/// Stores a new handle in `out`, or null if there is an error.
fn create(out: Option<&mut MaybeUninit<*mut Handle>>, make: impl FnOnce() -> Result<Handle, Failure>) -> Status {
    guard(|| {
        let out = required("out", out)?.write(ptr::null_mut());
        *out = Box::into_raw(Box::new(make()?));
        Ok(WEIRGATE_OK)
    })
}

/// The text in `options` must be valid. `start` is given the algorithm that they name.
unsafe fn open(
    options: Option<&Options>,
    start: impl FnOnce(Option<Algorithm>) -> Result<Builder<[u8]>, Failure>,
) -> Result<Handle, Failure> {
    let options = options.unwrap_or(&DEFAULTS);
    let when_full = match (options.flags & !WEIRGATE_ADJUSTABLE, options.reserved) {
        (0, [0, 0, 0, 0]) => None,
        (WEIRGATE_DENY_WHEN_FULL, [0, 0, 0, 0]) => Some(WhenFull::Deny),
        (WEIRGATE_EVICT_WHEN_FULL, [0, 0, 0, 0]) => Some(WhenFull::Evict),
        _ => return Err(Failure::argument("options", "has flags or a reserved field that this version does not know")),
    };
    // This library has its own copy of `tracing`, so only an earlier call can have set a subscriber.
    let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).try_init();
    // SAFETY: the caller vouches for both.
    let (path, algorithm) = unsafe { (c_str(options.path), c_str(options.algorithm)) };
    let mut builder = start(algorithm.map(|name| parse("algorithm", Some(name))).transpose()?)?;
    if options.max_keys != 0 {
        builder = builder.max_keys(options.max_keys.try_into().unwrap_or(usize::MAX));
    }
    if options.flags & WEIRGATE_ADJUSTABLE != 0 {
        builder = builder.adjustable();
    }
    if let Some(when_full) = when_full {
        builder = builder.when_full(when_full);
    }
    let limiter = match path {
        #[cfg(unix)]
        Some(path) => builder.open(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(path.to_bytes()))?,
        #[cfg(not(unix))]
        Some(path) => builder.open(&*path.to_string_lossy())?,
        None => builder.hasher(StableHasher::default()).build()?,
    };
    Ok(Handle { limiter, given: None })
}

fn no_algorithm(algorithm: Option<Algorithm>) -> Result<(), Failure> {
    algorithm.map_or(Ok(()), |_| Err(Failure::argument("algorithm", "applies only to a rate")))
}

/// Opens a limiter for a rate such as "100/min burst 20". On an error `*out` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_open(
    limit: *const c_char,
    options: Option<&Options>,
    out: Option<&mut MaybeUninit<*mut Handle>>,
) -> Status {
    // SAFETY: the crate's contract.
    create(out, || unsafe {
        let quota: Quota = parse("limit", c_str(limit))?;
        open(options, |algorithm| Ok(Limiter::builder(algorithm.map_or(quota, |name| quota.with_algorithm(name)))))
    })
}

/// Opens a limiter of requests in flight. Take a place with `weirgate_check_with_receipt`, and give it back by
/// settling at zero. One that is never given back is freed after `hold_ns`, or up to twice that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_open_concurrent(
    places: u64,
    hold_ns: u64,
    options: Option<&Options>,
    out: Option<&mut MaybeUninit<*mut Handle>>,
) -> Status {
    let start = || Limiter::builder(Quota::concurrent(places, Duration::from_nanos(hold_ns)));
    // SAFETY: the crate's contract.
    create(out, || unsafe { open(options, |algorithm| no_algorithm(algorithm).map(|()| start())) })
}

/// Opens a limiter of lockouts. A check of cost 1 starts a key's lockout, a peek is denied while it lasts, and a
/// reset ends it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_open_lockout(
    duration_ns: u64,
    options: Option<&Options>,
    out: Option<&mut MaybeUninit<*mut Handle>>,
) -> Status {
    let start = || Limiter::lockout(Duration::from_nanos(duration_ns));
    // SAFETY: the crate's contract.
    create(out, || unsafe { open(options, |algorithm| no_algorithm(algorithm).map(|()| start())) })
}

impl Handle {
    /// `text` under this limiter's algorithm. For requests in flight it is a number of places.
    fn read_limit(&self, text: Option<&CStr>) -> Result<Quota, Failure> {
        let own = self.limiter.quota();
        if own.algorithm() != Algorithm::Concurrent {
            return Ok(parse::<Quota>("limit", text)?.with_algorithm(own.algorithm()));
        }
        let places = required("limit", text)?.to_str().ok().and_then(|text| text.trim().parse().ok());
        let places = places.ok_or_else(|| Failure::argument("limit", "is not a number of places"))?;
        Ok(Quota::concurrent(places, own.period()))
    }
}

/// Makes another handle to the same keys, whose verbs go by `limit`. The limiter must be WEIRGATE_ADJUSTABLE.
/// For requests in flight, `limit` is a number such as "5". Close each handle, in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_with_limit(
    limiter: Option<&Handle>,
    limit: *const c_char,
    out: Option<&mut MaybeUninit<*mut Handle>>,
) -> Status {
    create(out, || {
        let handle = required("limiter", limiter)?;
        // SAFETY: the crate's contract.
        let quota = handle.read_limit(unsafe { c_str(limit) })?;
        handle.limiter.with_quota(quota)?;
        Ok(Handle { limiter: handle.limiter.clone(), given: Some(quota) })
    })
}

/// Changes the limiter's own limit, in all processes. Each key keeps what it has used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weirgate_set_limit(limiter: Option<&Handle>, limit: *const c_char) -> Status {
    guard(|| {
        let handle = required("limiter", limiter)?;
        // SAFETY: the crate's contract.
        handle.limiter.set_quota(handle.read_limit(unsafe { c_str(limit) })?)?;
        Ok(WEIRGATE_OK)
    })
}

/// Reports the state of the table. It reads all of it, so keep it off the hot path.
#[unsafe(no_mangle)]
pub extern "C" fn weirgate_get_stats(limiter: Option<&Handle>, out: Option<&mut MaybeUninit<Stats>>) -> Status {
    guard(|| {
        let limiter = &required("limiter", limiter)?.limiter;
        let weirgate::Stats { evictions, table_full, .. } = limiter.stats();
        let (max_keys, keys_in_debt) = (limiter.max_keys() as u64, limiter.keys_in_debt() as u64);
        required("out", out)?.write(Stats { max_keys, keys_in_debt, evictions, table_full, reserved: [0; 4] });
        Ok(WEIRGATE_OK)
    })
}

/// Gives WEIRGATE_ERROR_STORAGE if the file was removed or replaced, so that new processes get another limit.
#[unsafe(no_mangle)]
pub extern "C" fn weirgate_verify_file(limiter: Option<&Handle>) -> Status {
    guard(|| Ok(required("limiter", limiter)?.limiter.verify_file().map(|()| WEIRGATE_OK)?))
}

/// Gives WEIRGATE_ERROR_STORAGE if opening the file made it forget all usage, as after a power cut during a change of
/// its limit. The limiter works all the same, so call this once after opening and log `weirgate_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn weirgate_verify_usage(limiter: Option<&Handle>) -> Status {
    guard(|| {
        required("limiter", limiter)?.limiter.state_warning().map_or(Ok(WEIRGATE_OK), |why| Err(Failure::storage(why)))
    })
}

/// Frees a handle that no thread uses any more. A file keeps its state. Null is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn weirgate_close(limiter: Option<Box<Handle>>) {
    guard(|| {
        drop(limiter);
        Ok(WEIRGATE_OK)
    });
}
