//! What a policy does with the tables that it does not count in, and what it has to say of its files.

#[cfg(feature = "file")]
use std::collections::BTreeSet;

use super::fork::without_forks;
use super::rules::Rules;
#[cfg(feature = "file")]
use super::{directory::label, table::Purpose};

impl Rules {
    /// Lets go of the retired tables that have refilled.
    pub(crate) fn tend_retired(&self) {
        for retired in &self.retired {
            // A sliding log is read under its locks.
            without_forks(|| retired.tend());
        }
    }
}

#[cfg(feature = "file")]
impl Rules {
    /// Removes the files that have refilled and that nobody uses. Gives the labels of the others that are not these rules'.
    pub(crate) fn sweep_directory(&self) -> BTreeSet<String> {
        let Some(Ok(visit)) = self.factory.directory.as_ref().map(|directory| directory.visit()) else {
            return BTreeSet::new();
        };
        visit.sweep(&self.all_tables().map(|table| table.limiter.file().path.as_path()).collect())
    }

    /// Says at a start what a reload would report, from the labels of the files that are `left` from earlier policies.
    pub(crate) fn compare_with_stored(&mut self, left: &BTreeSet<String>) {
        let rule_of = |label: &str| label.split('.').next().unwrap_or_default().to_owned();
        let known: BTreeSet<_> = self.rules.iter().map(|rule| label(&[rule.name.as_str()])).collect();
        let permits = label(&Purpose::of_permits().label_parts());
        for removed in
            &left.iter().filter(|label| **label != permits).map(|label| rule_of(label)).collect::<BTreeSet<_>>()
                - &known
        {
            let rule = percent_encoding::percent_decode_str(&removed).decode_utf8_lossy();
            tracing::warn!("rule {rule:?} {}", super::change::Change::Removed);
        }
        for rule in &self.rules {
            let is_fresh = |(place, table): (usize, &super::table::Table)| {
                table.is_new && !rule.carries_into(place) && left.contains(&label(&table.purpose.label_parts()))
            };
            if rule.tables().enumerate().any(is_fresh) {
                self.warnings.push(format!(
                    "rule {:?} starts fresh: its stored usage is for another `by`, another algorithm or a longer period, \
                     and is kept until it has refilled",
                    rule.name
                ));
            }
        }
    }

    /// An error for each file in use that new processes would not share.
    pub(crate) fn lost_files(&self) -> impl Iterator<Item = crate::Error> {
        let limiters = self.all_tables().map(|table| &table.limiter);
        limiters.chain(&self.control).filter_map(|limiter| limiter.verify_file().err())
    }
}
