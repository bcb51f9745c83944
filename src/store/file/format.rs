//! The bytes of a table file before its region. `docs/file-format.md` is the reference.

use std::time::Duration;

use rapidhash::v3::rapidhash_v3;

use crate::{
    Algorithm, Quota,
    store::Shape,
    sync::{AtomicU64, Ordering::SeqCst},
};

const MAGIC: [u8; 8] = *b"weirgate";

/// The format of a file as it is created.
const VERSION: u64 = 1;

/// The format of a file that may have added parts. Only the version's word and the length differ.
pub(super) const GROWN: u64 = 2;

/// Where the version lies.
pub(super) const VERSION_OFFSET: usize = 8;

/// Each algorithm's number in a file is its place here.
pub(crate) const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::TokenBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
    Algorithm::Concurrent,
];

/// The size of a [`Description`], which comes first. The [`Header`] follows it.
pub(super) const DESCRIPTION_BYTES: usize = 256;

/// Where [`TimeBase::seen`] lies.
#[cfg(feature = "policy")]
pub(super) const SEEN_OFFSET: usize = DESCRIPTION_BYTES + std::mem::offset_of!(Header, time.seen);

/// Where a policy's control file has the signal of its bans.
#[cfg(feature = "policy")]
pub(super) const BAN_SIGNAL_OFFSET: usize = 504;

/// Where the region starts.
pub(super) const REGION_OFFSET: usize = 512;

/// The byte that a process locks exclusively to change the header and the settings.
pub(super) const HEADER_LOCK: u64 = 0;

/// The byte on which each user of the file holds a shared lock.
pub(super) const USE_LOCK: u64 = 1;

/// The lowest byte that [`quota_lock`] gives.
pub(super) const QUOTA_LOCKS: u64 = 2;

/// The byte on which each user holds a shared lock if it opened the file with `quota`.
pub(super) fn quota_lock(quota: &Quota) -> u64 {
    QUOTA_LOCKS + (rapidhash_v3(quota_words(quota).map(u64::to_le_bytes).as_flattened()) >> 2)
}

/// What is settled when a file is created, and never changes.
#[derive(Clone)]
pub(crate) struct Description {
    /// It gives the algorithm, and the range of quotas that the states can hold.
    pub(crate) first_quota: Quota,
    pub(crate) max_keys: usize,
    /// Random. It tells this table from an earlier or later one at the same path.
    pub(crate) id: u64,
    pub(crate) secret: [u64; 8],
}

impl Description {
    /// The size of the file without added parts. It saturates.
    pub(super) fn file_bytes(&self) -> usize {
        Shape::new(self.max_keys).bytes().saturating_add(REGION_OFFSET)
    }

    pub(super) fn to_bytes(&self) -> [u8; DESCRIPTION_BYTES] {
        let quota = &self.first_quota;
        let algorithm = ALGORITHMS.iter().take_while(|known| **known != quota.algorithm()).count();
        let start = [u64::from_le_bytes(MAGIC), VERSION, algorithm as u64, quota.adjustable.into()];
        let words = [&start[..], &[self.max_keys as u64, self.id], &quota_words(quota), &self.secret].concat();
        let mut bytes = [0; DESCRIPTION_BYTES];
        bytes.as_chunks_mut().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
        let (body, checksum) = bytes.split_at_mut(DESCRIPTION_BYTES - 8);
        checksum.copy_from_slice(&rapidhash_v3(body).to_le_bytes());
        bytes
    }

    /// Reads the `start` of a file of `length` bytes, or says what is wrong with it. It may be longer than its region.
    pub(super) fn read(start: &[u8], length: u64) -> Result<Self, String> {
        if !start.iter().zip(MAGIC).all(|(byte, magic)| *byte == magic) {
            return Err("is not a weirgate table; choose another path".into());
        }
        let words: Vec<u64> = start.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        if let Some(version) = words.get(1).filter(|version| **version > GROWN) {
            return Err(format!(
                "has format version {version}, and this release reads up to {GROWN}; \
                 upgrade, or choose another path"
            ));
        }
        let too_short = |needed| format!("is too short: it has {length} bytes and needs {needed}; {START_AFRESH}");
        if start.len() < DESCRIPTION_BYTES {
            return Err(too_short(format!("at least {REGION_OFFSET}")));
        }
        let mut as_created = start.to_vec();
        if words[1] == GROWN {
            as_created[VERSION_OFFSET] = VERSION as u8;
        }
        let description = Self::from_words(&words).filter(|description| description.to_bytes()[..] == as_created);
        let description = description.ok_or_else(|| damaged("description"))?;
        match description.file_bytes() as u64 {
            needed if length < needed => Err(too_short(needed.to_string())),
            _ => Ok(description),
        }
    }

    fn from_words(words: &[u64]) -> Option<Self> {
        let &[_, _, algorithm, adjustable, max_keys, id, count, period, capacity, ref rest @ ..] = words else {
            return None;
        };
        let algorithm = *ALGORITHMS.get(usize::try_from(algorithm).ok()?)?;
        Some(Self {
            first_quota: quota_from([count, period, capacity], algorithm)?.for_limiter(adjustable == 1),
            max_keys: usize::try_from(max_keys).ok().filter(|keys| (1..usize::MAX >> 8).contains(keys))?,
            id,
            secret: *rest.first_chunk()?,
        })
    }
}

pub(super) const START_AFRESH: &str = "remove it to start afresh, or choose another path";

/// What to say of a file whose `part` makes no sense.
pub(super) fn damaged(part: &str) -> String {
    format!("is damaged (in its {part}); {START_AFRESH}")
}

/// The count, the period in nanoseconds or zero for a month, and the capacity.
fn quota_words(quota: &Quota) -> [u64; 3] {
    [quota.count(), if quota.is_monthly() { 0 } else { quota.period_nanos() }, quota.capacity()]
}

/// The valid quota that has these words, if there is one.
fn quota_from(words @ [count, period, capacity]: [u64; 3], algorithm: Algorithm) -> Option<Quota> {
    let rate = if period == 0 { Quota::per_month(count) } else { Quota::new(count, Duration::from_nanos(period)) };
    let quota = match rate.with_algorithm(algorithm) {
        quota if quota.capacity() == capacity => quota,
        quota if algorithm == Algorithm::LeakyBucket => quota.queue(capacity.checked_sub(1)?),
        quota => quota.burst(capacity),
    };
    (quota.validate().is_ok() && quota_words(&quota) == words).then_some(quota)
}

/// What changes, besides the region. Every access is `SeqCst`, since none but a load of the time is frequent.
#[repr(C)]
pub(super) struct Header {
    pub(super) time: TimeBase,
    /// Not zero from before a change of the quota until the disk has all of it.
    pub(super) changing: AtomicU64,
    /// The quota after `n` changes is in the record `n % 2`.
    pub(super) quotas: [QuotaRecord; 2],
    /// The number of the change that is under way, or zero. Release 0.1.1 neither writes nor reads it.
    pub(super) begun: AtomicU64,
    /// The file's time when that change began, which is before any check could follow it.
    pub(super) begun_at: AtomicU64,
}

const _: () = assert!(DESCRIPTION_BYTES + size_of::<Header>() <= REGION_OFFSET);

/// Ties the file's time to the machine's clocks. Each word is valid alone.
#[repr(C)]
pub(super) struct TimeBase {
    /// The boot of the machine for which `offset` holds.
    pub(super) boot: AtomicU64,
    /// The file's time less the time since boot, wrapping.
    pub(super) offset: AtomicU64,
    /// The file's time when it was last compared with the wall clock. No later reading is lower.
    pub(super) seen: AtomicU64,
    /// The file's time less the wall clock's at that moment, wrapping.
    pub(super) skew: AtomicU64,
}

/// A quota, and whether it stays in force when no process is left that opened the file with it.
#[derive(Default)]
#[repr(C)]
pub(super) struct QuotaRecord {
    words: [AtomicU64; 3],
    stays: AtomicU64,
}

impl QuotaRecord {
    /// The quota, with the algorithm and adjustability of `like`. `None` if it is not valid.
    pub(super) fn quota(&self, like: &Quota) -> Option<Quota> {
        let words = self.words.each_ref().map(|word| word.load(SeqCst));
        Some(quota_from(words, like.algorithm())?.for_limiter(like.adjustable))
    }

    pub(super) fn stays(&self) -> bool {
        self.stays.load(SeqCst) != 0
    }

    pub(super) fn store(&self, quota: &Quota, stays: bool) {
        self.words.iter().zip(quota_words(quota)).for_each(|(word, value)| word.store(value, SeqCst));
        self.stays.store(stays.into(), SeqCst);
    }
}
