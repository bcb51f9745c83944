//! The `weirgate` binary. It exits with 0 when done, 1 on failure and 2 on wrong usage.

// These macros panic when the reader has gone. Use `writeln!` and pass its error up.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod validate;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A lock-free, exact rate limiter.
#[derive(Parser)]
#[command(name = "weirgate", version, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Validate(validate::Args),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Validate(args) => validate::run(args),
    }
}

fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(cli) => run(cli.command).map_or_else(fail, |()| ExitCode::SUCCESS),
        Err(usage) => usage.exit(),
    }
}

fn fail(error: anyhow::Error) -> ExitCode {
    // `weirgate replay --decisions | head`: the reader has all that it wants.
    let closed_pipe = error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    if closed_pipe {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}
