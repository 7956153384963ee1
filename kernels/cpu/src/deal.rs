//! Shares out items among threads of any speed, in runs that are as long as can be.
//!
//! A core takes microseconds to bring a stream of weights up to speed, so each thread gets one run of neighbouring
//! items. A thread that has finished its own takes the far half of the longest that is left. A slow core, or one that
//! another program has taken, then holds the others up by one item at most, or by a few small ones.

use crate::pool::Apart;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// One item, as a thread takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    /// It is the first of these. The thread will take the others next, unless another gets there before.
    pub items: Range<usize>,
    /// Whether the thread did not come from the item before.
    pub starts_run: bool,
}

impl Turn {
    /// All of a run, in order.
    pub fn all(items: Range<usize>) -> impl Iterator<Item = Self> {
        items.clone().map(move |item| Self { items: item..items.end, starts_run: item == items.start })
    }

    /// The same as a turn among some items that hold it, counted from their start.
    pub fn within(&self, part: Range<usize>) -> Self {
        let items = self.items.start - part.start..self.items.end.min(part.end) - part.start;
        Self { starts_run: self.starts_run || items.start == 0, items }
    }

    /// Where the items are parts of `each`: its part, and its turn in that.
    pub fn split(&self, each: usize) -> (usize, Self) {
        let part = self.items.start / each;
        (part, self.within(part * each..(part + 1) * each))
    }
}

/// The items that each hand has yet to take. Only one thread at a time plays a hand.
#[derive(Default)]
pub struct Deal {
    hands: Vec<Apart<AtomicU64>>,
    /// The most items that a hand claims at once.
    grain: usize,
}

/// Claiming takes about as long as reading a hundredth of this.
const GRAIN_BYTES: usize = 48 << 10;

fn pack(items: Range<usize>) -> u64 {
    (items.end as u64) << 32 | items.start as u64
}

fn unpack(word: u64) -> Range<usize> {
    word as u32 as usize..(word >> 32) as usize
}

impl Deal {
    /// Deals `0..items` out evenly, among at most `hands`. Each is as much work as reading `bytes`.
    pub fn reset(&mut self, items: usize, bytes: usize, hands: usize) {
        assert!(items <= u32::MAX as usize, "{items} items are too many for one deal");
        let hands = hands.min(items);
        self.grain = (GRAIN_BYTES / bytes.max(1)).max(1);
        self.hands.clear();
        self.hands.extend((0..hands).map(|hand| Apart(pack(hand * items / hands..(hand + 1) * items / hands).into())));
    }

    pub fn hands(&self) -> usize {
        self.hands.len()
    }

    /// The hand of a task. If there is one for each thread, it is the thread's own, whose start it can fetch beforehand.
    pub fn hand_of(&self, task: usize, thread: usize, threads: usize) -> usize {
        if self.hands() == threads { thread } else { task }
    }

    /// How each thread starts, if each has [its own hand](Self::hand_of). Otherwise that is not known, and there are none.
    pub fn first_turns(&self, threads: usize) -> impl Iterator<Item = Turn> {
        let own = if self.hands() == threads { &self.hands[..] } else { &[] };
        own.iter().map(|hand| Turn { items: unpack(hand.0.load(Relaxed)), starts_run: true })
    }

    /// What one hand takes. Every item is in the turns of exactly one.
    pub fn turns(&self, hand: usize) -> impl Iterator<Item = Turn> {
        let (own, mut next) = (&self.hands[hand].0, None);
        // Claims shrink toward the end of a run, so that some of it is left to steal.
        let claimed = move |left: &Range<usize>| left.start..left.start + self.grain.min(left.len().div_ceil(2));
        let rest = move |left: &Range<usize>| pack(claimed(left).end..left.end);
        let claims = std::iter::from_fn(move || {
            let kept = own.try_update(Relaxed, Relaxed, |word| {
                Some(unpack(word)).filter(|it| !it.is_empty()).map(|it| rest(&it))
            });
            kept.map(unpack).ok().or_else(|| self.steal().inspect(|left| own.store(rest(left), Relaxed)))
        });
        claims
            .flat_map(move |left| claimed(&left).map(move |item| item..left.end))
            .map(move |items| Turn { starts_run: next.replace(items.start + 1) != Some(items.start), items })
    }

    fn steal(&self) -> Option<Range<usize>> {
        loop {
            let hands = self.hands.iter().map(|hand| (&hand.0, hand.0.load(Relaxed)));
            let (hand, word) = hands.max_by_key(|&(_, word)| unpack(word).len())?;
            let left = Some(unpack(word)).filter(|left| !left.is_empty())?;
            let middle = left.start + left.len() / 2;
            if hand.compare_exchange(word, pack(left.start..middle), Relaxed, Relaxed).is_ok() {
                return Some(middle..left.end);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pool;
    use std::sync::atomic::AtomicUsize;

    /// Gives the time at which the last hand ends, and how many runs were started. A hand takes `costs[hand]` for an item.
    fn simulate(items: usize, costs: &[usize]) -> (usize, usize) {
        let mut deal = Deal::default();
        deal.reset(items, GRAIN_BYTES, costs.len());
        let mut hands: Vec<_> = costs.iter().enumerate().map(|(hand, cost)| (0, cost, deal.turns(hand))).collect();
        let (mut end, mut runs) = (0, 0);
        while let Some(first) = (0..hands.len()).min_by_key(|&hand| hands[hand].0) {
            let (time, cost, turns) = &mut hands[first];
            match turns.next() {
                Some(turn) => (*time, runs) = (*time + *cost, runs + usize::from(turn.starts_run)),
                None => end = end.max(hands.remove(first).0),
            }
        }
        (end, runs)
    }

    #[test]
    fn equal_cores_take_one_run_each() {
        assert_eq!(simulate(48, &[1; 6]), (8, 6));
    }

    #[test]
    fn slow_cores_hold_the_others_up_by_one_item_at_most() {
        // Six fast cores and eight at a third of their speed take 26 items in 3 units of time.
        let costs = [[1; 6].as_slice(), &[3; 8]].concat();
        for thirds in [2, 10, 100] {
            let (end, _) = simulate(26 * thirds, &costs);
            assert!(end <= 3 * thirds + 3, "{end} for {thirds}");
        }
    }

    #[test]
    fn every_item_is_taken_once() {
        let (pool, mut deal) = (Pool::new(8), Deal::default());
        for items in (0..300).map(|round| round * 7 % 201) {
            let takings: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
            deal.reset(items, GRAIN_BYTES / (1 + items % 9), 8);
            pool.run_on_threads(deal.hands(), &|task, thread| {
                let hand = deal.hand_of(task, thread, pool.threads());
                deal.turns(hand).for_each(|turn| _ = takings[turn.items.start].fetch_add(1, Relaxed));
            });
            assert!(takings.iter().all(|takings| takings.load(Relaxed) == 1));
        }
    }
}
