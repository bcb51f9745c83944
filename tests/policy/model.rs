//! Random policies and paths against a plain model that tries every pattern in turn.

use std::collections::HashMap;

use fastrand::Rng;

use super::*;

fn pick<'a>(rng: &mut Rng, words: &[&'a str], lengths: std::ops::Range<usize>) -> Vec<&'a str> {
    (0..rng.usize(lengths)).map(|_| words[rng.usize(..words.len())]).collect()
}

fn matches(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        ([], []) | (["{*rest}"], [_, ..]) => true,
        ([want, pattern @ ..], [is, path @ ..]) => {
            (want == is || *want == "{x}" || (*want == "a{x}" && *is == "ab")) && matches(pattern, path)
        }
        _ => false,
    }
}

/// Another spelling that every server reads as the same path.
fn respell(rng: &mut Rng, segments: &[&str]) -> String {
    let mut text = String::new();
    for segment in segments {
        text += "/";
        text.extend(segment.bytes().map(|b| if rng.bool() { format!("%{b:02x}") } else { char::from(b).into() }));
    }
    text + ["/", "/?a=/b", "?"][rng.usize(..3)]
}

#[test]
fn verdicts_equal_the_model() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let mut rules = Vec::new();
        let mut text = String::new();
        for name in 0..rng.usize(1..24) {
            let mut patterns = Vec::new();
            for _ in 0..rng.usize(..4) {
                patterns
                    .push([pick(rng, &["a", "b", "ab", "{x}", "a{x}"], 0..3), pick(rng, &["{*rest}"], 0..2)].concat());
            }
            let (by_user, limit) = (rng.bool(), rng.u64(5..120));
            let list: Vec<_> = patterns.iter().map(|pattern| format!("/{}", pattern.join("/"))).collect();
            let scope = if list.is_empty() { String::new() } else { format!("paths = {list:?}") };
            text += &rule(&name.to_string(), if by_user { "'user'" } else { "" }, &format!("{limit}/day"), &scope);
            rules.push((patterns, by_user, limit));
        }

        let policy = frozen(&text);
        let mut used = HashMap::new();
        for _ in 0..100 {
            let segments = pick(rng, &["a", "b", "ab", "c"], 0..4);
            let (name, cost) = (["", "u", "v"][rng.usize(..3)], rng.u64(1..4));
            let buckets: Vec<_> = (rules.iter().enumerate())
                .filter(|(_, (patterns, ..))| patterns.is_empty() || patterns.iter().any(|p| matches(p, &segments)))
                .filter(|(_, (_, by_user, _))| !(*by_user && name.is_empty()))
                .map(|(i, (_, by_user, limit))| ((i, by_user.then_some(name)), limit))
                .collect();
            let room = buckets.iter().map(|(key, limit)| *limit - used.get(key).unwrap_or(&0)).min();
            let expected = room.map(|room| room.checked_sub(cost));
            if expected.flatten().is_some() {
                buckets.iter().for_each(|(key, _)| *used.entry(*key).or_insert(0) += cost);
            }

            let target = if rng.bool() { respell(rng, &segments) } else { format!("/{}", segments.join("/")) };
            let answer = policy.check(&user(name).path(&target).cost(cost)).answer();
            assert_eq!(answer.map(|a| a.ok().map(|a| a.remaining())), expected, "seed {seed}, {target}\n{text}");
        }
    }
}
