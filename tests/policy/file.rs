//! Reading policy files, right and wrong.

use weirgate::policy::{By, Config, Rule};
use weirgate::{Algorithm, Quota};

use super::*;

const EXAMPLE: &str = include_str!("../../examples/policy.toml");
const RULE: &str = "[[rule]]\nname = 'r'\nby = ['ip']\nlimit = '1/s'\n";

fn load(bytes: &[u8]) -> Result<Config, weirgate::policy::Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Config::load(&file)
}

#[track_caller]
fn assert_mistake(text: &str, line: usize, words: &str) {
    let error = text.parse::<Config>().unwrap_err();
    assert!(error.to_string().contains(words), "{error:#}\nlacks: {words}");
    assert_eq!(error.line(), Some(line), "{error:#}");
}

#[test]
fn a_wrong_line_in_a_rule_is_named_with_its_cure() {
    let mistakes = [
        ("methdos = ['GET']", r#"unknown key "methdos" in [[rule]]; did you mean "methods"?"#),
        ("path = '/a'", r#"did you mean "paths"?"#),
        ("max-keys = 5", r#"did you mean "max_keys"?"#),
        ("paths = [“/a”]", "curly quotes"),
        ("cost =\u{a0}5", "no-break or other special space"),
        ("cost = = 5 # “five”", "this is not valid TOML: e"),
        ("window = 5", "expected one of name, by, limit"),
        ("trusted_proxies = []", "it belongs in [client]"),
        ("paths = ['login']", r#"did you mean "/login"?"#),
        ("paths = ['/users/:id']", r#"did you mean "/users/{id}"?"#),
        ("paths = ['/users/<int:id>/x']", r#"did you mean "/users/{id}/x"?"#),
        ("paths = ['/api/*']", r#"did you mean "/api/{*rest}"?"#),
        ("paths = ['/api/**']", r#"did you mean "/api/{*rest}"?"#),
        ("paths = ['/a/*/*.png']", r#"did you mean "/a/{name}/{name}.png"?"#),
        ("paths = ['/a/{p...}']", r#"did you mean "/a/{*p}"?"#),
        ("paths = ['/a?b=1']", r#"did you mean "/a"?"#),
        ("paths = ['/users/{id']", r#"did you mean "{id}"?"#),
        ("paths = ['/users/id}']", "never opened"),
        ("paths = ['/{*rest}/x']", "must be the whole last segment"),
        ("paths = ['/{a}{b}']", "only one {name}"),
        ("paths = ['/{id:[0-9]+}']", "braces hold only a name"),
        ("paths = ['/a/../b']", "leave them out"),
        ("paths = ['https://example.com/a']", "without scheme or host"),
        ("paths = []", "paths is empty"),
        ("methods = ['GET, POST']", "list them one by one"),
        ("methods = ['*']", "leave methods out"),
        ("algorithm = 'sliding'", "sliding-log"),
        ("when_full = 'evikt'", r#"did you mean "evict"?"#),
        ("shadow = 'true'", "true or false, without quotes"),
        ("cost = -1", "cost is negative"),
        ("cost = 1.5", "a whole number"),
        ("max_keys = 0", "max_keys"),
        ("plans = { pro = '1,5/s' }", "ambiguous"),
        ("plans = { pro = 5 }", "such as \"100/min\""),
        ("plans = { pro = '1/s', ' pro' = '2/s' }", "given twice"),
        ("plans = ['pro']", "a table"),
        ("lease = true\nlocal = true", "remove lease or local"),
        ("limit = '2/s'", "duplicate key"),
        ("cost = ", "not valid TOML"),
        ("users = ['mallory']", "to block users, list them in [deny]"),
        ("ignore_path_case = true", "at the top of the file"),
        ("networks = []", "networks is empty"),
        ("networks = ['10.0.0.0/33']", "no address or network"),
        ("unit = ' '", "a unit cannot be empty"),
        ("count_status = [4010]", "no HTTP status"),
        ("count_status = ['4xx']", "a whole number"),
        ("reset_status = []", "reset_status is empty"),
        ("reset_status = [200]\ncount_status = [200]", "in count_status too"),
        ("lockout = 3600", "such as \"10min\""),
        ("lockout = '1 fortnight'", "unknown unit"),
        ("lockout = '0s'", "zero"),
        ("lockout = '9years'", "cannot last this long"),
        ("hold = '1min'", "only for a rule with concurrent"),
        ("overrides.jo.doe = '2/s'", "a name with a dot needs quotes"),
        ("adjustable = false\noverrides.al = '2/s'", "overrides make a rule adjustable"),
        ("overrides.al = '2/s queue 1'", "leaky-bucket"),
        ("overrides.al = '2/min'\nalgorithm = 'fixed-window'", "period"),
        ("overrides = { al = '1/s', 'al ' = '2/s' }", "the user \"al\" is given twice"),
        ("on_outage = 'fail'", "use local, allow or deny"),
        ("on_outage = 'deny'\nlocal = true", "remove on_outage or local"),
        ("lease = true\nlockout = '1h'", "a rule with lockout cannot be leased"),
        ("log_budget_mib = 5", "only a sliding log"),
    ];
    for (line, words) in mistakes {
        assert_mistake(&format!("{RULE}{line}\n"), 5, words);
    }
}

#[test]
fn other_mistakes_are_named_with_their_line() {
    assert_mistake(&RULE.repeat(2), 6, "duplicate name");
    assert_mistake(&RULE.replace("[[rule]]", "[[rules]]"), 1, r#"did you mean "rule"?"#);
    assert_mistake(&RULE.replace("[[rule]]", "[rule]"), 1, "double brackets");
    assert_mistake(&RULE.replace("[[rule]]", "#"), 2, "it belongs in [[rule]]");
    assert_mistake(&RULE.replace("limit", "limt"), 4, r#"did you mean "limit"?"#);
    assert_mistake(&format!("\n{}", RULE.replace("by = ['ip']", "")), 2, "has no by");
    assert_mistake(&RULE.replace("'ip'", "\n'ip',\n'usr'"), 5, r#"did you mean "user"?"#);
    assert_mistake(&RULE.replace("'ip'", "'header:'"), 3, "no header name");
    assert_mistake(&RULE.replace("'r'", "'a\"b'"), 2, "printable ASCII");
    assert_mistake(&RULE.replace("'r'", "' '"), 2, "1 to 64");
    assert_mistake(&(RULE.replace("1/s", "1/s burst 2") + "algorithm = 'fixed-window'"), 4, "only token-bucket");
    assert_mistake(&(RULE.replace("1/s", "1/s queue 2") + "lease = true"), 5, "cannot be leased");
    assert_mistake(&format!("{RULE}paths = [\n'/a',\n'b',\n]"), 7, "must start with a slash");
    for network in ["10.0.0.0/33", "10.0.0/8", "010.0.0.1", "010.0.0.0/8", "localhost", "10.0.0.1:80", ""] {
        assert_mistake(&format!("[client]\ntrusted_proxies = ['{network}']\n{RULE}"), 2, "no address or network");
    }
    let concurrent = RULE.replace("limit = '1/s'", "concurrent = 5");
    for (line, words) in [
        ("limit = '1/s'", "takes no limit"),
        ("algorithm = 'sliding-log'", "takes no algorithm"),
        ("unit = 'tokens'", "takes no unit"),
        ("cost = 2", "takes no cost"),
        ("hold = '0s'", "hold must be longer than zero"),
        ("plans.pro = '9/s'", "a whole number"),
    ] {
        assert_mistake(&format!("{concurrent}{line}"), 5, words);
    }
    assert_mistake(&format!("networks = ['::/0']\n{RULE}"), 1, "in [deny] to block them");
    assert_mistake(&format!("[client]\nusers = ['mallory']\n{RULE}"), 2, "in [deny] to block them");
    assert_mistake(&format!("[deny]\npaths = ['/a']\n{RULE}"), 2, "a [[rule]] with limit = \"0/s\"");
    assert_mistake(&format!("[exempt]\nmethods = ['*']\n{RULE}"), 2, "list them one by one");
    assert_mistake(&format!("[client]\nipv4_prefix = 33\n{RULE}"), 2, "from 1 to 32");
    assert_mistake(&format!("[client]\nipv6_prefix = 320\n{RULE}"), 2, "from 1 to 128");
    assert_mistake(&format!("[client]\nuser_header = 'x user'\n{RULE}"), 2, "no header name");
    assert_mistake(&format!("[exempt]\nusers = ['']\n{RULE}"), 2, "cannot be empty");
}

#[test]
fn an_empty_file_is_no_policy() {
    for text in ["", "# nothing yet\n", "[client]\n", "rule = []"] {
        assert!(text.parse::<Config>().unwrap_err().to_string().contains("has no rule"));
    }
}

#[test]
fn what_contradicts_fair_sharing_is_named() {
    let fair = format!("{RULE}fair_by = ['user']\n");
    for (line, at, words) in [
        ("lockout = '1h'", 6, "fair_by shares out a capacity, so it takes no lockout"),
        ("lease = true", 6, "fair_by shares out a capacity, so it takes no lease"),
        ("count_status = [401]", 6, "it takes no count_status"),
        ("reset_status = [200]", 6, "it takes no reset_status"),
        ("algorithm = 'sliding-window'", 5, "fair_by does not go with this algorithm"),
        ("plans.pro = '9/month'", 5, "this is a fixed-window"),
        ("plans.pro = '9/s queue 2'", 5, "this is a leaky-bucket"),
        ("weights.pro = 0", 6, "weights are from 1 to 10000, not 0"),
        ("weights.pro = 1.5", 6, "weights takes a whole number"),
        ("weights = { pro = 2, ' pro' = 3 }", 6, "given twice"),
        ("status = 500", 6, "status is 429 or 503"),
    ] {
        assert_mistake(&format!("{fair}{line}"), at, words);
    }
    assert_mistake(&format!("{RULE}fair_by = []"), 5, "fair_by is empty");
    assert_mistake(&format!("{RULE}fair_by = ['ip']"), 5, "names nothing that is not in by");
    assert_mistake(&format!("{RULE}weights = {{ pro = 4 }}"), 5, "weights are for a rule with fair_by");
}

#[test]
fn a_mistake_in_code_names_the_rule() {
    let good = Rule::new("good", [], Quota::per_second(1));
    let config = Config::new().rule(good).rule(Rule::new("bad", [By::Ip], Quota::per_second(0).burst(1)));
    let error = Policy::new(config).unwrap_err();
    assert!(error.to_string().starts_with("rule 2: limit \"0/s burst 1\""), "{error}");
    assert_eq!(error.line(), None);
}

#[test]
fn the_excerpt_marks_the_mistake_and_stays_text() {
    let error = format!("{RULE}paths = ['/é', 'b']  # why\r\n").parse::<Config>().unwrap_err();
    assert!(
        format!("{error:#}").ends_with("\n  5 | paths = ['/é', 'b']  # why\n    |                ^^^"),
        "{error:#}"
    );

    let long = format!("{RULE}'{}' = 1", "k".repeat(100_000));
    for text in [format!("{RULE}\"\\u001b[2J\\n\" = 1"), format!("{RULE}cost = \x1b[2J"), long] {
        let shown = format!("{:#}", text.parse::<Config>().unwrap_err());
        assert!(!shown.contains('\x1b') && shown.lines().count() == 3 && shown.len() < 700, "{shown:?}");
    }
}

#[test]
fn files_read_the_same_as_people_save_them() {
    let rules = |text: &str| -> Vec<_> {
        let config = load(text.as_bytes()).unwrap();
        config.memory_by_rule().unwrap().iter().map(|(rule, bytes)| (rule.to_string(), *bytes)).collect()
    };
    let saved = [
        format!("\u{feff}{EXAMPLE}"),
        EXAMPLE.replace('\n', "\r\n"),
        EXAMPLE.replace('\n', " \t\n\n  "),
        EXAMPLE.trim_end().into(),
        EXAMPLE.replace("= \"", "= \" ").replace("[\"", "[\" ").replace("\"]", " \"]"),
        EXAMPLE.replace("[\"ip\"]", "\"IP\"").replace("sliding-log", "Sliding_Log"),
    ];
    for text in saved {
        assert_eq!(rules(&text), rules(EXAMPLE), "{text}");
    }
}

#[test]
fn a_file_that_is_no_policy_gets_a_message_with_the_cause() {
    let message = |bytes: &[u8]| load(bytes).unwrap_err().to_string();
    let utf16: Vec<u8> = format!("\u{feff}{RULE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(message(&utf16).contains("save the file as UTF-8"));
    assert!(message(b"\n# caf\xe9\n").contains("line 2: this is not UTF-8"));
    assert!(
        message(format!("```toml\n{RULE}\n```").as_bytes())
            .contains("line 1: this is not valid TOML: the line is a Markdown")
    );
    assert!(message(&vec![b'\n'; (4 << 20) + 1]).contains("at most 4 MiB"));
    assert!(message(format!("a = {}", "[".repeat(100_000)).as_bytes()).contains("not valid TOML"));
    let missing = Config::load("no/such/policy.toml").unwrap_err().to_string();
    assert!(missing.starts_with("no/such/policy.toml: cannot read"), "{missing}");
}

#[test]
fn plans_take_the_algorithm_of_their_rule() {
    for (limit, more, algorithm) in
        [("1/s queue 2", "", Algorithm::LeakyBucket), ("1/s", "algorithm = 'sliding-log'", Algorithm::SlidingLog)]
    {
        let policy = frozen(&rule("r", "", limit, &format!("{more}\nplans.pro = '5/s'")));
        assert_eq!(policy.check(&Request::new().plan("pro")).quota().unwrap().algorithm(), algorithm);
    }
}

#[test]
fn doubtful_settings_are_warned_of() {
    assert_eq!(EXAMPLE.parse::<Config>().unwrap().warnings(), [""; 0]);
    let config: Config = rule("r", "'user'", "5/s", "cost = 6\nplans.pro = '9/s'").parse().unwrap();
    let warnings = config.warnings();
    assert_eq!(warnings.len(), 3);
    for (warning, words) in warnings.iter().zip(["no user_header", "no plan_header", "never fits in 5/s"]) {
        assert!(warning.contains(words), "{warning}");
    }
}

#[test]
fn settings_that_help_an_attacker_or_deny_everyone_are_warned_of() {
    let warnings = |by: &str, limit: &str, more: &str| {
        let text = format!("client = {{ user_header = 'u', plan_header = 'p' }}\n{}", rule("r", by, limit, more));
        text.parse::<Config>().unwrap().warnings()
    };
    for (by, limit, more, words) in [
        ("'ip'", "5/min", "reset_status = [200]", "an account of their own"),
        ("'user'", "5/min", "lockout = '1h'", "anyone can lock anyone out"),
        ("'ip'", "0/min", "", "denies every request"),
        ("'ip'", "1000/M", "", "M means minutes"),
        ("'ip'", "1/min", "lockout = '1M'", "M means minutes"),
        ("'ip'", "1/min", "plans.pro = '9 per 3M'", "M means minutes"),
        ("'ip'", "1/min", "overrides.al = '9/min'", "is not by user"),
    ] {
        let warnings = warnings(by, limit, more);
        assert!(warnings.len() == 1 && warnings[0].contains(words), "{warnings:?}");
    }
    for (limit, more) in [
        ("5/m", "reset_status = [200]\nlockout = '1h'"),
        ("5/Month", ""),
        ("0/s", "paths = ['/admin']"),
        ("0/s", "plans.pro = '9/s'"),
    ] {
        assert_eq!(warnings("'user', 'ip'", limit, more), [""; 0]);
    }
}

#[test]
fn errors_have_kinds() {
    use weirgate::policy::ErrorKind;
    assert_eq!(Config::load("no/such/policy.toml").unwrap_err().kind(), ErrorKind::Io);
    assert_eq!("limit = ".parse::<Config>().unwrap_err().kind(), ErrorKind::Config);
}
