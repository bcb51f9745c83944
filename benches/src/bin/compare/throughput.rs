//! The rows that measure time for each check.

use std::{collections::HashSet, net::IpAddr, time::Duration};

use weirgate::Algorithm;
use weirgate_benches::{
    keys::{self, Key},
    rivals::{self, Checks, Limit},
    timing::{Dealer, Rounds, interleave},
};

use crate::{Options, plot::Bar};

/// Timed checks in a round.
const CHECKS: usize = 1_000_000;

/// Each contender's nanoseconds for a check.
const COLUMNS: [&str; 8] =
    ["weirgate", "governor", "floor", "governor, aHash", "scc", "pingora-limits", "rater", "throttlecrab"];

/// The contenders that can do a row's work.
type Field<K> = Vec<Option<Checks<K>>>;

pub struct Table<'a> {
    options: &'a Options,
    pub bars: Vec<Bar>,
}

fn short(count: usize) -> String {
    match count {
        1_000_000.. => format!("{}M", count / 1_000_000),
        1_000.. if count.is_multiple_of(1_000) => format!("{}k", count / 1_000),
        _ => count.to_string(),
    }
}

impl<'a> Table<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, bars: Vec::new() }
    }

    fn thread_counts(&self) -> impl Iterator<Item = usize> + use<> {
        (0..=self.options.threads.ilog2()).map(|power| 1 << power)
    }

    /// The contenders, in the order of [`COLUMNS`]. Each has seen every key of `known`.
    fn field<K: Key>(&self, limit: Limit, max_keys: usize, known: &[K]) -> Field<K> {
        let mut field = vec![
            Some(rivals::weirgate(limit.quota(), max_keys)),
            Some(rivals::governor(limit)),
            Some(rivals::floor(max_keys)),
        ];
        if !self.options.governor_only {
            let rivals = [rivals::governor_with_ahash(limit), rivals::scc(limit, max_keys), rivals::pingora(limit)];
            field.extend(rivals.map(Some));
            field.extend([
                known.first().and_then(|key| rivals::rater(limit, max_keys, key)),
                Some(rivals::throttlecrab(limit)),
            ]);
        }
        for checks in field.iter().flatten() {
            checks(known);
        }
        field
    }

    fn row<K: Key>(&mut self, work: &str, field: &[Option<Checks<K>>], keys: &[K], threads: usize) {
        // throttlecrab, the last column, cannot be shared between threads.
        let field = &field[..field.len().min(COLUMNS.len() - usize::from(threads > 1))];
        let present: Vec<_> = field.iter().flatten().collect();
        let mut results = interleave(&present, keys, threads, CHECKS, self.options.rounds).into_iter();
        self.print(
            work,
            threads,
            &field.iter().map(|checks| checks.as_ref().and_then(|_| results.next())).collect::<Vec<_>>(),
        );
    }

    fn print(&mut self, work: &str, threads: usize, results: &[Option<Rounds>]) {
        if self.bars.is_empty() {
            println!(
                "\n| Work | Threads | Admitted | Times faster than governor | Times the floor | {} |",
                COLUMNS.join(" | ")
            );
            println!("|---|{}", "--:|".repeat(4 + COLUMNS.len()));
        }
        let column = |at: usize, figure: &dyn Fn(&Rounds) -> String| {
            results.get(at).and_then(Option::as_ref).map_or("–".to_owned(), figure)
        };
        let [Some(ours), Some(governor), ..] = results else { panic!("weirgate and governor are in every row") };
        let times: Vec<_> =
            (0..COLUMNS.len()).map(|at| column(at, &|rounds| format!("{:.0}", rounds.median()))).collect();
        println!(
            "| {work} | {threads} | {:.0}% | **{:.2}** | {} | {} |",
            ours.admitted_percent(),
            ours.times_faster_than(governor),
            column(2, &|floor| format!("{:.2}", floor.times_faster_than(ours))),
            times.join(" | "),
        );
        assert!((ours.admitted_percent() - governor.admitted_percent()).abs() < 0.5, "the two did different work");
        if threads == 1 {
            self.bars.push(Bar { label: work.to_owned(), ratio: ours.times_faster_than(governor) });
        }
    }

    /// The table is built for exactly `count` keys, so it is as full as it is meant to get.
    pub fn known_keys(&mut self, count: usize) {
        let (known, draws, name) = (keys::distinct(count), keys::uniform(count), short(count));
        for (state, limit) in [("refilled", Limit::REFILLED), ("in debt", Limit::IN_DEBT)] {
            let mut field = self.field(limit, count, &known);
            for threads in self.thread_counts() {
                self.row(&format!("{name} keys, {state}"), &field, &draws, threads);
            }
            if state == "refilled" {
                continue;
            }
            field.truncate(3);
            field[0] = Some(rivals::weirgate_after_turnover(count));
            self.row(&format!("{name} keys, after turnover"), &field, &draws, 1);
            if count >= 1_000_000 {
                field[0].insert(rivals::weirgate_in_batches(limit.quota(), count))(&known);
                self.row(&format!("{name} keys, batches of 32"), &field[..2], &draws, 1);
            }
        }
    }

    pub fn shapes(&mut self, log: &[u8]) {
        let field = self.field(Limit::IN_DEBT, 100_000, &keys::as_strings(&keys::distinct(100_000)));
        self.row("100k strings of 20 bytes", &field, &keys::as_strings(&keys::uniform(100_000)), 1);

        let field = self.field(Limit::DEEP, 1_000_000, &keys::distinct(1_000_000));
        self.row("1M keys, Zipf", &field, &keys::zipf(1_000_000), 1);

        let log = String::from_utf8_lossy(log);
        let addresses: Vec<IpAddr> = log.lines().filter_map(|line| line.split(' ').next()?.parse().ok()).collect();
        let count = addresses.iter().collect::<HashSet<_>>().len();
        self.row(&format!("{count} addresses of a log"), &self.field(Limit::DEEP, count, &addresses), &addresses, 1);

        let one = vec![keys::nth(0); 1 << 12];
        for (work, limit) in [("one key, denied", Limit::STRICT), ("one key, admitted", Limit::DEEP)] {
            let field = self.field(limit, 1_000, &one);
            self.thread_counts().for_each(|threads| self.row(work, &field, &one, threads));
        }
    }

    /// Every round has new limiters, which check `count` keys that they have not seen. A table for
    /// fewer than that is first overfilled.
    pub fn flood(&mut self, count: usize, max_keys: usize) {
        let is_overfull = max_keys < count;
        let all = keys::distinct(count + if is_overfull { 3 * max_keys } else { 0 });
        let (fresh, earlier) = all.split_at(count);
        let mut results = vec![None::<Rounds>; COLUMNS.len()];
        for _ in 0..self.options.rounds {
            for (checks, result) in self.field(Limit::IN_DEBT, max_keys, earlier).iter().zip(&mut results) {
                if let Some(checks) = checks {
                    result.get_or_insert_default().time(checks, &Dealer::new(fresh).deal(count, 1));
                }
            }
        }
        let table =
            if is_overfull { format!("overfull table for {}", short(max_keys)) } else { "empty table".to_owned() };
        self.print(&format!("{} new keys, {table}", short(count)), 1, &results);
    }

    /// Every key is new, and refills in the time that its limiter takes for `count` checks. So about
    /// `count` keys are in debt throughout, and each takes the place of one that has refilled.
    pub fn turnover(&mut self, count: usize) {
        // A key comes round again only when it has long been dropped.
        let (keys, checks) = (keys::distinct(12 * count.max(CHECKS)), CHECKS.max(2 * count));
        let at_its_own_pace = |build: &dyn Fn(Limit) -> Checks<u64>| {
            let limit = |nanos: f64| Limit { interval: Duration::from_nanos((nanos * count as f64) as u64), burst: 1 };
            let pace = |nanos| interleave(&[&build(limit(nanos))], &keys, 1, checks, 1)[0].median();
            build(limit(pace(pace(50.0))))
        };
        let ours = at_its_own_pace(&|limit| rivals::weirgate(limit.quota(), count));
        let governor = at_its_own_pace(&|limit| rivals::governor_with_retain_recent(limit, count));
        let results = interleave(&[&ours, &governor, &rivals::floor(count)], &keys, 1, checks, self.options.rounds);
        self.print(
            &format!("new keys in turnover, table for {}", short(count)),
            1,
            &results.into_iter().map(Some).collect::<Vec<_>>(),
        );
    }
}

pub fn coarse_clock(options: &Options) {
    println!(
        "\n| Keys in debt | weirgate, coarse clock | governor | Times faster | governor, upkeep clock | Times faster |"
    );
    println!("|--:|--:|--:|--:|--:|--:|");
    for count in [1_000, 100_000, 1_000_000, 10_000_000] {
        let (limit, known) = (Limit::IN_DEBT, keys::distinct(count));
        let field = [
            &rivals::weirgate_with_coarse_clock(limit.quota(), count),
            &rivals::governor(limit),
            &rivals::governor_with_upkeep_clock(limit),
        ];
        assert!(field.iter().all(|checks| checks(&known) == count));
        let results = interleave(&field, &keys::uniform(count), 1, CHECKS, options.rounds);
        let rival =
            |at: usize| format!("{:.0} | **{:.2}**", results[at].median(), results[0].times_faster_than(&results[at]));
        println!("| {} | {:.0} | {} | {} |", short(count), results[0].median(), rival(1), rival(2));
    }
}

pub fn algorithms(options: &Options) {
    println!("\n| Algorithm | Keys | Admitted | ns | Beside the token bucket |\n|---|--:|--:|--:|--:|");
    for count in [1_000, 1_000_000] {
        let field: Vec<_> =
            Algorithm::ALL.iter().map(|algorithm| rivals::weirgate(Limit::roomy(*algorithm), count)).collect();
        let known = keys::distinct(count);
        assert!(field.iter().all(|checks| checks(&known) == count));
        let results = interleave(&field.iter().collect::<Vec<_>>(), &keys::uniform(count), 1, CHECKS, options.rounds);
        for (algorithm, result) in Algorithm::ALL.iter().zip(&results) {
            let (admitted, ratio) = (result.admitted_percent(), results[0].times_faster_than(result));
            println!("| {algorithm} | {} | {admitted:.0}% | {:.1} | {ratio:.2} |", short(count), result.median());
        }
    }
}
