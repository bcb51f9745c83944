//! Real servers on loopback, alone and in groups.

use std::process::Command;

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::support::process::Process;
use crate::support::{PATIENCE, eventually, free_port};

pub const REDIS: &str = "redis-server";
pub const VALKEY: &str = "valkey-server";

pub struct Server {
    pub process: Process,
    pub port: u16,
    program: &'static str,
    sentinel: bool,
    password: Option<String>,
    directory: TempDir,
}

impl Server {
    pub fn redis() -> Self {
        Self::start(REDIS, "")
    }

    /// `settings` are lines of a configuration file.
    pub fn start(program: &'static str, settings: &str) -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let base = format!("bind 127.0.0.1\nport {port}\nsave \"\"\nrepl-diskless-sync-delay 0");
        std::fs::write(directory.path().join("conf"), format!("{base}\n{settings}\n")).unwrap();
        let sentinel = settings.contains("sentinel monitor");
        let password = settings.lines().find_map(|line| line.strip_prefix("requirepass ")).map(str::to_owned);
        let process = Self::spawn(program, sentinel, &directory, port);
        Self { process, port, program, sentinel, password, directory }
    }

    fn spawn(program: &str, sentinel: bool, directory: &TempDir, port: u16) -> Process {
        let mut command = Command::new(program);
        command.current_dir(directory).arg("conf").args(sentinel.then_some("--sentinel"));
        let mut process = Process::spawn(&mut command);
        process.wait_for_port(port);
        process
    }

    /// Kills it if it runs, and starts it again, empty.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Self::spawn(self.program, self.sentinel, &self.directory, self.port);
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> redis::Connection {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        if let Some(password) = &self.password {
            redis::cmd("AUTH").arg(password).exec(&mut connection).unwrap();
        }
        connection
    }

    pub fn try_query<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut self.connection())
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_query(command).unwrap()
    }

    #[track_caller]
    pub fn run(&self, command: &str) {
        self.query::<()>(command);
    }

    /// Without the markers of rules' shapes.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.query("KEYS *");
        keys.retain(|key| !key.contains(":~shape:"));
        keys.sort();
        keys
    }

    /// How often `command` has been called, also by scripts.
    pub fn calls(&self, command: &str) -> u64 {
        let info: String = self.query("INFO commandstats");
        let rest = info.split_once(&format!("cmdstat_{command}:calls="));
        rest.map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
    }

    pub fn wait_until_replicating(&self) {
        eventually("the replica is in step", || {
            self.query::<String>("INFO replication").contains("master_link_status:up")
        });
    }
}

/// Three masters, then their replicas if it has any.
pub struct Cluster {
    pub nodes: Vec<Server>,
}

impl Cluster {
    pub fn start() -> Self {
        Self::of(3, "")
    }

    pub fn with_replicas() -> Self {
        let cluster = Self::of(6, "cluster-node-timeout 1500\ncluster-replica-validity-factor 0");
        for (master, replica) in cluster.nodes.iter().zip(&cluster.nodes[3..]) {
            let command = format!("CLUSTER REPLICATE {}", id(master));
            eventually("the replica knows its master", || replica.try_query::<()>(&command).is_ok());
        }
        cluster.nodes[3..].iter().for_each(Server::wait_until_replicating);
        cluster.wait_until("every node knows the replicas", "CLUSTER NODES", |text| text.matches("slave").count() == 3);
        cluster
    }

    pub fn of(size: usize, settings: &str) -> Self {
        let buses: Vec<_> = (0..size).map(|_| free_port()).collect();
        let start = |bus| Server::start(REDIS, &format!("cluster-enabled yes\ncluster-port {bus}\n{settings}"));
        let nodes: Vec<_> = buses.iter().map(start).collect();
        for (node, slots) in nodes.iter().zip(["0 5460", "5461 10922", "10923 16383"]) {
            node.run(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        }
        for (index, node) in nodes.iter().enumerate() {
            node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            for (other, bus) in nodes[..index].iter().zip(&buses) {
                node.run(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", other.port));
            }
        }
        let cluster = Self { nodes };
        cluster.wait_until("the cluster has formed", "CLUSTER INFO", |text| text.contains("cluster_state:ok"));
        cluster
    }

    fn wait_until(&self, what: &str, command: &str, done: impl Fn(&str) -> bool) {
        eventually(what, || self.nodes.iter().all(|node| done(&node.query::<String>(command))));
    }

    /// Names only the first node; the rest must be found.
    pub fn url(&self) -> String {
        format!("redis+cluster://127.0.0.1:{}", self.nodes[0].port)
    }

    /// The master that holds the cluster's only key.
    pub fn holder(&self) -> usize {
        self.nodes[..3].iter().position(|node| !node.keys().is_empty()).unwrap()
    }
}

pub fn id(node: &Server) -> String {
    node.query("CLUSTER MYID")
}

/// A master, its replica and a sentinel, with a password for the data and another for the sentinel.
pub struct Sentinel {
    pub master: Server,
    pub replica: Server,
    pub sentinel: Server,
}

impl Sentinel {
    pub fn start() -> Self {
        let secured = "requirepass data\nmasterauth data";
        let master = Server::start(REDIS, secured);
        let replica = Server::start(REDIS, &format!("{secured}\nreplicaof 127.0.0.1 {}", master.port));
        replica.wait_until_replicating();
        let settings = format!(
            "requirepass watch\nsentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main data\n\
             sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000",
            master.port
        );
        let sentinel = Server::start(REDIS, &settings);
        eventually("the sentinel has seen the replica", || {
            let replicas: Vec<Vec<String>> = sentinel.query("SENTINEL REPLICAS main");
            replicas.concat().windows(2).any(|pair| pair == ["master-link-status", "ok"])
        });
        Self { master, replica, sentinel }
    }

    /// Its first sentinel does not exist.
    pub fn url(&self) -> String {
        let hosts = format!("127.0.0.1:{},127.0.0.1:{}", free_port(), self.sentinel.port);
        format!("redis+sentinel://:data@{hosts}/main/2?sentinel_password=watch")
    }
}
