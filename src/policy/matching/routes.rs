//! Finds every pattern that matches a path, in one walk and without allocating.
//!
//! A router picks one best route and refuses routes that overlap, but a request is
//! subject to all the rules that match it.

use super::pattern::{Parameter, Segment};
use super::text::{Digest, Text};

/// Up to this many children, trying each is faster than a binary search.
pub(super) const FEW: usize = 8;

/// A tree with one level for each segment. A match yields the values stored with the pattern.
#[derive(Debug)]
pub(crate) struct Routes<T> {
    ends: Vec<T>,
    /// Sorted.
    pub(super) texts: Vec<(Text, Self)>,
    pub(super) parameters: Vec<(Parameter, Self)>,
    rest: Vec<T>,
}

/// Where a walk ends.
enum Found<'a, T> {
    /// At the node of the path's last segment.
    Node(&'a Routes<T>),
    /// At patterns that take all the rest.
    Rest(&'a [T]),
}

impl<T> Found<'_, T> {
    #[inline(always)]
    fn values(&self) -> &[T] {
        match self {
            Self::Node(node) => &node.ends,
            Self::Rest(values) => values,
        }
    }
}

impl<T> Routes<T> {
    pub(crate) fn new(mut patterns: Vec<(Vec<Segment>, T)>) -> Self {
        /// The patterns come sorted, so a child that exists is the last one.
        fn open<K: PartialEq, T>(children: &mut Vec<(K, Routes<T>)>, key: K) -> &mut Routes<T> {
            if children.last().is_none_or(|(last, _)| *last != key) {
                children.push((key, Routes::empty()));
            }
            let last = children.len() - 1;
            &mut children[last].1
        }

        patterns.sort_by(|a, b| a.0.cmp(&b.0));
        let mut root = Self::empty();
        'patterns: for (segments, value) in patterns {
            let mut node = &mut root;
            for segment in segments {
                node = match segment {
                    Segment::Text(text) => open(&mut node.texts, text),
                    Segment::Parameter(parameter) => open(&mut node.parameters, parameter),
                    Segment::Rest => {
                        node.rest.push(value);
                        continue 'patterns;
                    }
                };
            }
            node.ends.push(value);
        }
        root
    }

    fn empty() -> Self {
        Self { ends: Vec::new(), texts: Vec::new(), parameters: Vec::new(), rest: Vec::new() }
    }

    /// Visits the values of the patterns that match a clean path, the most specific first.
    #[inline]
    pub(crate) fn find(&self, clean: &[u8], visit: &mut impl FnMut(&T)) {
        self.walk(if clean == b"/" { &[] } else { clean }, &mut |found| found.values().iter().for_each(&mut *visit));
    }

    /// The same for the path without a format suffix, such as `.json`, which can start at any dot of its last
    /// segment.
    pub(crate) fn find_without_suffix(&self, clean: &[u8], visit: &mut impl FnMut(&T)) {
        let (parent, last) = clean.split_at(clean.iter().rposition(|&byte| byte == b'/').unwrap_or(0));
        let stems = || (2..last.len()).rev().filter(|&dot| last[dot] == b'.').map(|dot| &last[1..dot]);
        if stems().next().is_none() {
            return;
        }
        self.walk(parent, &mut |found| {
            if let Found::Node(node) = found {
                let texts = stems().filter_map(|stem| child(&node.texts, stem));
                let parameters = node.parameters.iter().filter(|(parameter, _)| stems().any(|s| parameter.matches(s)));
                texts.chain(parameters.map(|(_, child)| child)).flat_map(|child| &child.ends).for_each(&mut *visit);
            }
        });
    }

    /// `path` is empty, or a slash and at least one segment.
    fn walk(&self, mut path: &[u8], visit: &mut impl FnMut(Found<'_, T>)) {
        let mut node = self;
        while let [_, after @ ..] = path {
            let end = after.iter().position(|&byte| byte == b'/');
            let (segment, below) = after.split_at(end.unwrap_or(after.len()));
            // Most nodes have one way on, which needs no recursion.
            node = match (child(&node.texts, segment), &node.parameters[..], &node.rest[..]) {
                (Some(child), [], []) => child,
                (None, [(parameter, child)], []) if parameter.matches(segment) => child,
                (text, parameters, rest) => {
                    let matching = parameters.iter().filter(|(parameter, _)| parameter.matches(segment));
                    for child in text.into_iter().chain(matching.map(|(_, child)| child)) {
                        child.walk(below, visit);
                    }
                    return visit(Found::Rest(rest));
                }
            };
            path = below;
        }
        visit(Found::Node(node));
    }
}

/// The child of `segment` among `texts`, which are sorted.
#[inline(always)]
pub(super) fn child<'a, N>(texts: &'a [(Text, N)], segment: &[u8]) -> Option<&'a N> {
    let digest = Digest::of(segment);
    let found = match texts.len() {
        ..=FEW => texts.iter().find(|(text, _)| text.is(digest, segment))?,
        _ => &texts[texts.binary_search_by(|(text, _)| text.order(digest, segment)).ok()?],
    };
    Some(&found.1)
}
