//! The rows that measure time for each check.

use std::{collections::HashSet, hash::RandomState, net::IpAddr, time::Duration};

use weirgate::Algorithm;
use weirgate_benches::{
    keys::{self, Key},
    rivals::{self, Checks, Limit, Way},
    timing::{Dealer, Rounds, interleave},
};

use crate::Options;

/// Timed checks in a round.
pub const CHECKS: usize = 1_000_000;

/// The ways to use weirgate that a table which fits no cache is measured in.
const OVERLAPPING: [Way; 3] = [Way::Alone, Way::Prefetching, Way::Batches];

/// The contenders of some rows: governor as it comes, governor with aHash, and then weirgate in each row's way.
type Field<K> = Vec<Checks<K>>;

pub struct Table<'a> {
    options: &'a Options,
    has_heading: bool,
}

pub fn short(count: usize) -> String {
    match count {
        1_000_000.. if count.is_multiple_of(1_000_000) => format!("{}M", count / 1_000_000),
        1_000_000.. => format!("{}M", count as f64 / 1e6),
        1_000.. if count.is_multiple_of(1_000) => format!("{}k", count / 1_000),
        _ => count.to_string(),
    }
}

/// A field in which each contender has seen every key of `known`.
fn field<K: Key>(ways: &[Way], limit: Limit, max_keys: usize, known: &[K]) -> Field<K> {
    let ours = ways.iter().map(|way| way.weirgate(limit.quota(), max_keys));
    let field: Field<K> =
        [rivals::governor(limit), rivals::governor_with_ahash(limit)].into_iter().chain(ours).collect();
    if !known.is_empty() {
        field.iter().for_each(|checks| _ = checks(known));
    }
    field
}

impl<'a> Table<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, has_heading: false }
    }

    fn thread_counts(&self) -> impl Iterator<Item = usize> + use<> {
        (0..=self.options.threads.ilog2()).map(|power| 1 << power)
    }

    /// Only the first way is measured on several threads.
    fn rows<K: Key>(&mut self, work: &str, ways: &[Way], field: &[Checks<K>], keys: &[K], threads: usize) {
        let ways = if threads == 1 { ways } else { &ways[..1] };
        let field: Vec<_> = field[..2 + ways.len()].iter().collect();
        self.print(work, ways, threads, &interleave(&field, keys, threads, CHECKS, self.options.rounds));
    }

    fn print(&mut self, work: &str, ways: &[Way], threads: usize, results: &[Rounds]) {
        if !std::mem::replace(&mut self.has_heading, true) {
            println!("\n| Work | Threads | weirgate | governor | Times faster | With aHash | Times faster |");
            println!("|---|{}", "--:|".repeat(6));
        }
        let [governor, with_ahash, ours @ ..] = results else { panic!("both governors are in every row") };
        for (way, ours) in ways.iter().zip(ours) {
            let beside = |rival: &Rounds| {
                assert!((ours.admitted_percent() - rival.admitted_percent()).abs() < 0.5, "they did different work");
                format!("{:.0} | {:.2}", rival.median(), ours.times_faster_than(rival))
            };
            let (way, time) = (way.suffix(), ours.median());
            println!("| {work}{way} | {threads} | {time:.0} | {} | {} |", beside(governor), beside(with_ahash));
        }
    }

    /// The table is built for exactly `count` keys, so it is as full as it is meant to get.
    pub fn known_keys(&mut self, count: usize) {
        let (known, draws, name) = (keys::distinct(count), keys::uniform(count), short(count));
        let ways = &OVERLAPPING[..if count >= 1_000_000 { 3 } else { 1 }];
        let mut field = field(ways, Limit::IN_DEBT, count, &known);
        self.thread_counts().for_each(|threads| self.rows(&format!("{name} keys"), ways, &field, &draws, threads));
        field[2] = rivals::weirgate_after_turnover(count);
        self.rows(&format!("{name} keys, after turnover"), &ways[..1], &field, &draws, 1);
        if count == 1_000_000 {
            let field = self::field(&ways[..1], Limit::REFILLED, count, &known);
            self.rows(&format!("{name} keys, refilled"), &ways[..1], &field, &draws, 1);
            let field = self::field(ways, Limit::STRICT, count, &known);
            self.rows(&format!("{name} keys, denied"), ways, &field, &draws, 1);
        }
    }

    pub fn shapes(&mut self, log: &[u8]) {
        let (ways, alone) = ([Way::Alone, Way::Prefetching, Way::HashingOnce], [Way::Alone]);
        let texts = field(&ways, Limit::IN_DEBT, 1_000_000, &keys::as_strings(&keys::distinct(1_000_000)));
        self.rows("1M strings of 20 bytes", &ways, &texts, &keys::as_strings(&keys::uniform(1_000_000)), 1);

        let numbers = field(&alone, Limit::DEEP, 1_000_000, &keys::distinct(1_000_000));
        self.rows("1M keys, Zipf", &alone, &numbers, &keys::zipf(1_000_000), 1);

        let log = String::from_utf8_lossy(log);
        let addresses: Vec<IpAddr> = log.lines().filter_map(|line| line.split(' ').next()?.parse().ok()).collect();
        let count = addresses.iter().collect::<HashSet<_>>().len();
        let work = format!("{count} addresses of a log");
        self.rows(&work, &alone, &field(&alone, Limit::DEEP, count, &addresses), &addresses, 1);

        let one = vec![keys::nth(0); 1 << 12];
        for (work, limit) in [("one key, denied", Limit::STRICT), ("one key, admitted", Limit::DEEP)] {
            let field = field(&alone, limit, 1_000, &one);
            self.thread_counts().for_each(|threads| self.rows(work, &alone, &field, &one, threads));
        }
    }

    /// Every round has new limiters, which check `count` keys that they have not seen. A table for
    /// fewer than that is first overfilled.
    pub fn flood(&mut self, count: usize, max_keys: usize) {
        let is_overfull = max_keys < count;
        let all = keys::distinct(count + if is_overfull { 3 * max_keys } else { 0 });
        let (fresh, earlier) = all.split_at(count);
        let mut results = vec![Rounds::default(); 2 + OVERLAPPING.len()];
        for _ in 0..self.options.rounds {
            for (checks, result) in field(&OVERLAPPING, Limit::IN_DEBT, max_keys, earlier).iter().zip(&mut results) {
                result.time(checks, &Dealer::new(fresh).deal(count, 1));
            }
        }
        let work = if is_overfull { "new keys, overfull table for" } else { "filling a table for" };
        self.print(&format!("{work} {}", short(max_keys)), &OVERLAPPING, 1, &results);
    }

    /// Every key is new, and refills in the time that its limiter takes for `count` checks. So about
    /// `count` keys are in debt throughout, and each takes the place of one that has refilled.
    pub fn turnover(&mut self, count: usize) {
        // A key comes round again only when it has long been dropped.
        let (keys, checks) = (keys::distinct(12 * count.max(CHECKS)), CHECKS.max(2 * count));
        let at_its_own_pace = |build: &dyn Fn(Limit) -> Checks<u64>| {
            let limit = |nanos: f64| Limit { interval: Duration::from_nanos((nanos * count as f64) as u64), burst: 1 };
            let pace = |nanos| interleave(&[&build(limit(nanos))], &keys, 1, checks, 1)[0].median();
            build(limit(pace(pace(30.0))))
        };
        let mut field = vec![
            at_its_own_pace(&|limit| rivals::governor_with_retain_recent::<_, RandomState>(limit, count)),
            at_its_own_pace(&|limit| rivals::governor_with_retain_recent::<_, ahash::RandomState>(limit, count)),
        ];
        field.extend(OVERLAPPING.map(|way| at_its_own_pace(&|limit| way.weirgate(limit.quota(), count))));
        let results = interleave(&field.iter().collect::<Vec<_>>(), &keys, 1, checks, self.options.rounds);
        self.print(&format!("new keys in turnover, table for {}", short(count)), &OVERLAPPING, 1, &results);
    }
}

pub fn others(options: &Options) {
    println!(
        "\n| Keys | weirgate | Floor | governor | With aHash | `scc::HashMap` | pingora-limits | throttlecrab | rater |"
    );
    println!("|{}", "--:|".repeat(9));
    for count in [1_000, 100_000, 1_000_000] {
        let (limit, known) = (Limit::IN_DEBT, keys::distinct(count));
        let mut field = vec![rivals::weirgate(limit.quota(), count), rivals::floor(count), rivals::governor(limit)];
        field.extend([rivals::governor_with_ahash(limit), rivals::scc(limit, count), rivals::pingora(limit)]);
        field.extend([rivals::throttlecrab(limit)].into_iter().chain(rivals::rater(limit, count, &known[0])));
        field.iter().for_each(|checks| _ = checks(&known));
        let results = interleave(&field.iter().collect::<Vec<_>>(), &keys::uniform(count), 1, CHECKS, options.rounds);
        let time = |at: usize| results.get(at).map_or("–".to_owned(), |rounds| format!("{:.0}", rounds.median()));
        println!("| {} | {} |", short(count), (0..8).map(time).collect::<Vec<_>>().join(" | "));
    }
}

pub fn coarse_clock(options: &Options) {
    println!("\n| Keys | weirgate | On the coarse clock | governor | With aHash | With aHash and its upkeep clock |");
    println!("|{}", "--:|".repeat(6));
    for count in [1_000, 1_000_000] {
        let (limit, known) = (Limit::IN_DEBT, keys::distinct(count));
        let field = [
            &rivals::weirgate(limit.quota(), count),
            &rivals::weirgate_with_coarse_clock(limit.quota(), count),
            &rivals::governor(limit),
            &rivals::governor_with_ahash(limit),
            &rivals::governor_with_upkeep_clock(limit),
        ];
        assert!(field.iter().all(|checks| checks(&known) == count));
        let results = interleave(&field, &keys::uniform(count), 1, CHECKS, options.rounds);
        let times: Vec<_> = results.iter().map(|rounds| format!("{:.0}", rounds.median())).collect();
        println!("| {} | {} |", short(count), times.join(" | "));
    }
}

pub fn algorithms(options: &Options) {
    println!(
        "\n| Algorithm | 1k keys | 1M keys | 1M keys, batches | Filling a table for 1M, batches |\n|---|--:|--:|--:|--:|"
    );
    let time = |way: Way, count| {
        let field: Vec<_> =
            Algorithm::ALL.iter().map(|algorithm| way.weirgate(Limit::roomy(*algorithm), count)).collect();
        let (known, mut filling) = (keys::distinct(count), vec![Rounds::default(); field.len()]);
        filling.iter_mut().zip(&field).for_each(|(rounds, checks)| rounds.time(checks, &[vec![&known]]));
        let results = interleave(&field.iter().collect::<Vec<_>>(), &keys::uniform(count), 1, CHECKS, options.rounds);
        assert!(results.iter().chain(&filling).all(|rounds| rounds.admitted_percent() == 100.0));
        (results, filling)
    };
    let (batches, filling) = time(Way::Batches, 1_000_000);
    let columns = [time(Way::Alone, 1_000).0, time(Way::Alone, 1_000_000).0, batches, filling];
    for (at, algorithm) in Algorithm::ALL.iter().enumerate() {
        println!(
            "| {algorithm} | {} |",
            columns.each_ref().map(|column| format!("{:.0}", column[at].median())).join(" | ")
        );
    }
}
