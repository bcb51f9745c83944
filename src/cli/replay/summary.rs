//! Totals of a replay, which the report and `--json` both show.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use ahash::HashMap;
use anyhow::Result;
use weirgate::Reason;

use super::chart::Chart;
use super::debts::micros;
use super::engine::{Decision, Usage};
use crate::traffic::memory::{exhausted, filled};
use crate::traffic::{Record, SECOND, Traffic};

/// The length of the lists of clients.
const TOP: usize = 10;

#[derive(Default)]
pub struct Totals {
    pub requests: u64,
    pub denied: u64,
    pub exempt: u64,
    pub blocked: u64,
    pub locked_out: u64,
    pub over_share: u64,
    pub shadow_denied: u64,
    pub delayed: u64,
    pub longest_delay: Duration,
    /// Denials of a cost above the capacity.
    pub never_fit: u64,
    /// Denials that finer timestamps might have spared: all times are whole seconds, the request
    /// shares its second with an earlier one, and it would have passed within that second.
    pub doubtful: u64,
}

#[derive(Clone, Copy, Default)]
pub struct ClientTotals {
    pub requests: u32,
    pub denied: u32,
}

/// How many clients have some count above zero, and those with the highest.
#[derive(Default)]
pub struct Ranking {
    pub clients: u64,
    pub top: Vec<(u32, ClientTotals)>,
}

impl Ranking {
    fn add(&mut self, traffic: &Traffic, client: u32, totals: ClientTotals, count: fn(ClientTotals) -> u32) {
        // Ties go by name, so that the order of the files does not show.
        let rank = |&(id, totals): &(u32, ClientTotals)| (Reverse(count(totals)), traffic.clients.order(id));
        self.clients += 1;
        if self.top.get(TOP - 1).is_some_and(|&(_, last)| count(last) > count(totals)) {
            return;
        }
        self.top.insert(self.top.partition_point(|other| rank(other) < rank(&(client, totals))), (client, totals));
        self.top.truncate(TOP);
    }
}

pub struct Summary<'a> {
    pub traffic: &'a Traffic,
    pub totals: Totals,
    pub heaviest: Ranking,
    pub denied: Ranking,
    /// Whom each shadow rule would have denied, by the rule's place in the policy.
    pub shadow_denied: BTreeMap<usize, Ranking>,
    pub chart: Chart,
    pub usage: Usage,
}

pub struct Tally<'a> {
    traffic: &'a Traffic,
    totals: Totals,
    clients: Vec<ClientTotals>,
    /// By rule and client.
    shadow_denied: HashMap<(u32, u32), u32>,
    chart: Chart,
    whole_seconds: bool,
    previous_time: Option<u64>,
}

impl<'a> Tally<'a> {
    pub fn new(traffic: &'a Traffic) -> Result<Self> {
        Ok(Self {
            traffic,
            totals: Totals::default(),
            clients: filled(ClientTotals::default(), traffic.clients.len())?,
            shadow_denied: HashMap::default(),
            chart: Chart::new(traffic.first().time, traffic.last().time),
            whole_seconds: traffic.has_whole_seconds(),
            previous_time: None,
        })
    }

    #[inline]
    pub fn add(&mut self, record: &Record, decision: &Decision) -> Result<()> {
        let (totals, client) = (&mut self.totals, &mut self.clients[record.client as usize]);
        let tied = self.previous_time.replace(record.time) == Some(record.time);
        totals.requests += 1;
        client.requests += 1;
        if let Some(decision) = decision.policy {
            let verdict = decision.as_ref();
            totals.exempt += u64::from(verdict.is_exempt());
            if verdict.shadow_denied() {
                totals.shadow_denied += 1;
                for rule in decision.rules().iter().filter(|rule| rule.is_shadow() && rule.is_allowed() == Some(false))
                {
                    self.shadow_denied.try_reserve(1).map_err(exhausted)?;
                    *self.shadow_denied.entry((rule.index() as u32, record.client)).or_default() += 1;
                }
            }
        }
        if let Some(denied) = decision.denied() {
            totals.denied += 1;
            client.denied += 1;
            self.chart.add(record.time);
            totals.over_share += u64::from(denied.reason() == Reason::OverShare);
            match (denied.reason(), denied.retry_after().map(micros)) {
                (Reason::Blocked, _) => totals.blocked += 1,
                (Reason::LockedOut, _) => totals.locked_out += 1,
                (_, None) => totals.never_fit += 1,
                (_, Some(..SECOND)) if tied && self.whole_seconds => totals.doubtful += 1,
                (_, Some(_)) => {}
            }
        } else if !decision.delay.is_zero() {
            totals.delayed += 1;
            totals.longest_delay = totals.longest_delay.max(decision.delay);
        }
        Ok(())
    }

    pub fn finish(self, usage: Usage) -> Summary<'a> {
        let Self { traffic, totals, clients, chart, .. } = self;
        let ranked = |count: fn(ClientTotals) -> u32| {
            let mut ranking = Ranking::default();
            for (client, &totals) in (0..).zip(&clients).filter(|(_, totals)| count(**totals) > 0) {
                ranking.add(traffic, client, totals, count);
            }
            ranking
        };
        let (heaviest, denied) = (ranked(|totals| totals.requests), ranked(|totals| totals.denied));
        let mut shadow_denied = BTreeMap::<usize, Ranking>::new();
        for ((rule, client), denied) in self.shadow_denied {
            let totals = ClientTotals { denied, ..clients[client as usize] };
            shadow_denied.entry(rule as usize).or_default().add(traffic, client, totals, |totals| totals.denied);
        }
        Summary { traffic, totals, heaviest, denied, shadow_denied, chart, usage }
    }
}
