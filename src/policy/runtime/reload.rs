//! Builds the tables of a policy, taking over those of its last version that still serve.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::change::{Change, Reload};
use super::fair::Fair;
use super::fork::without_forks;
use super::inherit::{Inheritance, TablesByRule, try_limits};
use super::retired::Retired;
use super::rules::{ActiveRule, Limit, Lockout, Needs, Plan, Rules};
use super::table::{Purpose, Shortages, Table, TableFactory, Tables};
use crate::algorithm::KeyLimit;
use crate::policy::config::{Config, Contents, ValidConfig, ValidLimit, ValidRule, ensure_room};
use crate::policy::counts::Tally;
use crate::policy::error::{Error, ErrorKind};
use crate::policy::matching::{By, Clients, KeyParts, Pattern};
use crate::policy::permit::{fingerprint, unit_bits};
use crate::policy::verdict::Name;

/// Builds the version of a policy that follows `old`. If it fails, `old` and all that is stored are as they were.
pub(crate) fn build(
    config: &Config,
    factory: &Arc<TableFactory>,
    old: Option<&Rules>,
) -> Result<(Rules, Reload), Error> {
    let ValidConfig { scope, rules: mut wanted } = ValidConfig::new(config)?;
    for rule in &mut wanted {
        for limit in rule.plans.iter_mut().chain(&mut rule.overrides) {
            let local_quota = factory.local_quota(&limit.quota, rule.source.local);
            limit.local_quota = local_quota.map_err(|why| blame(&rule.name, &why))?;
        }
        if rule.table.adjustable && factory.shares(rule.source.local) {
            let own = &rule.tables()[0];
            try_limits(rule, own, own.settings, own.quota).map_err(|why| blame(&rule.name, &why))?;
        }
    }
    let old_rules = old.map_or(&[][..], |old| &old.rules);
    let mut unclaimed: HashMap<_, _> = old_rules.iter().map(|rule| (rule.name.as_str(), rule)).collect();
    let earlier = tables_by_rule(old);
    let earlier_of = |name: &Name| earlier.get(name).map_or(&[][..], Vec::as_slice);
    let heir = |rule: &ValidRule<'_>| Inheritance { old: unclaimed.remove(rule.name.as_str()), earlier: &earlier };
    let heirs: Vec<_> = wanted.iter().map(heir).collect();
    // A file may exist already, so each is measured when it is created.
    if !factory.is_directory() {
        let needs: Vec<_> =
            wanted.iter().zip(&heirs).map(|(rule, heir)| (rule, heir.further_memory(rule, factory))).collect();
        ensure_room(needs.into_iter())?;
    }

    let mut tables = factory.tables().map_err(|why| error_of(&why, why.to_string()))?;
    let bans = Arc::clone(&factory.bans);
    #[cfg(feature = "file")]
    let bans = tables.visit.as_ref().map_or(Ok(bans), |visit| visit.bans())?;
    let (mut rules, mut record) = (Vec::with_capacity(wanted.len()), None);
    for (index, (rule, heir)) in wanted.iter().zip(&heirs).enumerate() {
        let mut own = tables_of(rule, heir, factory, &mut tables).map_err(|why| blame(&rule.name, &why))?;
        record = own.remove(&Contents::Permits).or(record);
        rules.push(activate(rule, heir.old, index, factory, own));
    }
    let in_force: HashSet<_> =
        rules.iter().flat_map(ActiveRule::all_tables).chain(&record).map(|table| table.id).collect();
    let mut retired = Vec::new();
    for rule in &mut rules {
        let earlier = earlier_of(&rule.name);
        #[cfg(feature = "file")]
        let files = tables.visit.as_ref().map(|visit| rule.related_files(visit, earlier)).transpose();
        #[cfg(feature = "file")]
        let files = files.map_err(|why| blame(&rule.name, &why))?;
        #[cfg(feature = "file")]
        let earlier = files.as_deref().unwrap_or(earlier);
        rule.retire(earlier, &in_force, &mut retired);
        rule.choose_paths();
    }
    let names: HashSet<_> = wanted.iter().map(|rule| rule.name.as_str()).collect();
    let of_removed = earlier.iter().filter(|(name, _)| !names.contains(name.as_str())).flat_map(|(_, tables)| tables);
    let of_removed = of_removed.filter(|table| !table.is_file && !in_force.contains(&table.id));
    retired.extend(of_removed.map(|table| Arc::new(Retired::new(table))));

    // Only now is a table that other versions share given its new quota.
    let mut put_in_force = || apply_limits(&mut rules, &wanted);
    if factory.is_directory() { put_in_force() } else { without_forks(put_in_force) }?;
    tables.keep();
    let mut warnings: Vec<_> =
        rules.iter().flat_map(ActiveRule::all_tables).filter_map(|table| table.resize().err()).collect();
    warnings.dedup();
    // Those of a directory are left for `state_warnings`.
    warnings.iter().filter(|_| !factory.is_directory()).for_each(|warning| tracing::warn!("{warning}"));

    let stayed = rules.iter().zip(&heirs).zip(&wanted).map(|((rule, heir), wanted)| (rule, heir.change(rule, wanted)));
    let removed = old_rules.iter().filter(|rule| unclaimed.contains_key(rule.name.as_str()));
    let changes = stayed.chain(removed.map(|rule| (rule, Change::Removed)));
    let report = Reload { rules: changes.map(|(rule, change)| (rule.name.as_str().into(), change)).collect() };

    let any = |test: fn(&ActiveRule) -> bool| rules.iter().any(test);
    let has_networks = |clients: &Option<Clients>| clients.as_ref().is_some_and(|clients| !clients.networks.is_empty());
    let rules = Rules {
        everywhere: (0..rules.len()).filter(|&i| rules[i].endpoints.is_empty()).collect(),
        by_name: rules.iter().map(|rule| (rule.name.as_str().into(), rule.index)).collect(),
        units: rules.iter().filter_map(|rule| rule.unit.clone()).collect(),
        unit_bits: rules.iter().filter_map(|rule| rule.unit.as_deref()).fold(0, |bits, unit| bits | unit_bits(unit)),
        reads_head: scope.reads_path || any(|rule| !rule.methods.is_empty()) || !scope.exempt_methods.is_empty(),
        has_queue: any(ActiveRule::has_queue),
        needs: Needs {
            address_for_lists: has_networks(&scope.deny) || has_networks(&scope.exempt),
            address_for_rules: any(ActiveRule::needs_address),
            path: any(|rule| !rule.endpoints.is_empty() || rule.by.contains(&By::Endpoint)),
            method: any(|rule| !rule.methods.is_empty()),
            settling: any(|rule| rule.settles),
            shadows: any(|rule| rule.shadow),
        },
        unmatched: old.map_or_else(Tally::new, |old| old.unmatched.clone()),
        seed: factory.seed.clone(),
        #[cfg(feature = "file")]
        control: tables.visit.as_ref().map(|visit| visit.control.clone()),
        #[cfg(feature = "file")]
        warnings,
        factory: Arc::clone(factory),
        bans,
        record,
        retired,
        scope,
        rules,
    };
    Ok((rules, report))
}

/// The tables that `old` counts in or has retired, in that order, by the name of their rule.
fn tables_by_rule(old: Option<&Rules>) -> TablesByRule {
    let in_force = old.iter().flat_map(|old| old.all_tables()).cloned();
    let retired = old.iter().flat_map(|old| &old.retired).filter_map(|retired| retired.revive());
    let mut tables = TablesByRule::new();
    for table in in_force.chain(retired) {
        tables.entry(table.purpose.rule).or_default().push(table);
    }
    tables
}

fn blame(rule: &Name, why: &crate::Error) -> Error {
    error_of(why, format!("rule {rule:?}: {why}"))
}

/// An error of the kind that stands for that of `cause`.
pub(crate) fn error_of(cause: &crate::Error, message: String) -> Error {
    let kind = match cause.kind() {
        crate::ErrorKind::OutOfMemory => ErrorKind::Memory,
        crate::ErrorKind::Storage => ErrorKind::Io,
        _ => ErrorKind::Config,
    };
    kind.error(message)
}

/// Takes over or creates each table that `rule` needs.
fn tables_of(
    rule: &ValidRule<'_>,
    heir: &Inheritance<'_>,
    factory: &TableFactory,
    tables: &mut Tables<'_>,
) -> Result<HashMap<Contents, Table>, crate::Error> {
    let each = rule.tables().into_iter().map(|wanted| {
        let purpose = Purpose::of(rule, &wanted, factory);
        let suits = |first_quota| try_limits(rule, &wanted, wanted.settings, first_quota).is_ok();
        let kept = heir.table(&purpose, rule, &wanted);
        tables.get(purpose, &wanted, kept, suits).map(|table| (wanted.contents, table))
    });
    each.collect()
}

/// The rule on its `tables`. Its limits are not in force until [`apply_limits`].
fn activate(
    rule: &ValidRule<'_>,
    old: Option<&ActiveRule>,
    index: usize,
    factory: &TableFactory,
    mut tables: HashMap<Contents, Table>,
) -> ActiveRule {
    let (source, settings) = (rule.source, rule.table);
    let plan = |plan @ &ValidLimit { name, quota, local_quota }: &ValidLimit<'_>| Plan {
        name: name.into(),
        limit: Limit { quota, local_quota, local: KeyLimit::NONE },
        table: tables[&Contents::Counts(rule.table_of(plan))].clone(),
        failures: tables.get(&Contents::Failures(rule.table_of(plan))).cloned(),
    };
    let plans = rule.plans.iter().map(plan).collect();
    // The rule's counts go on from where they are, whichever tables leave it or come back to it.
    let past = old.map_or_else(Shortages::default, |old| {
        let left = old.all_tables().filter(|table| tables.values().all(|new| new.id != table.id));
        let came = tables.values().filter(|table| old.all_tables().all(|old| old.id != table.id));
        let counted_twice = came.fold(Shortages::default(), Shortages::plus);
        left.fold(old.past, Shortages::plus).zip_with(counted_twice, u64::wrapping_sub)
    });
    let by = rule.by.iter().map(By::to_string).collect::<Vec<_>>().join(" ");
    ActiveRule {
        name: rule.name,
        index,
        id: fingerprint([rule.name.as_str(), &by, rule.unit.unwrap_or_default()].join("\n").bytes()),
        is_shared: factory.shares(source.local),
        settles: source.needs_settling(),
        is_plain: false,
        simple_methods: 0,
        fixed_methods: 0,
        by: rule.by.clone(),
        key_parts: KeyParts::new(&rule.by).on(&rule.methods),
        methods: rule.methods.clone(),
        networks: (!rule.networks.is_empty()).then(|| rule.networks.clone()),
        endpoints: rule.patterns.iter().map(Pattern::identity).collect(),
        plans,
        overrides: HashMap::default(),
        adjustable: settings.adjustable,
        cost: source.cost,
        unit: rule.unit.map(Into::into),
        count_status: source.count_status.clone().unwrap_or_default(),
        reset_status: source.reset_status.clone().unwrap_or_default(),
        lockout: source
            .lockout
            .zip(tables.remove(&Contents::Lockouts))
            .map(|(duration, table)| Lockout { duration, table }),
        fair: tables.remove(&Contents::Shares).map(|table| Box::new(Fair::new(rule, table))),
        status: source.status,
        shadow: source.shadow,
        local: source.local,
        lease: source.lease,
        on_outage: source.on_outage,
        tally: old.map_or_else(Tally::new, |old| old.tally.clone()),
        relatives: Vec::new(),
        #[cfg(feature = "redis")]
        shapes: old.map(|old| super::shared::Shapes::after(old, settings.adjustable)).unwrap_or_default().into(),
        past,
    }
}

/// Gives the tables their quotas, which other versions of the policy see too. If one fails, all get theirs back.
fn apply_limits(rules: &mut [ActiveRule], wanted: &[ValidRule<'_>]) -> Result<(), Error> {
    let tables = rules.iter().flat_map(ActiveRule::all_tables);
    let before: Vec<_> = tables.map(|table| (table.limiter.clone(), table.limiter.quota())).collect();
    let apply = |(rule, wanted): (&mut ActiveRule, _)| apply_to(rule, wanted).map_err(|why| blame(&rule.name, &why));
    rules.iter_mut().zip(wanted).try_for_each(apply).inspect_err(|_| {
        for (limiter, quota) in before.iter().filter(|(limiter, quota)| limiter.quota() != *quota) {
            let _ = limiter.set_quota(*quota);
        }
    })
}

fn apply_to(rule: &mut ActiveRule, wanted: &ValidRule<'_>) -> Result<(), crate::Error> {
    rule.all_tables().try_for_each(Table::put_in_force)?;
    if rule.adjustable {
        let limiter = rule.plans[0].table.limiter.clone();
        for (plan, new) in rule.plans.iter_mut().zip(&wanted.plans) {
            plan.limit.local = limiter.key_limit(&new.local_quota)?;
        }
        for &ValidLimit { name, quota, local_quota } in &wanted.overrides {
            let limit = Limit { quota, local_quota, local: limiter.key_limit(&local_quota)? };
            rule.overrides.insert(name.as_bytes().into(), limit);
        }
    }
    Ok(())
}
