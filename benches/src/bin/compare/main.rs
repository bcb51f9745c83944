//! Prints weirgate beside other limiters, as Markdown tables.

mod growth;
mod latency;
mod plot;
mod server;
mod throughput;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// Random u64 keys, from 1k to 1M.
    Keys,
    /// The same for 10M keys.
    Large,
    /// Strings, Zipf, a log's addresses, and one key.
    Shapes,
    /// New keys, in an empty and in an overfull table.
    Flood,
    /// New keys in steady turnover.
    Turnover,
    /// Known keys on the coarse clock.
    Coarse,
    /// Each algorithm beside the token bucket.
    Algorithms,
    /// The limiters that are not governor.
    Others,
    /// A check between other work, as in a server.
    Server,
    /// Known keys in a table that has grown.
    Growth,
    /// The slowest checks while 5M keys arrive.
    Latency,
}

#[derive(Debug, Parser)]
struct Options {
    /// The parts to run; all of them if none is named.
    parts: Vec<Part>,
    /// Interleaved rounds for each row.
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// The most threads. Rows are run on one, two, four and so on.
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// An access log whose client addresses are used as keys.
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/access.log"))]
    log: PathBuf,
    /// Run nothing, and print the one-thread rows of this Markdown page as an SVG chart.
    #[arg(long)]
    plot: Option<PathBuf>,
}

fn main() -> std::io::Result<()> {
    let options = Options::parse();
    if let Some(page) = &options.plot {
        return std::fs::read_to_string(page).map(|page| print!("{}", plot::bars(&page)));
    }
    let wanted = |part| options.parts.is_empty() || options.parts.contains(&part);
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let processor = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cores = std::thread::available_parallelism()?;
    println!(
        "{}, {cores} cores. Median of {} rounds.",
        processor.map_or("Unknown processor", |it| it.1),
        options.rounds
    );

    let mut table = throughput::Table::new(&options);
    if wanted(Part::Keys) {
        [1_000, 100_000, 1_000_000].into_iter().for_each(|keys| table.known_keys(keys));
    }
    if wanted(Part::Large) {
        table.known_keys(10_000_000);
    }
    if wanted(Part::Shapes) {
        table.shapes(&std::fs::read(&options.log)?);
    }
    if wanted(Part::Flood) {
        [100_000, 1_000_000].into_iter().for_each(|keys| table.flood(keys, keys));
        table.flood(1_000_000, 100_000);
    }
    if wanted(Part::Turnover) {
        [100_000, 1_000_000].into_iter().for_each(|keys| table.turnover(keys));
    }
    if wanted(Part::Coarse) {
        throughput::coarse_clock(&options);
    }
    if wanted(Part::Algorithms) {
        throughput::algorithms(&options);
    }
    if wanted(Part::Others) {
        throughput::others(&options);
    }
    if wanted(Part::Server) {
        server::print(&options);
    }
    if wanted(Part::Growth) {
        growth::print(&options);
    }
    if wanted(Part::Latency) {
        latency::print(&options);
    }
    Ok(())
}
