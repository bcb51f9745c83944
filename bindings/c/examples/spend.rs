//! `tests/spend.c` in Rust, on the crate itself. A test runs both on one file.

use std::error::Error;
use std::{env, io};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, limit, path] = &env::args().collect::<Vec<_>>()[..] else { return Err("usage: spend LIMIT PATH".into()) };
    let limiter = weirgate::Limiter::<str>::builder(limit.parse()?).open(path)?;
    for checks in io::stdin().lines() {
        println!("{}", (0..checks?.parse::<u64>()?).filter(|_| limiter.check("café").is_ok()).count());
    }
    Ok(())
}
