//! What a policy asks of the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use weirgate::policy::{Config, Settlement};

use super::*;

thread_local! {
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on unchanged, and the counter itself needs no allocation.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.set(BYTES.get().saturating_add(layout.size()));
        // SAFETY: the caller's promises hold for the system's allocator too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `alloc` above, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that `work` asks for on this thread.
fn allocated<T>(work: impl FnOnce() -> T) -> usize {
    let before = BYTES.get();
    black_box(work());
    BYTES.get() - before
}

#[test]
fn a_check_allocates_nothing() {
    let text = [
        "exempt = { networks = ['10.0.0.0/8'], users = ['cron'], paths = ['/up'] }\n".into(),
        rule("ip", "'ip'", "20/min", ""),
        rule("user", "'user'", "9/min", "plans.pro = '99/min'\nalgorithm = 'sliding-window'"),
        rule("key", "'header:x-key', 'endpoint'", "5/min queue 5", ""),
        rule(
            "api",
            "'ip', 'endpoint'",
            "3/min",
            "methods = ['POST']\npaths = ['/u/me', '/u/{id}', '/{a}/{b}/{c}/{d}']",
        ),
        rule("fair", "", "9999/min", "fair_by = ['user']\nweights.pro = 4"),
        rule("trial", "'ip'", "2/min", "shadow = true\nalgorithm = 'fixed-window'\npaths = ['/{*all}']"),
    ];
    let policy = frozen(&text.concat());
    let long = format!("/u/{}?{}", "x".repeat(4000), "y".repeat(4000));
    let paths = ["/u/me", "/u/7?x=1", "//u/%6de/", "/a/../u/a%2Fb;c", "/a/b/c/d", "/up", "/", &long];
    let ips = ["192.0.2.1", "2001:db8::1", "10.0.0.1"].map(from);
    let headers = [("X-Key", "secret")];
    // A thread's first check registers it.
    let _ = policy.check(&Request::new());

    let mut seen = [0; 3];
    let bytes = allocated(|| {
        for i in 0..5000_u32 {
            let n = i as usize;
            let newcomer = Request::new().ip(i.to_be_bytes());
            let known = ips[n % 3].user(["u", "cron", "v", "", "w"][n % 5]).plan(["pro", ""][n % 2]).headers(&headers);
            for request in [newcomer, known] {
                let verdict = policy.check(&request.method(["POST", "post", "GET"][n / 8 % 3]).path(paths[n % 8]));
                black_box((verdict.rule(), verdict.quota(), verdict.delay()));
                seen[usize::from(verdict.is_allowed()) + usize::from(verdict.is_exempt())] += 1;
            }
        }
    });
    assert_eq!(bytes, 0);
    assert!(seen.iter().all(|&count| count > 100), "denied, allowed, exempt: {seen:?}");
    assert!(policy.stats().rules[0].evictions > 0);
}

#[test]
fn the_verbs_allocate_nothing() {
    let text = [
        rule("tokens", "'user'", "900/min", "unit = 'tokens'"),
        rule("fair", "", "99999/min", "fair_by = ['user']\nunit = 'tokens'"),
        rule("monthly", "'user'", "9/month", "overrides.7 = '99/month'"),
        rule("login", "'user'", "5/min", "count_status = [401]\nreset_status = [200]\nlockout = '1h'"),
        "[[rule]]\nname = 'exports'\nby = ['user']\nconcurrent = 2\nmax_keys = 500".into(),
    ];
    let policy = frozen(&text.concat());
    let names: Vec<_> = (0..20).map(|i| i.to_string()).collect();
    let limits = [("monthly", "50/month".parse().unwrap())];
    let _ = policy.check(&Request::new());

    let mut admitted = 0;
    let bytes = allocated(|| {
        for i in 0..2_000 {
            let request = user(&names[i % 20]).costs(&[("tokens", 10)]).limits(&limits[..i % 2]);
            black_box(policy.peek(&request).unwrap().rules());
            if let Some(permit) = policy.try_check(&request).unwrap().permit() {
                admitted += 1;
                let settlement = Settlement::new().status([401, 401, 500][i % 3]).used(&[("tokens", 3)]);
                policy.settle(&request, &settlement.permit(permit)).unwrap();
            } else if i % 7 == 0 {
                policy.reset(&request.rules(&["login"])).unwrap();
            }
        }
    });
    assert!(bytes == 0 && (100..1_900).contains(&admitted), "{bytes} bytes, {admitted} admitted");
}

#[test]
fn three_hundred_overrides_take_one_table() {
    let build = |customers: usize| {
        let overrides: String = (0..customers).map(|i| format!("overrides.c{i} = '{}/month'\n", 10 + i)).collect();
        let config: Config =
            rule("r", "'user'", "9/month", &format!("max_keys = 100_000\n{overrides}")).parse().unwrap();
        (config.memory().unwrap(), allocated(|| Policy::new(config).unwrap()))
    };
    let (few, many) = (build(3), build(300));
    assert!(many.0 == few.0 && many.1 < few.1 + few.1 / 5, "{few:?} and {many:?}");
}

#[test]
fn the_memory_foretold_is_the_memory_taken() {
    let text = rule("a", "'ip'", "1/s", "max_keys = 200_000\nplans.pro = '2/s'") + &rule("b", "", "1/s", "");
    let text = text + &rule("c", "'user'", "5/min", "count_status = [401]\nlockout = '1h'");
    let config: Config = text.parse().unwrap();
    let foretold = config.memory().unwrap();
    assert!(allocated(|| config.memory()) < foretold / 100);
    let taken = allocated(|| Policy::new(config).unwrap());
    assert!(taken.abs_diff(foretold) < foretold / 100, "{taken} taken, {foretold} foretold");
}

#[test]
fn memory_grows_no_faster_than_the_rules() {
    let load = |count: usize| {
        let one = |i| rule(&format!("r{i}"), "'ip'", "1/s", &format!("paths = ['/api/r{i}/{{id}}']\nmax_keys = 10"));
        let text: String = (0..count).map(one).collect();
        allocated(|| text.parse::<Policy>().unwrap())
    };
    let (hundred, thousand) = (load(100), load(1000));
    assert!(thousand < 11 * hundred, "{hundred} then {thousand}");
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[test]
fn a_policy_too_large_in_sum_is_refused_before_any_table_is_built() {
    // 4 GB a rule, 4 TB in all.
    let text: String = (0..1000).map(|i| rule(&format!("r{i}"), "'ip'", "1/s", "max_keys = 100_000_000")).collect();
    let config: Config = text.parse().unwrap();
    let bytes = allocated(|| {
        let error = Policy::new(config).unwrap_err().to_string();
        assert!(error.contains("too large") && error.contains("max_keys"), "{error}");
    });
    assert!(bytes < 20 << 20, "{bytes}");
}
