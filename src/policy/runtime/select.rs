//! The rules in force, and which of them apply to a request. Nothing is charged here.

use std::fmt;

use smallvec::SmallVec;

use crate::policy::config::Size;
use crate::policy::counts::{Outcome, Seat, Tally};
use crate::policy::matching::path::{self, Buffer, Path, Reading, Sent};
use crate::policy::matching::{By, Client, Digest, Exempt, Key, Route, Routes, Text};
use crate::policy::request::Request;
use crate::policy::verdict::{Name, Verdict};
use crate::{Limiter, Quota};

/// How many matches a check holds without allocating.
pub(crate) const INLINE: usize = 16;

/// One version of a policy. A reload replaces it whole.
pub(crate) struct Rules {
    pub(crate) client: Client,
    pub(crate) needs_address: bool,
    pub(crate) rules: Vec<ActiveRule>,
    /// The rules that have no patterns.
    pub(crate) everywhere: Vec<usize>,
    pub(crate) routes: Routes<Route>,
    pub(crate) needs_path: bool,
    pub(crate) exempt: Exempt,
    /// Counts the requests to which no rule applied.
    pub(crate) unmatched: Tally,
    /// Outlives reloads, as the keys hashed with it do.
    pub(crate) seed: ahash::RandomState,
}

pub(crate) struct ActiveRule {
    pub(crate) name: Name,
    /// Its place in [`Rules::rules`].
    pub(crate) index: usize,
    pub(crate) by: Vec<By>,
    /// Sorted by plan, so the rule's own limit comes first.
    pub(crate) buckets: Vec<Bucket>,
    pub(crate) cost: u64,
    pub(crate) shadow: bool,
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(crate) local: bool,
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(crate) lease: bool,
    pub(crate) methods: Vec<Text>,
    /// What each pattern stands as in a key.
    pub(crate) endpoints: Vec<Box<[u8]>>,
    pub(crate) tally: Tally,
    /// What was counted by the tables that reloads have dropped.
    pub(crate) past: Overflows,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Overflows {
    pub(crate) evictions: u64,
    pub(crate) table_full: u64,
}

/// The buckets of one rule for one plan.
pub(crate) struct Bucket {
    pub(crate) plan: Option<Box<str>>,
    pub(crate) quota: Quota,
    /// What the limiter was built with, which sets the range of quotas that it can change to.
    pub(crate) first_quota: Quota,
    pub(crate) size: Size,
    pub(crate) limiter: Limiter<u64>,
}

/// A rule that applies to a request.
#[derive(Clone, Copy)]
pub(crate) struct Match<'a> {
    pub(crate) rule: &'a ActiveRule,
    pub(crate) bucket: &'a Bucket,
    /// The key for `bucket.limiter`. It means nothing outside this policy.
    pub(crate) key: u64,
    pub(crate) cost: u64,
}

/// Rules whose patterns match, each with the pattern.
type Hits = SmallVec<[(u32, u32); INLINE]>;

impl Rules {
    /// Visits each rule that applies to `request`.
    ///
    /// If the request is exempt or no rule applies, it visits none, counts the request
    /// and returns the verdict.
    #[inline(always)]
    pub(crate) fn select<'a>(
        &'a self,
        request: &Request<'_>,
        mut visit: impl FnMut(Match<'a>, &Key<'_>),
    ) -> Option<Verdict> {
        let mut exempt = self.exempt.covers(request);
        let mut hits = Hits::new();
        let mut buffer = Buffer::new();
        let mut clean: &[u8] = &[];
        if self.needs_path && !request.path.is_empty() {
            // Each kind has its own copy of `route`, so that a plain path stays in registers.
            if let Some(path) = Path::plain(request.path) {
                (exempt, clean) = (exempt | self.route(path, &mut hits), path.clean);
            } else {
                let path = Path::cleaned(request.path, &mut buffer);
                (exempt, clean) = (exempt | self.route(path, &mut hits), path.clean);
            }
        }
        let mut upper = Buffer::new();
        let method = upper_case(request.method, &mut upper);
        let address = request.ip.map(|ip| self.client.group(ip));

        let everywhere = self.everywhere.iter().map(|&i| (&self.rules[i], clean));
        let routed = hits.iter().map(|&(rule, pattern)| {
            let rule = &self.rules[rule as usize];
            (rule, &*rule.endpoints[pattern as usize])
        });
        let mut applied = false;
        for (rule, endpoint) in everywhere.chain(routed) {
            if !rule.methods.is_empty() && !rule.methods.iter().any(|m| m.is(Digest::of(method), method)) {
                continue;
            }
            let key = Key { by: &rule.by, request, address, method, endpoint };
            let Some(hash) = key.hash(&self.seed) else {
                continue;
            };
            applied = true;
            if exempt {
                rule.tally.add(Seat::mine(), Outcome::Exempt);
                continue;
            }
            let matched = Match {
                rule,
                bucket: rule.bucket(request.plan),
                key: hash,
                cost: request.cost.saturating_mul(rule.cost),
            };
            visit(matched, &key);
        }

        if !applied {
            let outcome = if exempt { Outcome::Exempt } else { Outcome::Allowed };
            self.unmatched.add(Seat::mine(), outcome);
        }
        (exempt || !applied).then_some(Verdict { exempt, ..Verdict::UNLIMITED })
    }

    /// Fills `hits` with each rule's best pattern for `path`, and tells whether the path is exempt.
    #[inline(always)]
    fn route(&self, path: Path<'_>, hits: &mut Hits) -> bool {
        let mut exempt = false;
        let mut visit = |route: &Route| match *route {
            Route::Rule(rule, pattern) => hits.push((rule, pattern)),
            Route::Exempt { closing_slash } => {
                exempt |= path.sent == Sent::Clean || (closing_slash && path.sent == Sent::ClosingSlash);
            }
        };
        self.routes.find(path.clean, &mut visit);
        if path.sent == Sent::Respelled {
            let mut other = Buffer::new();
            for reading in [Reading::Literal, Reading::Lenient] {
                path::spell(path.raw, reading, &mut other);
                if other[..] != *path.clean {
                    self.routes.find(&other, &mut visit);
                }
            }
        }
        if hits.len() > 1 {
            // Stable, so each rule's first pattern, the most specific, is the one that stays.
            hits.sort_by_key(|(rule, _)| *rule);
            hits.dedup_by_key(|(rule, _)| *rule);
        }
        exempt
    }

    /// The rule that decided `verdict`, which may come from another version of the policy.
    pub(crate) fn decider(&self, verdict: &Verdict) -> Option<&ActiveRule> {
        let decision = verdict.decision.as_ref()?;
        let same_place = self.rules.get(decision.index).into_iter();
        same_place.chain(&self.rules).find(|rule| rule.name == decision.name)
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.rules.iter();
        f.debug_map().entries(rules.map(|rule| (&rule.name, rule.buckets[0].quota))).finish()
    }
}

impl ActiveRule {
    #[inline]
    fn bucket(&self, plan: &[u8]) -> &Bucket {
        &self.buckets[self.place_of(plan).unwrap_or(0)]
    }

    /// The place of a plan among the buckets. No plan is the empty one.
    #[inline]
    pub(crate) fn place_of(&self, plan: &[u8]) -> Option<usize> {
        let name = |bucket: &Bucket| bucket.plan.as_deref().unwrap_or_default().as_bytes().cmp(plan);
        match (plan, &self.buckets[..]) {
            ([], _) => Some(0),
            (_, [_]) => None,
            _ => self.buckets.binary_search_by(name).ok(),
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
