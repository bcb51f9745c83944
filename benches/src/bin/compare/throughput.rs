//! The rows that measure time for each check.

use std::{collections::HashSet, net::IpAddr};

use weirgate::Algorithm;
use weirgate_benches::{
    keys::{self, Key},
    rivals::{self, Checks, Limit},
    timing::{Dealer, Rounds, interleave},
};

use crate::{Options, plot::Bar};

/// Timed checks in a round.
const CHECKS: usize = 1_000_000;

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

    /// The contenders, in the order of the columns. Each has seen every key of `known`.
    fn field<K: Key>(&self, limit: Limit, max_keys: usize, known: &[K]) -> Vec<Checks<K>> {
        let mut field = vec![rivals::weirgate(limit.quota(), max_keys), rivals::governor(limit)];
        if !self.options.governor_only {
            field.extend([rivals::governor_with_ahash(limit), rivals::pingora(limit), rivals::throttlecrab(limit)]);
        }
        for checks in &field {
            checks(known);
        }
        field
    }

    fn row<K: Key>(&mut self, work: &str, field: &[Checks<K>], keys: &[K], threads: usize) {
        // throttlecrab, the fifth, cannot be shared between threads.
        let field: Vec<_> = field.iter().take(if threads == 1 { 5 } else { 4 }).collect();
        self.print(work, threads, &interleave(&field, keys, threads, CHECKS, self.options.rounds));
    }

    fn print(&mut self, work: &str, threads: usize, results: &[Rounds]) {
        if self.bars.is_empty() {
            println!(
                "\n| Work | Threads | Admitted | weirgate, ns | governor, ns | Times faster | governor with aHash, ns | pingora-limits, ns | throttlecrab, ns |"
            );
            println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
        }
        let (ours, governor) = (&results[0], &results[1]);
        let other = |at: usize| results.get(at).map_or("–".to_owned(), |rounds| format!("{:.0}", rounds.median()));
        println!(
            "| {work} | {threads} | {:.0}% | {:.1} | {:.1} | **{:.2}** | {} | {} | {} |",
            ours.admitted_percent(),
            ours.median(),
            governor.median(),
            ours.times_faster_than(governor),
            other(2),
            other(3),
            other(4),
        );
        assert!((ours.admitted_percent() - governor.admitted_percent()).abs() < 0.5, "the two did different work");
        if threads == 1 {
            self.bars.push(Bar { label: work.to_owned(), ratio: ours.times_faster_than(governor) });
        }
    }

    /// The table is built for exactly `count` keys, so it is as full as it is meant to get.
    pub fn random_keys(&mut self, count: usize) {
        let (known, draws) = (keys::distinct(count), keys::uniform(count));
        for (state, limit) in [("in debt", Limit::IN_DEBT), ("refilled", Limit::REFILLED)] {
            let mut field = self.field(limit, count, &known);
            for threads in self.thread_counts() {
                self.row(&format!("{} u64 keys, {state}", short(count)), &field, &draws, threads);
            }
            if count >= 1_000_000 && state == "in debt" {
                field.truncate(2);
                field[0] = rivals::weirgate_in_batches(limit.quota(), count);
                field[0](&known);
                self.row(&format!("{} u64 keys, {state}, batches of 32", short(count)), &field, &draws, 1);
            }
        }
    }

    pub fn shapes(&mut self, log: &[u8]) {
        let field = self.field(Limit::IN_DEBT, 100_000, &keys::as_strings(&keys::distinct(100_000)));
        self.row("100k strings of 20 bytes", &field, &keys::as_strings(&keys::uniform(100_000)), 1);

        let field = self.field(Limit::DEEP, 1_000_000, &keys::distinct(1_000_000));
        self.row("1M u64 keys, Zipf", &field, &keys::zipf(1_000_000), 1);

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
        let mut results = Vec::new();
        for _ in 0..self.options.rounds {
            let field = self.field(Limit::IN_DEBT, max_keys, earlier);
            results.resize(field.len(), Rounds::default());
            for (checks, result) in field.iter().zip(&mut results) {
                result.time(checks, &Dealer::new(fresh).deal(count, 1));
            }
        }
        let table = if is_overfull { format!(", table for {} overfull", short(max_keys)) } else { String::new() };
        self.print(&format!("{} new keys{table}", short(count)), 1, &results);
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
    let field = [&rivals::floor(), &rivals::weirgate(Limit::DEEP.quota(), 1_000)];
    let results = interleave(&field, &vec![keys::nth(0); 1 << 12], 1, CHECKS, options.rounds);
    println!(
        "\nOne admitted key takes {:.1} ns, which is {:.2} times the floor of {:.1} ns (a clock read, a hash and a CAS).",
        results[1].median(),
        results[0].times_faster_than(&results[1]),
        results[0].median(),
    );
}
