//! Which rules apply to a request, and under which keys. Nothing is charged or counted here.

use super::rules::{ActiveRule, Rules};
use crate::policy::matching::{Buffer, By, Hits, Key, KeySource, Method};
use crate::policy::request::Request;

/// A request in the form that rules are matched against.
pub(super) struct Facts<'a> {
    pub(super) source: KeySource<'a>,
    pub(super) exempt: bool,
    clean_path: &'a [u8],
    hits: &'a [(u32, u32)],
}

impl Facts<'_> {
    #[inline(always)]
    pub(super) fn key<'a>(&'a self, rule: &'a ActiveRule, endpoint: &'a [u8]) -> Key<'a> {
        Key { parts: &rule.key_parts, source: &self.source, endpoint }
    }

    /// The request's key under `rule`, whether or not the rule applies to it.
    pub(super) fn key_under<'a>(&'a self, rule: &'a ActiveRule) -> Key<'a> {
        let endpoint = match self.hits.iter().find(|(hit, _)| *hit as usize == rule.index) {
            // A rule that lists methods has no bucket for a request without one.
            _ if self.source.request.method.is_empty() && !rule.methods.is_empty() => &[],
            Some(&(_, pattern)) => &*rule.endpoints[pattern as usize],
            None if rule.endpoints.is_empty() => self.clean_path,
            None => &[],
        };
        self.key(rule, endpoint)
    }

    /// Whether [`are_for`](Self::are_for) is true at a glance, of a rule without networks.
    #[inline(always)]
    pub(super) fn are_surely_for(&self, rule: &ActiveRule) -> bool {
        rule.methods.surely_catch(&self.source.method) && self.source.request.rules.is_none()
    }

    /// Whether `rule` is for this method and client, and among those that the request names.
    #[inline(always)]
    fn are_for(&self, rule: &ActiveRule) -> bool {
        let KeySource { request, ref method, .. } = self.source;
        (rule.methods.catch(method, request) || request.method.is_empty() && request.rules.is_some())
            && request.selects(&rule.name)
            && rule.networks.as_ref().is_none_or(|networks| networks.catches(&request.ip))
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
        let (mut hits, mut buffer, mut upper);
        let source = KeySource { request, address: None, method: Method::NONE };
        let exempt = scope.exempt.as_ref().is_some_and(|exempt| exempt.contains(request));
        let mut facts = Facts { source, exempt, clean_path: &[], hits: &[] };
        if let Some(ip) = &request.ip {
            scope.client.write_address(ip, &mut facts.source.address);
        }
        if self.reads_head {
            (hits, buffer, upper) = (Hits::new(), Buffer::new(), Buffer::new());
            facts.source.method = Method::new(request.method, &mut upper);
            facts.exempt |= scope.exempt_methods.contains(&facts.source.method);
            if scope.reads_path && !request.path.is_empty() {
                let (clean, is_exempt) = scope.paths.find(request.path, &mut buffer, &mut hits);
                (facts.clean_path, facts.exempt) = (clean, facts.exempt | is_exempt);
            } else if let Some(names) = request.rules {
                self.hit_named(names, &mut hits);
            }
            facts.hits = &hits;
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

    /// Visits each rule whose paths match, with what stands for the endpoint in its keys.
    #[inline(always)]
    pub(super) fn candidates<'a>(&'a self, facts: &Facts<'_>, mut visit: impl FnMut(&'a ActiveRule, &[u8])) {
        for &rule in &self.everywhere {
            visit(&self.rules[rule], facts.clean_path);
        }
        for &(rule, pattern) in facts.hits {
            let rule = &self.rules[rule as usize];
            visit(rule, &rule.endpoints[pattern as usize]);
        }
    }

    /// The hash of the request's key under a candidate, if that applies, exemptions aside.
    #[inline(always)]
    pub(super) fn hash(&self, facts: &Facts<'_>, rule: &ActiveRule, endpoint: &[u8]) -> Option<u64> {
        if facts.are_for(rule) { facts.key(rule, endpoint).hash(&self.seed) } else { None }
    }

    /// Visits each rule that applies, exemptions aside, with its key and the key's hash.
    #[inline(never)]
    pub(super) fn select<'a>(&'a self, facts: &Facts<'_>, mut visit: impl FnMut(&'a ActiveRule, &Key<'_>, u64)) {
        self.candidates(facts, |rule, endpoint| {
            self.hash(facts, rule, endpoint).into_iter().for_each(|hash| visit(rule, &facts.key(rule, endpoint), hash));
        });
    }
}
