//! deploy/nginx.conf under a real nginx.

use std::fs;
use std::io::Write;
use std::process::Command;

use crate::proxy::{self, Proxy, replace};
use crate::support::process::Process;
use crate::support::serve::Serve;
use crate::{crowd_size, outcome, read_head, refused, rule, send};

const SHIPPED: &str = include_str!("../../deploy/nginx.conf");

/// Stands in for a distribution's nginx.conf, which includes the shipped file from conf.d.
const MAIN: &str = "
    daemon off;
    master_process off;
    pid nginx.pid;
    error_log stderr warn;
    worker_rlimit_nofile 4096;
    events { worker_connections 4096; }
    http {
        types { text/html html; }
        access_log off;
        client_body_temp_path temp;
        proxy_temp_path temp;
        fastcgi_temp_path temp;
        scgi_temp_path temp;
        uwsgi_temp_path temp;
        include weirgate.conf;
    }";

pub fn start_with(config: &str, weirgate: u16) -> Proxy {
    Proxy::start(config, weirgate, |config, directory| {
        let root = directory.path();
        fs::create_dir_all(root.join("static/empty")).unwrap();
        fs::write(root.join("static/index.html"), "the index").unwrap();
        fs::write(root.join("weirgate.conf"), replace(&config, "/var/www", root.to_str().unwrap())).unwrap();
        fs::write(root.join("nginx.conf"), MAIN).unwrap();
        Process::spawn(Command::new("nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(root))
    })
}

fn start(weirgate: u16) -> Proxy {
    start_with(SHIPPED, weirgate)
}

#[test]
fn limits_each_client_and_passes_on_the_headers() {
    proxy::limits_each_client_and_passes_on_the_headers(start);
}

#[test]
fn forged_headers_change_nothing() {
    proxy::forged_headers_change_nothing(start);
}

#[test]
fn a_rule_by_api_key_works() {
    proxy::a_rule_by_api_key_works(start);
}

#[test]
fn curl_retry_waits_and_then_succeeds() {
    proxy::curl_retry_waits_and_then_succeeds(start);
}

#[test]
fn an_outage_is_marked_on_what_it_admits_and_denies() {
    proxy::an_outage_is_marked_on_what_it_admits_and_denies(start);
}

#[test]
fn checks_share_one_connection() {
    proxy::checks_share_one_connection(start, |_| "HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n".into());
}

#[test]
fn an_internal_redirect_is_charged_once_and_keeps_its_headers() {
    let serve = Serve::start(&rule("ip", "1/hour", ""));
    let nginx = start(serve.port);
    let index = nginx.curl("/static/").send();
    assert_eq!((index.status, &*index.body), (200, "the index"));
    assert_eq!(index.header("x-ratelimit-limit"), Some("1"));
    assert_eq!(nginx.curl("/static/").send().status, 429);
    assert_eq!(["allowed", "denied"].map(|name| serve.metric(&outcome(name))), [1, 1]);
    assert_eq!(nginx.process.output(), "");
}

#[test]
fn a_403_of_nginx_itself_stays_one_and_the_check_is_hidden() {
    let serve = Serve::start(&rule("ip", "9/hour", ""));
    let nginx = start(serve.port);
    let listing = nginx.curl("/static/empty/").send();
    assert_eq!((listing.status, listing.header("content-type")), (403, Some("text/html")));
    assert_eq!(nginx.curl("/_weirgate").send().status, 404);
}

#[test]
fn without_weirgate_requests_pass_marked_and_under_limit_req_alone() {
    let mut serve = Serve::start(&rule("ip", "1/hour", ""));
    let nginx = start(serve.port);
    let [checked, denied] = [(); 2].map(|()| nginx.curl("/").header("Weirgate-Unchecked: true").send());
    assert_eq!((checked.status, checked.body.contains("unchecked"), denied.status), (200, false, 429));

    serve.process.signal("STOP");
    let timed_out = nginx.curl("/").send();
    serve.process.kill();
    for unchecked in [timed_out, nginx.curl("/").send()] {
        assert_eq!((unchecked.status, unchecked.header("ratelimit")), (200, None));
        assert!(unchecked.body.contains("\r\nweirgate-unchecked: true\r\n"), "{unchecked:?}");
    }
    let logged = nginx.process.output();
    assert_eq!(logged.lines().filter(|line| line.contains(r#"subrequest: "/_weirgate""#)).count(), 2, "{logged}");

    let request = "HEAD /static/index.html HTTP/1.1\r\nHost: a\r\n\r\n";
    let refusal = (0..100).find_map(|_| {
        let mut stream = send(nginx.port, &request.repeat(500));
        (0..500).map(|_| read_head(&mut stream)).find(|head| !head.starts_with("HTTP/1.1 200"))
    });
    let refusal = refusal.expect("limit_req refuses a flood");
    assert!(refusal.starts_with("HTTP/1.1 429") && refusal.contains("Retry-After: 1\r\n"), "{refusal}");
}

#[test]
fn the_edit_that_the_config_describes_refuses_instead() {
    let closed = replace(SHIPPED, "@weirgate_down {\n        return 204;", "@weirgate_down { return 403;");
    let nginx = start_with(&closed, crate::support::free_port());
    assert_eq!(nginx.curl("/").send().status, 503);
}

#[test]
fn an_outage_behind_weirgate_is_503() {
    let down = format!("redis://127.0.0.1:{}", crate::support::free_port());
    let serve = Serve::start_with(&rule("ip", "9/hour", ""), &["--redis", &down, "--on-outage", "deny"]);
    let reply = start(serve.port).curl("/").send();
    assert_eq!((reply.status, reply.header("retry-after")), (503, Some("1")));
}

#[test]
fn a_wrong_set_up_lets_nothing_through() {
    let serve = Serve::start(&rule("ip", "9/hour", "[client]\ntrusted_proxies = ['127.0.0.2']"));
    assert_eq!(start(serve.port).curl("/").send().status, 500);
}

#[test]
fn limit_req_admits_what_its_translation_in_the_docs_does() {
    for (settings, limit) in [("", "1/min burst 1"), ("burst=4 nodelay", "1/min burst 5")] {
        let config = replace(&replace(SHIPPED, "rate=100r/s", "rate=1r/m"), "burst=200 nodelay", settings);
        let unlimited = Serve::start(&rule("ip", "1000/s", ""));
        let (nginx, serve) = (start_with(&config, unlimited.port), Serve::start(&rule("ip", limit, "")));
        let theirs = [(); 7].map(|()| nginx.curl("/").send().status);
        assert_eq!([(); 7].map(|()| serve.check("192.0.2.1").status), theirs);
        assert_eq!((theirs[0], theirs[6]), (200, 429));
    }
}

#[test]
fn a_turn_later_than_the_proxy_waits_is_denied() {
    proxy::a_turn_later_than_the_proxy_waits_is_denied(start);
}

/// The statuses of a crowd's requests which are all under way at once, after `gathered` has run.
fn crowd(nginx: &Proxy, gathered: impl FnOnce()) -> Vec<String> {
    let mut crowd = Vec::from_iter((0..crowd_size()).map(|_| send(nginx.port, "")));
    crowd.iter_mut().for_each(|stream| stream.write_all(b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap());
    gathered();
    crowd.iter_mut().map(|stream| read_head(stream)[9..12].to_owned()).collect()
}

/// The shipped config with only weirgate to stop a crowd.
fn without_limit_req() -> String {
    replace(SHIPPED, "limit_req zone=weirgate_coarse burst=200 nodelay;", "")
}

#[test]
fn none_of_a_crowd_passes_when_weirgate_pauses() {
    let mut serve = Serve::start(&rule("ip", "0/hour", ""));
    let nginx = start_with(&without_limit_req(), serve.port);
    serve.process.signal("STOP");
    let statuses = crowd(&nginx, || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        serve.process.signal("CONT");
    });
    assert_eq!(statuses, vec!["429"; crowd_size()]);
}

#[test]
fn none_of_a_crowd_passes_when_weirgate_is_full() {
    let mut serve = Serve::start_with(&rule("ip", "0/hour", ""), &["--max-connections", "1"]);
    let nginx = start_with(&without_limit_req(), serve.port);
    let mut only = send(serve.port, crate::CHECK);
    assert!(read_head(&mut only).starts_with("HTTP/1.1 429"));
    assert_eq!(crowd(&nginx, || ()), vec!["503"; crowd_size()]);
    serve.process.wait_for_output("overloaded");

    only.write_all(b"GET /metrics HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(only).unwrap().contains(&format!("{} {}\n", refused("overloaded"), crowd_size())));
}

#[test]
fn a_cache_at_the_http_level_holds_no_verdict() {
    let cache = "proxy_cache_path cache keys_zone=all:1m;\nproxy_cache all;\nproxy_cache_valid any 1m;\n";
    let serve = Serve::start(&rule("ip", "1/hour", ""));
    let nginx = start_with(&format!("{cache}{SHIPPED}"), serve.port);
    let clients = ["127.0.0.5", "127.0.0.5", "127.0.0.6", "127.0.0.6"];
    assert_eq!(clients.map(|client| nginx.curl("/").source(client).send().status), [200, 429, 200, 429]);
}

#[test]
fn an_upload_is_judged_by_its_own_location() {
    let uploads = "location /upload { client_max_body_size 10m; proxy_pass_request_body off;\n\
                   proxy_set_header Content-Length ''; proxy_pass http://weirgate_app; }\nlocation /static/";
    let serve = Serve::start(&rule("ip", "9/hour", ""));
    let nginx = start_with(&replace(SHIPPED, "location /static/", uploads), serve.port);
    let file = nginx.directory.path().join("upload");
    fs::write(&file, vec![b'x'; 2_000_000]).unwrap();
    let status = |path| nginx.curl(path).args(&["--data-binary", &format!("@{}", file.display())]).send().status;
    assert_eq!([status("/upload"), status("/")], [200, 413]);
    assert_eq!(serve.metric(&outcome("allowed")), 1);
}

#[test]
fn the_advice_on_basic_auth_is_safe() {
    let users = tempfile::NamedTempFile::new().unwrap();
    fs::write(&users, "alice:{PLAIN}right\n").unwrap();
    let advice = SHIPPED.lines().find_map(|line| line.trim().strip_prefix("#   set $weirgate_user")).unwrap();
    let private = format!(
        "location /private/ {{ auth_basic private; auth_basic_user_file {};\n\
         set $weirgate_user {advice} proxy_pass http://weirgate_app; }}\nlocation /static/",
        users.path().display()
    );
    proxy::only_a_verified_user_is_charged(|port| start_with(&replace(SHIPPED, "location /static/", &private), port));
}

#[test]
fn a_client_under_deny_gets_403() {
    proxy::a_client_under_deny_gets_403(start);
}

#[test]
fn a_fair_rule_sheds_a_flooder_with_503() {
    proxy::a_fair_rule_sheds_a_flooder_with_503(start);
}
