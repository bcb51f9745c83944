//! Finds, when a policy is built, the tables of earlier versions that its rules [carry](super::carry) usage from.

use std::collections::HashSet;
use std::sync::Arc;

use super::carry::Relative;
use super::entry::Role;
use super::retired::Retired;
use super::rules::ActiveRule;
use super::table::{Purpose, Table};
use crate::policy::config::Contents;

impl ActiveRule {
    /// If the rule's usage may lie in a table for `purpose`: the place of that table's plan, or `None` for all plans.
    /// A table for outages has no relatives, since it follows the shared store.
    fn relation_to(&self, purpose: &Purpose) -> Option<Option<usize>> {
        let shares_kind = |table: &Table| {
            Purpose { contents: purpose.contents.clone(), ..Purpose::clone(&table.purpose) } == *purpose
        };
        match &purpose.contents {
            _ if purpose.is_fallback => None,
            Contents::Counts(None) | Contents::Failures(None) => self.tables().any(shares_kind).then_some(None),
            Contents::Counts(Some(name)) | Contents::Failures(Some(name)) => {
                self.place_of(name.as_bytes()).filter(|&place| shares_kind(&self.plans[place].table)).map(Some)
            }
            _ => None,
        }
    }

    /// Retires those of `tables`, which are of rules of this name, that are not `in_force`.
    pub(super) fn retire(&mut self, tables: &[Table], in_force: &HashSet<u64>, retired: &mut Vec<Arc<Retired>>) {
        for table in tables.iter().filter(|table| !in_force.contains(&table.id)) {
            let relation = self.relation_to(&table.purpose);
            // Any other file needs no keeping here: it stays in its directory.
            if relation.is_some() || !table.is_file {
                retired.push(Arc::new(Retired::new(table)));
            }
            let role = if let Contents::Failures(_) = table.purpose.contents { Role::Failures } else { Role::Count };
            let relative = |plan| Some(Relative { retired: retired.last()?.clone(), id: table.id, plan, role });
            self.relatives.extend(relation.and_then(relative));
        }
    }

    /// The files in the directory that may hold its usage, and those of the `earlier` ones that have been removed from it.
    #[cfg(feature = "file")]
    pub(super) fn related_files(
        &self,
        visit: &super::directory::Visit<'_>,
        earlier: &[Table],
    ) -> Result<Vec<Table>, crate::Error> {
        let purposes = self.plans.iter().flat_map(|plan| {
            let of = |contents| (Purpose { contents, ..Purpose::clone(&plan.table.purpose) }, plan.limit.quota);
            let name = || Some(plan.name.clone());
            [Contents::Counts(name()), Contents::Counts(None), Contents::Failures(name()), Contents::Failures(None)]
                .map(of)
        });
        let own = Vec::from_iter(self.all_tables().map(|table| table.limiter.file().path.as_path()));
        let found = visit.others(self.name.as_str(), &own, &Vec::from_iter(purposes))?;
        let settings = self.plans[0].table.settings;
        let mut tables =
            Vec::from_iter(found.into_iter().map(|(limiter, purpose)| Table::of_file(limiter, purpose, settings)));
        let is_lost =
            |table: &&Table| table.limiter.verify_file().is_err() && tables.iter().all(|found| found.id != table.id);
        let lost = Vec::from_iter(earlier.iter().filter(is_lost).cloned());
        tables.extend(lost);
        Ok(tables)
    }

    /// Whether a relative's usage counts in the bucket of the plan at `place`.
    #[cfg(feature = "file")]
    pub(super) fn carries_into(&self, place: usize) -> bool {
        let quota = &self.plans[place].limit.quota;
        let counts = |table: &Arc<Table>| table.purpose.algorithm == quota.algorithm() && table.carries_to(quota);
        let relatives =
            self.relatives.iter().filter(|relative| self.adjustable || relative.plan.is_none_or(|plan| plan == place));
        { relatives }.any(|relative| relative.retired.table().as_ref().is_some_and(counts))
    }
}
