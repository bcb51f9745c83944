//! `weirgate suggest`: the lowest limit that leaves nearly all clients of a log alone.

mod advice;
mod demand;
mod draft;
mod output;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use weirgate::Quota;
use weirgate::policy::Config;

use self::advice::{Advice, Share};
use self::demand::Demand;
use self::draft::Change;
use crate::progress::{Progress, warn};
use crate::replay::engine::load_policy;
use crate::replay::{notes, span};
use crate::text::{counted, duration, grouped, note, printable, write_json};
use crate::traffic::{self, Input, SECOND, Traffic, doubts, formats_json, formats_text};

/// A log tells something about a limit once it covers this many of its periods.
const PERIODS: u32 = 10;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  weirgate suggest /var/log/nginx/access.log* --max-clients 0.5%")]
pub struct Args {
    #[command(flatten)]
    input: Input,

    /// The share of clients that the limit may deny, even once
    #[arg(long, value_name = "SHARE", default_value = "1%")]
    max_clients: Share,

    /// A policy file, to suggest a limit for each of its rules
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,

    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

/// The result in both of its forms.
struct Suggestion {
    heading: String,
    sections: Vec<String>,
    object: Value,
    notes: Vec<String>,
    policy: String,
}

pub fn run(args: Args) -> Result<()> {
    let config = args.policy.as_deref().map(load_policy).transpose()?;
    let mut progress = Progress::new();
    let traffic = traffic::load(&args.input, config.as_ref(), &mut progress)?;
    let share = args.max_clients;
    let Suggestion { heading, sections, mut object, notes, policy } = match args.policy.as_deref().zip(config) {
        None => for_clients(&traffic, share, &mut progress)?,
        Some((path, config)) => for_rules(&traffic, path, config, share, &mut progress)?,
    };
    progress.clear();

    let notes = [doubts(&traffic), notes].concat();
    let mut out = io::stdout().lock();
    if args.json {
        object["max_clients"] = share.fraction().into();
        object["skipped"] = traffic.skipped.into();
        object["formats"] = formats_json(&traffic);
        object["notes"] = json!(notes);
        object["policy"] = policy.into();
        write_json(&mut out, &object)?;
        notes.iter().for_each(warn);
    } else {
        let mut text = vec![format!("{heading}\n{}\n{}", span(&traffic), formats_text(&traffic))];
        text.extend(sections);
        text.extend(notes.iter().map(|text| note(text)));
        text.push(format!(
            "# A policy to try. A rule in shadow counts whom it would deny, and denies nobody.\n{policy}"
        ));
        out.write_all(text.join("\n").as_bytes())?;
    }
    Ok(out.flush()?)
}

fn for_clients(traffic: &Traffic, share: Share, progress: &mut Progress) -> Result<Suggestion> {
    ensure!(
        traffic.clients.count() > 0,
        "no request has an address; name the field that holds it with --field client=NAME"
    );
    let demand = Demand::by_client(traffic)?;
    let advice = Advice::new(&demand, Quota::per_minute(1), share, progress)?;
    let burst = advice.short_burst(&demand, share, progress)?;
    let limit = advice.suggested().quota;

    let mut summary = format!("{limit} denies {}.\n", output::effect(&advice, advice.suggested(), "client"));
    summary += &match &burst {
        Some(burst) => format!(
            "Against short bursts, add {}: together they still deny at most {} of the clients.\n",
            burst.quota,
            share.percent()
        ),
        None => format!("No limit on short bursts can be tighter: some clients send {} at once.\n", limit.count()),
    };
    let max_keys = Some(advice.max_keys).filter(|_| advice.needs_more_than(GROWN_KEYS));
    summary += &room(&advice, max_keys);
    let mut sections = vec![output::trade_off(traffic, &advice, "Clients")];
    sections.extend(output::most_denied(traffic, &advice));
    sections.push(summary);

    let mut notes =
        Vec::from_iter(weaknesses(traffic, &advice, share, "client").map(|weakness| format!("{weakness}.")));
    if burst.as_ref().is_none_or(|burst| burst.quota.period().as_secs() == 1) && traffic.has_whole_seconds() {
        notes
            .push("the log is too coarse to tell a limit on short bursts exactly: its times are whole seconds.".into());
    }
    let addresses =
        (0..traffic.clients.len() as u32).filter(|&client| traffic.clients.is_address(client)).count() as u64;
    let is_trace_of_names = 2 * addresses < advice.keys && traffic.survey.origins.iter().all(|(o, _)| o.is_trace());
    let limits = [("per-client", limit)].into_iter().chain(burst.iter().map(|burst| ("short-burst", burst.quota)));
    let policy = draft::new(if is_trace_of_names { "user" } else { "ip" }, &Vec::from_iter(limits), max_keys);

    let mut object = output::advice_json(traffic, &advice);
    object["short_burst"] = burst.as_ref().map_or(Value::Null, output::trial_json);
    let heading = format!("{limit} is the lowest limit that denies at most {} of the clients", share.percent());
    Ok(Suggestion { heading, sections, object, notes, policy })
}

fn for_rules(
    traffic: &Traffic,
    path: &Path,
    config: Config,
    share: Share,
    progress: &mut Progress,
) -> Result<Suggestion> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {} again", path.display()))?;
    let rules = Demand::by_rule(traffic, config, progress)?;
    let mut notes = notes::unsupported(traffic, &Vec::from_iter(rules.iter().map(|(rule, _)| rule)));
    let (mut sections, mut objects, mut changes) = (Vec::new(), Vec::new(), Vec::new());
    for (rule, demand) in rules {
        let (name, current) = (&rule.name, rule.quota);
        let obstacle = match demand.requests() {
            _ if rule.concurrent || rule.unit.is_some() || notes::by_header(&rule) => Some("a log cannot tell its use"),
            _ if current.count() == 0 => Some("it is meant to deny all"),
            0 => Some("no request falls under it"),
            _ => None,
        };
        let mut object = if let Some(obstacle) = obstacle {
            sections.push(format!("{name}: stays at {current}, since {obstacle}.\n"));
            changes.push(None);
            json!({"limit": null, "reason": obstacle})
        } else {
            let advice = Advice::new(&demand, current, share, progress)?;
            let limit = advice.suggested().quota;
            let effect = output::effect(&advice, advice.suggested(), "key");
            // A rule without `by` has one key, whatever the traffic.
            let max_keys =
                Some(advice.max_keys).filter(|_| !rule.by.is_empty() && advice.needs_more_than(rule.most_keys));
            let room = max_keys.map(|_| room(&advice, max_keys)).unwrap_or_default();
            let table = output::trade_off(traffic, &advice, "Keys");
            sections.push(format!("{name}: {limit} in place of {current} denies {effect}.\n{room}\n{table}"));
            let weaknesses = weaknesses(traffic, &advice, share, "key");
            notes.extend(weaknesses.map(|weakness| format!("for the rule \"{name}\", {weakness}.")));
            changes.push(Some(Change { limit, max_keys }));
            output::advice_json(traffic, &advice)
        };
        object["name"] = json!(name);
        object["current_limit"] = current.to_string().into();
        objects.push(object);
    }
    let name = printable(path.as_os_str().as_encoded_bytes(), usize::MAX);
    Ok(Suggestion {
        heading: format!(
            "{name}: for each rule alone, the lowest limit that denies at most {} of its keys",
            share.percent()
        ),
        sections,
        object: json!({"requests": traffic.records.len(), "keys": traffic.clients.count(), "rules": objects}),
        notes,
        policy: draft::revised(&text, changes.into_iter())?,
    })
}

/// The keys that a table with no `max_keys` is sure to grow to.
const GROWN_KEYS: usize = 6_000_000;

fn room(advice: &Advice, max_keys: Option<u64>) -> String {
    let advice_on_size = match max_keys {
        Some(size) => format!("so a max_keys of {} leaves room for a flood", grouped(size)),
        None => "and grows by itself in a flood".into(),
    };
    format!("The table had at most {} to hold, {advice_on_size}.\n", counted(advice.peak, "key"))
}

/// Why the log may be too short or too coarse to tell this limit.
fn weaknesses(traffic: &Traffic, advice: &Advice, share: Share, noun: &str) -> impl Iterator<Item = String> {
    let quota = advice.suggested().quota;
    let (first, last) = (traffic.first().time, traffic.last().time);
    let covered = Duration::from_micros(last - first);
    let short = (covered < quota.period() * PERIODS).then(|| {
        format!(
            "the log is too short to tell: it covers {}, and a limit for {} needs at least {}",
            duration(covered),
            duration(quota.period()),
            duration(quota.period() * PERIODS)
        )
    });
    let few = (share.of(advice.keys as usize) == 0 && share.fraction() > 0.0).then(|| {
        let (keys, share) = (counted(advice.keys, noun), share.percent());
        format!(
            "the log is too small to tell: {share} of {keys} is less than one, so the busiest {noun} sets the limit"
        )
    });
    // Two times could be a whole minute apart by chance, so a handful of requests proves nothing.
    let is_multiple = |step: u64| traffic.records.iter().all(|record| record.time.is_multiple_of(step));
    let step = [60 * SECOND, SECOND].into_iter().find(|&step| advice.requests >= 10 && is_multiple(step));
    let coarse = step.map(Duration::from_micros).filter(|&step| step * PERIODS > quota.period()).map(|step| {
        format!("the log is too coarse to tell: its times are in steps of {}, which exaggerates bursts", duration(step))
    });
    [short, few, coarse].into_iter().flatten()
}
