//! Which rules apply to a request, and under which keys. Nothing is charged or counted here.

use super::rules::{ActiveRule, Rules};
use crate::policy::matching::{Buffer, By, Hits, Key, KeySource};
use crate::policy::request::Request;

/// A request in the form that rules are matched against.
pub(super) struct Facts<'a> {
    source: KeySource<'a>,
    pub(super) exempt: bool,
    clean_path: &'a [u8],
    hits: &'a [(u32, u32)],
}

impl Facts<'_> {
    #[inline(always)]
    fn key<'a>(&'a self, rule: &'a ActiveRule, endpoint: &'a [u8]) -> Key<'a> {
        Key { parts: &rule.key_parts, source: &self.source, endpoint }
    }

    /// The request's key under `rule`, whether or not the rule applies to it.
    pub(super) fn key_under<'a>(&'a self, rule: &'a ActiveRule) -> Key<'a> {
        let endpoint = match self.hits.iter().find(|(hit, _)| *hit as usize == rule.index) {
            // A rule that lists methods has no bucket for a request without one.
            _ if self.source.method.is_empty() && !rule.methods.is_empty() => &[],
            Some(&(_, pattern)) => &*rule.endpoints[pattern as usize],
            None if rule.endpoints.is_empty() => self.clean_path,
            None => &[],
        };
        self.key(rule, endpoint)
    }
}

impl Rules {
    #[inline(always)]
    pub(super) fn blocks(&self, request: &Request<'_>) -> bool {
        self.scope.deny.as_ref().is_some_and(|deny| deny.catches(request))
    }

    /// Works out the facts of `request`, which borrow buffers on this stack, and lends them to `then`.
    #[inline(always)]
    pub(super) fn with_facts<T>(&self, request: &Request<'_>, then: impl FnOnce(&Facts<'_>) -> T) -> T {
        let scope = &self.scope;
        let (mut hits, mut buffer, mut upper) = (Hits::new(), Buffer::new(), Buffer::new());
        let method = upper_case(request.method, &mut upper);
        let mut exempt = scope.exempt.as_ref().is_some_and(|exempt| exempt.contains(request))
            || scope.exempt_methods.contains(method);
        let mut clean_path: &[u8] = &[];
        if scope.reads_path && !request.path.is_empty() {
            let (clean, is_exempt) = scope.paths.find(request.path, &mut buffer, &mut hits);
            (clean_path, exempt) = (clean, exempt | is_exempt);
        } else if let Some(names) = request.rules {
            self.hit_named(names, &mut hits);
        }
        let mut facts = Facts { source: KeySource { request, address: None, method }, exempt, clean_path, hits: &hits };
        if let Some(ip) = &request.ip {
            facts.source.address = Some(scope.client.address(ip));
        }
        then(&facts)
    }

    /// A request that names rules and gives no path is taken to match their paths.
    #[inline(never)]
    fn hit_named(&self, names: &[&str], hits: &mut Hits) {
        let named = names.iter().filter_map(|name| self.named(name));
        let with_paths = named.filter(|rule| !rule.endpoints.is_empty() && !rule.by.contains(&By::Endpoint));
        hits.extend(with_paths.map(|rule| (rule.index as u32, 0)));
        hits.sort_unstable();
        hits.dedup();
    }

    /// Visits each rule that applies, exemptions aside, with its key and the key's hash.
    #[inline(always)]
    pub(super) fn select<'a>(&'a self, facts: &Facts<'_>, mut visit: impl FnMut(&'a ActiveRule, &Key<'_>, u64)) {
        for &rule in &self.everywhere {
            self.try_rule(&self.rules[rule], facts, facts.clean_path, &mut visit);
        }
        for &(rule, pattern) in facts.hits {
            let rule = &self.rules[rule as usize];
            self.try_rule(rule, facts, &rule.endpoints[pattern as usize], &mut visit);
        }
    }

    #[inline(always)]
    fn try_rule<'a>(
        &self,
        rule: &'a ActiveRule,
        facts: &Facts<'_>,
        endpoint: &[u8],
        visit: &mut impl FnMut(&'a ActiveRule, &Key<'_>, u64),
    ) {
        let KeySource { request, method, .. } = facts.source;
        if (rule.methods.catch(method, request) || method.is_empty() && request.rules.is_some())
            && request.selects(&rule.name)
            && rule.networks.as_ref().is_none_or(|networks| networks.catches(&request.ip))
            && let key = facts.key(rule, endpoint)
            && let Some(hash) = key.hash(&self.seed)
        {
            visit(rule, &key, hash);
        }
    }
}

#[inline]
fn upper_case<'a>(text: &'a [u8], buffer: &'a mut Buffer) -> &'a [u8] {
    if matches!(text, b"GET" | b"POST") || !text.iter().any(u8::is_ascii_lowercase) {
        return text;
    }
    buffer.extend(text.iter().map(u8::to_ascii_uppercase));
    buffer
}
