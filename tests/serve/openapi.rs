//! The OpenAPI description has every route. `tests/clients` holds the answers to it.

use std::collections::BTreeSet;

use crate::rule;
use crate::support::serve::Serve;

#[test]
fn the_description_has_every_route_but_those_for_proxies() {
    let serve = Serve::start(&rule("ip", "1/hour", ""));
    let description = serve.curl("/openapi.json").send().json();
    let described: BTreeSet<_> = description["paths"].as_object().unwrap().keys().map(String::as_str).collect();

    // A 404 lists the routes of both addresses.
    let not_found = serve.curl("/none").send().json();
    let words = not_found["detail"].as_str().unwrap().split([' ', ',', ';']);
    let served = words.filter(|word| word.starts_with('/') && !word.starts_with("/check")).collect();
    assert_eq!(described, served, "keep src/cli/serve/http/openapi.json true");
}
