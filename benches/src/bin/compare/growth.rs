//! Known keys in a table that has grown, beside the same keys in one that was built at that size.
//!
//! A part that a check has added gets its huge pages minutes later. One that a raised `max_keys` has added has them
//! at once, so it shows what the first comes to.

use weirgate::Limiter;
use weirgate_benches::{
    keys,
    rivals::{Limit, Way},
    timing::interleave,
};

use crate::{
    Options,
    throughput::{CHECKS, short},
};

pub fn print(options: &Options) {
    println!("\n| Grown to | Keys that came | Built at that size, ns | Just grown, times as long | With huge pages |");
    println!("|--:|---|--:|--:|--:|");
    // Each range of arrivals lies in one part.
    let small = vec![("before it grew", 0..100_000), ("last", 200_000..700_000)];
    let large = vec![("before it grew", 0..100_000), ("between", 200_000..900_000), ("last", 1_200_000..5_000_000)];
    for (max_keys, count, ranges) in [(800_000, 700_000, small), (6_400_000, 5_000_000, large)] {
        let (quota, all) = (Limit::IN_DEBT.quota(), keys::distinct(count));
        let [built, grown, raised] = [max_keys, 0, 100_000].map(|size| match size {
            0 => Limiter::new(quota),
            _ => Limiter::builder(quota).max_keys(size).build().unwrap(),
        });
        for key in &all {
            assert!(grown.check(key).is_ok() && built.check(key).is_ok());
            raised.set_max_keys(grown.max_keys()).unwrap();
            assert!(raised.check(key).is_ok());
        }
        assert_eq!(grown.max_keys(), max_keys);
        let field = [built, grown, raised].map(|limiter| Way::Alone.of(limiter));
        for (came, range) in ranges {
            let mut random = fastrand::Rng::with_seed(1);
            let draws: Vec<_> = (0..4 * CHECKS).map(|_| all[random.usize(range.clone())]).collect();
            let results = interleave(&field.each_ref(), &draws, 1, CHECKS, options.rounds);
            let [grown, raised] = [1, 2].map(|at| results[0].times_faster_than(&results[at]));
            println!("| {} | {came} | {:.0} | {grown:.2} | {raised:.2} |", short(max_keys), results[0].median());
        }
    }
}
