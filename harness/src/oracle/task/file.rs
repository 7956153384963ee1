//! Reads a task's JSONL file.

use super::Question;
use regex_lite::Regex;
use serde::Deserialize;
use serde_json::Value;

const SHAPE: &str = r#"each line is like {"prompt": "2 + 2 =", "answer": "4"}, and may have "choices": ["3", "4"]"#;

#[derive(Deserialize)]
struct Line {
    id: Option<Value>,
    #[serde(alias = "question")]
    prompt: String,
    #[serde(default)]
    choices: Vec<Value>,
    answer: Value,
    pattern: Option<String>,
}

/// An error starts with its place, to follow the file's name.
pub fn parse(text: &str) -> Result<Vec<Question>, String> {
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let read = |(line, number)| question(line, number).map_err(|problem| format!(", line {number}: {problem}"));
    let questions = lines.map(read).collect::<Result<Vec<_>, _>>()?;
    if questions.is_empty() { Err(format!(" has no questions; {SHAPE}")) } else { Ok(questions) }
}

fn text(value: &Value) -> Result<String, String> {
    let text = Some(value).filter(|value| value.is_string() || value.is_number()).map(crate::table::shown);
    text.filter(|text| !text.trim().is_empty()).ok_or_else(|| format!("{value} is no choice or answer; give some text"))
}

fn question(line: &str, number: usize) -> Result<Question, String> {
    // The parser sees one line at a time, so the line that it names would mislead.
    let explain = |error: serde_json::Error| format!("{}; {SHAPE}", error.to_string().replace("line 1 ", ""));
    let Line { id, prompt, choices, answer, pattern } = serde_json::from_str(line.trim()).map_err(explain)?;
    let choices = choices.iter().map(text).collect::<Result<Vec<_>, _>>()?;
    let given = answer.as_array().map_or(std::slice::from_ref(&answer), Vec::as_slice);
    if prompt.trim().is_empty() || given.is_empty() || choices.len() == 1 {
        return Err("a question needs a prompt, an answer, and no choices or at least two".to_owned());
    }
    let answers = given.iter().map(|answer| meaning(answer, &choices)).collect::<Result<_, _>>()?;
    let pattern = pattern.as_deref().map(Regex::new).transpose().map_err(|error| format!("`pattern`: {error}"))?;
    let id = id.as_ref().map_or_else(|| format!("line {number}"), crate::table::shown);
    Ok(Question { id, prompt, choices, answers, pattern })
}

/// The text that an answer stands for. Among choices, a number is a place, counted from 0.
fn meaning(answer: &Value, choices: &[String]) -> Result<String, String> {
    let own = text(answer)?.trim().to_owned();
    let is_named = choices.is_empty() || choices.iter().any(|choice| choice.trim() == own);
    match answer.as_u64().and_then(|place| choices.get(place as usize)).map(|choice| choice.trim()) {
        Some(placed) if is_named && placed != own => {
            Err(format!("the answer {own} could be a place or a choice; write \"{placed}\" or \"{own}\""))
        }
        Some(placed) => Ok(placed.to_owned()),
        None if is_named => Ok(own),
        None => {
            Err(format!("the answer {answer} is neither one of the choices nor a place among them, counted from 0"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn an_edited_line_is_refused_or_can_be_answered(at in 0..78usize, cut in 0..6usize, new in "[ -~é\n]{0,3}") {
            let line = r#"{"prompt": "p", "choices": ["1", 2, " c"], "answer": [0, "c"], "pattern": "(\\d+)|x{2}"}"#;
            for question in parse(&[&line[..at], &new, &line[at + cut..]].concat()).unwrap_or_default() {
                let is_offered = |answer: &String| question.choices.iter().any(|choice| choice.trim() == answer);
                prop_assert!(question.choices.is_empty() || question.answers.iter().all(is_offered));
            }
        }
    }

    #[test]
    fn an_answer_is_a_text_or_a_place_and_never_a_guess() {
        let answers = |rest: &str| parse(&format!(r#"{{"prompt": "p", {rest}}}"#)).map(|all| all[0].answers.join("|"));
        assert_eq!(answers(r#""answer": [4, " four"]"#).unwrap(), "4|four");
        assert_eq!(answers(r#""choices": ["a", " b"], "answer": 1"#).unwrap(), "b");
        assert_eq!(answers(r#""choices": [10, 20], "answer": 20"#).unwrap(), "20");
        assert!(answers(r#""choices": [1, 2], "answer": 1"#).unwrap_err().contains("a place or a choice"));
        assert!(answers(r#""choices": ["a", "b"], "answer": 2"#).unwrap_err().starts_with(", line 1: the answer 2"));
        assert!(answers(r#""answer": null"#).is_err() && answers(r#""answer": "a", "pattern": "(""#).is_err());
    }
}
