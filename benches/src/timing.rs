//! Timing in interleaved rounds, so that a noisy machine slows every contender alike.

use std::{sync::Barrier, time::Instant};

use crate::{keys::Key, rivals::Checks};

/// One contender's rounds.
#[derive(Clone, Debug, Default)]
pub struct Rounds {
    /// Wall time for each check, in nanoseconds: with two threads, half of what each thread sees.
    pub nanos: Vec<f64>,
    checks: usize,
    admitted: usize,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Rounds {
    /// Adds a round in which each thread checks its own list of slices.
    pub fn time<K: Key>(&mut self, checks: &Checks<K>, threads: &[Vec<&[K]>]) {
        let barrier = &Barrier::new(threads.len());
        let run = |slices: &Vec<&[K]>| {
            barrier.wait();
            (Instant::now(), slices.iter().map(|keys| checks(keys)).sum::<usize>(), Instant::now())
        };
        let spans = std::thread::scope(|scope| {
            let others: Vec<_> = threads[1..].iter().map(|slices| scope.spawn(|| run(slices))).collect();
            let first = run(&threads[0]);
            others.into_iter().map(|other| other.join().unwrap()).chain([first]).collect::<Vec<_>>()
        });
        let elapsed = spans.iter().map(|span| span.2).max().unwrap() - spans.iter().map(|span| span.0).min().unwrap();
        let count: usize = threads.iter().flatten().map(|keys| keys.len()).sum();
        self.nanos.push(elapsed.as_nanos() as f64 / count as f64);
        self.checks += count;
        self.admitted += spans.iter().map(|span| span.1).sum::<usize>();
    }

    pub fn median(&self) -> f64 {
        median(self.nanos.iter().copied())
    }

    pub fn admitted_percent(&self) -> f64 {
        100.0 * self.admitted as f64 / self.checks as f64
    }

    /// How many times longer `other` took: the median over the rounds.
    pub fn times_faster_than(&self, other: &Self) -> f64 {
        median(other.nanos.iter().zip(&self.nanos).map(|(other, this)| other / this))
    }
}

/// Deals out a list of keys round and round.
#[derive(Debug)]
pub struct Dealer<'a, K> {
    keys: &'a [K],
    next: usize,
}

impl<'a, K> Dealer<'a, K> {
    pub fn new(keys: &'a [K]) -> Self {
        Self { keys, next: 0 }
    }

    /// The next `count` keys, shared evenly among `threads`.
    pub fn deal(&mut self, count: usize, threads: usize) -> Vec<Vec<&'a [K]>> {
        let mut hand = || {
            let (mut slices, mut left) = (Vec::new(), count / threads);
            while left > 0 {
                let slice = &self.keys[self.next..self.keys.len().min(self.next + left)];
                (self.next, left) = ((self.next + slice.len()) % self.keys.len(), left - slice.len());
                slices.push(slice);
            }
            slices
        };
        (0..threads).map(|_| hand()).collect()
    }
}

/// Times each contender on the same `count` keys in each of `rounds`, after as many untimed ones
/// that bring its own data back into the caches.
pub fn interleave<K: Key>(
    contenders: &[&Checks<K>],
    keys: &[K],
    threads: usize,
    count: usize,
    rounds: usize,
) -> Vec<Rounds> {
    let (mut dealer, mut results) = (Dealer::new(keys), vec![Rounds::default(); contenders.len()]);
    for _ in 0..rounds {
        let (warm_up, timed) = (dealer.deal(count, threads), dealer.deal(count, threads));
        for (checks, result) in contenders.iter().zip(&mut results) {
            Rounds::default().time(checks, &warm_up);
            result.time(checks, &timed);
        }
    }
    results
}
