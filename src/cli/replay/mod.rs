//! `weirgate replay`: what a limit or a policy would have done to recorded traffic.
//!
//! An [`Engine`] decides the [`Traffic`] in time order, on a manual clock.

mod chart;
pub mod debts;
pub mod engine;
mod json;
pub mod notes;
mod report;
mod summary;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, error::ErrorKind};
use weirgate::{Algorithm, Limiter, Quota};

pub use self::chart::span;
use self::engine::{Decision, Engine, Limits, Subject};
use self::summary::Tally;
use crate::progress::{Progress, warn};
use crate::text::grouped;
use crate::traffic::{self, Input, Record, Traffic};

#[derive(clap::Args)]
#[command(
    group(ArgGroup::new("limits").required(true)),
    after_help = "Example:\n  weirgate replay /var/log/nginx/access.log* --limit \"10/min burst 5\""
)]
pub struct Args {
    #[command(flatten)]
    input: Input,

    /// One limit for each client, such as "10/min burst 5"
    #[arg(long, group = "limits")]
    limit: Option<Quota>,

    /// The algorithm for --limit [default: token-bucket, or leaky-bucket with `queue`]
    #[arg(long, value_name = "NAME", conflicts_with = "policy", value_parser = algorithms())]
    algorithm: Option<Algorithm>,

    /// A policy file, for a report by rule
    #[arg(long, value_name = "FILE", group = "limits")]
    policy: Option<PathBuf>,

    /// Print the report as one JSON object
    #[arg(long, conflicts_with = "decisions")]
    json: bool,

    /// Print every decision as a line of JSON, in time order
    #[arg(long)]
    decisions: bool,
}

fn algorithms() -> impl TypedValueParser<Value = Algorithm> {
    let names = Algorithm::ALL.iter().map(|algorithm| &*algorithm.to_string().leak());
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Algorithm>())
}

impl Args {
    /// Checked before any log is read, which can take a while.
    fn limits(&self) -> Result<Limits> {
        let Some(quota) = self.limit else {
            return Limits::policy(self.policy.as_ref().expect("clap requires one of the two"));
        };
        let quota = self.algorithm.map_or(quota, |a| quota.with_algorithm(a));
        Limiter::<u32>::builder(quota).memory().map_err(|error| {
            let message = format!("invalid value for '--limit <LIMIT>': {error}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message)
        })?;
        Ok(Limits::Quota(quota))
    }
}

pub fn run(args: Args) -> Result<()> {
    let limits = args.limits()?;
    let mut progress = Progress::new();
    let traffic = traffic::load(&args.input, limits.config(), &mut progress)?;
    let mut engine = Engine::new(limits, &traffic)?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());

    let (usage, caveats) = if args.decisions {
        // Decisions that scroll past are progress enough.
        let progress = (!io::stdout().is_terminal()).then_some(progress);
        decide(&traffic, &mut engine, progress, |record, decision| {
            Ok(json::write_decision(&mut out, &traffic, record, decision)?)
        })?;
        let usage = engine.usage();
        let caveats = notes::caveats(&traffic, &usage.of);
        (usage, caveats)
    } else {
        let mut tally = Tally::new(&traffic)?;
        decide(&traffic, &mut engine, Some(progress), |record, decision| tally.add(record, decision))?;
        let summary = tally.finish(engine.usage());
        let caveats = notes::caveats(&traffic, &summary.usage.of);
        let notes = [caveats.clone(), notes::explanations(&summary)].concat();
        if args.json {
            json::write_summary(&mut out, &summary, &notes)?;
            (summary.usage, caveats)
        } else {
            report::write(&mut out, &summary, &notes)?;
            (summary.usage, Vec::new())
        }
    };
    out.flush()?;

    // Whoever feeds the output to a program sees only stderr.
    caveats.iter().for_each(warn);
    if let Subject::Policy { rules, .. } = &usage.of {
        notes::overflow(rules).into_iter().for_each(warn);
    }
    Ok(())
}

fn decide(
    traffic: &Traffic,
    engine: &mut Engine,
    mut progress: Option<Progress>,
    mut each: impl FnMut(&Record, &Decision) -> Result<()>,
) -> Result<()> {
    /// How many records ahead a key is fetched.
    const AHEAD: usize = 8;
    let total = grouped(traffic.records.len() as u64);
    for (done, record) in traffic.records.iter().enumerate() {
        traffic.records.get(done + AHEAD).into_iter().for_each(|ahead| engine.prefetch(ahead));
        engine.decide(traffic, record, |decision| each(record, decision))?;
        if let Some(progress) = &mut progress {
            progress.step(|| format!("deciding: {} of {total} requests", grouped(done as u64)));
        }
    }
    Ok(())
}
