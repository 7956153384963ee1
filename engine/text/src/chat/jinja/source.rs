//! What is done to a template's text before it is parsed.

use minijinja::Error;

use super::invalid;

const MAX_BYTES: usize = 1 << 20;

/// The most words and operators in a tag, and the most `elif` tags. The compiler recurses along both with no limit.
const MAX_CHAIN: usize = 512;

pub(super) fn prepare(source: &str) -> Result<String, Error> {
    if source.len() > MAX_BYTES {
        return Err(invalid(format!("it has {} bytes, and the most is {MAX_BYTES}", source.len())));
    }
    // An editor's byte order mark and line endings must not reach the prompt.
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let (mut prepared, mut rest, mut branches) = (String::new(), source.as_str(), 0);
    while let Some((start, close)) = next_tag(rest) {
        let (before, tag) = rest.split_at(start + 2);
        let (inside, after) = tag.split_at(tag_length(tag, close)?);
        prepared += before;
        rest = after;
        if close != "%}" {
            prepared += inside;
            continue;
        }
        let body = without_space_control(inside);
        let keyword = &body[..body.find(|c| !is_word(c)).unwrap_or(body.len())];
        branches += usize::from(keyword == "elif");
        if branches > MAX_CHAIN {
            return Err(invalid(format!("it has more than {MAX_CHAIN} `elif` tags")));
        }
        prepared += &rewritten(keyword).map_or(inside.into(), |new| inside.replacen(body, new, 1));
        if keyword == "raw" {
            let mut tags = rest.match_indices("{%").map(|(at, _)| at);
            let end = tags.find(|at| without_space_control(&rest[at + 2..]).starts_with("endraw"));
            let (raw, after) = rest.split_at(end.unwrap_or(rest.len()));
            prepared += raw;
            rest = after;
        }
    }
    Ok(prepared + rest)
}

/// What takes the place of a statement, if anything does.
fn rewritten(keyword: &str) -> Option<&'static str> {
    match keyword {
        // These mark the assistant's text for training, and render their body as it is.
        "generation" => Some("if true"),
        "endgeneration" => Some("endif"),
        _ => None,
    }
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn without_space_control(tag: &str) -> &str {
    let tag = tag.strip_prefix(['-', '+']).unwrap_or(tag);
    tag.strip_suffix(['-', '+']).unwrap_or(tag).trim_start()
}

/// Where the next tag opens, and what closes it.
fn next_tag(text: &str) -> Option<(usize, &'static str)> {
    text.match_indices('{').find_map(|(at, _)| match text.as_bytes().get(at + 1)? {
        b'{' => Some((at, "}}")),
        b'%' => Some((at, "%}")),
        b'#' => Some((at, "#}")),
        _ => None,
    })
}

/// How much of `text` lies before the `close` that is in no string and no bracket. The compiler reports its absence.
fn tag_length(text: &str, close: &str) -> Result<usize, Error> {
    if close == "#}" {
        return Ok(text.find(close).unwrap_or(text.len()));
    }
    let (mut chars, mut depth, mut links, mut previous) = (text.char_indices(), 0, 0, ' ');
    while let Some((at, c)) = chars.next() {
        match c {
            _ if depth == 0 && text[at..].starts_with(close) => return Ok(at),
            '\'' | '"' => {
                while let Some((_, inner)) = chars.next().filter(|&(_, inner)| inner != c) {
                    if inner == '\\' {
                        chars.next();
                    }
                }
            }
            '(' | '[' | '{' => (depth, links) = (depth + 1, links + 1),
            ')' | ']' | '}' => depth -= 1,
            ',' | ':' => {}
            _ => links += usize::from(!(c.is_whitespace() || is_word(c) && is_word(previous))),
        }
        if links > MAX_CHAIN {
            return Err(invalid(format!("a tag has more than {MAX_CHAIN} words and operators")));
        }
        previous = c;
    }
    Ok(text.len())
}
