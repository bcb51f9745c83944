//! Finds every pattern that matches a path, in one walk and without allocating.
//!
//! A router picks one best route and refuses routes that overlap, but a request is
//! subject to all the rules that match it.

use super::pattern::{Parameter, Segment};

/// A tree with one level for each segment. A match yields the values stored with the pattern.
#[derive(Debug)]
pub(super) struct Routes<T> {
    ends: Vec<T>,
    /// Sorted by length, then by bytes.
    texts: Vec<(Box<[u8]>, Self)>,
    parameters: Vec<(Parameter, Self)>,
    rest: Vec<T>,
}

impl<T> Routes<T> {
    pub(super) fn new(mut patterns: Vec<(Vec<Segment>, T)>) -> Self {
        /// The patterns come sorted, so a child that exists is the last one.
        fn child<K: PartialEq, T>(children: &mut Vec<(K, Routes<T>)>, key: K) -> &mut Routes<T> {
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
                    Segment::Text(text) => child(&mut node.texts, text.bytes),
                    Segment::Parameter(parameter) => child(&mut node.parameters, parameter),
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
    pub(super) fn find(&self, clean: &[u8], visit: &mut impl FnMut(&T)) {
        self.walk(if clean == b"/" { &[] } else { clean }, visit);
    }

    /// `path` is empty, or a slash and at least one segment.
    fn walk(&self, path: &[u8], visit: &mut impl FnMut(&T)) {
        let Some((_, path)) = path.split_first() else {
            return self.ends.iter().for_each(visit);
        };
        let end = path.iter().position(|&byte| byte == b'/');
        let (segment, below) = path.split_at(end.unwrap_or(path.len()));
        let text = (self.texts).binary_search_by(|(text, _)| (text.len(), &**text).cmp(&(segment.len(), segment)));
        if let Ok(found) = text {
            self.texts[found].1.walk(below, visit);
        }
        for (parameter, child) in &self.parameters {
            if parameter.matches(segment) {
                child.walk(below, visit);
            }
        }
        self.rest.iter().for_each(visit);
    }
}
