//! An application below a prefix, and a caller that leaves some rules to others.

use crate::{frozen, path, rule, run};

#[test]
fn a_rule_matches_with_the_prefix_or_without_in_one_bucket() {
    for paths in ["paths = ['/login']", "paths = ['/api/login']", "paths = ['/api/login', '/login']", ""] {
        let policy = frozen(&rule("r", "'endpoint'", "2/day", paths));
        let login = path("/login").method("POST");
        assert_eq!(run(&policy, [true, false, true].map(|trusted| login.mount("/api", trusted))), "AAD", "{paths}");
    }
    let policy = frozen(&rule("r", "'endpoint'", "1/day", "paths = ['/login']"));
    let login = path("/login").method("POST");
    assert_eq!(run(&policy, [login, login.mount("/x/", false), login.mount("/y/..", false)]), "ADD");
}

#[test]
fn only_a_trusted_prefix_leads_to_an_exemption() {
    let policy = frozen(&format!("exempt.paths = ['/static/{{*rest}}', '/health']\n{}", rule("r", "", "9/day", "")));
    let requests = [false, true].map(|trusted| path("/login").mount("/static", trusted));
    assert_eq!(run(&policy, requests), "AE");
    assert_eq!(run(&policy, [path("/health").mount("/api", false)]), "E");
}

#[test]
fn excepted_rules_do_not_apply_and_deny_still_does() {
    let policy = frozen(&format!("deny.users = ['eve']\n{}{}", rule("a", "", "1/day", ""), rule("b", "", "2/day", "")));
    let (but_a, none) = (path("/").except_rules(&["a", "unknown"]), path("/").except_rules(&["a", "b"]));
    assert_eq!(run(&policy, [but_a, but_a, but_a, none, none.user("eve"), path("/").except_rules(&["b"])]), "AAD-DA");
}
