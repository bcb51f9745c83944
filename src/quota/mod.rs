//! What a limit is. `text` reads and writes it.

pub(crate) mod terms;
mod text;

use std::time::Duration;

pub(crate) use text::Period;
#[cfg(feature = "policy")]
pub use text::parse_duration;

use terms::Terms;

use crate::{Error, ErrorKind};

/// Ten years of 365 days in nanoseconds: the least that every limiter runs for, and the longest period.
pub(crate) const TEN_YEARS: u64 = 10 * 365 * 86_400 * 1_000_000_000;

/// The largest count, burst or queue. With one fraction bit it leaves a state word room for the clock.
pub(crate) const MAX_CAPACITY: u64 = 1 << 58;

/// The highest rate a second: 100 Gbit/s in bytes.
const MAX_RATE: u64 = 12_500_000_000;

/// What [`Quota::period`] gives for a calendar month.
const NOMINAL_MONTH: Duration = Duration::from_secs(30 * 86_400);

/// How a limiter counts. The [guide](crate::guide::algorithms) helps to choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// A bucket that starts full and refills evenly up to its burst.
    #[default]
    TokenBucket,
    /// Units leave one interval apart. Up to `queue` of them wait, and each request is told its delay.
    LeakyBucket,
    /// A count for each period of Unix time.
    FixedWindow,
    /// This window's count, plus the last window's in the share that one period still covers.
    SlidingWindow,
    /// An exact count over the last period, from timestamps. The only algorithm that takes a lock.
    SlidingLog,
    /// A count of places that are taken and given back, and no rate. See [`Quota::concurrent`].
    Concurrent,
}

impl Algorithm {
    /// Every algorithm that limits a rate, which is all but [`Concurrent`](Self::Concurrent).
    pub const ALL: &'static [Self] =
        &[Self::TokenBucket, Self::LeakyBucket, Self::FixedWindow, Self::SlidingWindow, Self::SlidingLog];

    /// Whether the periods are aligned to Unix time.
    pub(crate) const fn is_aligned(self) -> bool {
        matches!(self, Self::FixedWindow | Self::SlidingWindow | Self::Concurrent)
    }
}

/// A limit: a count for each period, and how it may be spent.
///
/// ```
/// use weirgate::Quota;
///
/// const API: Quota = Quota::per_second(100).burst(200);
/// assert_eq!("100/s burst 200".parse(), Ok(API));
/// ```
///
/// Any values can be written here. Those that make no sense, or that a limiter cannot hold, are
/// refused when the limiter is built.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    count: u64,
    period: Duration,
    // Flags, as two options would take a quota past 64 bytes.
    burst: u64,
    has_burst: bool,
    queue: u64,
    has_queue: bool,
    algorithm: Option<Algorithm>,
    monthly: bool,
    /// Whether the limiter lets keys have quotas of their own. Only a limiter sets it, on the copy
    /// from which its settings are made.
    pub(crate) adjustable: bool,
    /// The algorithm, if the quota is usual enough to have `terms`.
    usual_as: Option<Algorithm>,
    terms: Terms,
}

impl Quota {
    /// `count` units for each `period`. A count of zero denies every cost above zero.
    #[inline]
    pub const fn new(count: u64, period: Duration) -> Self {
        Self {
            count,
            period,
            burst: 0,
            has_burst: false,
            queue: 0,
            has_queue: false,
            algorithm: None,
            monthly: false,
            adjustable: false,
            usual_as: None,
            terms: Terms::NONE,
        }
        .with_terms()
    }

    /// `count` units a second.
    #[inline]
    pub const fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }

    /// `count` units a minute.
    #[inline]
    pub const fn per_minute(count: u64) -> Self {
        Self::new(count, Duration::from_secs(60))
    }

    /// `count` units an hour.
    #[inline]
    pub const fn per_hour(count: u64) -> Self {
        Self::new(count, Duration::from_secs(3_600))
    }

    /// `count` units a day.
    #[inline]
    pub const fn per_day(count: u64) -> Self {
        Self::new(count, Duration::from_secs(86_400))
    }

    /// `count` units in each calendar month. It is a fixed window that turns on the 1st at 00:00 UTC.
    #[inline]
    pub const fn per_month(count: u64) -> Self {
        Self { monthly: true, ..Self::new(count, NOMINAL_MONTH) }.with_algorithm(Algorithm::FixedWindow)
    }

    /// At most `places` units in use at one time, such as requests in flight.
    ///
    /// Take a place with [`check_with_receipt`](crate::Limiter::check_with_receipt), and give it back by
    /// [settling](crate::Limiter::settle) its receipt at zero. A place that is never given back is
    /// freed after `hold`, or up to twice that. A denial's `retry_after` is the time until then.
    pub const fn concurrent(places: u64, hold: Duration) -> Self {
        Self::new(places, hold).with_algorithm(Algorithm::Concurrent)
    }

    /// Sets a token bucket's whole capacity, which is the count unless set.
    #[must_use]
    #[inline]
    pub const fn burst(mut self, burst: u64) -> Self {
        (self.burst, self.has_burst) = (burst, true);
        self.with_terms()
    }

    /// Makes this a leaky bucket in which up to `queue` units wait their turn.
    #[must_use]
    #[inline]
    pub const fn queue(mut self, queue: u64) -> Self {
        (self.queue, self.has_queue) = (queue, true);
        self.with_terms()
    }

    /// Chooses the algorithm.
    #[must_use]
    #[inline]
    pub const fn with_algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = Some(algorithm);
        self.with_terms()
    }

    /// The units earned in each period.
    pub const fn count(&self) -> u64 {
        self.count
    }

    /// The time in which the count is earned. For a [calendar month](Self::is_monthly) it is a nominal
    /// 30 days, and for [places](Self::concurrent) their hold.
    pub const fn period(&self) -> Duration {
        self.period
    }

    /// Whether the count is for each calendar month.
    pub const fn is_monthly(&self) -> bool {
        self.monthly
    }

    /// The algorithm that was chosen, else a leaky bucket if there is a queue, else a token bucket.
    #[inline]
    pub const fn algorithm(&self) -> Algorithm {
        match (self.algorithm, self.given_queue()) {
            (Some(algorithm), _) => algorithm,
            (None, Some(_)) => Algorithm::LeakyBucket,
            (None, None) => Algorithm::TokenBucket,
        }
    }

    /// The most that an idle key can spend at once: the burst, the queue plus one, or a window's count.
    #[inline]
    pub const fn capacity(&self) -> u64 {
        match (self.algorithm(), self.given_burst(), self.given_queue()) {
            _ if self.count == 0 => 0,
            (Algorithm::TokenBucket, Some(burst), _) => burst,
            (Algorithm::LeakyBucket, _, Some(queue)) => queue.saturating_add(1),
            (Algorithm::LeakyBucket, _, None) => 1,
            _ => self.count,
        }
    }

    /// The quota's terms, if it plainly is a valid `algorithm`.
    #[inline(always)]
    pub(crate) fn terms_as(&self, algorithm: Algorithm) -> Option<Terms> {
        (self.usual_as == Some(algorithm)).then_some(self.terms)
    }

    /// Brings the terms up to date. Every change of another field ends with this.
    #[inline(always)]
    const fn with_terms(mut self) -> Self {
        let (algorithm, Self { count, period, monthly, has_burst, has_queue, .. }) = (self.algorithm(), self);
        let terms = match (algorithm, has_burst, has_queue, monthly) {
            (Algorithm::TokenBucket, _, false, false) | (Algorithm::LeakyBucket, false, _, false) => {
                Terms::of_bucket(count, period, self.capacity())
            }
            (Algorithm::FixedWindow, false, false, _) | (_, false, false, false) => {
                Terms::of_window(count, period, monthly)
            }
            _ => None,
        };
        (self.usual_as, self.terms) =
            if let Some(terms) = terms { (Some(algorithm), terms) } else { (None, Terms::NONE) };
        self
    }

    const fn given_burst(&self) -> Option<u64> {
        if self.has_burst { Some(self.burst) } else { None }
    }

    const fn given_queue(&self) -> Option<u64> {
        if self.has_queue { Some(self.queue) } else { None }
    }

    /// The period of a valid quota.
    #[inline(always)]
    pub(crate) const fn period_nanos(&self) -> u64 {
        self.period.as_nanos() as u64
    }

    /// Refuses what makes no sense, and what is out of range for every store.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        if let Some(fault) = self.contradiction() {
            return Err(self.error(ErrorKind::InvalidLimit, &fault));
        }
        let fault = if self.period.is_zero() || self.period.as_nanos() > u128::from(TEN_YEARS) {
            "the period must be above zero and at most 10 years".to_owned()
        } else if self.algorithm().is_aligned() && self.period < Duration::from_millis(1) {
            "a window must be at least 1 ms long".to_owned()
        } else if u128::from(self.count) * 1_000_000_000 > u128::from(MAX_RATE) * self.period.as_nanos() {
            format!("the highest rate is {MAX_RATE}/s")
        } else if self.count.max(self.capacity()) > MAX_CAPACITY {
            format!("the largest count, burst or queue is {MAX_CAPACITY}")
        } else {
            return Ok(());
        };
        Err(self.refusal(&fault))
    }

    /// Why the quota makes no sense, if it does not.
    fn contradiction(&self) -> Option<String> {
        let (algorithm, has_size) = (self.algorithm(), self.has_burst || self.has_queue);
        Some(if self.monthly && (algorithm != Algorithm::FixedWindow || has_size) {
            "a calendar month is a fixed window, with no burst or queue; write \"30days\" for another algorithm"
                .to_owned()
        } else if self.has_burst && self.has_queue {
            "a limit takes a burst (token-bucket) or a queue (leaky-bucket), not both".to_owned()
        } else if self.has_burst && algorithm != Algorithm::TokenBucket {
            format!("only token-bucket has a burst; remove it to use {algorithm}")
        } else if self.has_queue && algorithm != Algorithm::LeakyBucket {
            format!("only leaky-bucket has a queue; remove it to use {algorithm}")
        } else if self.count == 0 && has_size {
            "a count of zero admits nothing, so it takes no burst or queue".to_owned()
        } else if self.given_burst() == Some(0) {
            "the burst is the bucket's whole capacity, so it must be at least 1".to_owned()
        } else {
            return None;
        })
    }

    /// What tells this quota's windows from others: their nanoseconds, or zero for months. A bucket has none.
    #[cfg(feature = "file")]
    pub(crate) fn window(&self) -> Option<u64> {
        self.algorithm().is_aligned().then(|| if self.monthly { 0 } else { self.period_nanos() })
    }

    /// Refuses this quota for a key unless it has its limiter's period: these nanoseconds, or else a month.
    pub(crate) fn check_period(&self, period: Option<u64>) -> Result<(), Error> {
        if period == (!self.monthly).then(|| self.period_nanos()) {
            return Ok(());
        }
        let period = period.map_or("month".to_owned(), |nanos| Period(Duration::from_nanos(nanos)).to_string());
        let fault = format!("under {} every limit must have the same period, which is {period}", self.algorithm());
        Err(self.error(ErrorKind::Mismatch, &fault))
    }

    /// An error that names this quota as out of range.
    pub(crate) fn refusal(&self, fault: &str) -> Error {
        self.error(ErrorKind::OutOfRange, fault)
    }

    /// An error that names this quota.
    pub(crate) fn error(&self, kind: ErrorKind, fault: &str) -> Error {
        Error::of(kind, format!("limit \"{self}\": {fault}"))
    }

    /// This quota as the own quota of a limiter that is `adjustable` or not.
    pub(crate) fn for_limiter(self, adjustable: bool) -> Self {
        Self { adjustable, ..self }
    }

    /// What the quota means, with the defaults filled in.
    fn meaning(&self) -> (u64, Duration, bool, u64, Algorithm) {
        (self.count, self.period, self.monthly, self.capacity(), self.algorithm())
    }
}

/// Quotas are equal when their count, period, capacity and algorithm are.
impl PartialEq for Quota {
    fn eq(&self, other: &Self) -> bool {
        self.meaning() == other.meaning()
    }
}

impl Eq for Quota {}

impl std::hash::Hash for Quota {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.meaning().hash(state);
    }
}
