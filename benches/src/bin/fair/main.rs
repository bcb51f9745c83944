//! Fair sharing beside a plain limit, under seeded loads on a manual clock. It fails if a target is missed.

mod load;
mod plot;

use std::{error::Error, path::PathBuf, time::Duration};

use clap::Parser;
use load::{Group, Load, Outcome, group};
use weirgate::{Limiter, ManualClock, Quota};

#[derive(Debug, Parser)]
struct Options {
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Write `performance/fair.svg` and `recipes/fair-shares.svg` under this directory.
    #[arg(long)]
    plots: Option<PathBuf>,
}

/// Whether a fair limiter's outcome meets the target, given a plain one's.
type Target = fn(&Outcome, &Outcome) -> bool;

const UNTOUCHED: Target = |fair, plain| fair.used() >= plain.used();
const STEADY: Target = |fair, _| fair.light() >= 97.0 && fair.jain() >= 0.97 && fair.used() >= 98.0;
const ONSET: Target = |fair, _| fair.light() >= 90.0;
const WEIGHTED: Target = |fair, _| fair.off_share() <= 10.0 && fair.used() >= 98.0;
const ONE_HOLDER: Target = |fair, _| fair.light() >= 99.0 && fair.used() >= 80.0;
const MANY_HOLDERS: Target = |fair, _| fair.light() >= 85.0;

/// Two clients at each of `rungs` rates, each twice the last.
fn ladder(lowest: f64, rungs: u32) -> Vec<Group> {
    (0..rungs).map(|rung| group(2, lowest * f64::from(1 << rung))).collect()
}

/// A row with no target shows where fair sharing ends.
fn scenarios() -> Vec<(&'static str, Load, Option<Target>)> {
    let on = |quota: &str, span, groups: &[Group]| Load { quota: quota.parse().unwrap(), groups: groups.into(), span };
    let quota = Quota::concurrent(100, Duration::from_secs(600));
    let places = |groups: &[Group]| Load { quota, groups: groups.into(), span: 5.0..125.0 };
    let crowd = |rate: f64| [group(1_000, rate / 100.0), group(1_000, rate / 10_000.0)];
    let onset = |light| [Group { start: 10.0, ..group(200, 100.0) }, group(100, light)];
    let (heavy, light) = (group(10, 500.0), group(50, 1.0));
    let costs = |pays_later| {
        [1, 5, 20].map(|cost| Group { cost, pays_later, ..heavy }).into_iter().chain([light]).collect::<Vec<_>>()
    };
    let weights = [Group { weight: 4, ..heavy }, heavy, light];
    vec![
        ("one client at 95% of it", on("1000/s", 0.0..60.0, &[group(1, 950.0)]), Some(UNTOUCHED)),
        ("a ladder at 90% of it", on("1000/s", 0.0..60.0, &ladder(0.11, 12)), Some(UNTOUCHED)),
        ("one client at 70% of it", on("20/s", 0.0..600.0, &[group(1, 14.0)]), None),
        ("one flooder", on("20/s", 30.0..630.0, &[group(1, 400.0), group(8, 1.0)]), Some(STEADY)),
        ("a ladder", on("20/s", 30.0..630.0, &ladder(0.02, 12)), Some(STEADY)),
        ("1,000 heavy, 1,000 light", on("20/s", 300.0..1_500.0, &crowd(20.0)), None),
        ("1,000 heavy, 1,000 light", on("1200/min", 600.0..1_800.0, &crowd(20.0)), Some(STEADY)),
        ("one flooder", on("1000/s", 10.0..40.0, &[group(1, 20_000.0), group(50, 5.0)]), Some(STEADY)),
        ("a ladder", on("1000/s", 10.0..40.0, &ladder(1.0, 12)), Some(STEADY)),
        ("1,000 heavy, 1,000 light", on("1000/s", 10.0..40.0, &crowd(1_000.0)), Some(STEADY)),
        ("the same, light near half a share", on("1000/s", 10.0..40.0, &[group(1_000, 10.0), group(1_000, 0.3)]), None),
        ("one flooder", on("1000000/s", 3.0..5.0, &[group(1, 2e6), group(50, 5_000.0)]), Some(STEADY)),
        ("a ladder", on("1000000/s", 5.0..7.0, &ladder(1_000.0, 10)), Some(STEADY)),
        (
            "1,000 heavy, 1,000 light",
            on("1000000/s", 4.0..6.0, &[group(1_000, 2_000.0), group(1_000, 100.0)]),
            Some(STEADY),
        ),
        ("2 s after 200 heavy arrive", on("1000/s", 10.0..12.0, &onset(1.0)), Some(ONSET)),
        ("the same, light near half a share", on("1000/s", 10.0..12.0, &onset(1.9)), None),
        ("weights of 4 and 1", on("1000/s", 10.0..40.0, &weights), Some(WEIGHTED)),
        ("costs of 1, 5 and 20", on("1000/s", 10.0..40.0, &costs(false)), Some(WEIGHTED)),
        ("the same, paid afterwards", on("1000/s", 10.0..40.0, &costs(true)), None),
        (
            "weights of 4 and 1, costs of 2 to 12",
            on(
                "600/s",
                10.0..130.0,
                &[(4, 8), (1, 2), (1, 12)].map(|(weight, cost)| Group { weight, cost, ..group(1, 83.0) }),
            ),
            None,
        ),
        ("one flooder", places(&[group(1, 3_000.0), group(50, 2.0)]), Some(ONE_HOLDER)),
        ("20 flooders", places(&[group(20, 250.0), group(50, 2.0)]), Some(MANY_HOLDERS)),
        ("weights of 4 and 1", places(&[Group { weight: 4, ..group(3, 500.0) }, group(3, 500.0), light]), None),
    ]
}

/// The percentage of the capacity that a lone client gets in one burst.
fn lone_burst(quota: Quota) -> f64 {
    let limiter = Limiter::builder(quota).clock(ManualClock::new()).build_fair().unwrap();
    100.0 * (0..).take_while(|_| limiter.check(&()).is_ok()).count() as f64 / quota.capacity() as f64
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    let (mut missed, mut bars) = (Vec::new(), Vec::new());
    println!(
        "| Capacity | Load | Light, plain | Light, fair | Jain, plain | Jain, fair | Used, plain | Used, fair | Off share |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|");
    for (name, load, target) in scenarios() {
        let both = [false, true].map(|is_fair| load.run(is_fair, options.seed));
        let ([plain, fair], quota) = (&both, load.quota);
        let light = both.each_ref().map(Outcome::light);
        let [of_plain, of_fair] =
            light.map(|light| if light.is_nan() { String::new() } else { format!("{light:.1}%") });
        print!("| {quota} | {name} | {of_plain} | {of_fair} | {:.2} | {:.2} ", plain.jain(), fair.jain());
        println!("| {:.1}% | {:.1}% | {:.0}% |", plain.used(), fair.used(), fair.off_share());
        bars.extend((light[0] < 99.0).then(|| (format!("{quota}: {name}"), light)));
        missed.extend(target.filter(|is_met| !is_met(fair, plain)).map(|_| format!("{quota}: {name}")));
    }
    let places = Quota::concurrent(100, Duration::from_secs(600));
    for quota in [20, 1_000, 1_000_000].map(Quota::per_second).into_iter().chain([places]) {
        println!("{quota}: a lone client gets {:.0}% at once", lone_burst(quota));
    }

    if let Some(docs) = options.plots {
        std::fs::write(
            docs.join("performance/fair.svg"),
            plot::bars("Light clients' requests that are admitted", &bars),
        )?;
        let groups = [2.0, 10.0, 50.0, 250.0, 1_250.0, 6_250.0].map(|rate| group(1, rate));
        let load = Load { quota: Quota::per_second(1_000), groups: groups.into(), span: 10.0..70.0 };
        let [plain, fair] = [false, true].map(|is_fair| load.run(is_fair, options.seed).clients);
        let rows = Vec::from_iter(plain.iter().zip(&fair).map(|(plain, fair)| {
            let label = format!(
                "sends {}/s; gets {:.0}/s, or fairly {:.0}/s",
                fair.group.rate,
                plain.admitted / 60.0,
                fair.admitted / 60.0
            );
            (label, [plain, fair].map(|client| 100.0 * client.admitted / client.sent))
        }));
        let title = "Six clients share 1000/s: the part of each one's requests that is admitted";
        std::fs::write(docs.join("recipes/fair-shares.svg"), plot::bars(title, &rows))?;
    }
    if missed.is_empty() { Ok(()) } else { Err(format!("a target is missed: {}", missed.join("; ")).into()) }
}
