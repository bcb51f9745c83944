//! Path patterns as people write them: `/users/{id}`, `/files/{name}.pdf`, `/api/{*rest}`.

use std::cmp::Reverse;

use percent_encoding::percent_decode;

use super::path::{Buffer, fold_case};
use super::text::Text;
use crate::policy::error::quoted;

/// Bounds the depth of the recursion that matches a path.
const MOST_SEGMENTS: usize = 64;

/// Ordered from the most specific to the least.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Segment {
    Text(Text),
    Parameter(Parameter),
    /// One or more segments.
    Rest,
}

/// At least one byte between a prefix and a suffix, each of which may be empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Parameter {
    fixed: Reverse<usize>,
    prefix: Box<[u8]>,
    suffix: Box<[u8]>,
}

impl Parameter {
    fn new(prefix: Box<[u8]>, suffix: Box<[u8]>) -> Self {
        Self { fixed: Reverse(prefix.len() + suffix.len()), prefix, suffix }
    }

    #[inline]
    pub(super) fn matches_all(&self) -> bool {
        self.fixed.0 == 0
    }

    #[inline]
    pub(crate) fn matches(&self, segment: &[u8]) -> bool {
        self.matches_all()
            || (segment.len() > self.fixed.0 && segment.starts_with(&self.prefix) && segment.ends_with(&self.suffix))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    pub(crate) segments: Vec<Segment>,
    /// Whether it was written with a closing slash, which only an exemption heeds.
    pub(crate) closing_slash: bool,
}

impl Pattern {
    pub(crate) fn parse(text: &str, ignore_case: bool) -> Result<Self, String> {
        let text = text.trim();
        Self::read(text, ignore_case).map_err(|why| format!("bad path pattern {}: {why}", quoted(text)))
    }

    fn read(text: &str, ignore_case: bool) -> Result<Self, String> {
        if text.contains("://") {
            return Err("write only the path, without scheme or host".into());
        }
        if let Some((path, _)) = text.split_once(['?', '#']) {
            return Err(format!("queries are not matched; did you mean {}?", quoted(path)));
        }
        let written: Vec<&str> = text.split('/').filter(|s| !s.is_empty()).collect();
        if written.len() > MOST_SEGMENTS {
            return Err(format!("it has more than {MOST_SEGMENTS} segments"));
        }
        let last = written.len().saturating_sub(1);
        let mended: Vec<String> =
            (written.iter().enumerate()).map(|(i, segment)| translate(segment, i == last)).collect();
        let suggest = |why| {
            let mended = format!("/{}", mended.join("/"));
            Err(format!("{why}; did you mean {}?", quoted(&mended)))
        };
        if mended != written {
            return suggest("a segment that varies is {name}, and all the rest is {*rest}");
        }
        if !text.starts_with('/') {
            return suggest("it must start with a slash");
        }
        let segments = (written.iter().enumerate())
            .map(|(i, written)| segment(written, i == last, ignore_case))
            .collect::<Result<_, _>>()?;
        Ok(Self { segments, closing_slash: text.ends_with('/') })
    }

    /// The segments in lower case.
    pub(super) fn folded(&self) -> Vec<Segment> {
        let fold = |text: &[u8]| {
            let mut text = Buffer::from_slice(text);
            fold_case(&mut text);
            text[..].into()
        };
        let folded = self.segments.iter().map(|segment| match segment {
            Segment::Text(text) => Segment::Text(Text::new(fold(&text.bytes))),
            Segment::Parameter(p) => Segment::Parameter(Parameter::new(fold(&p.prefix), fold(&p.suffix))),
            Segment::Rest => Segment::Rest,
        });
        folded.collect()
    }

    /// The pattern without its parameters' names, to stand for it in a bucket's key.
    pub(crate) fn identity(&self) -> Box<[u8]> {
        let mut out = Vec::new();
        for segment in &self.segments {
            out.push(b'/');
            match segment {
                Segment::Text(text) => out.extend(&text.bytes),
                Segment::Parameter(p) => out.extend([&p.prefix[..], b"{}", &p.suffix].concat()),
                Segment::Rest => out.extend(b"{*}"),
            }
        }
        if out.is_empty() {
            out.push(b'/');
        }
        out.into()
    }
}

/// Turns other routers' wildcards into ours, and leaves any other segment as it is.
fn translate(segment: &str, last: bool) -> String {
    let angled = segment.strip_prefix('<').and_then(|s| s.strip_suffix('>'));
    if let Some(name) = segment.strip_prefix(':').or(angled) {
        return format!("{{{}}}", name.rsplit(':').next().unwrap_or(name));
    }
    if let Some(name) = segment.strip_suffix("...}").and_then(|s| s.strip_prefix('{')) {
        return format!("{{*{name}}}");
    }
    if segment.contains('{') || !segment.contains('*') {
        return segment.into();
    }
    let is_rest = segment.starts_with('*') && !segment.trim_start_matches('*').contains('.');
    match last && is_rest {
        true => "{*rest}".into(),
        false => segment.replace("**", "*").replace('*', "{name}"),
    }
}

fn segment(written: &str, last: bool, ignore_case: bool) -> Result<Segment, String> {
    let Some((prefix, after)) = written.split_once('{') else {
        let bytes = literal(written, ignore_case)?;
        if matches!(&*bytes, b"." | b"..") {
            return Err("paths are matched after . and .. are resolved; leave them out".into());
        }
        return Ok(Segment::Text(Text::new(bytes)));
    };
    let Some((name, suffix)) = after.split_once('}') else {
        let closed = quoted(&format!("{written}}}"));
        return Err(format!("a brace is never closed; did you mean {closed}?"));
    };
    let bare = name.strip_prefix('*').unwrap_or(name).trim();
    if bare.is_empty() || !bare.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
        return Err("braces hold only a name, as in {id} or {*rest}".into());
    }
    if name.starts_with('*') {
        return match last && prefix.is_empty() && suffix.is_empty() {
            true => Ok(Segment::Rest),
            false => Err(format!("{{*{bare}}} must be the whole last segment; did you mean {{{bare}}}?")),
        };
    }
    Ok(Segment::Parameter(Parameter::new(literal(prefix, ignore_case)?, literal(suffix, ignore_case)?)))
}

/// Decodes fixed text as a request's path is decoded.
fn literal(written: &str, ignore_case: bool) -> Result<Box<[u8]>, String> {
    if written.contains('{') {
        return Err("a segment takes only one {name}".into());
    }
    if written.contains('}') {
        return Err("a brace is never opened".into());
    }
    let mut bytes: Buffer = percent_decode(written.as_bytes()).collect();
    if bytes.contains(&b'/') {
        return Err("%2F counts as a slash; write / in its place".into());
    }
    if ignore_case {
        fold_case(&mut bytes);
    }
    Ok(bytes[..].into())
}
