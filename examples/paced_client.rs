//! A client of an API that limits both requests a minute and tokens a minute.
//!
//! A call's true cost in tokens is known only from its reply. So the client reserves an estimate
//! under both limits at once, waits for its turn, and settles the difference afterwards.
//!
//! `cargo run --example paced_client`

use std::{error::Error, time::Duration};

use weirgate::{Clock, Limiter, Quota, Refusal, Reservation, reserve_all};

pub struct Pacer {
    requests: Limiter<()>,
    tokens: Limiter<()>,
}

impl Pacer {
    pub fn new(requests: Quota, tokens: Quota, clock: Clock) -> Result<Self, weirgate::Error> {
        let limiter = |quota| Limiter::builder(quota).max_keys(1).clock(clock.clone()).build();
        Ok(Self { requests: limiter(requests)?, tokens: limiter(tokens)? })
    }

    /// The first turn at which both limits allow a call. It fails at once if that is over a minute away.
    pub fn turn(&self, estimate: u64) -> Result<Reservation, Refusal> {
        reserve_all(&mut [self.requests.claim(&(), 1), self.tokens.claim(&(), estimate)], Duration::from_secs(60))
    }

    /// Corrects the estimate. An overrun becomes debt, which delays the calls that follow.
    pub fn settle(&self, estimate: u64, used: u64) {
        self.tokens.refund(&(), estimate.saturating_sub(used));
        self.tokens.charge(&(), used.saturating_sub(estimate)).expect("a limiter has room for its only key");
    }
}

/// Stands in for the remote call, and gives the tokens that its reply says it used.
fn complete(prompt: &str) -> u64 {
    prompt.split_whitespace().count() as u64 * 150
}

pub fn main() -> Result<(), Box<dyn Error>> {
    const ESTIMATE: u64 = 500;
    let pacer = Pacer::new("600/min burst 2".parse()?, "120_000/min burst 1_000".parse()?, Clock::default())?;
    for prompt in ["hello", "hello again", "thanks", "explain how a weir holds a river at one level", "and a sluice?"] {
        let turn = pacer.turn(ESTIMATE)?;
        let delay = turn.delay();
        turn.wait();
        let used = complete(prompt);
        pacer.settle(ESTIMATE, used);
        println!("waited {:>3} ms, used {used:>4} tokens: {prompt}", delay.as_millis());
    }
    Ok(())
}
