//! Any text as a policy file: a printable error at one of its lines, or a policy that works and reloads.

#![no_main]

use libfuzzer_sys::fuzz_target;
use weirgate::ManualClock;
use weirgate::policy::{Change, Config, Permit, Policy, Request, Settlement};

/// Building larger policies would only slow the search.
const MOST_MEMORY: usize = 1 << 20;

fn check(text: &str) {
    let parsed = text.parse::<Config>();
    if !text.contains(['\r', '\u{feff}']) {
        let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n")).parse::<Config>();
        assert_eq!(parsed.is_ok(), from_windows.is_ok());
    }
    let config = match parsed {
        Ok(config) => config,
        Err(error) => {
            assert!(error.line().is_none_or(|line| (1..=text.split('\n').count()).contains(&line)));
            assert!(!error.to_string().contains(char::is_control));
            assert!(!format!("{error:#}").contains(|c: char| c.is_control() && c != '\n'));
            return;
        }
    };
    let rules = config.memory_by_rule().expect("the file was accepted");
    let mut shown = rules.iter().map(|(rule, _)| rule.to_string()).chain(config.warnings());
    assert!(shown.all(|line| !line.contains(char::is_control)));
    if rules.iter().map(|(_, bytes)| *bytes).fold(0, usize::saturating_add) > MOST_MEMORY {
        return;
    }

    let policy = Policy::with_clock(config.clone(), ManualClock::new()).expect("the file was accepted");
    for word in text.split(['"', '\'']).take(32) {
        let headers = [("k", word)];
        let request = Request::new().ip([192, 0, 2, 1]).user("a").plan(word).method("GET").path(word).headers(&headers);
        let decision = policy.try_check(&request).expect("the request names nothing");
        if let Some(permit) = decision.permit() {
            assert_eq!(permit.to_string().parse::<Permit>().as_ref().ok(), Some(permit));
            let settlement = Settlement::new().status([200, 401, 500][word.len() % 3]).permit(permit);
            policy.settle(&request, &settlement).expect("nothing more was used");
        }
        let names = [word];
        for result in [policy.peek(&request.rules(&names)).map(drop), word.parse::<Permit>().map(drop)] {
            assert!(result.is_ok() || result.is_err_and(|error| error.kind().is_bad_request()));
        }
        if let Some(denied) = decision.verdict().denied() {
            let reload = policy.reload(config.clone()).expect("it is the same policy");
            assert!(reload.rules.iter().all(|(_, change)| *change == Change::Kept), "{reload}");
            let again = policy.check(&request).denied().expect("a reload mints nothing");
            assert_eq!(again.retry_after(), denied.retry_after());
        }
    }
}

fuzz_target!(|text: &str| {
    check(text);
    // Chance seldom writes a whole rule.
    check(&format!("[[rule]]\nname = 'r'\nby = ['ip', 'endpoint']\nlimit = '2/min'\nmax_keys = 20\n{text}"));
    check(&format!("[[rule]]\nname = 'r'\nby = []\nlimit = '2/min'\npaths = ['/{text}']"));
});
