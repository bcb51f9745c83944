//! Totals of a replay, which the report and `--json` both show.

use std::cmp::Reverse;
use std::time::Duration;

use super::chart::Chart;
use super::engine::{Decision, Usage, micros};
use super::parse::SECOND;
use super::traffic::{Record, Traffic};

/// The length of the list of most-denied clients.
const TOP: usize = 10;

#[derive(Default)]
pub struct Totals {
    pub requests: u64,
    pub denied: u64,
    pub exempt: u64,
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

pub struct Summary<'a> {
    pub traffic: &'a Traffic,
    pub totals: Totals,
    pub clients_denied: u64,
    pub most_denied: Vec<(u32, ClientTotals)>,
    pub chart: Chart,
    pub usage: Usage,
}

pub struct Tally<'a> {
    traffic: &'a Traffic,
    totals: Totals,
    clients: Vec<ClientTotals>,
    chart: Chart,
    whole_seconds: bool,
    previous_time: Option<u64>,
}

impl<'a> Tally<'a> {
    pub fn new(traffic: &'a Traffic) -> Self {
        Self {
            traffic,
            totals: Totals::default(),
            clients: vec![ClientTotals::default(); traffic.clients.len()],
            chart: Chart::new(traffic.first().time, traffic.last().time),
            whole_seconds: traffic.records.iter().all(|r| r.time.is_multiple_of(SECOND)),
            previous_time: None,
        }
    }

    #[inline]
    pub fn add(&mut self, record: &Record, decision: &Decision) {
        let (totals, client) = (&mut self.totals, &mut self.clients[record.client as usize]);
        let tied = self.previous_time.replace(record.time) == Some(record.time);
        totals.requests += 1;
        client.requests += 1;
        if let Some(verdict) = &decision.verdict {
            totals.exempt += u64::from(verdict.is_exempt());
            totals.shadow_denied += u64::from(verdict.shadow_denied());
        }
        if let Some(denied) = decision.denied() {
            totals.denied += 1;
            client.denied += 1;
            self.chart.add(record.time);
            match denied.retry_after().map(micros) {
                None => totals.never_fit += 1,
                Some(..SECOND) if tied && self.whole_seconds => totals.doubtful += 1,
                Some(_) => {}
            }
        } else if !decision.delay.is_zero() {
            totals.delayed += 1;
            totals.longest_delay = totals.longest_delay.max(decision.delay);
        }
    }

    pub fn finish(self, usage: Usage) -> Summary<'a> {
        let mut denied: Vec<_> = (0..).zip(self.clients).filter(|(_, c)| c.denied > 0).collect();
        let clients_denied = denied.len() as u64;
        // Ties go by name, so that the order of the files does not show.
        let rank = |(id, c): &(u32, ClientTotals)| (Reverse(c.denied), self.traffic.clients.order(*id));
        if denied.len() > TOP {
            denied.select_nth_unstable_by_key(TOP, rank);
            denied.truncate(TOP);
        }
        denied.sort_by_key(rank);
        Summary {
            traffic: self.traffic,
            totals: self.totals,
            clients_denied,
            most_denied: denied,
            chart: self.chart,
            usage,
        }
    }
}
