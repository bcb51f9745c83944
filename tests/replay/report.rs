//! The report for people.

use crate::{Folder, Run, assert_has, log, weirgate};

#[test]
fn the_manual_shows_what_its_commands_print() {
    let mut examples = 0;
    for block in include_str!("../../docs/replay.md").split("```console\n$ weirgate ").skip(1) {
        let (command, output) = block.split_once("```").unwrap().0.split_once('\n').unwrap();
        let parts = command.split('"').zip([false, true].into_iter().cycle());
        let args = parts.flat_map(|(part, quoted)| if quoted { vec![part] } else { part.split_whitespace().collect() });
        let run = Run::from(weirgate(env!("CARGO_MANIFEST_DIR")).args(args).output().unwrap());
        assert_eq!(run.text(), output);
        examples += 1;
    }
    assert_eq!(examples, 3);
}

#[test]
fn the_report_ranks_clients_and_charts_their_denials() {
    let (loud, quiet) = ("203.0.113.9", "192.0.2.1");
    let requests = [&[(loud, 120); 9][..], &[(quiet, 1800); 3], &[(quiet, 0), (quiet, 3599)]];
    let run = Folder::of(log(&requests.concat())).replay(&["in", "--limit", "1/min"]);
    let expected = "\
1/min for each client (token-bucket)
2026-03-10 09:00:00 to 09:59:59 UTC
Format: common or combined log, client from remote_addr

  Requests           14         from 2 clients
  Allowed             4  28.6%
  Denied             10  71.4%  from 2 clients
  Peak keys in debt   1         at 09:00:00 UTC

  Heaviest     Requests  Denied
  203.0.113.9         9       8  88.9%
  192.0.2.1           5       2  40.0%

  Most denied  Requests  Denied
  203.0.113.9         9       8  88.9%
  192.0.2.1           5       2  40.0%

Denials per minute
  8 ┤  █
    │  █
    │  █
    │  █                           █
  0 └┬───────────┬───────────┬───────────┬───────────┬───────────
     09:00       09:12       09:24       09:36       09:48
";
    assert_eq!(run.text(), expected);
}

#[test]
fn coarse_timestamps_get_a_note_only_where_they_matter() {
    let noted = |input: &str, limit| {
        let run = Folder::of(input).replay(&["in", "--limit", limit]);
        assert_has(run.text(), "Most denied");
        run.text().contains("one-second timestamps exaggerate bursts")
    };
    let burst = log(&[("192.0.2.1", 0); 5]);
    assert!(noted(&burst, "10/s burst 2"));
    assert!(!noted(&burst, "2/min"));
    assert!(
        !noted(&log(&[0, 7, 12, 12].map(|second| ("192.0.2.1", second))), "10/min burst 1"),
        "a whole second early"
    );
    assert!(!noted(&"{\"time\": 0.5}\n".repeat(5), "10/s burst 2"));
}

#[test]
fn text_from_the_input_cannot_steer_the_terminal() {
    let key = format!(r"\u001b[2J\u009b\u202e\n{}", "x".repeat(500));
    let request = format!("{{\"time\": 0, \"key\": \"{key}\", \"{key}\": 1}}\n");
    let run = Folder::of(request.repeat(2) + "\x1B]0;title\x07").replay(&["in", "--limit", "1/s"]);
    assert_has(run.text(), r"\u{1b}[2J\u{9b}\u{202e}\nxxx");
    assert_has(&run.stderr, r"\u{1b}]0;title\u{7}");
    for line in run.stdout.lines().chain(run.stderr.lines()) {
        assert!(!line.contains(char::is_control) && line.chars().count() < 120, "{line:?}");
    }
}

#[test]
fn json_escapes_what_could_steer_a_terminal_or_turn_its_text() {
    let key = "é\u{1b}\u{7f}\u{9b}\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}";
    let folder = Folder::of(format!("{}\n", serde_json::json!({"time": 0, "key": key})).repeat(2));
    for format in ["--json", "--decisions"] {
        let run = folder.replay(&["in", "--limit", "1/s", format]);
        assert_has(run.text(), r#""key":"é\u001b\u007f\u009b\u061c\u200f\u2028\u202e\u2066""#);
    }
}
