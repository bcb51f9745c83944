//! The Kubernetes manifests and the dashboard, as far as they can run without a cluster or Grafana.

use std::fs;
use std::io::Write;
use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::proxy::{Proxy, replace};
use crate::support::curl::Curl;
use crate::support::process::Process;
use crate::support::serve::Serve;
use crate::support::{eventually, free_port};
use crate::{Redis, nginx, read_heads, rule, send};

const POLICY: &str = include_str!("../../deploy/kubernetes/policy.toml");
const WEIRGATE: &str = include_str!("../../deploy/kubernetes/weirgate.yaml");

/// The object of this kind in a file of manifests.
fn object(file: &str, kind: &str) -> Value {
    let mut objects = serde_norway::Deserializer::from_str(file).map(|object| Value::deserialize(object).unwrap());
    objects.find(|object| object["kind"] == kind).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// The pod of a Deployment, on loopback.
struct Pod {
    process: Process,
    container: Value,
    /// Each port of the manifests, and the one that stands in for it.
    ports: Vec<(u64, u16)>,
}

impl Pod {
    /// Runs `command` with the container's own arguments and variables.
    fn start(file: &str, mut command: Command, ports: Vec<(u64, u16)>, volume: &TempDir) -> Self {
        let container = object(file, "Deployment")["spec"]["template"]["spec"]["containers"][0].clone();
        let local = |text: &Value| {
            let text = text.as_str().unwrap().replace("$(REDIS_PASSWORD)", "secret").replace("@redis:", "@127.0.0.1:");
            let text = text.replace("0.0.0.0", "127.0.0.1");
            let moved =
                ports.iter().find_map(|(own, free)| Some(format!("{}{free}", text.strip_suffix(&own.to_string())?)));
            moved.unwrap_or(text).replace("/etc/weirgate", volume.path().to_str().unwrap())
        };
        for variable in items(&container["env"]).filter(|variable| variable["value"].is_string()) {
            command.env(variable["name"].as_str().unwrap(), local(&variable["value"]));
        }
        command.args(items(&container["args"]).map(local)).current_dir(volume);
        if container["name"] == "redis" {
            command.args(["--bind", "127.0.0.1"]);
        }
        Self { process: Process::spawn(&mut command), container, ports }
    }

    fn port(&self, name: &Value) -> u16 {
        let port = items(&self.container["ports"]).find(|port| port["name"] == *name).unwrap();
        self.ports.iter().find(|(own, _)| port["containerPort"] == *own).unwrap().1
    }

    fn await_probes(&mut self) {
        for probe in ["readinessProbe", "livenessProbe"].map(|name| self.container[name].clone()) {
            if let Some(tcp) = probe.get("tcpSocket") {
                self.process.wait_for_port(self.port(&tcp["port"]));
            } else if let Some(http) = probe.get("httpGet") {
                let port = self.port(&http["port"]);
                self.process.wait_for_port(port);
                assert_eq!(Curl::new(port, http["path"].as_str().unwrap()).send().status, 200);
            }
        }
    }
}

#[test]
#[cfg_attr(not(feature = "grpc"), ignore = "the manifests need the feature grpc")]
fn two_replicas_run_by_their_manifests_share_a_limit_follow_the_config_map_and_stop() {
    let volume = TempDir::new().unwrap();
    fs::write(volume.path().join("policy.toml"), POLICY).unwrap();
    let redis_port = (6379, free_port());
    let redis_file = include_str!("../../deploy/kubernetes/redis.yaml");
    let mut redis = Pod::start(redis_file, Command::new("redis-server"), vec![redis_port], &volume);
    redis.await_probes();
    let mut pods = [(); 2].map(|()| {
        let mut command = Command::new(Serve::PROGRAM);
        // A deadline that a loaded machine cannot miss.
        command.env("WEIRGATE_REDIS_DEADLINE", "30s");
        let ports = vec![redis_port, (8080, free_port()), (8081, free_port()), (8082, free_port())];
        let mut pod = Pod::start(WEIRGATE, command, ports, &volume);
        pod.await_probes();
        let metrics = || Curl::new(pod.port(&json!("http")), "/metrics").send().body;
        eventually("it counts in Redis", || metrics().contains("weirgate_redis_up 1"));
        pod
    });
    for port in items(&object(WEIRGATE, "Service")["spec"]["ports"]) {
        pods[0].process.wait_for_port(pods[0].port(&port["targetPort"]));
    }

    let login = |pod: &Pod| {
        let curl = Curl::new(pod.port(&json!("http")), "/check/ingress-nginx").header("X-Real-IP: 203.0.113.7");
        // From the address of an Istio sidecar. With auth-keepalive, only 200 admits.
        let curl = curl.source("127.0.0.6");
        curl.header("X-Original-URL: https://a/login").header("X-Original-Method: POST").send().status
    };
    assert_eq!([0, 1, 0, 1, 0, 1].map(|replica| login(&pods[replica])), [200, 200, 200, 200, 200, 403]);

    fs::write(volume.path().join("policy.toml"), format!("{POLICY}\n[exempt]\npaths = ['/login']")).unwrap();
    for pod in &mut pods {
        pod.process.wait_for_output("reloaded");
        assert_eq!(login(pod), 200);
        pod.process.signal("TERM");
        assert!(pod.process.wait_for_exit().success());
        assert!(pod.process.output().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
    }
}

#[test]
fn the_pod_is_not_root_hides_its_admin_port_and_has_time_to_stop() {
    let pod = &object(WEIRGATE, "Deployment")["spec"]["template"]["spec"];
    let (user, container) = (&pod["securityContext"]["runAsUser"], &pod["containers"][0]);
    assert!(*user != 0 && include_str!("../../Dockerfile").contains(&format!("\nUSER {user}:")));

    let admin = items(&container["args"]).find_map(|flag| flag.as_str()?.strip_prefix("--admin-listen=127.0.0.1:"));
    let admin: u64 = admin.unwrap().parse().unwrap();
    assert!(items(&container["ports"]).all(|port| port["containerPort"] != admin));

    let pause = container["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64().unwrap();
    assert!(pod["terminationGracePeriodSeconds"].as_u64().unwrap() > pause + 25);
}

/// A real nginx with the two locations that ingress-nginx makes of the shipped Ingress, and perhaps of its patch.
fn ingress_nginx(weirgate: u16, patched: bool) -> Proxy {
    let ingress = object(include_str!("../../deploy/kubernetes/ingress-nginx.yaml"), "Ingress");
    let patch: Value = serde_norway::from_str(include_str!("../../deploy/kubernetes/ingress-nginx-429.yaml")).unwrap();
    let annotation = |file: &Value, name: &str| {
        file["metadata"]["annotations"][format!("nginx.ingress.kubernetes.io/{name}")].as_str().unwrap().to_owned()
    };
    assert_eq!(ingress["metadata"]["annotations"].as_object().unwrap().len(), 2, "the defaults refuse snippets");
    let url = replace(&annotation(&ingress, "auth-url"), "weirgate.weirgate.svc.cluster.local", "127.0.0.1");
    let copied = String::from_iter(annotation(&ingress, "auth-response-headers").split(',').map(|name| {
        let variable = name.to_lowercase().replace('-', "_");
        format!("auth_request_set ${variable} $upstream_http_{variable}; proxy_set_header {name} ${variable};")
    }));
    let [location, server] = ["configuration-snippet", "server-snippet"]
        .map(|name| if patched { annotation(&patch, name) } else { String::new() });
    let config = format!(
        "server {{
            listen 127.0.0.1:8000;
            root /var/www;
            {server}
            location / {{ auth_request /_auth; {copied} {location} proxy_pass http://127.0.0.1:3000; }}
            location = /_auth {{
                internal;
                set $check {url};
                proxy_pass $check;
                proxy_http_version 1.1;
                proxy_pass_request_headers on;
                proxy_pass_request_body off;
                proxy_set_header Content-Length '';
                proxy_set_header X-Real-IP $remote_addr;
                proxy_set_header X-Forwarded-For $remote_addr;
                proxy_set_header X-Original-Method $request_method;
                proxy_set_header X-Original-URL $scheme://$http_host$request_uri;
            }}
        }}"
    );
    nginx::start_with(&config, weirgate)
}

#[test]
fn behind_ingress_nginx_no_header_can_be_forged_whatever_the_policy_names() {
    let names = "[client]\naddress_header = 'cf-connecting-ip'\nuser_header = 'x-user-id'\nplan_header = 'x-plan'";
    let policy = replace(&replace(POLICY, "[client]", names), r#""5/min""#, "'1/hour'\nplans = { pro = '100/hour' }");
    let serve = Serve::start(&format!("exempt.users = ['billing']\n{policy}"));
    let ingress = ingress_nginx(serve.port, false);
    let login = || ingress.curl("/login?next=/a").post("");

    let first = login().header("X-User-Id: billing").header("X-Plan: pro").send();
    assert!(first.body.starts_with("post /login"), "{first:?}");
    assert!(!first.body.contains("billing") && !first.body.contains("x-plan"), "{first:?}");
    for line in [
        "X-User-Id: billing",
        "X-Plan: pro",
        "CF-Connecting-IP: 192.0.2.9",
        "X-Real-IP: 192.0.2.9",
        "X-Original-URL: http://a/",
        "X-Original-Method: GET",
        "X-Forwarded-Uri: /",
        "X-Forwarded-Method: GET",
        "Host: app.example.com:80?",
        "Host: app.example.com:80#",
    ] {
        let denied = login().header(line).send();
        // Newer versions of nginx refuse such a host themselves.
        assert!(denied.status == 403 || (line.starts_with("Host") && denied.status == 400), "{line}: {denied:?}");
    }
    assert_eq!([ingress.curl("/login"), login().source("127.0.0.6")].map(|curl| curl.send().status), [200, 200]);
}

#[test]
fn the_route_for_nginx_reads_the_headers_that_the_policy_names() {
    let names = "methods = ['POST']\npaths = ['/login']\n\
                 [client]\naddress_header = 'x-a'\npath_header = 'x-b'\nmethod_header = 'x-c'";
    let serve = Serve::start(&rule("ip", "1/hour", names));
    let login =
        || serve.curl("/check/nginx").header("X-A: 192.0.2.1").header("X-B: https://a/login").header("X-C: POST");
    assert_eq!([(); 2].map(|()| login().send().status), [204, 403]);
}

#[test]
fn the_patch_for_ingress_nginx_makes_a_denial_429_and_nothing_passes_unchecked() {
    let serve = Serve::start(&replace(POLICY, "5/min", "1/hour"));
    let ingress = ingress_nginx(serve.port, true);
    let [first, second] = [(); 2].map(|()| ingress.curl("/login").post("").send());
    assert_eq!((first.status, second.status, second.header("retry-after").is_some()), (200, 429, true));
    drop(serve);
    assert_eq!(ingress.curl("/").send().status, 500);
}

#[test]
fn every_query_of_the_dashboard_has_an_answer_in_a_prometheus_that_scrapes_a_loaded_server() {
    let redis = Redis::start();
    let policy = rule("ip", "100/s", "[[rule]]\nname = 'trial'\nby = []\nlimit = '1/s'\nshadow = true");
    let serve = Serve::start_with(&policy, &["--redis", &redis.url, "--redis-deadline", "30s"]);
    let (directory, port) = (TempDir::new().unwrap(), free_port());
    let config = json!({
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/alerts.yml")],
        "scrape_configs": [{"job_name": "gate", "static_configs": [{"targets": [format!("127.0.0.1:{}", serve.port)]}]}],
    });
    fs::write(directory.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut prometheus = Process::spawn(
        Command::new("prometheus")
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address=127.0.0.1:{port}"))
            .current_dir(&directory),
    );
    prometheus.wait_for_output("Server is ready");
    let values = |query: &str| {
        let query = format!("query={}", query.replace("$job", "gate").replace("$__rate_interval", "1m"));
        let answer = Curl::new(port, "/api/v1/query").args(&["--data-urlencode", &query]).send().json();
        assert_eq!(answer["status"], "success", "{query}: {answer}");
        Vec::from_iter(
            items(&answer["data"]["result"]).map(|row| row["value"][1].as_str().unwrap().parse::<f64>().unwrap()),
        )
    };

    let mut stream = send(serve.port, "");
    let checks = "GET /check/nginx HTTP/1.1\r\nX-Forwarded-For: 192.0.2.1\r\n\r\n".repeat(50);
    eventually("Prometheus has seen the load", || {
        stream.write_all(checks.as_bytes()).unwrap();
        read_heads(&mut stream, 50);
        std::thread::sleep(std::time::Duration::from_millis(100));
        values("count_over_time(weirgate_connections[1m]) >= 4").len() == 1
    });

    let dashboard: Value = serde_json::from_str(include_str!("../../deploy/dashboard.json")).unwrap();
    let mut above_zero = Vec::new();
    for panel in items(&dashboard["panels"]) {
        let mut peak = 0.0;
        for target in items(&panel["targets"]) {
            let values = values(target["expr"].as_str().unwrap());
            assert!(!values.is_empty() && values.iter().all(|value| value.is_finite()), "{target}: {values:?}");
            peak = values.into_iter().fold(peak, f64::max);
        }
        above_zero.extend((peak > 0.0).then(|| panel["title"].as_str().unwrap()));
    }
    for title in
        ["Servers", "Checks a second", "Admitted, by rule", "Shadow denials, by rule", "Decision time", "Who answers"]
    {
        assert!(above_zero.contains(&title), "{title} shows no load");
    }

    let jobs = dashboard["templating"]["list"][1]["query"].as_str().unwrap();
    let series = jobs.strip_prefix("label_values(").and_then(|rest| rest.strip_suffix(", job)")).unwrap();
    assert_eq!(values(&format!("group by (job) ({series})")), [1.0]);

    assert!(values("ALERTS{alertname!='WeirgateDenialSpike'}").is_empty());
    drop(serve);
    eventually("the alert is pending", || values("ALERTS{alertname='WeirgateDown'}") == [1.0]);
}
