//! Peeking, resetting, and choosing rules.

use weirgate::Quota;

use super::*;

const IP: &str = "name = 'ip', by = ['ip'], limit = '3/hour'";
const USER: &str = "name = 'user', by = ['user'], limit = '2/hour'";
const TOKENS: &str = "name = 'tokens', by = ['user'], limit = '9/hour', unit = 'tokens'";

fn alice() -> Request<'static> {
    user("al").ip([192, 0, 2, 1])
}

pub async fn a_peek_shows_every_rule_and_changes_nothing<S: Subject>() {
    let routed = "name = 'trial', by = ['ip'], limit = '1/hour', shadow = true, paths = ['/a']";
    let (rig, request) = (Rig::<S>::new(&[routed, IP, USER]).await, alice().path("/a"));
    assert_eq!(rig.remaining(&request).await, [1, 3, 2]);
    assert_eq!(rig.admitted(&request, 2).await, 2);
    let counts = || Vec::from_iter(rig.policy.local().stats().rules.iter().map(|rule| rule.counts));
    let before = counts();

    let peeked = rig.policy.peek(&request).await.unwrap();
    let answers: Vec<_> =
        peeked.rules().iter().map(|rule| (rule.name(), rule.is_allowed().unwrap(), rule.retry_after())).collect();
    assert_eq!(answers, [("trial", false, Some(HOUR)), ("ip", true, None), ("user", false, Some(30 * MINUTE))]);
    assert_eq!((peeked.verdict().rule(), peeked.rules()[1].reset_after()), (Some("user"), Some(40 * MINUTE)));
    assert_eq!(peeked.shadow_denied().collect::<Vec<_>>(), ["trial"]);
    assert_eq!(rig.remaining(&request.user("bo")).await, [0, 1, 2]);
    assert_eq!(counts(), before);
}

pub async fn a_reset_needs_only_the_key<S: Subject>() {
    let scoped =
        format!("{USER}, plans.pro = '1/hour', paths = ['/a'], methods = ['POST'], networks = ['192.0.2.0/24']");
    let by_endpoint = "name = 'page', by = ['endpoint'], limit = '9/hour', paths = ['/{page}']";
    let (rig, request) =
        (Rig::<S>::new(&[IP, &scoped, by_endpoint]).await, alice().plan("pro").method("POST").path("/a"));
    assert_eq!(rig.admitted(&request, 2).await, 1);

    assert_error(rig.policy.reset(&request).await, ErrorKind::BadRequest, "must name its rules");
    let partly = user("al").plan("pro").rules(&["user", "ip"]);
    assert_error(rig.policy.reset(&partly).await, ErrorKind::MissingKey, "lacks the ip that the rule \"ip\"");
    assert_error(rig.policy.reset(&alice().path("/a/b").rules(&["page"])).await, ErrorKind::MissingKey, "endpoint");
    assert_eq!(rig.remaining(&request).await, [2, 0, 8]);

    rig.policy.reset(&user("al").plan("pro").rules(&["user"])).await.unwrap();
    rig.policy.reset(&Request::new().method("post").path("/b").rules(&["page"])).await.unwrap();
    assert_eq!(rig.remaining(&request).await, [2, 1, 9]);
    assert_eq!(rig.admitted(&request, 2).await, 1);
}

pub async fn a_bad_request_changes_nothing<S: Subject>() {
    let monthly = "name = 'monthly', by = ['user'], limit = '9/month', adjustable = true";
    let rig = Rig::<S>::new(&[USER, TOKENS, monthly]).await;
    let limits = [("monthly", "5/min"), ("monthly", "5/s burst 9"), ("user", "5/hour"), ("mouthly", "5/month")];
    let [period, burst, fixed, misspelt] = limits.map(|(rule, limit)| [(rule, limit.parse::<Quota>().unwrap())]);
    let mistakes = [
        (alice().rules(&[]), ErrorKind::BadRequest, "rules is empty"),
        (alice().rules(&["user", "usr"]), ErrorKind::UnknownRule, "unknown rule \"usr\"; did you mean \"user\"?"),
        (alice().costs(&[("token", 1)]), ErrorKind::UnknownUnit, "did you mean \"tokens\"?"),
        (alice().costs(&[("tokens", 1), ("tokens", 2)]), ErrorKind::BadRequest, "given twice"),
        (alice().limits(&period), ErrorKind::BadLimit, "rule \"monthly\""),
        (alice().limits(&burst), ErrorKind::BadLimit, "burst"),
        (alice().limits(&fixed), ErrorKind::BadLimit, "set adjustable = true"),
        (alice().limits(&misspelt), ErrorKind::UnknownRule, "did you mean \"monthly\"?"),
    ];
    let used = Settlement::new().used(&[("tokens", 5)]);
    for (request, kind, words) in mistakes {
        assert!(kind.is_bad_request());
        assert_error(rig.policy.try_check(&request).await, kind, words);
        assert_error(rig.policy.peek(&request).await, kind, words);
        assert_error(rig.policy.settle(&request, &used).await, kind, words);
    }
    let misspelt = Settlement::new().used(&[("tokens", 5), ("bytes", 1)]);
    assert_error(rig.policy.settle(&alice(), &misspelt).await, ErrorKind::UnknownUnit, "\"bytes\"");
    assert_error(rig.policy.settle(&alice(), &used.status(0)).await, ErrorKind::BadRequest, "no HTTP status");
    assert_eq!(rig.remaining(&alice()).await, [2, 9, 9]);
}

pub async fn only_the_named_rules_apply<S: Subject>() {
    let rig = Rig::<S>::new(&[IP, USER, TOKENS]).await;
    let decision = rig.check(&alice().rules(&["ip"])).await;
    assert_eq!((decision.rules().len(), decision.permit()), (1, None));
    assert_eq!(rig.admitted(&alice().rules(&["ip"]), 9).await, 2);
    assert_eq!(rig.remaining(&alice()).await, [0, 2, 9]);
}

pub async fn a_caller_that_cannot_settle_skips_those_rules<S: Subject>() {
    let rig = Rig::<S>::new(&[USER, "name = 'one', by = ['user'], concurrent = 1"]).await;
    for _ in 0..2 {
        let decision = rig.check(&alice().without_settling()).await;
        assert!(decision.verdict().is_allowed() && decision.verdict().skipped_rules() && decision.permit().is_none());
    }
    assert!(!rig.check(&Request::new().without_settling()).await.verdict().skipped_rules());
    assert_eq!(rig.remaining(&alice()).await, [0, 1]);
    assert_eq!(Vec::from_iter(rig.policy.local().stats().rules.iter().map(|rule| rule.counts.skipped)), [0, 2]);
}

pub async fn a_delay_that_is_too_long_takes_no_turn<S: Subject>() {
    let rig = Rig::<S>::new(&["name = 'queue', by = [], limit = '1/min queue 9'", IP]).await;
    let hurried = alice().max_delay(Duration::from_secs(90));
    assert_eq!(rig.admitted(&hurried, 5).await, 2);
    assert_eq!(rig.denial(&hurried).await, (Reason::TooFast, Duration::from_secs(30)));
    assert_eq!(rig.check(&alice()).await.verdict().delay(), 2 * MINUTE);
}
