//! wrk floods a small HTTP backend that has a true capacity, while quiet clients use it too.
//!
//! `cargo run --release -p weirgate-benches --bin backend`

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use weirgate::policy::{Policy, Request, Settlement};

/// The backend serves this many requests at a time, in order of arrival: under 400 a second.
const WORKERS: usize = 4;
const SERVICE: Duration = Duration::from_millis(10);

const FLOOD_CONNECTIONS: &str = "256";
const QUIET_CLIENTS: u64 = 20;
/// The mean time between a quiet client's requests, in seconds.
const QUIET_PAUSE: f64 = 0.25;
const WARM_UP: Duration = Duration::from_secs(2);
const RUN: Duration = Duration::from_secs(10);

const LIMITS: [&str; 5] = [
    "",
    "limit = '350/s burst 100'",
    "limit = '350/s burst 100', fair_by = ['user']",
    "concurrent = 20",
    "concurrent = 20, fair_by = ['user']",
];

/// A request for a worker, which answers when it is done.
type Job = mpsc::Sender<()>;

/// Reads a message's head, and gives its first line's second word and its `X-User`.
fn read_head(stream: &mut BufReader<TcpStream>) -> io::Result<(String, String)> {
    let mut lines = stream.lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let rest = lines.map_while(Result::ok).take_while(|line| !line.is_empty());
    let user = rest.filter_map(|line| line.strip_prefix("X-User: ").map(String::from)).last();
    Ok((first.split(' ').nth(1).unwrap_or_default().into(), user.unwrap_or_default()))
}

fn serve(stream: TcpStream, policy: Option<Policy>, jobs: mpsc::Sender<Job>) -> io::Result<()> {
    let (mut stream, (job, done)) = (BufReader::new(stream), mpsc::channel());
    loop {
        let (_, user) = read_head(&mut stream)?;
        let verdict = policy.as_ref().map(|policy| policy.check(&Request::new().user(&user)));
        let is_allowed = verdict.as_ref().is_none_or(|verdict| verdict.is_allowed());
        if is_allowed {
            jobs.send(job.clone()).unwrap();
            done.recv().unwrap();
        }
        if let Some((policy, permit)) = policy.as_ref().zip(verdict.as_ref().and_then(|verdict| verdict.permit())) {
            policy.settle(&Request::new(), &Settlement::new().permit(permit)).unwrap();
        }
        let status = if is_allowed { "200 OK" } else { "503 Service Unavailable" };
        stream.get_mut().write_all(format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n").as_bytes())?;
    }
}

fn start_backend(limit: &str) -> io::Result<SocketAddr> {
    let text = format!("rule = [{{ name = 'backend', by = [], {limit} }}]");
    let policy = (!limit.is_empty()).then(|| text.parse::<Policy>().unwrap());
    let (jobs, queue) = mpsc::channel::<Job>();
    for queue in std::iter::repeat_n(Arc::new(Mutex::new(queue)), WORKERS) {
        thread::spawn(move || {
            for job in std::iter::from_fn(|| queue.lock().unwrap().recv().ok()) {
                thread::sleep(SERVICE);
                job.send(()).unwrap();
            }
        });
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (policy, jobs) = (policy.clone(), jobs.clone());
            thread::spawn(move || serve(stream, policy, jobs));
        }
    });
    address
}

/// The latency of each of one quiet client's requests after the warm-up, or `None` for one that is refused.
fn be_quiet(stream: TcpStream, client: u64, began: Instant) -> Vec<Option<Duration>> {
    let (mut stream, mut random, mut outcomes) = (BufReader::new(stream), fastrand::Rng::with_seed(client), Vec::new());
    loop {
        thread::sleep(Duration::from_secs_f64(-(1.0 - random.f64()).ln() * QUIET_PAUSE));
        let sent = began.elapsed();
        if sent > RUN {
            return outcomes;
        }
        stream.get_mut().write_all(format!("GET / HTTP/1.1\r\nX-User: quiet-{client}\r\n\r\n").as_bytes()).unwrap();
        let is_served = read_head(&mut stream).unwrap().0 == "200";
        outcomes.extend((sent > WARM_UP).then(|| is_served.then(|| began.elapsed() - sent)));
    }
}

fn main() -> io::Result<()> {
    println!(
        "| Limit | Quiet requests | Served | Median | p99 | Flood sent | Flood served |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    for limit in LIMITS {
        let (address, began) = (start_backend(limit)?, Instant::now());
        let mut clients = Vec::new();
        for client in 0..QUIET_CLIENTS {
            let stream = TcpStream::connect(address)?;
            clients.push(thread::spawn(move || be_quiet(stream, client, began)));
        }
        let flood = Command::new("wrk")
            .args(["-t1", "-c", FLOOD_CONNECTIONS, "-H", "X-User: flooder", "-d", &RUN.as_secs().to_string()])
            .arg(format!("http://{address}/"))
            .output()?;
        let report = String::from_utf8_lossy(&flood.stdout);
        let sent = report.lines().find_map(|line| line.split_once(" requests in ")?.0.trim().parse::<u64>().ok());
        let sent = sent.ok_or_else(|| io::Error::other(format!("wrk failed: {flood:?}")))?;
        let refused = report.lines().find_map(|line| line.split_once("3xx responses: ")?.1.parse().ok()).unwrap_or(0);

        let outcomes = Vec::from_iter(clients.into_iter().flat_map(|client| client.join().unwrap()));
        let mut served = Vec::from_iter(outcomes.iter().flatten());
        served.sort();
        let [median, p99] = [50, 99].map(|percent| match served.get(served.len() * percent / 100) {
            Some(latency) => format!("{} ms", latency.as_millis()),
            None => String::new(),
        });
        println!(
            "| {limit} | {} | {:.1}% | {median} | {p99} | {}/s | {}/s |",
            outcomes.len(),
            100.0 * served.len() as f64 / outcomes.len() as f64,
            sent / RUN.as_secs(),
            (sent - refused) / RUN.as_secs(),
        );
    }
    Ok(())
}
