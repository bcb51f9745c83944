//! The shared limiter beside the textbook token-bucket script, through the same client library and
//! against the same server, which this program starts on loopback.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use clap::Parser;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, IntoConnectionInfo, RedisResult, Script};
use weirgate::redis::{SharedLimiter, Source, Store};
use weirgate::{Algorithm, Quota};

/// How long the server may take to start.
const PATIENCE: Duration = Duration::from_secs(10);

/// It takes the time from its caller, which spares it the TIME call that weirgate makes.
const TEXTBOOK: &str = r"
local rate, capacity, now = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local tokens = tonumber(redis.call('HGET', KEYS[1], 'tokens')) or capacity
local last = tonumber(redis.call('HGET', KEYS[1], 'last')) or now
tokens = math.min(capacity, tokens + math.max(0, now - last) * rate)
local allowed = 0
if tokens >= 1 then tokens, allowed = tokens - 1, 1 end
redis.call('HSET', KEYS[1], 'tokens', tokens, 'last', now)
redis.call('EXPIRE', KEYS[1], 3600)
return allowed";

#[derive(Parser)]
struct Options {
    /// The server to start
    #[arg(long, default_value = "redis-server")]
    server: String,
    /// Make it a Cluster of one shard
    #[arg(long)]
    cluster: bool,
    /// The client's threads
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Turns that each side takes in each row; the median is shown
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// The length of a turn
    #[arg(long, default_value_t = 200)]
    millis: u64,
    /// Only the rows with this many checks in flight
    #[arg(long)]
    callers: Option<usize>,
    /// Only the rows whose name holds this
    #[arg(default_value = "")]
    filter: String,
}

struct Row {
    name: String,
    quota: Quota,
    lease: bool,
    keys: usize,
    callers: usize,
}

fn rows() -> Vec<Row> {
    let row = |name: &str, quota, lease, keys, callers| Row { name: name.to_owned(), quota, lease, keys, callers };
    // So slow that every key stays in debt, and so large that it is never drained.
    let roomy = Quota::per_hour(10).burst(1_000_000);
    let mut rows = Vec::from([1, 16, 64, 256].map(|callers| row("exact, token-bucket", roomy, false, 10_000, callers)));
    for algorithm in [Algorithm::FixedWindow, Algorithm::SlidingWindow, Algorithm::SlidingLog] {
        let quota = Quota::per_hour(100_000).with_algorithm(algorithm);
        rows.extend([1, 256].map(|callers| row(&format!("exact, {algorithm}"), quota, false, 10_000, callers)));
    }
    for keys in [1, 100] {
        rows.push(row("leases", Quota::per_second(100_000_000), true, keys, 256));
    }
    for keys in [1, 1_000] {
        rows.push(row("denied", Quota::per_day(1), false, keys, 256));
    }
    rows
}

#[derive(Clone)]
enum Side {
    Textbook(MultiplexedConnection, Arc<Script>, Quota),
    Weirgate(SharedLimiter),
}

impl Side {
    /// Checks random keys until `end`. Returns how many it checked, and how many were admitted.
    async fn call(self, keys: Arc<[String]>, end: Instant) -> (u64, u64) {
        let (mut rng, mut checks, mut admitted) = (fastrand::Rng::new(), 0, 0);
        let mut key = || &keys[rng.usize(..keys.len())];
        match self {
            Self::Textbook(mut connection, script, quota) => {
                let rate = quota.count() as f64 / quota.period().as_secs_f64();
                while Instant::now() < end {
                    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
                    let mut call = script.key(key());
                    call.arg(rate).arg(quota.capacity()).arg(now);
                    admitted += call.invoke_async::<u64>(&mut connection).await.unwrap();
                    checks += 1;
                }
            }
            Self::Weirgate(limiter) => loop {
                let answer = std::hint::black_box(limiter.check(key()).await);
                assert_ne!(answer.source(), Source::Outage);
                admitted += u64::from(answer.is_allowed());
                checks += 1;
                // Reading the time costs as much as a check that stays local.
                if (answer.source() == Source::Redis || checks % 64 == 0) && Instant::now() >= end {
                    break;
                }
            },
        }
        (checks, admitted)
    }

    /// Checks a second, and the admitted share.
    async fn turn(&self, keys: &Arc<[String]>, callers: usize, length: Duration) -> (f64, f64) {
        let start = Instant::now();
        let tasks: Vec<_> =
            (0..callers).map(|_| tokio::spawn(self.clone().call(keys.clone(), start + length))).collect();
        let (mut checks, mut admitted) = (0, 0);
        for task in tasks {
            let counts = task.await.unwrap();
            (checks, admitted) = (checks + counts.0, admitted + counts.1);
        }
        (checks as f64 / start.elapsed().as_secs_f64(), admitted as f64 / checks as f64)
    }
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

async fn compare(options: &Options, url: &str) -> Result<(), Box<dyn std::error::Error>> {
    let ours = if options.cluster { url.replace("://", "+cluster://") } else { url.to_owned() };
    let store = Store::builder(&ours).deadline(Duration::from_secs(5)).build()?;
    store.connected(PATIENCE).await?;
    // The client's settings that are quickest for the textbook script.
    let info = url.into_connection_info()?.set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let config = AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(1_024);
    let mut connection = redis::Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await?;

    println!("| Work | Keys | Callers | Admitted | Textbook, checks/s | weirgate, checks/s | Ratio |");
    println!("|---|---|---|---|---|---|---|");
    let chosen = |row: &Row| row.name.contains(&options.filter) && options.callers.is_none_or(|n| n == row.callers);
    for (index, row) in rows().into_iter().filter(chosen).enumerate() {
        redis::cmd("FLUSHALL").exec_async(&mut connection).await?;
        let keys: Arc<[String]> = (0..row.keys).map(|key| format!("user:{key:08}")).collect();
        let textbook = Side::Textbook(connection.clone(), Arc::new(Script::new(TEXTBOOK)), row.quota);
        let ours =
            Side::Weirgate(SharedLimiter::builder(&store, &index.to_string(), row.quota).lease(row.lease).build()?);
        let length = Duration::from_millis(options.millis);
        let mut rounds = Vec::new();
        // The first round warms up.
        for _ in 0..=options.rounds.max(1) {
            rounds.push((textbook.turn(&keys, row.callers, length).await, ours.turn(&keys, row.callers, length).await));
        }
        let rounds = &rounds[1..];
        println!(
            "| {} | {} | {} | {:.0}% | {:.0} | {:.0} | {:.2} |",
            row.name,
            row.keys,
            row.callers,
            100.0 * median(rounds.iter().map(|(_, ours)| ours.1)),
            median(rounds.iter().map(|(theirs, _)| theirs.0)),
            median(rounds.iter().map(|(_, ours)| ours.0)),
            median(rounds.iter().map(|(theirs, ours)| ours.0 / theirs.0)),
        );
    }
    Ok(())
}

/// Gives the server at `url` every slot, once it is up.
fn form_cluster(url: &str) -> RedisResult<()> {
    let (client, start) = (redis::Client::open(url)?, Instant::now());
    let mut connection = loop {
        match client.get_connection() {
            Err(_) if start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(10)),
            outcome => break outcome?,
        }
    };
    redis::cmd("CLUSTER").arg(&["ADDSLOTSRANGE", "0", "16383"]).exec(&mut connection)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = Options::parse();
    let listeners = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
    let [port, bus] = listeners.map(|listener| listener.local_addr().unwrap().port().to_string());
    let directory = tempfile::tempdir()?;
    let mut command = Command::new(&options.server);
    command.args(["--bind", "127.0.0.1", "--port", &port, "--save", "", "--dir"]).arg(directory.path());
    if options.cluster {
        command.args(["--cluster-enabled", "yes", "--cluster-port", &bus]);
    }
    let server = command.stdout(Stdio::null()).spawn();
    let _server = Server(server.map_err(|error| format!("cannot start {}: {error}", options.server))?);
    let url = format!("redis://127.0.0.1:{port}");
    if options.cluster {
        form_cluster(&url)?;
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(options.threads).enable_all().build()?;
    runtime.block_on(compare(&options, &url))
}
