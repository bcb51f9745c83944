//! Runs one trace through every algorithm, and draws the verdicts as the picture in the manual.
//!
//! `cargo run --example draw_algorithms > docs/algorithms.svg`

use std::{error::Error, time::Duration};

use weirgate::{Algorithm, Limiter, ManualClock, Quota};

const SECONDS: u32 = 40;
const GREEN: &str = "#1b7f4b";
const RED: &str = "#c8372d";

/// Eight requests just before a window ends, eight just after, and then one every 1.25 s.
fn trace() -> impl Iterator<Item = Duration> {
    let burst = |start: u64| (0..8).map(move |nth| start + 400 * nth);
    burst(6_800).chain(burst(10_200)).chain((0..16).map(|nth| 19_000 + 1_250 * nth)).map(Duration::from_millis)
}

fn x(time: Duration) -> f64 {
    130.0 + 20.0 * time.as_secs_f64()
}

/// One algorithm's verdicts along the line at height `y`.
fn row(quota: Quota, y: usize) -> Result<String, weirgate::Error> {
    let clock = ManualClock::new();
    let limiter = Limiter::builder(quota).max_keys(1).clock(clock.clone()).build()?;
    let mut svg = format!("<text x='12' y='{}'>{}</text>\n", y + 4, quota.algorithm());
    for time in trace() {
        clock.set(time);
        let from = x(time);
        svg += &match limiter.check(&()) {
            Ok(allowed) => {
                let to = x(time + allowed.delay());
                format!(
                    "<path d='M{from:.0} {y}L{to:.0} {top}' stroke='{GREEN}'/>\
                     <circle cx='{to:.0}' cy='{top}' r='3.5' fill='{GREEN}'/>\n",
                    top = y - 16
                )
            }
            Err(_) => format!("<path d='M{from:.0} {y}v10' stroke='{RED}' stroke-width='2'/>\n"),
        };
    }
    Ok(svg + &format!("<path d='M130 {y}h{}' stroke='#888'/>\n", 20 * SECONDS))
}

pub fn picture() -> Result<String, weirgate::Error> {
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 960 350' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='24' font-weight='bold'>One trace under 5 requests in 10 s</text>\
         <text x='690' y='24' fill='{GREEN}'>● when it is served</text><text x='850' y='24' fill='{RED}'>| denied</text>\n"
    );
    for second in (0..=SECONDS).step_by(10) {
        let x = x(Duration::from_secs(second.into()));
        svg += &format!(
            "<path d='M{x} 44V320' stroke='#ddd'/><text x='{x}' y='338' text-anchor='middle'>{second} s</text>\n"
        );
    }
    let quota = Quota::new(5, Duration::from_secs(10));
    for (nth, &algorithm) in Algorithm::ALL.iter().enumerate() {
        let quota = if algorithm == Algorithm::LeakyBucket { quota.queue(1) } else { quota.with_algorithm(algorithm) };
        svg += &row(quota, 76 + 54 * nth)?;
    }
    Ok(svg + "</svg>\n")
}

fn main() -> Result<(), Box<dyn Error>> {
    print!("{}", picture()?);
    Ok(())
}
