//! `weirgate validate`, run as a user runs it.

use std::process::Command;

use super::rule;

/// The exit status, stdout and stderr.
fn validate(text: &str) -> (Option<i32>, String, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("p.toml"), text).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirgate"));
    let output = command.args(["validate", "p.toml"]).current_dir(&folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

#[test]
fn a_good_policy_gets_its_rules_and_memory() {
    let (status, out, err) = validate(include_str!("../../examples/policy.toml"));
    assert_eq!((status, err.as_str()), (Some(0), ""));
    assert!(out.contains("MiB  per-user: 60/min (token-bucket) by user, plan pro 600/min\n"), "{out}");
    assert!(out.contains("p.toml is valid: 4 rules, ") && out.contains(" MiB of memory\n"), "{out}");
    assert!(out.contains("Its tables grow as keys need it, to ") && out.ends_with("iB at most\n"), "{out}");
}

#[test]
fn a_mistake_gets_its_line_and_status_1() {
    let (status, out, err) = validate("[[rule]]\nname = 'r'\nby = []\nlimt = '1/s'\n");
    assert_eq!((status, out.as_str()), (Some(1), ""));
    let expected = "error: p.toml, line 4: unknown key \"limt\" in [[rule]]; did you mean \"limit\"?\n\
        \x20 4 | limt = '1/s'\n    | ^^^^\n";
    assert_eq!(err, expected);
}

#[test]
fn a_warning_goes_to_stderr_and_does_not_fail() {
    let (status, out, err) = validate(&rule("r", "'user'", "1/s", ""));
    assert!(status == Some(0) && out.contains("is valid: 1 rule, "), "{out}");
    assert!(err.starts_with("warning: rule \"r\" is by user"), "{err}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_policy_beyond_the_memory_fails() {
    let (status, _, err) = validate(&rule("r", "'ip'", "1/s", "max_keys = 1_000_000_000_000"));
    assert!(status == Some(1) && err.contains("max_keys"), "{err}");
}
