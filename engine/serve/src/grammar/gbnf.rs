//! llama.cpp's GBNF, translated to Lark.
//!
//! A rule that does not lead back to itself or to a rule that does becomes a terminal, which llguidance's lexer matches
//! far faster than its parser would.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::terminals::literal;

enum Part {
    Name(String),
    Defines,
    /// Already in Lark's spelling.
    Lark(String),
}

/// Whether the text is GBNF rather than Lark.
pub(super) fn is_gbnf(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    first.is_some_and(|line| line.trim_start_matches(is_name).trim_start().starts_with("::="))
}

/// The name of the root, and the lines that define it.
pub(super) fn translated(text: &str) -> Result<(String, Vec<String>), String> {
    let mut rules: Vec<(String, Vec<Part>)> = Vec::new();
    let mut parts = parts(text)?.into_iter().peekable();
    while let Some(part) = parts.next() {
        match (part, rules.last_mut()) {
            (Part::Name(name), _) if parts.next_if(|next| matches!(next, Part::Defines)).is_some() => {
                rules.push((name, Vec::new()))
            }
            (Part::Defines, _) | (_, None) => return Err("each rule must start with a name and `::=`".into()),
            (part, Some((_, body))) => body.push(part),
        }
    }
    let numbers: HashMap<&str, usize> =
        rules.iter().zip(0..).map(|((name, _), number)| (name.as_str(), number)).collect();
    let number = |name: &str| numbers.get(name).copied().ok_or_else(|| format!("no rule is named `{name}`"));

    // A rule is a terminal once it waits for no other.
    let (mut waits, mut users) = (vec![0usize; rules.len()], vec![Vec::new(); rules.len()]);
    for (user, (_, body)) in rules.iter().enumerate() {
        for part in body {
            if let Part::Name(name) = part {
                users[number(name)?].push(user);
                waits[user] += 1;
            }
        }
    }
    let mut ready = Vec::from_iter((0..rules.len()).filter(|&rule| waits[rule] == 0));
    while let Some(rule) = ready.pop() {
        for &user in &users[rule] {
            waits[user] -= 1;
            ready.extend((waits[user] == 0).then_some(user));
        }
    }

    let name = |number: usize| format!("{}{number}", if waits[number] == 0 { "GBNF" } else { "gbnf" });
    let lines = rules.iter().enumerate().map(|(number, (_, body))| {
        let words = body.iter().map(|part| match part {
            Part::Name(used) => name(numbers[used.as_str()]),
            Part::Lark(text) => text.clone(),
            Part::Defines => String::new(),
        });
        let (mut line, mut empty) = (format!("{}:", name(number)), true);
        for word in words.chain(["\n".into()]) {
            line.extend([
                if empty && ["|", ")", "\n"].contains(&&*word) { " \"\" " } else { " " },
                word.trim_end_matches('\n'),
            ]);
            empty = ["|", "("].contains(&&*word);
        }
        line
    });
    Ok((name(number("root")?), lines.collect()))
}

fn is_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

fn parts(text: &str) -> Result<Vec<Part>, String> {
    let (mut chars, mut parts) = (text.chars().peekable(), Vec::new());
    while let Some(c) = chars.next() {
        parts.push(match c {
            _ if c.is_whitespace() => continue,
            '#' => {
                chars.find(|&c| c == '\n');
                continue;
            }
            ':' if chars.next() == Some(':') && chars.next() == Some('=') => Part::Defines,
            '"' => {
                let mut text = String::new();
                while chars.next_if_eq(&'"').is_none() {
                    text.push(character(&mut chars)?);
                }
                Part::Lark(if text.is_empty() { "\"\"".into() } else { literal(&text) })
            }
            '[' => Part::Lark(class(&mut chars)?),
            '.' => Part::Lark("/(?s:.)/".into()),
            '{' => {
                let counts: String = chars.by_ref().take_while(|&c| c != '}').filter(|c| !c.is_whitespace()).collect();
                if !counts.chars().all(|c| c.is_ascii_digit() || c == ',') {
                    return Err(format!("{{{counts}}} is no count"));
                }
                Part::Lark(format!("{{{counts}}}"))
            }
            '(' | ')' | '|' | '*' | '+' | '?' => Part::Lark(c.into()),
            '<' | '!' => return Err("it names a token, as in `<[1000]>`; write the token's text in quotes".into()),
            _ if is_name(c) => {
                Part::Name([c].into_iter().chain(std::iter::from_fn(|| chars.next_if(|&c| is_name(c)))).collect())
            }
            _ => return Err(format!("{c:?} is not part of GBNF")),
        });
    }
    Ok(parts)
}

fn class(chars: &mut Peekable<Chars>) -> Result<String, String> {
    let mut class = String::from(if chars.next_if_eq(&'^').is_some() { "/[^" } else { "/[" });
    let mut may_start_range = false;
    while chars.next_if_eq(&']').is_none() {
        let range = may_start_range && chars.clone().nth(1) != Some(']') && chars.next_if_eq(&'-').is_some();
        class += &format!("{}\\x{{{:x}}}", if range { "-" } else { "" }, u32::from(character(chars)?));
        may_start_range = !range;
    }
    Ok(class + "]/")
}

fn character(chars: &mut Peekable<Chars>) -> Result<char, String> {
    let mut next = || chars.next().ok_or("a string or a class has no end");
    let digits = match next()? {
        '\\' => match next()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            c => return Ok(c),
        },
        c => return Ok(c),
    };
    let code: String = chars.take(digits).collect();
    u32::from_str_radix(&code, 16).ok().and_then(char::from_u32).ok_or_else(|| format!("{code} is no character's code"))
}
