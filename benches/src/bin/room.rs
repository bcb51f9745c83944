//! Fills large tables to the brim, fails if a key in debt is forgotten, and prints time and memory.

#[path = "../../../tests/core/filling.rs"]
mod filling;

use std::time::Instant;

use clap::Parser;

#[derive(Debug, Parser)]
struct Options {
    /// The sizes to try, smallest first.
    #[arg(required = true)]
    max_keys: Vec<u64>,
}

/// The most memory that this process has held, where Linux tells.
fn peak_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<f64>().ok()? * 1024.0)
}

fn main() {
    println!("| `max_keys` | Seconds | Peak memory, MB |\n|--:|--:|--:|");
    for max_keys in Options::parse().max_keys {
        let start = Instant::now();
        filling::holds_all_its_keys(max_keys);
        let peak = peak_bytes().map_or("–".to_owned(), |bytes| format!("{:.0}", bytes / 1e6));
        println!("| {max_keys} | {:.1} | {peak} |", start.elapsed().as_secs_f64());
    }
}
