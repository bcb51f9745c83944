//! The lowest limit that is good enough, and what the limits around it would do.

use std::cmp::Reverse;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use weirgate::{Algorithm, Quota};

use super::demand::{Demand, Until};
use crate::progress::Progress;
use crate::replay::debts::Debts;
use crate::traffic::memory::filled;

/// The limits in the table, in quarters of the suggested one.
const QUARTERS: [u64; 7] = [1, 2, 3, 4, 6, 8, 16];
/// How many clients a list names.
const NAMED: usize = 10;
/// A table is sized for this many times the peak, and never below `MIN_KEYS`: it must outlast a flood.
const HEADROOM: u64 = 4;
const MIN_KEYS: u64 = 10_000;

/// A share of the clients, in billionths, so that 1% of 300 is exactly 3.
#[derive(Clone, Copy)]
pub struct Share(u64);

impl Share {
    const ALL: u64 = 1_000_000_000;

    pub fn of(self, clients: usize) -> usize {
        (clients as u64 * self.0 / Self::ALL) as usize
    }

    pub fn fraction(self) -> f64 {
        self.0 as f64 / Self::ALL as f64
    }

    pub fn percent(self) -> String {
        format!("{}%", self.0 as f64 / (Self::ALL / 100) as f64)
    }
}

impl FromStr for Share {
    type Err = &'static str;

    /// The `%` is required, since `0.5` could mean half or a two-hundredth.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.trim().strip_suffix('%').or((text.trim() == "0").then_some("0"));
        let percent = number.and_then(|number| number.trim().parse().ok()).filter(|p| (0.0..=100.0).contains(p));
        let share = percent.map(|percent: f64| Self((percent * (Self::ALL / 100) as f64).round() as u64));
        share.ok_or("expected a percentage from 0% to 100%, such as 1% or 0.5%")
    }
}

/// What one limit does to the traffic.
pub struct Trial {
    pub quota: Quota,
    pub denied: u64,
    pub keys_denied: u64,
    /// Those denied most, of the keys that the next higher limit in the table leaves alone.
    pub newly_denied: Vec<DeniedKey>,
}

#[derive(Clone, Copy)]
pub struct DeniedKey {
    pub client: u32,
    pub requests: u32,
    pub denied: u32,
}

pub struct Advice {
    pub requests: u64,
    pub keys: u64,
    /// From the highest limit to the lowest.
    pub table: Vec<Trial>,
    /// The place of the suggested limit in the table.
    chosen: usize,
    pub most_denied: Vec<DeniedKey>,
    pub peak: u64,
    pub max_keys: u64,
    /// Whether the suggested limit leaves each key alone.
    spared: Vec<bool>,
}

impl Advice {
    /// Finds the lowest limit that is like `model` and denies at most `share` of the keys.
    pub fn new(demand: &Demand, model: Quota, share: Share, progress: &mut Progress) -> Result<Self> {
        let keys = demand.keys.len();
        let mut watched = filled(true, keys)?;
        let count =
            demand.lowest(|count| scaled(model, count), filled(true, keys)?, share.of(demand.key_count()), progress)?;

        let mut debts = Debts::numbered(keys)?;
        let denials = demand.run(scaled(model, count)?, &watched, Until::EndWith(&mut debts), progress)?;
        let mut spared = filled(false, keys)?;
        spared.iter_mut().zip(&denials).for_each(|(spared, &denials)| *spared = denials == 0);
        let most_denied = most_denied(demand, &denials, |_| true);

        let mut counts = QUARTERS.map(|quarters| (count * quarters).div_ceil(4)).to_vec();
        counts.dedup();
        let (mut table, mut lower): (Vec<Trial>, Vec<u32>) = Default::default();
        for quota in counts.into_iter().filter_map(|count| scaled(model, count).ok()) {
            let denials = demand.run(quota, &watched, Until::End, progress)?;
            watched.iter_mut().zip(&denials).for_each(|(watched, &denials)| *watched = denials > 0);
            if let Some(last) = table.last_mut() {
                last.newly_denied = self::most_denied(demand, &lower, |key| denials[key] == 0);
            }
            table.push(trial(demand, quota, &denials));
            lower = denials;
        }
        table.reverse();

        let peak = debts.peak.keys;
        let mut round = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        Ok(Self {
            requests: demand.requests(),
            keys: demand.key_count() as u64,
            chosen: table.iter().position(|trial| trial.quota.count() == count).unwrap_or(0),
            table,
            most_denied,
            peak,
            max_keys: round.find(|&size| size >= MIN_KEYS.max(peak * HEADROOM)).unwrap_or(peak),
            spared,
        })
    }

    pub fn suggested(&self) -> &Trial {
        &self.table[self.chosen]
    }

    /// Whether a table for `max_keys` lacks the usual headroom.
    pub fn needs_more_than(&self, max_keys: usize) -> bool {
        self.peak * HEADROOM > max_keys as u64
    }

    /// The lowest limit for ten seconds, or else for one, that keeps the two limits together within
    /// `share`. `None` if that would be no tighter than the suggested limit's own burst.
    pub fn short_burst(&self, demand: &Demand, share: Share, progress: &mut Progress) -> Result<Option<Trial>> {
        let allowance = share.of(self.keys as usize) - self.suggested().keys_denied as usize;
        for period in [10, 1].map(Duration::from_secs) {
            let count =
                demand.lowest(|count| Ok(Quota::new(count, period)), self.spared.clone(), allowance, progress)?;
            if count < self.suggested().quota.count() {
                let quota = Quota::new(count, period);
                let denials = demand.run(quota, &filled(true, demand.keys.len())?, Until::End, progress)?;
                return Ok(Some(trial(demand, quota, &denials)));
            }
        }
        Ok(None)
    }
}

/// `model` with another count. Its period and algorithm stay, and its burst or queue keeps its proportion.
fn scaled(model: Quota, count: u64) -> Result<Quota> {
    // Through its text, which also says whether the period is a calendar month.
    let text = model.to_string();
    let period = text.split([' ', '/']).nth(1).unwrap_or_default();
    let part = |size: u64| (u128::from(size) * u128::from(count)).div_ceil(model.count().max(1).into());
    let option = match model.algorithm() {
        Algorithm::TokenBucket if model.capacity() != model.count() => format!(" burst {}", part(model.capacity())),
        Algorithm::LeakyBucket => format!(" queue {}", part(model.capacity().saturating_sub(1))),
        _ => String::new(),
    };
    Ok(format!("{count}/{period}{option}").parse::<Quota>()?.with_algorithm(model.algorithm()))
}

fn trial(demand: &Demand, quota: Quota, denials: &[u32]) -> Trial {
    Trial {
        quota,
        denied: denials.iter().copied().map(u64::from).sum(),
        keys_denied: denials.iter().filter(|&&denials| denials > 0).count() as u64,
        newly_denied: most_denied(demand, denials, |_| true),
    }
}

fn most_denied(demand: &Demand, denials: &[u32], counts: impl Fn(usize) -> bool) -> Vec<DeniedKey> {
    let rank = |key: &DeniedKey| (Reverse(key.denied), demand.traffic.clients.order(key.client));
    let mut top = Vec::new();
    for (place, (key, &denied)) in demand.keys.iter().zip(denials).enumerate() {
        if denied > 0 && counts(place) {
            let key = DeniedKey { client: key.client, requests: key.requests, denied };
            top.insert(top.partition_point(|other| rank(other) < rank(&key)), key);
            top.truncate(NAMED);
        }
    }
    top
}
