//! Turns a seed into the bytes of a script.

use fastrand::Rng;

use super::draw::{self, POLICY_ROWS, ROW, Row, VERBS, VERBS_WITH_A_REQUEST};
use super::script::*;

/// What a rule that every request meets is like, and which verbs the script is sure to have.
type Theme = (fn(&Rule) -> bool, fn(&Verb) -> bool);

/// Meetings of features that chance alone brings about too seldom. Every other script has one.
const THEMES: [Theme; 4] = [
    (|rule| rule.inert.iter().any(|line| line.starts_with("weights")), |verb| matches!(verb, Verb::Wait(_))),
    (
        |rule| rule.lockout.is_some() && rule.limit.capacity <= 2 && !rule.needs_settling() && !rule.local,
        |verb| matches!(verb, Verb::Reset(_)),
    ),
    (|rule| rule.local && rule.needs_settling(), |verb| matches!(verb, Verb::Settle(_))),
    (|rule| !rule.is_adjustable() && !rule.local, |verb| matches!(verb, Verb::Wait(_) | Verb::Reload(_))),
];

/// Which bytes of a row are drawn. The `first` always are.
fn in_use(rng: &mut Rng, first: usize) -> [bool; ROW] {
    let share = rng.u8(20..100);
    std::array::from_fn(|place| place < first || rng.u8(..100) < share)
}

fn row(rng: &mut Rng, in_use: [bool; ROW]) -> Row {
    in_use.map(|is_used| rng.u8(..) * u8::from(is_used))
}

fn policy(rng: &mut Rng) -> Vec<Row> {
    let (rules, in_rules) = (rng.usize(1..POLICY_ROWS), in_use(rng, 7));
    let mut rows = Vec::from_iter((0..POLICY_ROWS).map(|at| if at <= rules { row(rng, in_rules) } else { [0; ROW] }));
    rows[1][0] = 0;
    rows
}

/// Each script has a few rules and verbs, and leaves some choices at their simplest. So it goes deep into the rest.
pub fn bytes(seed: u64) -> Vec<u8> {
    let rng = &mut Rng::with_seed(seed);
    let mut rows = policy(rng);
    let mut verbs = Vec::from_iter((0..16).map(|_| rng.u8(..VERBS)).chain([0]));
    if let Some((suits, is_wanted)) = THEMES.get(seed as usize % (2 * THEMES.len())) {
        let is_for_all = |rule: &Rule| rule.by.is_empty() && rule.paths.is_empty() && rule.methods.is_empty();
        while !matches!(&draw::script(&rows, true).policy.rules[..], [only] if is_for_all(only) && suits(only)) {
            rows = policy(rng);
        }
        let verb_of = |byte| draw::script(&[&rows[..], &[[byte; ROW]]].concat(), true).steps.remove(0).1;
        verbs.extend((0..VERBS).filter(|byte| is_wanted(&verb_of(*byte))).cycle().take(7));
    }
    let in_requests = in_use(rng, 2);
    for _ in 0..60 {
        let verb = verbs[rng.usize(..verbs.len())];
        let mut step = row(rng, if verb < VERBS_WITH_A_REQUEST { in_requests } else { [true; ROW] });
        step[0] = verb;
        rows.push(step);
    }
    rows.concat()
}
