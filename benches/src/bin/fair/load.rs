//! Sends seeded Poisson traffic through a limiter on a manual clock.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use weirgate::{Algorithm, Limiter, ManualClock, Quota};

/// The mean time for which a request holds a place, in seconds.
const SERVICE: f64 = 0.1;

/// Clients that behave alike.
#[derive(Clone, Copy)]
pub struct Group {
    pub clients: usize,
    /// Each one's requests a second.
    pub rate: f64,
    pub cost: u64,
    /// Whether a request pays one unit, and the rest when it is settled.
    pub pays_later: bool,
    pub weight: u32,
    /// When they arrive, in seconds.
    pub start: f64,
}

pub fn group(clients: usize, rate: f64) -> Group {
    Group { clients, rate, cost: 1, pays_later: false, weight: 1, start: 0.0 }
}

pub struct Load {
    pub quota: Quota,
    pub groups: Vec<Group>,
    /// The seconds that are measured.
    pub span: std::ops::Range<f64>,
}

/// What one client asked for and got, in units.
#[derive(Clone, Copy)]
pub struct Client {
    pub group: Group,
    pub sent: f64,
    pub admitted: f64,
}

pub struct Outcome {
    pub clients: Vec<Client>,
    /// The units that the quota earns in the span, or the requests that its places can serve.
    capacity: f64,
    /// The max-min share of a client of weight 1, in the same units.
    share: f64,
    seconds: f64,
}

impl Load {
    /// Runs the load through a plain limiter, or a fair one.
    ///
    /// # Panics
    /// If the fair one admits what would exceed the quota.
    pub fn run(&self, is_fair: bool, seed: u64) -> Outcome {
        let groups = self.groups.iter().flat_map(|group| vec![*group; group.clients]);
        let mut clients: Vec<_> = groups.map(|group| Client { group, sent: 0.0, admitted: 0.0 }).collect();
        let mut total = 0.0;
        let rates = Vec::from_iter(clients.iter().map(|client| (total += client.group.rate, total).1));

        let (clock, mut random) = (ManualClock::new(), fastrand::Rng::with_seed(seed));
        let builder = || Limiter::<usize>::builder(self.quota).max_keys(clients.len()).clock(clock.clone());
        let max_weight = self.groups.iter().map(|group| group.weight).max().unwrap_or(1);
        let (plain, fair) = (builder().build().unwrap(), builder().build_fair().unwrap().max_weight(max_weight));
        let counts_places = self.quota.algorithm() == Algorithm::Concurrent;
        let (mut now, mut ends) = (0.0, BinaryHeap::new());
        let mut receipts = Vec::new();
        while now < self.span.end {
            now -= (1.0 - random.f64()).ln() / total;
            clock.set(Duration::from_secs_f64(now));
            while let Some(&Reverse((end, place))) = ends.peek()
                && end <= Duration::from_secs_f64(now)
            {
                let (key, of_plain, of_fair) = receipts[place];
                plain.settle(&0, of_plain, 0).unwrap();
                Option::into_iter(of_fair).for_each(|receipt| fair.settle(&key, receipt, 0));
                ends.pop();
            }

            let (pick, service) = (random.f64() * total, -(1.0 - random.f64()).ln() * SERVICE);
            let key = rates.partition_point(|&rate| rate < pick);
            let Group { cost, pays_later, weight, start, .. } = clients[key].group;
            if now < start {
                continue;
            }
            let estimate = if pays_later { 1 } else { cost };
            let (of_plain, of_fair) = match is_fair.then(|| fair.check_with_receipt(&key, estimate, weight)) {
                None => (plain.check_with_receipt(&0, estimate).ok(), None),
                Some(Ok((_, receipt))) => {
                    (Some(plain.check_with_receipt(&0, estimate).expect("exceeded")), Some(receipt))
                }
                Some(Err(_)) => (None, None),
            };
            if self.span.contains(&now) {
                clients[key].sent += cost as f64;
                clients[key].admitted += of_plain.map_or(0.0, |_| cost as f64);
            }
            let Some((_, of_plain)) = of_plain else { continue };
            if counts_places {
                ends.push(Reverse((Duration::from_secs_f64(now + service), receipts.len())));
                receipts.push((key, of_plain, of_fair));
            } else if pays_later {
                plain.settle(&0, of_plain, cost).unwrap();
                of_fair.into_iter().for_each(|receipt| fair.settle(&key, receipt, cost));
            }
        }

        let seconds = self.span.end - self.span.start;
        let period = if counts_places { SERVICE } else { self.quota.period().as_secs_f64() };
        let capacity = self.quota.count() as f64 / period * seconds;
        let demand = |share: f64| clients.iter().map(|client| client.due(share)).sum::<f64>();
        let (share, _) = (0..60).fold((0.0, capacity), |(low, high): (f64, f64), _| match low.midpoint(high) {
            middle if demand(middle) > capacity => (low, middle),
            middle => (middle, high),
        });
        Outcome { clients, capacity, share, seconds }
    }
}

impl Client {
    fn due(&self, share: f64) -> f64 {
        self.sent.min(share * f64::from(self.group.weight))
    }
}

impl Outcome {
    /// What a client asks for on average, as a multiple of its max-min share.
    fn demand(&self, Group { rate, cost, weight, .. }: Group) -> f64 {
        rate * cost as f64 * self.seconds / (self.share * f64::from(weight))
    }

    /// The percentage admitted of what the clients sent who ask for half of their share or less.
    pub fn light(&self) -> f64 {
        let light = self.clients.iter().filter(|client| self.demand(client.group) <= 0.5);
        100.0 * light.clone().map(|client| client.admitted).sum::<f64>() / light.map(|client| client.sent).sum::<f64>()
    }

    /// Jain's index over what each client got, divided by its max-min share.
    pub fn jain(&self) -> f64 {
        let senders = self.clients.iter().filter(|client| client.sent > 0.0);
        let ratios = Vec::from_iter(senders.map(|client| client.admitted / client.due(self.share)));
        ratios.iter().sum::<f64>().powi(2) / ratios.iter().map(|ratio| ratio * ratio).sum::<f64>() / ratios.len() as f64
    }

    /// The percentage of the capacity that was used.
    pub fn used(&self) -> f64 {
        100.0 * self.clients.iter().map(|client| client.admitted).sum::<f64>() / self.capacity
    }

    /// The largest percentage by which a client that asks for more than its share is off it.
    pub fn off_share(&self) -> f64 {
        let heavy = self.clients.iter().filter(|client| self.demand(client.group) > 1.0);
        heavy.map(|client| 100.0 * (client.admitted / client.due(self.share) - 1.0).abs()).fold(0.0, f64::max)
    }
}
