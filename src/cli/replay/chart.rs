//! Denials over time, as a bar chart of text.

use std::fmt;

use jiff::Timestamp;

use crate::text::{counted, grouped};
use crate::traffic::{SECOND, Traffic};

const MAX_COLUMNS: u64 = 61;
const ROWS: u64 = 4;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// Columns of a round length of time, which start at multiples of it.
pub struct Chart {
    start: u64,
    step: u64,
    counts: Vec<u64>,
    relative: bool,
}

impl Chart {
    pub fn new(first: u64, last: u64) -> Self {
        let columns = |step| last / step - first / step + 1;
        let steps = [10, 20, 50, 100, 200, 500].map(|ms| ms * SECOND / 1000).into_iter();
        let step = steps
            .chain([1, 2, 5, 10, 15, 30].map(|n| n * SECOND))
            .chain([1, 2, 5, 10, 15, 30].map(|n| n * MINUTE))
            .chain([1, 2, 3, 6, 12].map(|n| n * HOUR))
            .find(|&step| columns(step) <= MAX_COLUMNS)
            .unwrap_or_else(|| (last - first).div_ceil((MAX_COLUMNS - 1) * DAY) * DAY);
        Self { start: first - first % step, step, counts: vec![0; columns(step) as usize], relative: is_relative(last) }
    }

    pub fn add(&mut self, time: u64) {
        self.counts[((time - self.start) / self.step) as usize] += 1;
    }

    /// The times under the axis, each starting at its column.
    fn labels(&self) -> (String, Vec<usize>) {
        let (format, every) = match self.step {
            _ if self.relative => (None, 15),
            ..SECOND => (Some("%T%.f"), 20),
            SECOND..MINUTE => (Some("%T"), 12),
            MINUTE..HOUR => (Some("%R"), 12),
            HOUR => (Some("%a %R"), 12),
            // Whole days, so that each label is a midnight.
            step @ ..DAY => (Some("%b %-d"), 12u64.next_multiple_of(DAY / step)),
            DAY.. => (Some("%F"), 14),
        };
        // Where the chart is wide enough, labels fall on round times.
        let round = (every - self.start / self.step % every) % every;
        let first = if 2 * round < self.counts.len() as u64 { round } else { 0 };
        let ticks: Vec<_> = (first as usize..self.counts.len()).step_by(every as usize).collect();
        let mut line = String::new();
        for &column in &ticks {
            let time = self.start + column as u64 * self.step;
            let label = format.map_or_else(|| seconds(time), |format| utc(time, format));
            line = format!("{line:column$}{label} ");
        }
        (line.trim_end().into(), ticks)
    }
}

impl fmt::Display for Chart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Denials per {}", step_name(self.step))?;
        let tallest = self.counts.iter().copied().max().unwrap_or(0).max(1);
        let top = grouped(tallest);
        let margin = top.len() + 2;
        for row in (0..ROWS).rev() {
            // Rounded up, so that a single denial shows.
            let cell = |count: &u64| (count * ROWS * 8).div_ceil(tallest).saturating_sub(row * 8);
            let bars: String = self.counts.iter().map(|c| EIGHTHS[cell(c).min(8) as usize]).collect();
            let (label, axis) = if row == ROWS - 1 { (&*top, '┤') } else { ("", '│') };
            writeln!(f, "{label:>margin$} {axis}{}", bars.trim_end())?;
        }
        let (labels, ticks) = self.labels();
        let tick = |column| if ticks.contains(&column) { '┬' } else { '─' };
        let axis: String = (0..self.counts.len()).map(tick).collect();
        writeln!(f, "{:>margin$} └{axis}\n{:margin$}  {labels}", 0, "")
    }
}

/// `minute`, `5 minutes`.
fn step_name(step: u64) -> String {
    let units = [(DAY, "day"), (HOUR, "hour"), (MINUTE, "minute"), (SECOND, "second")];
    let (size, unit) = units.into_iter().find(|(size, _)| step >= *size).unwrap_or((1000, "millisecond"));
    if step == size { unit.into() } else { counted(step / size, unit) }
}

/// A trace that ends in 1970 counts from its own beginning, and dates would only confuse.
fn is_relative(last: u64) -> bool {
    last < 365 * DAY
}

/// The first and the last time of the traffic.
pub fn span(traffic: &Traffic) -> String {
    let (first, last) = (traffic.first().time, traffic.last().time);
    let from = if is_relative(last) { seconds(first) } else { utc(first, "%F %T") };
    format!("{from} to {}", moment(traffic, last))
}

/// With the date only where the traffic covers several.
pub fn moment(traffic: &Traffic, time: u64) -> String {
    let (first, last) = (traffic.first().time, traffic.last().time);
    if is_relative(last) {
        seconds(time)
    } else if utc(first, "%F") == utc(last, "%F") {
        utc(time, "%T UTC")
    } else {
        utc(time, "%F %T UTC")
    }
}

fn seconds(time: u64) -> String {
    format!("{} s", time as f64 / SECOND as f64)
}

fn utc(time: u64, format: &str) -> String {
    let time = Timestamp::from_microsecond(time as i64).unwrap_or(Timestamp::MAX);
    time.strftime(format).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::END_OF_TIME;

    #[test]
    fn a_log_of_some_days_has_a_label_at_each_midnight() {
        let chart = Chart::new(400 * DAY + 10 * HOUR, 403 * DAY + 21 * HOUR);
        assert_eq!(chart.labels(), ("       Feb 6       Feb 7       Feb 8".into(), vec![7, 19, 31]));
    }

    #[test]
    fn any_span_fits_a_terminal_and_shows_both_ends() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let first = random.u64(..END_OF_TIME) >> random.u32(..12);
            let last = first + (random.u64(..END_OF_TIME - first) >> random.u32(..56));
            let mut chart = Chart::new(first, last);
            chart.add(first);
            chart.add(last);
            assert!(chart.counts[0] > 0 && chart.counts.last() > Some(&0));
            let text = chart.to_string();
            assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
        }
    }
}
