//! `weirgate replay`: what a limit or a policy would have done to recorded traffic.
//!
//! Logs are not in time order, so all input is read into a [`Traffic`] first. An [`Engine`] then
//! decides it on a manual clock.

mod chart;
mod client;
mod engine;
mod json;
mod load;
mod parse;
mod progress;
mod report;
mod source;
mod summary;
mod traffic;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, error::ErrorKind};
use weirgate::{Algorithm, Limiter, Quota};

use self::engine::{Decision, Engine, Limits};
use self::progress::{Progress, warn};
use self::summary::Tally;
use self::traffic::{Record, Traffic};
use crate::text::{counted, grouped};

#[derive(clap::Args)]
#[command(
    group(ArgGroup::new("limits").required(true)),
    after_help = "Example:\n  weirgate replay /var/log/nginx/access.log* --limit \"10/min burst 5\""
)]
pub struct Args {
    /// Access logs or JSON Lines traces, plain or gzipped, in any order; `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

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
    let traffic = load::load(&args.files, &limits, &mut progress)?;
    let mut engine = Engine::new(limits, &traffic)?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());

    if args.decisions {
        // Decisions that scroll past are progress enough.
        let progress = (!io::stdout().is_terminal()).then_some(progress);
        decide(&traffic, &mut engine, progress, |record, decision| {
            json::write_decision(&mut out, &traffic, record, decision)
        })?;
    } else {
        let mut tally = Tally::new(&traffic);
        decide(&traffic, &mut engine, Some(progress), |record, decision| {
            tally.add(record, decision);
            Ok(())
        })?;
        let summary = tally.finish(engine.usage());
        if args.json {
            json::write_summary(&mut out, &summary)?;
        } else {
            report::write(&mut out, &summary)?;
        }
    }
    out.flush()?;

    let usage = engine.usage();
    if usage.evictions + usage.table_full > 0 {
        warn(format_args!(
            "a full table forgot {} in debt and refused {}; a larger `max_keys` gives other results",
            counted(usage.evictions, "key"),
            counted(usage.table_full, "request"),
        ));
    }
    Ok(())
}

fn decide(
    traffic: &Traffic,
    engine: &mut Engine,
    mut progress: Option<Progress>,
    mut each: impl FnMut(&Record, &Decision) -> io::Result<()>,
) -> io::Result<()> {
    let total = grouped(traffic.records.len() as u64);
    for (done, record) in traffic.records.iter().enumerate() {
        each(record, &engine.decide(traffic, record))?;
        if let Some(progress) = &mut progress {
            progress.step(|| format!("deciding: {} of {total} requests", grouped(done as u64)));
        }
    }
    Ok(())
}
