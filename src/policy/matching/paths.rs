//! What a request's path means to a policy: which rules' patterns it matches, and whether it is exempt.
//!
//! A rule must catch every spelling that some server gives to the same handler. An exemption must cover
//! none but the one that was written.

use smallvec::SmallVec;

use super::path::{self, Buffer, Reading, Sent, fold_case};
use super::pattern::Pattern;
use super::routes::Routes;
use super::shortcuts::Shortcuts;

/// How many matching patterns a check holds without allocating.
const INLINE: usize = 16;

/// Rules whose patterns match, in order, each with the place of its best pattern.
pub(crate) type Hits = SmallVec<[(u32, u32); INLINE]>;

/// What a pattern in the tree is for.
#[derive(Clone, Copy, Debug)]
enum Route {
    Exempt {
        closing_slash: bool,
    },
    /// A rule, and which of its patterns.
    Rule(u32, u32),
    /// The same, in the case in which it was written, if the rule has it in another case too. Each keeps its
    /// own `endpoint`.
    Twin(u32, u32),
}

/// What a path matches.
pub(crate) struct Matches {
    pub(crate) hits: Box<[(u32, u32)]>,
    pub(crate) exempt: bool,
}

/// The patterns of all rules and exemptions.
pub(crate) struct Paths {
    routes: Routes<Route>,
    shortcuts: Shortcuts<Matches>,
    /// Whether rules' patterns match in any letter case.
    fold_rules: bool,
    /// Whether exemptions do so too, and clean paths are in lower case.
    fold_all: bool,
}

impl Paths {
    /// `ignore_case` is the setting, if it was given. The patterns were parsed in lower case if it is true.
    pub(crate) fn new<'a>(
        exempt: Vec<Pattern>,
        rules: impl Iterator<Item = &'a [Pattern]>,
        ignore_case: Option<bool>,
    ) -> Self {
        let mut routes = Vec::new();
        for Pattern { segments, closing_slash } in exempt {
            routes.push((segments, Route::Exempt { closing_slash }));
        }
        for (rule, patterns) in (0..).zip(rules) {
            let mut own: Vec<_> = (0..).zip(patterns).collect();
            if ignore_case.is_some() {
                routes.extend(own.iter().map(|(at, pattern)| (pattern.segments.clone(), Route::Rule(rule, *at))));
                continue;
            }
            // Among twins, the one in lower case stands for every spelling that was not written.
            own.sort_by_cached_key(|(_, pattern)| (pattern.folded(), pattern.folded() != pattern.segments));
            own.dedup_by(|(_, a), (_, b)| a.segments == b.segments);
            for twins in own.chunk_by(|(_, a), (_, b)| a.folded() == b.folded()) {
                routes.push((twins[0].1.folded(), Route::Rule(rule, twins[0].0)));
                routes.extend(twins[1..].iter().map(|(at, twin)| (twin.segments.clone(), Route::Twin(rule, *at))));
            }
        }
        let paths = Self {
            routes: Routes::new(routes),
            shortcuts: Shortcuts::NONE,
            fold_rules: ignore_case != Some(false),
            fold_all: ignore_case == Some(true),
        };
        // Long lists are not kept, or memory would grow with the square of the patterns.
        let matches = |path: &[u8]| {
            let mut hits = Hits::new();
            let (_, exempt) = paths.find(path, &mut Buffer::new(), &mut hits);
            (hits.len() <= INLINE).then(|| Matches { hits: hits[..].into(), exempt })
        };
        Self { shortcuts: Shortcuts::new(&paths.routes, &[], &matches), ..paths }
    }

    /// What [`find`](Self::find) would find, if the target is one of the usual.
    #[inline(always)]
    pub(crate) fn find_usual<'a>(&self, target: &'a [u8]) -> Option<(&'a [u8], &Matches)> {
        self.shortcuts.find(target).filter(|(path, _)| !(self.fold_all && may_have_capitals(path)))
    }

    /// Fills `hits` for a request target. Returns its clean path, and whether that is exempt.
    #[inline(never)]
    pub(crate) fn find<'a>(&self, target: &'a [u8], buffer: &'a mut Buffer, hits: &mut Hits) -> (&'a [u8], bool) {
        let found = self.find_in_every_reading(target, buffer, hits);
        if hits.len() > 1 {
            // Stable, so each rule's first pattern, the most specific, is the one that stays.
            hits.sort_by_key(|(rule, _)| *rule);
            hits.dedup_by_key(|(rule, _)| *rule);
        }
        found
    }

    fn find_in_every_reading<'a>(&self, target: &'a [u8], buffer: &'a mut Buffer, hits: &mut Hits) -> (&'a [u8], bool) {
        let (clean, sent) = match path::plain(target) {
            Some(clean) if !(self.fold_all && may_have_capitals(clean)) => (clean, Sent::Clean),
            _ => {
                let sent = path::clean(target, buffer);
                if self.fold_all {
                    fold_case(buffer);
                }
                (&buffer[..], sent)
            }
        };

        let needs_folding = self.fold_rules && may_have_capitals(clean);
        let mut exempt = false;
        self.routes.find(clean, &mut |route| match *route {
            Route::Rule(..) if needs_folding => {}
            Route::Rule(rule, pattern) | Route::Twin(rule, pattern) => hits.push((rule, pattern)),
            Route::Exempt { closing_slash } => {
                exempt |= sent == Sent::Clean || (closing_slash && sent == Sent::ClosingSlash);
            }
        });

        let mut hit = |route: &Route| {
            if let Route::Rule(rule, pattern) = *route {
                hits.push((rule, pattern));
            }
        };
        let (mut folded, mut other) = (Buffer::new(), Buffer::new());
        let mut standard = clean;
        if needs_folding {
            folded.extend_from_slice(clean);
            fold_case(&mut folded);
            standard = &folded;
            self.routes.find(standard, &mut hit);
        }
        if sent == Sent::Respelled || target.contains(&b'#') {
            for reading in Reading::OTHERS {
                reading.spell(target, &mut other);
                if self.fold_rules {
                    fold_case(&mut other);
                }
                if other[..] != *standard {
                    self.routes.find(&other, &mut hit);
                    self.routes.find_without_suffix(&other, &mut hit);
                }
            }
        }
        self.routes.find_without_suffix(standard, &mut hit);
        (clean, exempt)
    }
}

fn may_have_capitals(path: &[u8]) -> bool {
    path.iter().fold(false, |found, byte| found | byte.is_ascii_uppercase() | !byte.is_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortcut_gives_the_answer_of_the_long_way() {
        const SEGMENTS: [&str; 9] = ["a", "b", "A", "a.b", "ab", "{x}", "{x}", "a{x}", "{*rest}"];
        const PIECES: [&str; 14] = ["/a", "/a", "/b", "/A", "/c", "/", ".", ".b", "b", "B", "?", "#", ";", "%61"];
        let (rng, mut taken) = (&mut fastrand::Rng::with_seed(1), 0);
        for _ in 0..300 {
            let ignore_case = [None, None, Some(true), Some(false)][rng.usize(..4)];
            let mut patterns = |most| {
                let pattern = |_| {
                    let segments = Vec::from_iter((0..rng.usize(..4)).map(|_| SEGMENTS[rng.usize(..SEGMENTS.len())]));
                    Pattern::parse(&format!("/{}", segments.join("/")), ignore_case == Some(true)).ok()
                };
                Vec::from_iter((0..most).filter_map(pattern))
            };
            let (exempt, rules) = (patterns(1), [patterns(2), patterns(1)]);
            let paths = Paths::new(exempt, rules.iter().map(|rule| &rule[..]), ignore_case);
            for _ in 0..200 {
                let target = String::from_iter((0..rng.usize(1..6)).map(|_| PIECES[rng.usize(..PIECES.len())]));
                let Some((path, matches)) = paths.find_usual(target.as_bytes()) else { continue };
                let (mut buffer, mut hits) = (Buffer::new(), Hits::new());
                let found = paths.find(target.as_bytes(), &mut buffer, &mut hits);
                assert_eq!(((path, matches.exempt), &*matches.hits), (found, &hits[..]), "{target} in {rules:?}");
                taken += 1;
            }
        }
        assert!(taken > 3_000, "{taken}");
    }
}
