//! Other processes: this test program, started again to take orders on its standard input.

use std::{
    io::{BufRead, BufReader, Lines, Write, stdin},
    path::Path,
    process::{Child, ChildStdout, Command, Stdio},
};

use weirgate::{Algorithm, Limiter, Quota};

use super::Subject;

/// What a worker's answers begin with, to tell them from the test harness's own output.
const ANSWER: &str = "answer: ";

/// The path that gives a worker a table in its own memory.
pub const ON_HEAP: &str = "/heap";

/// A process that is killed when this is dropped.
pub struct Worker {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    /// Starts a process for the table at `path`, under the command `wrapper` if there is one.
    pub fn start(wrapper: &[&str], path: &Path) -> Self {
        let mut command = Command::new("env");
        // `scripts/check-platforms` names an emulator here.
        command.args(wrapper).args(std::env::var_os("WORKER_RUNNER")).arg(std::env::current_exe().unwrap());
        command.args(["--exact", "file::processes::worker", "--ignored", "--nocapture"]).env("TABLE_PATH", path);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub fn send(&mut self, order: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{order}").unwrap();
    }

    pub fn answer(&mut self) -> String {
        let answer = self.answers.find_map(|line| Some(line.unwrap().split_once(ANSWER)?.1.to_owned()));
        answer.expect("the worker ended; it may need unshare, faketime or user namespaces")
    }

    pub fn ask(&mut self, order: &str) -> String {
        self.send(order);
        self.answer()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A wrapper's own child ends when its input does.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// One of this process's figures of memory.
fn kib_of(name: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "the program of a worker, which other tests start"]
fn worker() {
    let Some(path) = std::env::var_os("TABLE_PATH") else { return };
    let mut limiter = None::<Subject>;
    for order in stdin().lines().map(Result::unwrap) {
        let answer = match order.split(' ').collect::<Vec<_>>()[..] {
            // A size of "10.." grows from 10.
            ["open", limit, algorithm, max_keys] => {
                let quota = limit.parse::<Quota>().unwrap().with_algorithm(algorithm.parse::<Algorithm>().unwrap());
                let builder = match max_keys.strip_suffix("..") {
                    Some(initial) => Limiter::builder(quota).initial_keys(initial.parse().unwrap()),
                    None => Limiter::builder(quota).max_keys(max_keys.parse().unwrap()),
                };
                let opened =
                    if path == ON_HEAP { builder.hasher(Default::default()).build() } else { builder.open(&path) };
                opened.map(|opened| limiter = Some(opened)).map_or_else(|error| error.to_string(), |()| "ok".into())
            }
            // Checks each of the keys "0", "1" and so on, `rounds` times, and tells how many were admitted.
            ["take", keys, rounds] => {
                let (keys, rounds): (usize, usize) = (keys.parse().unwrap(), rounds.parse().unwrap());
                let check = |turn: usize| limiter.as_ref().unwrap().check(&(turn % keys).to_string());
                (0..keys * rounds).filter(|turn| check(*turn).is_ok()).count().to_string()
            }
            // The milliseconds until the key "0" has its whole capacity.
            ["reset"] => limiter.as_ref().unwrap().peek("0", 0).unwrap().reset_after().as_millis().to_string(),
            ["size"] => limiter.as_ref().unwrap().max_keys().to_string(),
            ["resident"] => kib_of("RssAnon:").to_string(),
            // Leaves the process this many more KiB of address space.
            ["cap", kib] => {
                let limit = format!("--as={}:", (kib_of("VmSize:") + kib.parse::<u64>().unwrap()) << 10);
                let pid = format!("--pid={}", std::process::id());
                Command::new("prlimit").args([pid, limit]).status().unwrap().success().to_string()
            }
            ["use", "up", "descriptors"] => {
                let pid = format!("--pid={}", std::process::id());
                assert!(Command::new("prlimit").args([&pid, "--nofile=0:"]).status().unwrap().success());
                "ok".into()
            }
            ["refuse", feature] => super::containers::refuse(feature),
            _ => panic!("{order}"),
        };
        println!("{ANSWER}{answer}");
    }
    // Nobody is left to read the harness's report.
    std::process::exit(0);
}
