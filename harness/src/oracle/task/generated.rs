//! The built-in task. A program makes its questions, so every label is computed.
//!
//! Each question follows two solved ones of its kind. Looking a number up in a list is what a lossy KV cache hurts first.

use super::Question;
use regex_lite::Regex;
use strata_gguf::Rng;

const THINGS: [&str; 24] = [
    "anchor", "basket", "candle", "drum", "engine", "feather", "glove", "hammer", "island", "jacket", "kettle",
    "ladder", "mirror", "needle", "orange", "pencil", "quilt", "rocket", "saddle", "tunnel", "umbrella", "violin",
    "window", "zebra",
];

/// `count` different numbers from `least` up to nine times that.
fn distinct(rng: &mut Rng, count: usize, least: usize) -> Vec<usize> {
    let mut all: Vec<_> = (least..10 * least).collect();
    (0..count).map(|_| all.swap_remove(rng.below(all.len()))).collect()
}

/// What opens the prompt, three questions with their answers, and the choices for the last.
type Draft = (String, [(String, usize); 3], Vec<usize>);

fn lookup(rng: &mut Rng) -> Draft {
    let numbers = distinct(rng, THINGS.len(), 100);
    let list = THINGS.iter().zip(&numbers).map(|(thing, number)| format!("The {thing} is in room {number}.\n"));
    let mut left: Vec<_> = THINGS.iter().zip(&numbers).collect();
    let asked = [(); 3].map(|()| {
        let (thing, &number) = left.swap_remove(rng.below(left.len()));
        (format!("Q: In which room is the {thing}?\nA: Room"), number)
    });
    (list.collect::<String>() + "\n", asked, Vec::new())
}

fn sum(rng: &mut Rng) -> Draft {
    let asked = [(); 3].map(|()| {
        let (a, b) = (10 + rng.below(40), 10 + rng.below(40));
        (format!("{a} + {b} ="), a + b)
    });
    let mut choices: Vec<_> = [0, 1, 10, 11].map(|step| asked[2].1 + step).into();
    let shift = [0, 1, 10, 11][rng.below(4)];
    choices.iter_mut().for_each(|choice| *choice -= shift);
    (String::new(), asked, choices)
}

fn largest(rng: &mut Rng) -> Draft {
    let mut last = Vec::new();
    let asked = [(); 3].map(|()| {
        last = distinct(rng, 4, 10);
        let listed: Vec<_> = last.iter().map(usize::to_string).collect();
        (format!("The largest of {} is", listed.join(", ")), last.iter().copied().fold(0, usize::max))
    });
    (String::new(), asked, last)
}

pub fn questions(seed: u64, count: usize) -> Vec<Question> {
    let kinds = [("lookup", lookup as fn(&mut Rng) -> Draft), ("sum", sum), ("largest", largest)];
    let number = Regex::new(r"\d+").ok();
    let question = |index: usize| {
        let (kind, draft) = kinds[index % kinds.len()];
        let (opening, [solved @ .., (asked, answer)], choices) = draft(&mut Rng::new(seed).fork(index as u64));
        Question {
            id: format!("{kind} {}", index / kinds.len() + 1),
            prompt: opening + &solved.map(|(asked, answer)| format!("{asked} {answer}\n")).concat() + &asked,
            choices: choices.iter().map(usize::to_string).collect(),
            answers: vec![answer.to_string()],
            pattern: number.clone(),
        }
    };
    (0..count).map(question).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_label_follows_from_its_prompt() {
        let (digits, thing) = (Regex::new(r"\d+").unwrap(), Regex::new(r"the (\w+)\?\nA: Room$").unwrap());
        for Question { id, prompt, choices, answers, .. } in questions(7, 90) {
            let last = prompt.lines().last().unwrap();
            let numbers = digits.find_iter(last).map(|found| found.as_str().parse::<usize>().unwrap());
            let is_right = match id.split(' ').next().unwrap() {
                "sum" => numbers.sum::<usize>().to_string() == answers[0],
                "largest" => numbers.max().unwrap().to_string() == answers[0],
                _ => prompt.contains(&format!("{} is in room {}.", &thing.captures(&prompt).unwrap()[1], answers[0])),
            };
            let offered = choices.iter().filter(|choice| **choice == answers[0]).count();
            assert!(is_right && offered == choices.len().min(1), "{prompt} {answers:?} {choices:?}");
        }
    }
}
