//! The `weirgate` binary. It exits with 0 when done, 1 on failure and 2 on wrong usage.

// These macros panic when the reader has gone. Use `writeln!` and pass its error up.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod progress;
mod replay;
mod serve;
mod suggest;
mod text;
mod traffic;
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
    /// Show what a limit or a policy would have done to recorded traffic
    Replay(replay::Args),
    /// Find the lowest limit that leaves nearly all clients of a log alone
    Suggest(suggest::Args),
    /// Measure checks a second and their latency on this machine
    Bench(bench::Args),
    Validate(validate::Args),
    Serve(serve::Args),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Replay(args) => replay::run(args),
        Command::Suggest(args) => suggest::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Validate(args) => validate::run(args),
        Command::Serve(args) => serve::run(args),
    }
}

fn main() -> ExitCode {
    let outcome = Cli::try_parse().map_err(anyhow::Error::from).and_then(|cli| run(cli.command));
    outcome.map_or_else(fail, |()| ExitCode::SUCCESS)
}

/// clap quotes the argument that it refuses, and a URL may hold a password.
fn refuse(usage: &clap::Error) -> ExitCode {
    let shown = usage.to_string();
    let hidden =
        std::env::args_os().fold(shown.clone(), |text, argument| match argument.to_string_lossy().split_once("://") {
            Some((_, rest)) if rest.contains(['@', '?']) => text.replace(rest, "..."),
            _ => text,
        });
    if hidden == shown {
        usage.exit();
    }
    let _ = write!(io::stderr(), "{hidden}");
    ExitCode::from(2)
}

fn fail(error: anyhow::Error) -> ExitCode {
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        return refuse(usage);
    }
    // `weirgate replay --decisions | head`: the reader has all that it wants.
    let closed_pipe = error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    if closed_pipe {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}
