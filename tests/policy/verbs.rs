//! The scenarios on a local policy, and what only a local one can show: threads and full tables.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use weirgate::Reason;
use weirgate::policy::{Config, Decision, Error, ErrorKind, Permit, Settlement};

use super::scenarios::{self, MINUTE, Subject};
use super::*;

impl Subject for Policy {
    async fn new(config: Config, clock: ManualClock) -> Self {
        Policy::with_clock(config, clock).unwrap()
    }

    fn local(&self) -> &Policy {
        self
    }

    async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        Policy::try_check(self, request)
    }

    async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        Policy::peek(self, request)
    }

    async fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        Policy::settle(self, request, settlement)
    }

    async fn reset(&self, request: &Request<'_>) -> Result<(), Error> {
        Policy::reset(self, request)
    }

    async fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        Policy::refund(self, request)
    }
}

scenarios::test_scenarios!(Policy);

fn together(threads: usize, work: impl Fn() + Sync) {
    let start = Barrier::new(threads);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| (start.wait(), work()));
        }
    });
}

#[test]
fn exactly_five_of_forty_parallel_guesses_pass() {
    let policy = frozen(&rule("login", "'user'", "5/15min", "count_status = [401]\nlockout = '1h'"));
    let passed = AtomicUsize::new(0);
    together(40, || {
        if let Some(permit) = policy.try_check(&user("al")).unwrap().permit() {
            passed.fetch_add(1, SeqCst);
            policy.settle(&user("al"), &Settlement::new().status(401).permit(permit)).unwrap();
        }
    });
    assert_eq!((passed.into_inner(), counts(&policy, "login")), (5, [5, 35, 0, 0]));
}

#[test]
fn a_crowd_never_holds_more_than_the_places_and_gives_all_back() {
    let policy = frozen("[[rule]]\nname = 'r'\nby = []\nconcurrent = 3");
    let (inside, admitted) = (AtomicUsize::new(0), AtomicUsize::new(0));
    together(8, || {
        for _ in 0..300 {
            let Some(permit) = policy.try_check(&Request::new()).unwrap().into_permit() else { continue };
            assert!(inside.fetch_add(1, SeqCst) < 3);
            admitted.fetch_add(1, SeqCst);
            thread::yield_now();
            inside.fetch_sub(1, SeqCst);
            policy.settle(&Request::new(), &Settlement::new().permit(&permit)).unwrap();
        }
    });
    assert!(admitted.into_inner() >= 3);
    assert_eq!(run(&policy, [Request::new(); 4]), "AAAD");
}

#[test]
fn a_crowd_that_settles_one_permit_frees_one_place() {
    let policy = frozen("[[rule]]\nname = 'r'\nby = []\nconcurrent = 9");
    assert_eq!(run(&policy, [Request::new(); 8]), "AAAAAAAA");
    for _ in 0..50 {
        let verdict = policy.check(&Request::new());
        let settlement = Settlement::new().permit(verdict.permit().expect("the last place is free"));
        assert_eq!(run(&policy, [Request::new()]), "D");
        together(4, || policy.settle(&Request::new(), &settlement).unwrap());
    }
}

#[test]
fn a_flood_evicts_no_lockout_and_those_without_room_are_counted() {
    let (policy, clock) = on_clock(&rule("r", "'user'", "1/min", "lockout = '1h'\nmax_keys = 10"));
    assert_eq!(run(&policy, [user("first"); 2]), "AD");
    for name in (0..3_000).map(|i| i.to_string()) {
        assert_eq!(run(&policy, [user(&name); 2]), "AD", "the limit itself holds");
    }
    assert!(policy.stats().rules[0].lockouts_dropped > 2_000);
    clock.advance(59 * MINUTE);
    assert_eq!(policy.check(&user("first")).denied().unwrap().reason(), Reason::LockedOut);

    let dropped = policy.stats().rules[0].lockouts_dropped;
    policy.reload(rule("r", "'user'", "1/min", "max_keys = 10").parse().unwrap()).unwrap();
    assert_eq!((run(&policy, [user("first")]), policy.stats().rules[0].lockouts_dropped), ("A".into(), dropped));
}

#[test]
fn usage_that_finds_no_room_is_an_error() {
    let policy = frozen(&rule("r", "'user'", "9/min", "unit = 'u'\nmax_keys = 1\nwhen_full = 'deny'"));
    let settle = |i: u32| policy.settle(&user(&i.to_string()), &Settlement::new().used(&[("u", 1)]));
    assert_eq!((0..3_000).find_map(|i| settle(i).err()).unwrap().kind(), ErrorKind::TableFull);
}

#[test]
fn a_plain_check_denies_a_bad_request() {
    let policy = frozen(&rule("r", "", "1/min", ""));
    let denied = policy.check(&Request::new().rules(&["nope"])).denied().unwrap();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::Invalid, None));
    assert_eq!(run(&policy, [Request::new(); 2]), "AD");
}

#[test]
fn a_permit_that_is_cut_or_changed_is_refused() {
    let policy = frozen("[[rule]]\nname = 'r'\nby = []\nconcurrent = 1");
    let permit = policy.try_check(&Request::new()).unwrap().into_permit().unwrap();
    let text = permit.to_string();
    assert_eq!(format!(" {text}\n").parse::<Permit>().unwrap(), permit);
    for at in 0..text.len() {
        let other = if &text[at..=at] == "0" { "1" } else { "0" };
        let changed = [other, "+", "é", ""].map(|by| format!("{}{by}{}", &text[..at], &text[at + 1..]));
        for wrong in changed.iter().map(String::as_str).chain([&text[..at]]) {
            assert_eq!(wrong.parse::<Permit>().unwrap_err().kind(), ErrorKind::BadPermit, "{wrong}");
        }
    }
}

#[test]
fn another_process_s_permit_frees_no_local_place() {
    let [here, there] = [(); 2].map(|()| frozen("[[rule]]\nname = 'r'\nby = []\nconcurrent = 1"));
    let [_, foreign] = [&here, &there].map(|policy| policy.try_check(&Request::new()).unwrap().into_permit().unwrap());
    here.settle(&Request::new(), &Settlement::new().permit(&foreign)).unwrap();
    assert_eq!(run(&here, [Request::new()]), "D");
}

/// `check` has a fast path for plain rules, and `try_check` has none.
#[test]
fn both_kinds_of_check_agree() {
    let text = [
        "deny.users = ['0']\nexempt.users = ['1']\n".into(),
        rule("ip", "'ip'", "20/min", "cost = 2"),
        rule("free", "'ip'", "1/min", "cost = 0"),
        rule("user", "'user'", "9/min", "plans.pro = '30/min'\nalgorithm = 'sliding-window'"),
        rule("queue", "'endpoint'", "30/min queue 4", "paths = ['/a']"),
    ];
    let ((fast, fast_clock), (full, full_clock)) = (on_clock(&text.concat()), on_clock(&text.concat()));
    let mut rng = fastrand::Rng::with_seed(11);
    for _ in 0..3_000 {
        let step = MINUTE * rng.u32(..10) / 200;
        [&fast_clock, &full_clock].iter().for_each(|clock| clock.advance(step));
        let name = rng.u8(..5).to_string();
        let request = user(&name).ip([10, 0, 0, rng.u8(..3)]).plan(["", "pro"][rng.usize(..2)]);
        let request = request.path(["/a", "/b"][rng.usize(..2)]).cost(rng.u64(..4));
        assert_eq!(format!("{:?}", fast.check(&request)), format!("{:?}", full.try_check(&request).unwrap().verdict()));
    }
    let all = |policy: &Policy| {
        Vec::from_iter(policy.stats().rules.iter().map(|r| r.counts).chain([policy.stats().unmatched]))
    };
    assert_eq!(all(&fast), all(&full));
    assert!(counts(&fast, "ip")[..2].iter().all(|&count| count > 100));
}
