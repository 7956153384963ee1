//! Arguments that each stand between tags with nothing escaped, turned into a JSON object.
//!
//! A value may hold any text, the form's own tags and whole calls included, and the model may leave a closing tag out.
//! So the call is first read as if it were well formed, and a repair is made only where that reading fails or lacks an
//! argument that stands inside another.

use std::collections::HashSet;

use super::draft::{Draft, Reading};
use super::form::{CALL, Form, Tags};
use super::literal::respelled;
use super::scan::{Found, Miss, Scan};
use super::value::{self, Written};

/// How many calls are passed in the search for a value's end, which keeps a reply of broken calls linear.
const MAX_NESTED: usize = 256;
/// How many of them may be open at once, in a value that may be a mere mention.
const MAX_OPEN: usize = 16;

#[derive(Clone, Copy)]
struct Argument<'a> {
    key: &'a str,
    written: Written,
    /// All that lies between the tags.
    text: &'a str,
    closed: bool,
}

impl Tags {
    pub fn arguments(&self, scan: &mut Scan, draft: &mut Draft) -> Found<()> {
        let (mut arguments, mut unfinished) = (Vec::new(), None);
        let read = self.as_written(scan, draft, &mut arguments, &mut unfinished);
        if read.is_ok() && draft.reading != Reading::Exact {
            arguments = self.repaired(&arguments, draft);
        }
        let mut seen = HashSet::new();
        for argument in arguments.iter().filter(|argument| seen.insert((argument.key, argument.text))) {
            let (types, text) = (draft.key(argument.key), self.inner(argument));
            let types = if read.is_ok() { types? } else { types.unwrap_or_default() };
            let own = (!types.allow("string")).then(|| respelled(text, draft)).flatten();
            value::write(own.as_deref().unwrap_or(text), &types, argument.written, &mut draft.json);
        }
        if let Some(argument) = unfinished
            && let Ok(types) = draft.key(argument.key)
        {
            value::write_start(self.inner(&argument), &types, argument.written, &mut draft.json);
        }
        read
    }

    fn as_written<'a>(
        &self,
        scan: &mut Scan<'a>,
        draft: &Draft,
        arguments: &mut Vec<Argument<'a>>,
        unfinished: &mut Option<Argument<'a>>,
    ) -> Found<()> {
        while scan.spaces().optional(&[self.open])?.is_some() {
            let (key, written) = (self.key)(scan)?;
            let (start, mut certain) = (scan.rest, 0);
            let end = self.value_end(scan, draft, &mut certain);
            *unfinished = end.is_err().then_some(Argument { key, written, text: &start[..certain], closed: true });
            let (length, closed) = end?;
            arguments.push(Argument { key, written, text: &start[..length], closed });
            scan.rest = &start[length + if closed { self.close.len() } else { 0 }..];
        }
        // Without a tag that ends them, more arguments may have been meant.
        if scan.is_over() && !arguments.is_empty() && draft.has_all(&Vec::from_iter(arguments.iter().map(|it| it.key)))
        {
            return Ok(());
        }
        scan.clone().one_of(self.ends).map(drop)
    }

    /// The length of the value, and whether its closing tag follows. That tag counts only before another of the call's,
    /// and not in a call that the value holds. `certain` is how much is the value's whatever comes.
    fn value_end(&self, scan: &mut Scan, draft: &Draft, certain: &mut usize) -> Found<(usize, bool)> {
        let (text, form, exact) = (scan.rest, draft.form, draft.reading == Reading::Exact);
        // Where the value ends if it has no proper end, and where the first call inside it starts.
        let (mut fallback, mut first_call, mut depth, mut calls) = (None, None, 0usize, 0);
        for (at, _) in text.match_indices('<') {
            *certain = fallback.map_or(at, |(length, _)| length);
            let mut ahead = Scan { rest: &text[at..], ..*scan };
            if ahead.optional(&[self.close])?.is_some() {
                let on_its_line =
                    !(exact && self.own_lines) || (at > 1 && text[..at].ends_with('\n') && ahead.sees(&["\n"])?);
                let last = ahead.spaces().is_over() && depth == 0 && !exact;
                if last || (on_its_line && ahead.sees(&[&[self.open], self.ends].concat())?) {
                    if depth == 0 {
                        return Ok((at, true));
                    }
                    fallback = fallback.or(Some((at, true)));
                }
            } else if exact {
                continue;
            } else if let Some(end) = ahead.optional(self.ends)? {
                if depth == 0 && fallback.is_none() && self.may_end_call(end, ahead)? {
                    fallback = Some((at, false));
                }
                depth = depth.saturating_sub(usize::from(end == self.ends[0]));
            } else if self.starts_call(ahead, form)? {
                (depth, calls, first_call) = (depth + 1, calls + 1, first_call.or(Some(at)));
                let mention = draft.reading == Reading::Wary && depth > MAX_OPEN;
                if matches!(fallback, Some((_, false))) || (fallback.is_some() && calls > MAX_NESTED) || mention {
                    return self.fall_back(scan, fallback, first_call, draft);
                }
            }
        }
        *certain = fallback.map_or(text.len(), |(length, _)| length);
        if scan.ended { self.fall_back(scan, fallback, first_call, draft) } else { Err(Miss::Unsure) }
    }

    fn fall_back(
        &self,
        scan: &mut Scan,
        fallback: Option<(usize, bool)>,
        first_call: Option<usize>,
        draft: &Draft,
    ) -> Found<(usize, bool)> {
        match fallback {
            Some((length, closed)) if !closed || draft.reading != Reading::Wary => Ok((length, closed)),
            _ => {
                let start = first_call
                    .map(|at| scan.rest[..at].trim_end())
                    .map(|it| it.strip_suffix(draft.form.open).unwrap_or(it));
                scan.rest =
                    &scan.rest[start.filter(|_| draft.reading == Reading::Wary).map_or(scan.rest.len(), str::len)..];
                Err(Miss::No)
            }
        }
    }

    /// Whether a call may end with this tag, rather than mention it.
    fn may_end_call(&self, end: &str, mut after: Scan) -> Found<bool> {
        let last = self.ends.last() == Some(&end);
        Ok(last || after.spaces().is_over() || after.sees(&["<"])?)
    }

    fn starts_call(&self, mut scan: Scan, form: &Form) -> Found<bool> {
        if form.unmarked.is_none() && scan.optional(&[CALL])?.is_none() {
            return Ok(false);
        }
        Ok(Scan::succeeds((form.name)(&mut scan))? && scan.spaces().sees(&[self.open, self.ends[0]])?)
    }

    /// Parts each value at the arguments inside it that the call lacks.
    fn repaired<'a>(&self, arguments: &[Argument<'a>], draft: &mut Draft) -> Vec<Argument<'a>> {
        let mut given: HashSet<&str> = arguments.iter().map(|argument| argument.key).collect();
        let mut parted = Vec::new();
        for &whole in arguments {
            let (mut argument, mut start, mut depth) = (whole, 0, 0usize);
            let text = whole.text;
            for (at, _) in text.match_indices('<') {
                let mut ahead = Scan { rest: &text[at..], ended: true };
                if self.starts_call(ahead, draft.form) == Ok(true) {
                    depth += 1;
                } else if ahead.expect(self.ends[0]).is_ok() {
                    depth = depth.saturating_sub(1);
                } else if depth > 0 || at < start {
                    continue;
                } else if ahead.expect(self.close).is_ok() {
                    // The tag that opens the next argument may be misspelled.
                    let next = ahead.spaces().name(">").unwrap_or_default();
                    let words = next.split(['=', '"', '<', ' ']).filter(|_| next.contains('<'));
                    draft.suspects.extend(words.map(str::to_owned));
                    draft.repaired = true;
                } else if let Ok((key, written)) = ahead.expect(self.open).and_then(|rest| (self.key)(rest)) {
                    let inline =
                        self.own_lines && text.starts_with('\n') && !text[..at].trim_end_matches(' ').ends_with('\n');
                    if draft.takes(key) && (!inline || draft.required().any(|it| it == key)) && given.insert(key) {
                        parted.push(Argument { text: &text[start..at], closed: false, ..argument });
                        start = text.len() - ahead.rest.len();
                        argument = Argument { key, written, text: &text[start..], closed: whole.closed };
                    }
                }
            }
            parted.push(argument);
        }
        draft.repaired |= parted.iter().any(|argument| !argument.closed);
        parted
    }

    /// The value alone.
    fn inner<'a>(&self, argument: &Argument<'a>) -> &'a str {
        let (mut text, mut own_end) = (argument.text, self.own_lines);
        if !argument.closed {
            let tag = text
                .rfind('<')
                .map(|at| text.split_at(at))
                .filter(|(_, tag)| self.is_misspelled_close(tag.trim_end(), argument.key));
            (text, own_end) = tag.map_or((text, true), |(value, _)| (value, own_end));
        }
        let text = text.strip_prefix('\n').filter(|_| self.own_lines).unwrap_or(text);
        text.strip_suffix('\n').filter(|_| own_end).unwrap_or(text)
    }

    /// `</KEY>`, or most of the closing tag: too much of it to be one of HTML's.
    fn is_misspelled_close(&self, tag: &str, key: &str) -> bool {
        let mut close = self.close.chars();
        tag.strip_prefix("</").and_then(|tag| tag.strip_suffix('>')) == Some(key)
            || (tag.len() >= "</param>".len() && tag.chars().all(|c| close.any(|it| it == c)))
    }
}
