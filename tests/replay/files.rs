//! Several files, compression, stdin, and input past the limits.

use std::io::Write;
use std::process::Stdio;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::{Folder, Run, assert_fields, assert_has, case, log, verdicts};

const LIMIT: [&str; 3] = ["in", "--limit", "1/min"];
const CLIENT: &str = "192.0.2.1";

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Writes `chunk` to stdin up to `times` times, and says how many the binary took.
fn pipe(chunk: &[u8], times: usize) -> (Run, usize) {
    let folder = Folder::new();
    let mut command = folder.command(&["-", "--limit", "1/min", "--json"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let taken = (0..times).take_while(|_| stdin.write_all(chunk).is_ok()).count();
    drop(stdin);
    (child.wait_with_output().unwrap().into(), taken)
}

#[test]
fn a_file_named_twice_is_pointed_out() {
    let run = Folder::of(log(&[(CLIENT, 0)])).replay(&["in", "in", "--limit", "1/min", "--json"]);
    assert_fields(&run.json()[0], json!({"requests": 2, "denied": 1}));
    assert_has(&run.stderr, "in is named twice");
}

#[test]
fn rotated_files_give_one_result_in_any_order() {
    let folder = Folder::new()
        .with("log.2.gz", gzip(log(&[(CLIENT, 0), (CLIENT, 60)])))
        .with("log.1", log(&[(CLIENT, 60), (CLIENT, 120)]))
        .with("log", log(&[(CLIENT, 120), (CLIENT, 180)]));
    let mut files = ["log.2.gz", "log.1", "log"];
    let expected = folder.decisions(&[&files[..], &LIMIT[1..]].concat());
    assert_eq!(verdicts(&expected), "AADADA");
    assert_fields(&expected[2], json!({"file": "log.1", "line": 1}));
    // Alternate swaps of neighbours visit all six orders.
    for swap in 0..5 {
        files.swap(swap % 2, swap % 2 + 1);
        assert_eq!(folder.decisions(&[&files[..], &LIMIT[1..]].concat()), expected, "{files:?}");
    }
}

#[test]
fn ties_between_overlapping_files_go_to_the_first_named() {
    let folder = Folder::new().with("a", log(&[(CLIENT, 5), (CLIENT, 9)])).with("b", log(&[(CLIENT, 1), (CLIENT, 9)]));
    let decisions = folder.decisions(&["a", "b", "--limit", "1/s"]);
    assert_eq!(Vec::from_iter(decisions.iter().map(|d| &d["file"])), ["b", "a", "a", "b"]);
}

#[test]
fn stdin_takes_plain_text_and_joined_gzip_files() {
    let text = log(&[(CLIENT, 0)]);
    for chunk in [gzip(&text), text.into_bytes()] {
        assert_fields(&pipe(&chunk, 3).0.json()[0], json!({"allowed": 1, "denied": 2}));
    }
}

#[test]
fn a_file_with_no_readable_line_is_an_error_that_shows_the_formats() {
    let folder = Folder::of("time,key\n0,a\n").with("good", log(&[(CLIENT, 0)])).with("empty", "\n");
    let run = folder.replay(&["good", "in", "--limit", "1/s"]);
    run.assert_fails(1, "in has no readable line\n  line 1:");
    assert_has(&run.stderr, "expected an access log in common or combined format");
    folder.replay(&["empty", "--limit", "1/s"]).assert_fails(1, "empty is empty; expected");
    folder.replay(&["empty", "empty", "--limit", "1/s"]).assert_fails(1, "every file is empty");
    folder.replay(&["absent", "--limit", "1/s"]).assert_fails(1, "cannot read absent");
}

#[test]
fn a_freshly_rotated_file_may_be_empty() {
    let folder = Folder::of(log(&[(CLIENT, 0)])).with("fresh", "");
    let run = folder.replay(&["fresh", "in", "--limit", "1/s", "--decisions"]);
    assert_fields(&run.json()[0], json!({"file": "in", "allowed": true}));
    assert_eq!(run.stderr, "warning: fresh is empty\n");
}

#[test]
fn a_cut_off_gzip_file_is_an_error() {
    let packed = gzip(log(&[(CLIENT, 0); 100]));
    let run = Folder::of(&packed[..packed.len() - 12]).replay(&LIMIT);
    run.assert_fails(1, "cannot read in: the gzip data is damaged or cut off");
}

#[test]
fn a_line_may_be_one_mebibyte_and_no_more() {
    let line = |length| log(&[(CLIENT, 0)]).trim_end().to_owned() + &"x".repeat(length);
    let longest = line((1 << 20) - line(0).len());
    assert_eq!(Folder::of(format!("\n{longest}\r\n")).totals(&LIMIT)["requests"], 1);
    let run = Folder::of(format!("\n{longest}x\n")).replay(&LIMIT);
    run.assert_fails(1, "line 2 is longer than the limit of 1 MiB");
}

#[test]
fn a_gigabyte_line_is_refused_near_its_start() {
    let (run, taken) = pipe(&[b'x'; 1 << 20], 1024);
    run.assert_fails(1, "cannot read stdin: line 1 is longer than the limit of 1 MiB");
    assert!(taken < 4, "{taken} MiB were read");
}

#[test]
fn json_reads_the_same_in_any_layout() {
    let object = |n: u64| {
        let request = json!({"remoteIp": format!("192.0.2.{}", n % 2), "requestUrl": "/}{\"[\\"});
        json!({"httpRequest": request, "list": [{"a": [n]}, {}], "timestamp": 1_773_133_200})
    };
    let objects = Vec::from_iter((0..40).map(object));
    let compact = Vec::from_iter(objects.iter().map(|object| format!("{object}")));
    let pretty = Vec::from_iter(objects.iter().map(|object| format!("{object:#}")));
    let read = |text: String| {
        let run = Folder::of(&text).replay(&["in", "--limit", "10/min", "--decisions"]);
        assert_eq!(run.stderr, "", "{text}");
        Vec::from_iter(run.json().iter().map(|decision| json!([decision["key"], decision["remaining"]])))
    };
    let expected = read(compact.join("\n"));
    assert_eq!(expected.len(), 40);
    for layout in [
        format!("{}", json!(objects)),
        format!("\u{FEFF}{:#}", json!(objects)).replace('\n', "\r\n"),
        format!("{:#}", json!(objects)).replace("  ", ""),
        format!("{}\n[]\n{:#}", json!(objects[..3]), json!(objects[3..])),
        format!("[\n{}\n]", compact.join(",\n")),
        format!("[ {}\n]", compact.join("\n, ")),
        format!("{}\n{}", compact[0], compact[1..].concat()),
        compact.join(" "),
        pretty.join("\n"),
        pretty.concat().replace("{\n  ", "{ "),
        format!("{:#}", json!({"entries": objects, "nextPageToken": {"a": ["b"]}})),
        format!("{{\"events\":[\n{}\n]}}\n{}", compact[..3].join(",\n"), json!({"events": objects[3..]})),
    ] {
        assert_eq!(read(layout.clone()), expected, "{layout}");
    }
}

#[test]
fn an_object_is_named_by_its_first_line_and_text_may_stand_beside_it() {
    let array = "[\n {\n  \"time\": 1773133200\n },\n {\"at\": 1}, null, {\"time\": 1773133200},\n {\n  \"time\": 17\n";
    let run = Folder::of([&log(&[(CLIENT, 0)]), array, &log(&[(CLIENT, 0)])].concat())
        .replay(&[&LIMIT[..], &["--decisions"]].concat());
    assert_eq!(Vec::from_iter(run.json().iter().map(|decision| &decision["line"])), [1, 3, 6, 9]);
    assert_has(&run.stderr, "skipped 3 unreadable lines\n  line 6: no `time` field");
    assert_has(&run.stderr, "line 7: not one complete JSON object");
}

#[test]
fn an_endless_object_is_refused_near_its_start() {
    for chunk in ["{\"a\": [\n", "[{\"a\":"] {
        let (run, taken) = pipe(chunk.repeat(1 << 17).as_bytes(), 1024);
        run.assert_fails(1, "the JSON object at line 1 is longer than the limit of 1 MiB");
        assert!(taken < 4, "{taken} MiB were read");
    }
}

#[test]
fn a_gzip_bomb_of_short_lines_is_refused_near_its_start() {
    let line = log(&[(CLIENT, 0)]).trim_end().to_owned() + &"x".repeat(10_000) + "\n";
    let (run, taken) = pipe(&gzip(line.repeat(100)), 10_000);
    run.assert_fails(1, "as a gzip bomb does");
    assert!(taken < 2000, "{taken} MB of 10,000 were read");
}

#[test]
fn a_stray_time_decades_away_is_pointed_out() {
    let run = Folder::of(log(&[(CLIENT, 0)]) + "{\"time\": 0}").replay(&LIMIT);
    assert_eq!(run.status, Some(0));
    assert_has(&run.stderr, "more than ten years lie between line 2 of in and line 1 of in");
}

#[test]
fn a_zip_archive_gets_the_command_that_unpacks_it() {
    Folder::of(b"PK\x03\x04\x14\0").replay(&LIMIT).assert_fails(1, "it is a zip archive; use `unzip -p FILE |");
}

fn compressed() -> [(&'static str, Vec<u8>); 4] {
    let [zstd, xz, bzip2] = ["zst", "xz", "bz2"].map(|suffix| case(&format!("vhost-ip.log.{suffix}")));
    [("gzip", gzip(case("vhost-ip.log"))), ("zstd", zstd), ("xz", xz), ("bzip2", bzip2)]
}

#[test]
fn compressed_files_may_be_joined_and_padded_with_zeros() {
    let expected = Folder::of(case("vhost-ip.log").repeat(3)).decisions(&LIMIT);
    for (tool, file) in compressed() {
        let index: &[u8] = if tool == "zstd" { b"\x50\x2A\x4D\x18\x01\0\0\0x" } else { b"" };
        let joined = [index, &file, &file, &[0; 512], index, &file, &[0; 70_000]].concat();
        assert_eq!(Folder::of(joined).decisions(&LIMIT), expected, "{tool}");
    }
}

#[test]
fn a_damaged_compressed_file_is_an_error() {
    for (tool, file) in compressed() {
        let mut changed = file.clone();
        changed[file.len() / 2] ^= 1;
        for damaged in [changed, file[..file.len() - 2].to_vec(), [&file[..], b"not compressed"].concat()] {
            Folder::of(damaged).replay(&LIMIT).assert_fails(1, &format!("the {tool} data is damaged or cut off"));
        }
    }
}

/// Replays `input` in 20 MB of memory.
#[cfg(target_os = "linux")]
fn replay_in_little_memory(input: String) -> Run {
    let folder = Folder::of(input);
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", "ulimit -d 20000; exec \"$0\" replay in --limit 1/s --json", env!("CARGO_BIN_EXE_weirgate")]);
    shell.current_dir(&folder.0).output().unwrap().into()
}

#[cfg(target_os = "linux")]
#[test]
fn a_lack_of_memory_is_an_error() {
    let name = "x".repeat(500_000);
    let log = (0..80).map(|n| format!("{name}{n} - - [10/Mar/2026:09:00:00 +0000] \"-\"\n"));
    replay_in_little_memory(log.collect()).assert_fails(1, "out of memory");
}

#[cfg(target_os = "linux")]
#[test]
fn an_array_on_one_line_may_be_larger_than_the_memory() {
    let object = json!({"time": 1, "key": "a", "path": "x".repeat(99_999) + "\\"}).to_string();
    let run = replay_in_little_memory(format!("[{}]", vec![object; 300].join(",")));
    assert_fields(&run.json()[0], json!({"requests": 300, "skipped": 0}));
}
