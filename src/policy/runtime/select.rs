//! Which rules apply to a request, and under which keys. Nothing is charged or counted here.

use super::rules::{ActiveRule, Rules};
use crate::policy::matching::{Buffer, By, Hits, Key, KeySource, Method};
use crate::policy::request::Request;

/// A request in the form that rules are matched against.
pub(crate) struct Facts<'a> {
    pub(super) source: KeySource<'a>,
    pub(crate) exempt: bool,
    /// The method's bit, if that is all that [`are_for`](Self::are_for) needs of a rule without networks, or else zero.
    pub(super) quick_method: u8,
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

    /// Whether `rule` is for this method and client, and among those that the request names.
    #[inline(always)]
    fn are_for(&self, rule: &ActiveRule) -> bool {
        let KeySource { request, ref method, .. } = self.source;
        (rule.methods.catch(method, request) || request.method.is_empty() && request.rules.is_some())
            && request.selects(&rule.name)
            && !rule.name.is_among(request.except)
            && rule.networks.as_ref().is_none_or(|networks| networks.catches(&request.ip))
    }
}

impl Rules {
    #[inline(always)]
    pub(super) fn blocks(&self, request: &Request<'_>) -> bool {
        self.scope.deny.as_ref().is_some_and(|deny| deny.catches(request)) || self.bans.catch(request)
    }

    /// Works out the facts of `request`, which borrow buffers on this stack, and lends them to `then`.
    #[inline(always)]
    pub(crate) fn with_facts<T>(&self, request: &Request<'_>, then: impl FnOnce(&Facts<'_>) -> T) -> T {
        let scope = &self.scope;
        let source = KeySource { request, address: None, method: Method::NONE };
        let exempt = scope.exempt.as_ref().is_some_and(|exempt| exempt.contains(request));
        let mut buffers;
        let mut facts = Facts { source, exempt, quick_method: 0, clean_path: &[], hits: &[] };
        if let Some(ip) = &request.ip {
            scope.client.write_address(ip, &mut facts.source.address);
        }
        if self.reads_head && !self.read_usual_head(&mut facts) {
            buffers = Default::default();
            self.read_any_head(&mut facts, &mut buffers);
        }
        facts.quick_method = if request.has_names() { 0 } else { facts.source.method.bit };
        then(&facts)
    }

    /// Adds the facts of a usual method and path, and tells whether they are such.
    #[inline(always)]
    fn read_usual_head<'a>(&'a self, facts: &mut Facts<'a>) -> bool {
        let (scope, request) = (&self.scope, facts.source.request);
        let Some(method) = Method::usual(request.method).filter(|_| request.mount.is_empty()) else { return false };
        let Some((clean_path, matches)) = scope.paths.find_usual(request.path) else { return false };
        (facts.source.method, facts.clean_path, facts.hits) = (method, clean_path, &matches.hits);
        facts.exempt |= matches.exempt | scope.exempt_methods.has_bit(&method);
        true
    }

    #[inline(never)]
    fn read_any_head<'a>(&self, facts: &mut Facts<'a>, (hits, buffer, upper): &'a mut (Hits, Buffer, Buffer)) {
        let (scope, request) = (&self.scope, facts.source.request);
        facts.source.method = Method::new(request.method, upper);
        facts.exempt |= scope.exempt_methods.contains(&facts.source.method);
        if scope.reads_path && !request.path.is_empty() {
            let (clean, is_exempt) = scope.paths.find(request.path, buffer, hits);
            (facts.clean_path, facts.exempt) = (clean, facts.exempt | is_exempt);
            if !request.mount.is_empty() {
                let whole = [request.mount.strip_suffix(b"/").unwrap_or(request.mount), request.path].concat();
                // A rule that has a hit already keeps it, and with it its bucket.
                facts.exempt |= scope.paths.find(&whole, &mut Buffer::new(), hits).1 && request.trusts_mount;
            }
        } else if let Some(names) = request.rules {
            self.hit_named(names, hits);
        }
        facts.hits = hits;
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
        // One loop, so that `visit` is compiled once.
        let (mut everywhere, mut hits) = (self.everywhere.iter(), facts.hits.iter());
        loop {
            let (rule, endpoint) = if let Some(&rule) = everywhere.next() {
                (&self.rules[rule], facts.clean_path)
            } else if let Some(&hit) = hits.next() {
                self.hit(hit)
            } else {
                return;
            };
            visit(rule, endpoint);
        }
    }

    #[inline(always)]
    fn hit(&self, (rule, pattern): (u32, u32)) -> (&ActiveRule, &[u8]) {
        let rule = &self.rules[rule as usize];
        (rule, &rule.endpoints[pattern as usize])
    }

    /// The candidate, if there is just one.
    #[inline(always)]
    pub(super) fn only_candidate<'a>(&'a self, facts: &Facts<'a>) -> Option<(&'a ActiveRule, &'a [u8])> {
        match (&self.everywhere[..], facts.hits) {
            (&[rule], []) => Some((&self.rules[rule], facts.clean_path)),
            ([], &[hit]) => Some(self.hit(hit)),
            _ => None,
        }
    }

    /// The hash of the request's key under a candidate, if that applies, exemptions aside.
    #[inline(always)]
    pub(super) fn hash(&self, facts: &Facts<'_>, rule: &ActiveRule, endpoint: &[u8]) -> Option<u64> {
        if facts.are_for(rule) { facts.key(rule, endpoint).hash(&self.seed) } else { None }
    }

    /// Visits each rule that applies, exemptions aside, with its key and the key's hash.
    #[inline(never)]
    pub(crate) fn select<'a>(&'a self, facts: &Facts<'_>, mut visit: impl FnMut(&'a ActiveRule, &Key<'_>, u64)) {
        self.candidates(facts, |rule, endpoint| {
            self.hash(facts, rule, endpoint).into_iter().for_each(|hash| visit(rule, &facts.key(rule, endpoint), hash));
        });
    }
}
