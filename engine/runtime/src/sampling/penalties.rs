//! The changes that biases and penalties make to a row of logits, kept up as a reply grows.

use crate::{Sampling, Token};
use std::collections::BTreeMap;
use std::ops::Range;
use strata_ops::sift::Change;

#[derive(Default, PartialEq)]
struct Entry {
    bias: f32,
    /// How often the token is among those that the repeat penalty looks at, and those that presence and frequency count.
    counts: [usize; 2],
}

pub(super) struct Penalties {
    entries: BTreeMap<Token, Entry>,
    /// The positions that each count covers.
    windows: [Range<usize>; 2],
    /// The tokens before the reply.
    prompt: usize,
    /// Whether no logit can rise.
    only_lowers: bool,
}

impl Penalties {
    pub(super) fn new(s: &Sampling, prompt: usize) -> Self {
        let mut entries = BTreeMap::<_, Entry>::new();
        s.logit_bias.iter().for_each(|&(token, bias)| entries.entry(token).or_default().bias += bias);
        let penalties_lower = s.repeat_penalty >= 1.0 && s.presence_penalty >= 0.0 && s.frequency_penalty >= 0.0;
        let only_lowers = penalties_lower && entries.values().all(|entry| entry.bias <= 0.0);
        Self { entries, windows: [0..0, 0..0], prompt, only_lowers }
    }

    /// Takes in what `history` has gained since the last call.
    pub(super) fn follow(&mut self, s: &Sampling, history: &[Token]) {
        let counted = s.reply_window.map_or(s.penalty_window, |window| window.min(history.len() - self.prompt));
        let is_counted = s.presence_penalty != 0.0 || s.frequency_penalty != 0.0;
        for (kind, (on, size)) in
            [(s.repeat_penalty != 1.0, s.penalty_window), (is_counted, counted)].into_iter().enumerate()
        {
            let new = history.len().saturating_sub(if on { size } else { 0 })..history.len();
            let old = std::mem::replace(&mut self.windows[kind], new.clone());
            for &token in &history[old.end.max(new.start)..] {
                self.entries.entry(token).or_default().counts[kind] += 1;
            }
            for token in &history[old.start..old.end.min(new.start)] {
                let entry = self.entries.get_mut(token).expect("it was counted");
                entry.counts[kind] -= 1;
                if *entry == Entry::default() {
                    self.entries.remove(token);
                }
            }
        }
    }

    /// Whether the best token of a row is sure to stay the best.
    pub(super) fn spare(&self, best: Token) -> bool {
        self.only_lowers && !self.entries.contains_key(&best)
    }

    pub(super) fn changes(&self, s: &Sampling) -> Vec<Change> {
        let change = |(&token, &Entry { bias, counts: [repeated, counted] })| Change {
            token,
            bias,
            divisor: if repeated > 0 { s.repeat_penalty } else { 1.0 },
            penalty: if counted > 0 { s.presence_penalty + s.frequency_penalty * counted as f32 } else { 0.0 },
        };
        self.entries.iter().map(change).collect()
    }
}

#[test]
fn following_a_reply_gives_what_counting_it_afresh_does() {
    let mut rng = strata_gguf::Rng::new(1);
    let history: Vec<Token> = (0..60).map(|_| rng.below(12) as Token).collect();
    for reply_window in [None, Some(3), Some(usize::MAX)] {
        let (repeat_penalty, frequency_penalty, logit_bias) = (1.5, 0.5, vec![(3, -1.0)]);
        let s = Sampling {
            repeat_penalty,
            frequency_penalty,
            logit_bias,
            penalty_window: 7,
            reply_window,
            ..Sampling::default()
        };
        let mut following = Penalties::new(&s, 20);
        for end in 20..history.len() {
            let mut fresh = Penalties::new(&s, 20);
            [&mut following, &mut fresh].into_iter().for_each(|it| it.follow(&s, &history[..end]));
            assert_eq!(following.changes(&s), fresh.changes(&s));
        }
    }
}
