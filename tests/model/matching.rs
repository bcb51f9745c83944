//! Which rules apply to a request and under which key, from `docs/policy-file.md`. Every pattern is tried in turn.

use super::script::*;

impl Request {
    /// The address, as IPv4 if it is mapped.
    fn address(&self) -> Name {
        self.ip.trim_start_matches("::ffff:")
    }

    fn is_from(&self, (network, _, user): (&str, &str, &str)) -> bool {
        self.address().starts_with(network) || self.user == user
    }

    fn clean_path(&self) -> String {
        match self.spelling {
            _ if self.path.is_empty() => String::new(),
            Spelling::Capitals => self.path.to_uppercase(),
            Spelling::Ending(_, decoded) => format!("{}{decoded}", self.path),
            _ => self.path.into(),
        }
    }
}

fn segments(path: &str) -> Vec<&str> {
    path.split('/').filter(|segment| !segment.is_empty()).collect()
}

fn matches(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        ([], []) | (["{*rest}"], [_, ..]) => true,
        ([wanted, pattern @ ..], [segment, path @ ..]) => {
            let fills = |prefix: &str| segment.len() > prefix.len() && segment.starts_with(prefix);
            (wanted == segment || wanted.strip_suffix("{x}").is_some_and(fills)) && matches(pattern, path)
        }
        _ => false,
    }
}

/// Orders patterns from the most specific.
fn vagueness(pattern: &str) -> Vec<usize> {
    let kind =
        |segment: &&str| ["a{x}", "{x}", "{*rest}"].iter().position(|vague| vague == segment).map_or(0, |at| at + 1);
    segments(pattern).iter().map(kind).collect()
}

impl Policy {
    pub fn rule(&self, name: &str) -> Option<&Rule> {
        self.rules.iter().find(|rule| rule.name == name)
    }

    pub fn blocks(&self, request: &Request) -> bool {
        self.has_deny && request.is_from(DENIED)
    }

    pub fn exempts(&self, request: &Request) -> bool {
        let was_clean = matches!(request.spelling, Spelling::Plain | Spelling::Query | Spelling::Capitals);
        let has_path = was_clean && self.in_its_case(&request.clean_path()) == EXEMPT_PATH;
        self.has_exempt && (request.is_from(EXEMPT) || has_path || request.method == EXEMPT_METHOD)
    }

    /// A path as exemptions and keys have it.
    fn in_its_case(&self, path: &str) -> String {
        if self.ignore_path_case == Some(true) { path.to_lowercase() } else { path.into() }
    }

    /// The rule's most specific pattern for the request's path, or that path if the rule has no patterns.
    fn endpoint(&self, rule: &Rule, request: &Request) -> Option<String> {
        let clean = Some(request.clean_path()).filter(|path| !path.is_empty())?;
        if rule.paths.is_empty() {
            return Some(self.in_its_case(&clean));
        }
        let fold = |text: &str| if self.ignore_path_case == Some(false) { text.into() } else { text.to_lowercase() };
        // A format suffix needs something in front of it.
        let without_ending = matches!(request.spelling, Spelling::Ending(..)) && clean != "/.json";
        let best = [&*clean].into_iter().chain(without_ending.then_some(request.path)).find_map(|path| {
            let matching = rule.paths.iter().filter(|it| matches(&segments(&fold(it)), &segments(&fold(path))));
            matching.min_by_key(|pattern| vagueness(pattern))
        });
        best.map(|pattern| self.in_its_case(pattern))
    }

    /// The request's key under `rule`, if it has every part.
    pub fn key(&self, rule: &Rule, request: &Request) -> Option<String> {
        let filled = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let part = |part: &Name| match *part {
            "ip" => filled(match (request.address(), self.wide_prefixes) {
                (ip, false) if ip.contains(':') => &ip[..ip.len() - "::1".len()],
                (ip, true) if ip.contains(':') => "2001:db8:0:0",
                (ip, true) => return ip.rsplit_once('.').map(|(network, _)| format!("{network}.0")),
                (ip, false) => ip,
            }),
            "user" => filled(request.user),
            "endpoint" if request.method.is_empty() && !rule.methods.is_empty() => None,
            "endpoint" => Some(format!("{} {}", method(rule, request), self.endpoint(rule, request)?)),
            _ => filled(request.header),
        };
        Some(rule.by.iter().map(part).collect::<Option<Vec<_>>>()?.join("|"))
    }

    /// The rules that apply, exemptions aside, each with the request's key.
    pub fn applying(&self, request: &Request) -> Vec<(&Rule, String)> {
        let names_rules = !request.rules.is_empty();
        let applies = |rule: &&Rule| {
            let has_method = rule.methods.is_empty() || rule.methods.contains(&&*method(rule, request));
            let has_path = rule.paths.is_empty() || self.endpoint(rule, request).is_some();
            (!names_rules || request.rules.contains(&rule.name))
                && (has_method || (names_rules && request.method.is_empty()))
                && (has_path || (names_rules && request.path.is_empty()))
                && (!rule.has_networks || request.address().starts_with(NETWORK.0))
        };
        self.rules.iter().filter(applies).filter_map(|rule| Some((rule, self.key(rule, request)?))).collect()
    }
}

/// The method that the request counts as under `rule`.
fn method(rule: &Rule, request: &Request) -> String {
    if request.method == "HEAD" && rule.methods.contains(&"GET") { "GET".into() } else { request.method.to_uppercase() }
}
