//! How hard a model is asked to reason.

use std::fmt;
use std::str::FromStr;

/// A level of reasoning. A template gets the nearest one that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Effort {
    /// No reasoning, where it can be switched off.
    None,
    /// The same.
    Minimal,
    /// `low`.
    Low,
    /// `medium`.
    Medium,
    /// `high`.
    High,
    /// `xhigh`.
    XHigh,
    /// `max`.
    Max,
}

const LEVELS: [(Effort, &str); 7] = [
    (Effort::None, "none"),
    (Effort::Minimal, "minimal"),
    (Effort::Low, "low"),
    (Effort::Medium, "medium"),
    (Effort::High, "high"),
    (Effort::XHigh, "xhigh"),
    (Effort::Max, "max"),
];

impl Effort {
    /// The name that clients and templates know.
    pub fn name(self) -> &'static str {
        LEVELS[self as usize].1
    }

    /// The levels that a template takes, from what it renders for each name.
    pub(super) fn taken(render: impl Fn(&str) -> Option<String>) -> Vec<Self> {
        let fallback = render("unknown");
        let (mut taken, mut others) = (Vec::new(), Vec::new());
        let mut unlike = String::new();
        for (level, name) in LEVELS {
            match render(name) {
                None => {}
                same if same == fallback => others.push(level),
                Some(own) => {
                    taken.push(level);
                    unlike = own;
                }
            }
        }
        // What it does with other names is a level too. GLM's template says which; else it is taken for medium.
        if let Some(fallback) = fallback.filter(|_| !taken.is_empty()) {
            let count = |text: &str, level: Self| {
                text.split(|c: char| !c.is_alphabetic()).filter(|word| word.eq_ignore_ascii_case(level.name())).count()
            };
            let named = others.iter().copied().find(|&level| count(&fallback, level) > count(&unlike, level));
            taken.extend(named.or(others.contains(&Self::Medium).then_some(Self::Medium)));
        }
        taken
    }

    /// Of two that are as near, the higher. A request to reason never gets `none`.
    pub(super) fn nearest(self, taken: &[Self]) -> Option<Self> {
        let levels = taken.iter().copied().filter(|&level| level != Self::None || self <= Self::Minimal);
        levels.min_by_key(|&level| ((level as u8).abs_diff(self as u8), level < self))
    }
}

impl fmt::Display for Effort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Effort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = LEVELS.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        let unknown =
            || format!("{text:?} is no level of effort; use one of {}", LEVELS.map(|(_, name)| name).join(", "));
        found.map(|&(level, _)| level).ok_or_else(unknown)
    }
}
