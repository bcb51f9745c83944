//! The policies and requests whose checks are timed and counted.

use std::net::IpAddr;

use weirgate::policy::{BanTarget, Policy, Request};

pub const CLIENTS: usize = 1_000;
pub const PATTERNS: [&str; 2] = ["/login", "/users/{id}/password"];

/// Slow to refill and too large to drain: every key is in debt, and every check is admitted.
pub const PER_HOUR: u32 = 1_000_000;
pub const BURST: u32 = 1_000_000_000;

const EXEMPTIONS: &str = r#"[exempt]
    networks = ["192.168.0.0/16"]
    users = ["billing-service"]
    paths = ["/healthz", "/internal/{*rest}"]"#;

/// A monthly quota with an override.
const MONTHLY: &str = "\n[[rule]]\nname = 'per-user'\nby = ['user']\nlimit = '1000000000/month'
    overrides.acme = '2000000000/month'\n";

/// The rule of the logins recipe, on a path that no request has.
const SIGN_IN: &str = "\n[[rule]]\nname = 'sign-in'\nby = ['user', 'ip']\npaths = ['/sign-in']\nlimit = '5/15min'
    algorithm = 'sliding-window'\ncount_status = [401]\nreset_status = [200]\nlockout = '1h'\n";

pub const WORKS: [&str; 8] = [
    "policy-one-rule",
    "policy-denied",
    "policy-bans",
    "policy-three-rules",
    "policy-exemptions",
    "policy-shadow",
    "policy-month-login",
    "policy-lockout",
];

pub struct Client {
    pub ip: IpAddr,
    pub user: String,
    pub path: String,
    /// What a bare limiter is given in place of the path: its caller has done the matching.
    pub endpoint: (IpAddr, &'static str, &'static str),
}

impl Client {
    #[inline]
    pub fn request(&self) -> Request<'_> {
        Request::new().ip(self.ip).user(&self.user).method(self.endpoint.1).path(&self.path)
    }
}

pub fn clients(count: usize, path: impl Fn(usize) -> String) -> Vec<Client> {
    let mut rng = fastrand::Rng::with_seed(1);
    let client = |i: usize| {
        // An odd factor scatters the addresses over 10.0.0.0/8, and repeats none.
        let ip = IpAddr::from((10 << 24 | (i as u32).wrapping_mul(2_654_435_761) & 0xff_ffff).to_be_bytes());
        Client { ip, user: format!("user-{}", rng.u32(..)), path: path(i), endpoint: (ip, "POST", PATTERNS[i % 2]) }
    };
    (0..count).map(client).collect()
}

pub fn rule(name: &str, by: &[&str], more: &str) -> String {
    format!("\n[[rule]]\nname = {name:?}\nby = {by:?}\nlimit = '{PER_HOUR}/hour burst {BURST}'\n{more}\n")
}

/// One of [`WORKS`], with `count` clients whose keys are all in debt.
///
/// The three rules are by address, by user, and by address and endpoint with a method and two patterns.
pub fn work(name: &str, count: usize) -> (Policy, Vec<Client>) {
    let (by_ip, by_user) = (rule("per-ip", &["ip"], ""), |more| rule("per-user", &["user"], more));
    let by_endpoint = rule("login", &["ip", "endpoint"], &format!("methods = ['POST']\npaths = {PATTERNS:?}"));
    let rules = match name.strip_prefix("policy-").unwrap_or(name) {
        "one-rule" | "bans" => vec![by_ip],
        "denied" => vec!["[[rule]]\nname = 'per-ip'\nby = ['ip']\nlimit = '1/day'".into()],
        "three-rules" => vec![by_ip, by_user(""), by_endpoint],
        "exemptions" => vec![EXEMPTIONS.into(), by_ip, by_user(""), by_endpoint],
        "shadow" => vec![by_ip, by_user("shadow = true"), by_endpoint],
        "month-login" => vec![by_ip, MONTHLY.into(), by_endpoint, SIGN_IN.into()],
        "lockout" => vec![by_ip, by_user("lockout = '1h'"), by_endpoint],
        _ => panic!("there is no work named {name}"),
    };
    // Beyond the size that tables start at, they are given the size that they need.
    let size = if count > 100_000 { format!("max_keys = {count}\n") } else { String::new() };
    let policy: Policy = rules.concat().replace("[[rule]]\n", &format!("[[rule]]\n{size}")).parse().unwrap();
    if name.ends_with("bans") {
        ban_others(&policy);
    }
    let clients = clients(count, |i| PATTERNS[i % 2].replace("{id}", &(i * 97).to_string()));
    // The large charge keeps each key in debt, however slowly the checks come.
    for (client, cost) in clients.iter().flat_map(|client| [(client, 1), (client, 100_000)]) {
        let _ = policy.check(&client.request().cost(cost));
    }
    (policy, clients)
}

/// 8,000 addresses, 1,000 networks and 1,000 users, none of them a client's.
fn ban_others(policy: &Policy) {
    for i in 0..10_000_u32 {
        let ip = std::net::Ipv4Addr::from((11 + i % 100) << 24 | i.wrapping_mul(2_654_435_761) >> 8);
        let target = match i % 10 {
            0 => BanTarget::ip(format!("{ip}/24")),
            1 => BanTarget::user(format!("banned-{i}")),
            _ => BanTarget::ip(ip),
        };
        policy.ban(&target, std::time::Duration::from_secs(3600)).unwrap();
    }
    assert_eq!(policy.stats().bans, 10_000);
}

/// Checks each client once, and returns how many were admitted. Callgrind counts this.
#[inline(never)]
pub fn counted_checks(policy: &Policy, clients: &[Client]) -> usize {
    clients.iter().filter(|client| policy.check(&std::hint::black_box(client).request()).is_allowed()).count()
}
