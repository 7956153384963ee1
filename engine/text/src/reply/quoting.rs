//! Follows the Markdown of prose, to tell a call that is made from one that is shown.

const FENCE_LENGTH: usize = 3;

/// Where a call stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// At the start of a line. It counts unless a sentence goes on after it.
    Line,
    /// After other text on its line. The same holds.
    Sentence,
    /// Where a call may be an example. It counts only if the reply ends with it.
    Doubtful,
    /// In a code block, a code span, a block quote or quotation marks. It is text.
    Quoted,
}

#[derive(Debug, Default)]
pub(super) struct Quoting {
    line: String,
    /// The last line that was not blank, and whether a blank one has followed it.
    previous: String,
    new_paragraph: bool,
    /// The mark and length of each open fence. Models nest them, though Markdown does not.
    fences: Vec<(char, usize)>,
    /// The length of the backticks that opened a code span, or 0.
    span: usize,
    /// The backticks that end the line so far.
    ticks: usize,
}

impl Quoting {
    pub fn push(&mut self, text: &str) {
        for c in text.chars() {
            if c == '`' {
                self.ticks += 1;
            } else {
                (self.span, self.ticks) = (self.open_span(), 0);
            }
            if c == '\n' { self.end_line() } else { self.line.push(c) }
        }
    }

    /// Passes a whole call, whose values may hold any marks.
    pub fn pass_call(&mut self) {
        self.push(" \u{fffc}");
    }

    /// The place of a call that starts now.
    pub fn place(&self) -> Place {
        let (line, words) = (self.line.as_str(), self.line.trim_start());
        if let Some(&fence) = self.fences.last() {
            return if self.fences.len() == 1 && is_bare(words, fence) { Place::Sentence } else { Place::Quoted };
        }
        let indented = self.new_paragraph && words.is_empty() && (line.len() >= 4 || line.contains('\t'));
        let before = if words.is_empty() { &self.previous } else { line }.trim_end();
        let in_html = before.ends_with("<code>") || before.ends_with("<pre>");
        let opens_quote = line.strip_suffix(['"', '\'', '“', '‘', '«']).is_some_and(|before| {
            before.is_empty() || before.ends_with(|c: char| c.is_whitespace() || "(:=".contains(c))
        });
        match self.open_span() > 0 {
            _ if words.starts_with('>') || indented || in_html || opens_quote => Place::Quoted,
            true if before.ends_with('`') => Place::Quoted,
            true => Place::Doubtful,
            false if words.is_empty() => Place::Line,
            false => Place::Sentence,
        }
    }

    fn open_span(&self) -> usize {
        match (self.span, self.ticks) {
            (0, ticks) => ticks,
            (span, ticks) if span == ticks => 0,
            (span, _) => span,
        }
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        let (words, fenced) = (line.trim(), !self.fences.is_empty());
        let leading = ['`', '~'].into_iter().map(|mark| (mark, words.len() - words.trim_start_matches(mark).len()));
        let opening = leading.into_iter().find(|&(_, length)| length >= FENCE_LENGTH && !words[length..].contains('`'));
        match (self.fences.last(), opening) {
            (Some(&(mark, length)), _) if words.len() - words.trim_end_matches(mark).len() >= length => {
                self.fences.pop();
            }
            (Some(&outer), Some(inner)) if outer == inner => self.fences.push(inner),
            (Some(_), _) => {}
            (None, Some(fence)) => self.fences.push(fence),
            // A fence may follow a sentence or a bullet, if only its language follows it.
            (None, None) => {
                let is_language = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "+-#_".contains(c));
                let ends_well = words.rsplit_once('`').is_some_and(|(_, rest)| is_language(rest));
                let opens = self.span >= FENCE_LENGTH && ends_well;
                self.fences.extend(opens.then_some(('`', self.span)));
            }
        }
        if words.is_empty() || fenced || !self.fences.is_empty() {
            self.span = 0;
        }
        self.new_paragraph = words.is_empty() && !self.previous.is_empty();
        if !words.is_empty() {
            self.previous = line;
        }
    }
}

/// Whether a line is this fence and no more.
fn is_bare(words: &str, (mark, length): (char, usize)) -> bool {
    words.len() >= length && words.trim_start_matches(mark).is_empty()
}

/// Whether text that starts with `c`, on the line where a call ends, goes on with a sentence that the call is part of.
pub(super) fn goes_on(c: char) -> bool {
    c.is_lowercase() || ",.;:!?)`\"'”’»".contains(c)
}
