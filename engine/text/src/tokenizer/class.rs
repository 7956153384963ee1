//! The Unicode categories that words are split on.

use std::sync::LazyLock;

use regex_syntax::hir::{self, HirKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Letter,
    Mark,
    Number,
    Punctuation,
    Symbol,
    Space,
    Other,
}

static RANGES: LazyLock<Vec<(char, char, Class)>> = LazyLock::new(|| {
    use Class::*;
    let mut ranges = Vec::new();
    for (pattern, class) in [
        (r"\p{L}", Letter),
        (r"\p{M}", Mark),
        (r"\p{N}", Number),
        (r"\p{P}", Punctuation),
        (r"\p{S}", Symbol),
        (r"\s", Space),
    ] {
        let Ok(HirKind::Class(hir::Class::Unicode(set))) = regex_syntax::parse(pattern).map(hir::Hir::into_kind) else {
            unreachable!("{pattern} is a Unicode class")
        };
        ranges.extend(set.iter().map(|range| (range.start(), range.end(), class)));
    }
    ranges.sort_unstable_by_key(|range| range.0);
    ranges
});

pub(super) fn class(c: char) -> Class {
    match c {
        'a'..='z' | 'A'..='Z' => Class::Letter,
        ' ' => Class::Space,
        _ => match RANGES.get(RANGES.partition_point(|range| range.1 < c)) {
            Some(&(start, _, class)) if start <= c => class,
            _ => Class::Other,
        },
    }
}
