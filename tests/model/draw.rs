//! Turns any bytes into a script, and shrinks the bytes of one that fails.
//!
//! The bytes are rows: one for the top of the policy, one for each rule that it can have, and then one for each
//! step. Each choice reads a byte of its own, and zero is always the simplest choice. So removing a row or
//! clearing a byte simplifies one thing and leaves the rest, and an edit of a policy is a change of one byte.

use super::script::*;

pub const ROW: usize = 32;
const NAMES: [Name; 4] = ["r0", "r1", "r2", "r3"];
/// The rows that describe a policy.
pub const POLICY_ROWS: usize = 1 + NAMES.len();
const MOST_STEPS: usize = 120;

/// The first byte of a step is its verb, of this many.
pub const VERBS: u8 = 37;
/// Those below this describe a request.
pub const VERBS_WITH_A_REQUEST: u8 = 21;

pub type Row = [u8; ROW];

struct Dice<'a>(std::slice::Iter<'a, u8>);

impl Dice<'_> {
    fn byte(&mut self) -> u8 {
        *self.0.next().expect("a row has a byte for each choice")
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// True once in `times`.
    fn one_in(&mut self, times: u8) -> bool {
        self.byte() % times == times - 1
    }
}

pub fn rows(bytes: &[u8]) -> Vec<Row> {
    let mut rows = bytes.as_chunks().0.to_vec();
    rows.resize(rows.len().clamp(POLICY_ROWS, POLICY_ROWS + MOST_STEPS), [0; ROW]);
    rows
}

/// The longest period. No rate is a thousand times another, so that every new limit fits its rule's table.
const LONG: u64 = 10 * MINUTE;

fn limit(kind: Kind, period: u64, adjustable: bool, byte: u8) -> Limit {
    // An adjustable bucket rounds the time that a unit costs, so there it is a whole number.
    let count = [2, 1, 3, 5, 4, 10, 2, if adjustable { 6 } else { 7 }][usize::from(byte % 8)];
    let capacity = match kind {
        Kind::TokenBucket => [count, count, 1, 6][usize::from(byte / 8 % 4)],
        Kind::LeakyBucket => [3, 1, 2, 6][usize::from(byte / 8 % 4)],
        _ => count,
    };
    match byte {
        255 if kind != Kind::LeakyBucket => Limit { kind, count: 0, period, capacity: 0 },
        // Only the limits of a bucket can differ in period.
        192.. if matches!(kind, Kind::TokenBucket | Kind::LeakyBucket) => Limit { kind, count, period: LONG, capacity },
        _ => Limit { kind, count, period, capacity },
    }
}

/// The bytes of a rule's row that an edit changes most: whether it exists, its limit, its period and what makes it
/// adjustable.
const OFTEN_EDITED: [usize; 9] = [1, 1, 4, 0, 2, 3, 4, 6, 6];

fn rule(name: Name, row: &Row, has_logs: bool) -> Option<Rule> {
    use Kind::*;
    const PATHS: [Name; 12] =
        ["", "", "", "", "/a", "/{x}", "/{*rest}", "/a/{x}", "/A/{*rest}", "/a{x}", "/{x}/b", "/"];

    let dice = &mut Dice(row.iter());
    let exists = dice.one_in(2) != (name == NAMES[0]);
    let [own, pro, special] = [(); 3].map(|()| dice.byte());
    let (adjustable, has_override) = (dice.one_in(3), special % 5 == 4);
    let log = if has_logs { SlidingLog } else { SlidingWindow };
    let kind = dice.pick(&[TokenBucket, FixedWindow, SlidingWindow, log, LeakyBucket, Month, Concurrent]);
    let period = dice.pick(&[MINUTE, MINUTE, 12 * SECOND, LONG]);
    let limit = |byte| limit(kind, period, adjustable || has_override, byte);
    let mut rule = Rule {
        name,
        limit: limit(own),
        plans: Vec::from_iter((pro % 3 == 2).then(|| ("pro", limit(pro)))),
        overrides: Vec::from_iter(has_override.then(|| ("bob", limit(special)))),
        adjustable,
        by: dice.pick(&[&[][..], &["user"], &["ip"], &["user"], &["ip", "user"], &["endpoint"], &["header:x-key"]]),
        methods: dice.pick(&[&[][..], &[], &[], &[], &[], &["GET"], &["POST"], &["HEAD", "POST"]]),
        paths: [dice.pick(&PATHS), dice.pick(&PATHS)].into_iter().filter(|path| !path.is_empty()).collect(),
        has_networks: dice.one_in(8),
        cost: dice.pick(&[1, 1, 1, 2]),
        unit: dice.pick(&[None, None, None, Some("tokens"), Some("tokens"), Some("bytes")]),
        count_status: dice.pick(&[&[][..], &[], &[], &[401], &[401, 500]]),
        reset_status: dice.pick(&[&[][..], &[], &[], &[200]]),
        lockout: dice.pick(&[None, None, None, Some(2 * HOUR), Some(30 * SECOND)]),
        shadow: dice.one_in(6),
        local: dice.one_in(6),
        lease: dice.one_in(8),
        fair_by: dice.pick(&[&[][..], &[], &[], &[], &["user"], &["user"], &["ip"], &["header:x-key", "user"]]),
        sheds: dice.one_in(3),
        inert: vec![dice.pick(&["max_keys = 100", "max_keys = 100", "max_keys = 300"])],
    };
    rule.inert.extend(dice.pick(&[None, None, Some("when_full = 'deny'"), Some("when_full = 'evict'")]));
    rule.inert.extend(dice.pick(&[None, None, Some("log_budget_mib = 1")]).filter(|_| kind == SlidingLog));
    let on_outage = dice.pick(&[None, None, Some("on_outage = 'deny'"), Some("on_outage = 'allow'")]);
    let weights = dice.pick(&[None, Some("weights = { pro = 4 }")]);

    // The keys that contradict each other.
    rule.inert.extend(on_outage.filter(|_| !rule.local));
    if kind == Concurrent {
        rule = Rule { cost: 1, unit: None, count_status: &[], reset_status: &[], lockout: None, ..rule };
    }
    if !matches!(kind, TokenBucket | Concurrent) || rule.fair_by.iter().all(|word| rule.by.contains(word)) {
        rule.fair_by = &[];
    }
    if !rule.fair_by.is_empty() {
        rule = Rule { count_status: &[], reset_status: &[], lockout: None, lease: false, ..rule };
        rule.inert.extend(weights);
    }
    rule.lease &=
        !(rule.local || kind == LeakyBucket || rule.is_adjustable() || rule.needs_settling() || rule.lockout.is_some());
    exists.then_some(rule)
}

fn policy(rows: &[Row], has_logs: bool) -> Policy {
    let dice = &mut Dice(rows[0].iter());
    let mut rules: Vec<_> = NAMES.iter().zip(&rows[1..]).filter_map(|(name, row)| rule(name, row, has_logs)).collect();
    if rules.is_empty() {
        rules.extend(rule(NAMES[0], &[0; ROW], has_logs).map(|rule| Rule { name: "other", ..rule }));
    }
    if dice.one_in(4) {
        rules.reverse();
    }
    Policy {
        ignore_path_case: dice.pick(&[None, None, Some(true), Some(false)]),
        wide_prefixes: dice.one_in(4),
        has_deny: dice.one_in(3),
        has_exempt: dice.one_in(3),
        rules,
    }
}

fn amounts(dice: &mut Dice<'_>, policy: &Policy) -> Vec<(Name, u64)> {
    let amount = |unit| Some((unit, dice.pick(&[None, Some(1), Some(0), Some(2), Some(1), Some(3), Some(7)])?));
    let amounts: Vec<_> = ["tokens", "bytes"].into_iter().filter_map(amount).collect();
    let keeps_unknown = dice.one_in(64);
    let is_known = |unit| policy.rules.iter().any(|rule| rule.unit == Some(unit));
    amounts.into_iter().filter(|(unit, _)| keeps_unknown || is_known(unit)).collect()
}

fn request(dice: &mut Dice<'_>, policy: &Policy, names_rules: bool) -> Request {
    /// The first choice half of the time, so that requests meet in a bucket.
    fn mostly<T: Copy>(dice: &mut Dice<'_>, choices: &[T]) -> T {
        choices.get(usize::from(dice.byte()) % (2 * choices.len())).copied().unwrap_or(choices[0])
    }
    const IPS: [Name; 9] = [
        "192.0.2.1",
        "192.0.2.2",
        "::ffff:192.0.2.1",
        "2001:db8:0:1::1",
        "2001:db8:0:1::2",
        "2001:db8:0:2::1",
        "198.51.100.1",
        "10.0.0.1",
        "",
    ];
    use Spelling::*;

    let some_rule = |byte: u8| &policy.rules[usize::from(byte) % policy.rules.len()];
    let (chosen, given, is_wrong) = (dice.byte(), dice.byte(), dice.one_in(64));
    let limited = some_rule(given / 5);
    let gives_limit = given % 5 == 4 && (limited.is_adjustable() || is_wrong);
    Request {
        ip: mostly(dice, &IPS),
        user: mostly(dice, &["al", "bob", "bob", "bob", "", DENIED.2, EXEMPT.2]),
        plan: mostly(dice, &["", "pro", "pro", "unknown"]),
        method: mostly(dice, &["GET", "POST", "post", "HEAD", EXEMPT_METHOD, ""]),
        path: mostly(dice, &["/a", "/a/b", "/ab", EXEMPT_PATH, "/a/b/a", "/b/b", "/", ""]),
        spelling: mostly(dice, &[Plain, Query, Capitals, Escaped, Ending(".json", ".json"), Ending("%0A", "\n")]),
        header: mostly(dice, &["k", "l", ""]),
        cost: mostly(dice, &[1, 2, 2, 0, 3, 11]),
        costs: amounts(dice, policy),
        limits: Vec::from_iter(
            gives_limit.then(|| (limited.name, limit(limited.limit.kind, limited.limit.period, true, given))),
        ),
        rules: match chosen % 8 {
            7 if is_wrong => vec!["unknown"],
            7 => policy.rules.iter().map(|rule| rule.name).collect(),
            some if some == 6 || names_rules => vec![some_rule(chosen / 8).name],
            _ => Vec::new(),
        },
        max_delay: mostly(dice, &[None, Some(0), Some(SECOND), Some(30 * SECOND)]),
        can_settle: !dice.one_in(16),
    }
}

fn settlement(dice: &mut Dice<'_>, policy: &Policy) -> Settlement {
    use Proof::*;
    Settlement {
        back: dice.pick(&[0, 0, 0, 1, 1, 2, 3, 7]),
        proof: dice.pick(&[PermitAndRequest, PermitAndRequest, Permit, Permit, Request, Correction]),
        status: dice.pick(&[None, Some(200), Some(401), Some(401), Some(404), Some(500)]),
        used: amounts(dice, policy),
    }
}

/// The rows of the next version of a policy: an edit of the latest, or an earlier one again.
fn edit(dice: &mut Dice<'_>, versions: &[Vec<Row>]) -> Vec<Row> {
    let back = dice.pick(&[0, 0, 0, 0, 1, 1, 2]).min(versions.len() - 1);
    let mut rows = versions[versions.len() - 1 - back].clone();
    let in_force = (1..POLICY_ROWS).filter(|&row| rule(NAMES[row - 1], &rows[row], true).is_some());
    let choices: Vec<_> = in_force.flat_map(|row| [row; 8]).chain(0..POLICY_ROWS).collect();
    let (row, often, any) = (dice.pick(&choices), dice.pick(&OFTEN_EDITED), dice.byte());
    let place = if any % 3 == 2 { usize::from(any / 3) % 27 } else { often };
    rows[row][place] ^= if back == 0 { dice.byte() } else { 0 };
    rows
}

/// `has_logs` is false for a store that has no sliding log.
pub fn script(rows: &[Row], has_logs: bool) -> Script {
    const WAITS: [u64; 16] = [
        SECOND,
        SECOND / 1_000,
        SECOND / 2,
        SECOND,
        3 * SECOND,
        10 * SECOND,
        12 * SECOND,
        20 * SECOND,
        30 * SECOND - SECOND / 1_000,
        30 * SECOND,
        MINUTE,
        MINUTE,
        LONG,
        HOUR,
        2 * HOUR,
        29 * DAY,
    ];
    const TARGETS: [Name; 8] =
        ["bob", "192.0.2.2", "192.0.2.0/24", "::ffff:192.0.2.2", "2001:db8:0:1::2", EXEMPT.1, EXEMPT.2, "192.0.0.0/7"];
    const BANS: [u64; 8] = [SECOND, SECOND, 12 * SECOND, 30 * SECOND, MINUTE, HOUR, 0, 367 * DAY];
    let mut versions = vec![rows[..POLICY_ROWS].to_vec()];
    let mut current = policy(&versions[0], has_logs);
    let mut script = Script { policy: current.clone(), steps: Vec::new() };
    for row in &rows[POLICY_ROWS..] {
        let dice = &mut Dice(row.iter());
        let (verb, server) = (dice.byte() % VERBS, dice.pick(&[0, 0, 1]));
        let verb = match verb {
            0..10 => Verb::TryCheck(request(dice, &current, false)),
            10..14 => Verb::Check(request(dice, &current, false)),
            14..16 => Verb::Peek(request(dice, &current, false)),
            16 => Verb::Reset(request(dice, &current, true)),
            17 => Verb::Refund(request(dice, &current, false)),
            18..20 => Verb::Acquire(request(dice, &current, false), verb == 19),
            20 => Verb::Pause(request(dice, &current, false), dice.pick(&WAITS)),
            VERBS_WITH_A_REQUEST..27 => Verb::Settle(settlement(dice, &current)),
            27..31 => Verb::Wait(dice.pick(&WAITS)),
            31 => Verb::Ban(dice.pick(&TARGETS), dice.pick(&BANS)),
            32 => Verb::Unban(dice.pick(&TARGETS)),
            _ => {
                versions.push(edit(dice, &versions));
                current = policy(&versions[versions.len() - 1], has_logs);
                if verb == VERBS - 1 { Verb::Restart(current.clone()) } else { Verb::Reload(current.clone()) }
            }
        };
        script.steps.push((server, verb));
    }
    script
}

/// Removes steps and clears bytes for as long as the script still `fails`.
pub fn shrink(mut rows: Vec<Row>, mut fails: impl FnMut(&[Row]) -> bool) -> Vec<Row> {
    loop {
        let before = rows.clone();
        let mut attempt = |rows: &mut Vec<Row>, change: &dyn Fn(&mut Vec<Row>)| {
            let mut simpler = rows.clone();
            change(&mut simpler);
            if simpler != *rows && fails(&simpler) {
                *rows = simpler;
            }
        };
        (0..POLICY_ROWS).for_each(|row| attempt(&mut rows, &|rows| rows[row] = [0; ROW]));
        for width in [32, 16, 8, 4, 2, 1] {
            for from in (POLICY_ROWS..rows.len()).step_by(width).rev() {
                attempt(&mut rows, &|rows| drop(rows.drain(from..rows.len().min(from + width))));
            }
        }
        for row in 0..rows.len() {
            attempt(&mut rows, &|rows| rows[row] = [0; ROW]);
            attempt(&mut rows, &|rows| rows[row][1..].fill(0));
            for place in 0..ROW {
                attempt(&mut rows, &|rows| rows[row][place] = 0);
            }
        }
        if rows == before {
            return rows;
        }
    }
}
