//! Exit statuses and pipes.

use std::process::Stdio;

use crate::{Folder, Run, assert_has, weirgate};

#[test]
fn wrong_usage_is_status_2_before_any_file_is_opened() {
    let cases: &[(&[&str], &str)] = &[
        (&["absent"], "--limit"),
        (&["--limit", "1/s"], "<FILE>"),
        (&["absent", "--limit", "1,5/s"], "1,5"),
        (&["absent", "--limit", "0/s burst 5"], "--limit"),
        (&["absent", "--limit", "1/s burst 5", "--algorithm", "fixed-window"], "burst"),
        (&["absent", "--limit", "1/s", "--algorithm", "bucket"], "token-bucket"),
        (&["absent", "--limit", "1/s", "--policy", "p"], "cannot be used with"),
        (&["absent", "--policy", "p", "--algorithm", "sliding-log"], "cannot be used with"),
        (&["absent", "--limit", "1/s", "--json", "--decisions"], "cannot be used with"),
    ];
    for (args, message) in cases {
        Folder::new().replay(args).assert_fails(2, message);
    }
    Run::from(weirgate(".").output().unwrap()).assert_fails(2, "Usage:");
}

#[test]
fn help_is_a_result() {
    let run = Run::from(weirgate(".").arg("--help").output().unwrap());
    assert_has(run.text(), "replay");
}

fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn a_closed_pipe_ends_the_replay_quietly() {
    let folder = Folder::of("{\"time\": 0}\n".repeat(5000));
    for format in [None, Some("--json"), Some("--decisions")] {
        let mut command = folder.command(&["in", "--limit", "1/s"]);
        let run = Run::from(command.args(format).stdout(closed_pipe()).output().unwrap());
        assert_eq!((run.status, &*run.stderr), (Some(0), ""));
    }
}

#[test]
fn a_closed_stderr_loses_only_the_warnings() {
    let folder = Folder::of("{\"time\": 0}\njunk");
    let mut command = folder.command(&["in", "--limit", "1/s", "--json"]);
    let run = Run::from(command.stderr(closed_pipe()).output().unwrap());
    assert_eq!(run.json()[0]["skipped"], 1);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_a_failure() {
    let folder = Folder::of("{\"time\": 0}");
    let full = std::fs::File::create("/dev/full").unwrap();
    let output = folder.command(&["in", "--limit", "1/s"]).stdout(full).output();
    Run::from(output.unwrap()).assert_fails(1, "No space left");
}
