//! Logs that real servers write while the test sends them requests.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::curl::Curl;
use crate::support::process::Process;
use crate::support::{eventually, free_port};
use crate::{Folder, assert_fields, verdicts};

const POLICY: &str = "rule = [{ name = 'r', by = ['ip'], methods = ['POST'], paths = ['/login'], limit = '1/hour', count_status = [404] }]";

/// Sends three logins that get 404, the second under a false name, and checks what each log says of them.
fn check(folder: &Folder, mut server: Process, port: u16, logs: &[(&str, &[&str])]) {
    server.wait_for_port(port);
    let forged = "203.0.113.9 - - [01/Jan/2000 00.00.00] \"GET / HTTP/1.1\" 200 \\";
    let login = |source| Curl::new(port, "/%6cogin?a=b").source(source).post("");
    assert_eq!(login("127.0.0.2").send().status, 404);
    let headers = login("127.0.0.2").header("X-Forwarded-For: 203.0.113.9").header(&format!("User-Agent: é{forged}"));
    headers.args(&["--user", &format!("{forged}:secret")]).send();
    login("127.0.0.3").send();

    for &(log, options) in logs {
        let lines = || fs::read(folder.0.path().join(log)).unwrap_or_default().iter().filter(|&&b| b == b'\n').count();
        eventually("all requests are in the log", || lines() == 3);
        let args = [&[log, "--policy", "policy"], options].concat();
        let mut decisions = folder.decisions(&args);
        decisions.sort_by_key(|decision| decision["key"].to_string());
        assert_eq!(verdicts(&decisions), "ADA", "{log}");
        assert_eq!(
            Vec::from_iter(decisions.iter().map(|d| &d["key"])),
            ["127.0.0.2", "127.0.0.2", "127.0.0.3"],
            "{log}"
        );
        assert_fields(&folder.totals(&args), json!({"skipped": 0, "notes": []}));
    }
}

#[test]
fn nginx_logs_in_its_default_format_in_json_and_in_any_other() {
    let port = free_port();
    let own = r#"log_format own '$time_iso8601|$status|"$http_user_agent" $remote_addr:$remote_port '
                                '$request_method $request_uri $upstream_addr';"#;
    let json = r#"'{"time_local":"$time_local","agent":"$http_user_agent","remote_user":"$remote_user",'
        '"remote_addr":"$remote_addr","request":"$request","status":$status,"xff":"$http_x_forwarded_for"}'"#;
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr warn; events {{}}
        http {{
            client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
            scgi_temp_path temp; uwsgi_temp_path temp;
            {own}
            log_format json escape=json {json};
            log_format unescaped {json};
            access_log combined; access_log own own; access_log json json; access_log unescaped unescaped;
            server {{ listen 127.0.0.1:{port}; return 404; }}
        }}"
    );
    let folder = Folder::new().with("nginx.conf", config).with("policy", POLICY);
    let nginx =
        Process::spawn(Command::new("nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.0.path()));
    let described = format!("log_format json escape=json {json};");
    let logs: [(_, &[&str]); 5] = [
        ("combined", &[]),
        ("json", &[]),
        ("unescaped", &[]),
        ("own", &["--log-format", own]),
        ("json", &["--log-format", &described]),
    ];
    check(&folder, nginx, port, &logs);
}

#[test]
fn caddy_logs_json() {
    let port = free_port();
    let config =
        format!("{{\nadmin off\n}}\nhttp://:{port} {{\nbind 127.0.0.1\nlog {{\noutput file log\n}}\nrespond 404\n}}\n");
    let folder = Folder::new().with("Caddyfile", config).with("policy", POLICY);
    let homes = ["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, folder.0.path()));
    let caddy = Process::spawn(Command::new("caddy").arg("run").current_dir(&folder.0).envs(homes));
    check(&folder, caddy, port, &[("log", &[])]);
}

#[test]
fn traefik_logs_json() {
    let (port, folder) = (free_port(), Folder::new().with("policy", POLICY));
    let mut command = Command::new("traefik");
    command.args(["--global.checknewversion=false", "--accesslog.format=json", "--accesslog.filepath=log", "--ping"]);
    command.args(["--ping.entrypoint=web", "--accesslog.filters.statuscodes=404"]);
    command.arg(format!("--entrypoints.web.address=127.0.0.1:{port}")).current_dir(&folder.0);
    let mut traefik = Process::spawn(&mut command);
    // It accepts connections before its routers and their log are set up.
    traefik.wait_for_port(port);
    eventually("Traefik routes", || Curl::new(port, "/ping").send().status == 200);
    fs::write(folder.0.path().join("log"), "").unwrap();
    check(&folder, traefik, port, &[("log", &[])]);
}
