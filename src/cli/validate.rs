//! `weirgate validate`: checks a policy file without building its tables.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use indicatif::BinaryBytes;
use weirgate::policy::Config;

/// Check a policy file, and print its rules and the memory that they will take
#[derive(clap::Args)]
pub struct Args {
    /// The policy, in TOML
    policy: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let file = args.policy.display();
    // The alternate form shows the faulty line.
    let config = Config::load(&args.policy).map_err(|error| anyhow!("{error:#}"))?;
    let total = config.memory().with_context(|| file.to_string())?;
    let rules = config.memory_by_rule()?;

    let mut out = BufWriter::new(io::stdout().lock());
    for (rule, bytes) in &rules {
        writeln!(out, "{:>11}  {rule}", BinaryBytes(*bytes as u64).to_string())?;
    }
    let plural = if rules.len() == 1 { "" } else { "s" };
    let memory = BinaryBytes(total as u64);
    writeln!(out, "{file} is valid: {} rule{plural}, {memory} of memory", rules.len())?;
    if let most = config.most_memory()?
        && most > total
    {
        writeln!(out, "Its tables grow as keys need it, to {} at most", BinaryBytes(most as u64))?;
    }
    out.flush()?;

    for warning in config.warnings() {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    Ok(())
}
