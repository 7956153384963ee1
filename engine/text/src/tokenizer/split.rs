//! Pre-tokenizers: they cut text into words, and no merge crosses a cut.
//!
//! Models publish these as regular expressions with look-ahead. Scanning by hand takes linear time and no stack.

use super::class::{Class, class};

/// Merging takes about 80 bytes for each byte of a word, so a longer one is cut here.
const MAX_WORD_BYTES: usize = 1 << 20;

/// One pass over the text. What lies between two of its matches is a word too.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    /// `\p{N}{1,max}`
    Digits { max: usize },
    /// `[0-9]{3}`
    ThreeDigits,
    /// A run of `\p{P}` and the given symbols.
    Punctuation(&'static str),
    /// `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
    Gpt2,
    /// `WORD|\p{N}{1,digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
    Gpt4 { word: Word, digits: usize },
    /// A run of the common Han characters and kana.
    HanAndKana,
    /// `[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
    DeepSeek,
    /// `\n+`
    LineBreaks,
}

/// What follows the optional `[^\r\n\p{L}\p{N}]` of a word in [`Rule::Gpt4`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word {
    /// Letters. A contraction is a word of its own.
    Letters,
    /// The same, with combining marks counted as letters.
    LettersAndMarks,
    /// Letters and marks, cut where an ASCII capital follows a small letter. Slashes may trail symbols.
    Cased { contractions: bool },
    /// Letters other than Han, with their contraction. A run of Han is a word, with nothing before it.
    ApartFromHan,
}

/// What `tokenizer.ggml.pre` selects.
pub(super) struct Pre {
    pub rules: &'static [Rule],
    /// A word that is a token is taken whole, whatever the merges would make of it.
    pub whole_words: bool,
    /// Applies when the file does not say.
    pub add_bos: bool,
    pub alphabet: Alphabet,
}

/// What merging starts from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Alphabet {
    Bytes,
    /// Spelled as in SentencePiece, with byte tokens for those that the vocabulary lacks.
    Characters,
}

impl Pre {
    pub fn named(name: &str) -> Option<Self> {
        use Rule::*;
        const LLAMA3: &[Rule] = &[Gpt4 { word: Word::Letters, digits: 3 }];
        let plain = |rules| Self { rules, whole_words: false, add_bos: false, alphabet: Alphabet::Bytes };
        let whole = |rules| Self { whole_words: true, add_bos: true, ..plain(rules) };
        Some(match name {
            "default" => plain(&[Punctuation("$+<=>^~|"), Gpt2, Digits { max: usize::MAX }, ThreeDigits]),
            "falcon" => plain(&[Punctuation("$+<=>^~|`"), Gpt2, ThreeDigits]),
            "gpt-2" | "phi-2" | "mpt" | "olmo" | "jais" | "exaone4" | "granite-docling" => plain(&[Gpt2]),
            "starcoder" | "refact" | "smollm" | "command-r" | "codeshell" | "exaone" => {
                plain(&[Digits { max: 1 }, Gpt2])
            }
            "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "hunyuan" | "megrez" => {
                plain(&[Gpt4 { word: Word::Letters, digits: 1 }])
            }
            "qwen35" => plain(&[Gpt4 { word: Word::LettersAndMarks, digits: 1 }]),
            "dbrx" | "smaug-bpe" | "chatglm-bpe" => plain(LLAMA3),
            "glm4" | "glm5" => Self { add_bos: false, ..whole(LLAMA3) },
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "lfm2" => whole(LLAMA3),
            "tekken" | "pixtral" => whole(&[Gpt4 { word: Word::Cased { contractions: false }, digits: 1 }]),
            "gpt-4o" | "llama4" | "minimax-m2" => {
                plain(&[Gpt4 { word: Word::Cased { contractions: true }, digits: 3 }])
            }
            "kimi-k2" => plain(&[Gpt4 { word: Word::ApartFromHan, digits: 3 }]),
            "deepseek-v3" | "joyai-llm" => plain(&[Digits { max: 3 }, HanAndKana, DeepSeek]),
            "gemma4" => Self { alphabet: Alphabet::Characters, add_bos: true, ..plain(&[LineBreaks]) },
            _ => return None,
        })
    }
}

/// Calls `emit` with each word of `text`, in order.
pub(super) fn words(rules: &[Rule], text: &str, emit: &mut dyn FnMut(&str)) {
    if text.is_empty() {
        return;
    }
    let Some((rule, later)) = rules.split_first() else {
        let (word, rest) = text.split_at(text.floor_char_boundary(MAX_WORD_BYTES));
        emit(word);
        return words(rules, rest, emit);
    };
    let (mut done, mut at) = (0, 0);
    while let Some(first) = text[at..].chars().next() {
        match rule.matched(&text[at..]) {
            0 => at += first.len_utf8(),
            length => {
                words(later, &text[done..at], emit);
                words(later, &text[at..at + length], emit);
                at += length;
                done = at;
            }
        }
    }
    words(later, &text[done..], emit);
}

impl Rule {
    /// The length in bytes of the match at the start of `text`.
    fn matched(self, text: &str) -> usize {
        match self {
            Self::Digits { max } => digits(text, max),
            Self::ThreeDigits if text.bytes().take(3).filter(u8::is_ascii_digit).count() == 3 => 3,
            Self::ThreeDigits => 0,
            Self::Punctuation(symbols) => run(text, |c| class(c) == Class::Punctuation || symbols.contains(c)),
            Self::Gpt2 => gpt2(text),
            Self::Gpt4 { word, digits } => gpt4(text, word, digits),
            Self::HanAndKana => run(text, |c| matches!(c, '\u{4e00}'..='\u{9fa5}' | '\u{3040}'..='\u{30ff}')),
            Self::DeepSeek => deepseek(text),
            Self::LineBreaks => run(text, |c| c == '\n'),
        }
    }
}

fn gpt2(text: &str) -> usize {
    if let length @ 1.. = contraction(text, |a, b| a == b) {
        return length;
    }
    let group = |c| match class(c) {
        Class::Mark | Class::Punctuation | Class::Symbol => Class::Other,
        class => class,
    };
    let lead = usize::from(text.starts_with(' '));
    match text[lead..].chars().next().map(group) {
        None | Some(Class::Space) => spaces(text),
        Some(first) => lead + run(&text[lead..], |c| group(c) == first),
    }
}

fn gpt4(text: &str, word: Word, max_digits: usize) -> usize {
    let Some(first) = text.chars().next() else { return 0 };
    let cased = matches!(word, Word::Cased { .. });
    let alone = match word {
        Word::Letters | Word::LettersAndMarks => contraction(text, <[u8]>::eq_ignore_ascii_case),
        Word::ApartFromHan => run(text, is_han),
        Word::Cased { .. } => 0,
    };
    if alone > 0 {
        return alone;
    }
    let lead = match class(first) {
        Class::Number => return digits(text, max_digits),
        Class::Letter => 0,
        _ if is_newline(first) => 0,
        _ => first.len_utf8(),
    };
    for lead in [lead, 0] {
        if let length @ 1.. = word.matched(&text[lead..]) {
            return lead + length;
        }
    }
    let is_symbol = |c| match class(c) {
        Class::Punctuation | Class::Symbol | Class::Other => true,
        Class::Mark => word != Word::LettersAndMarks,
        _ => false,
    };
    let lead = usize::from(first == ' ');
    if let length @ 1.. = run(&text[lead..], is_symbol) {
        return lead + length + run(&text[lead + length..], |c| is_newline(c) || (cased && c == '/'));
    }
    lines_or_spaces(text)
}

fn deepseek(text: &str) -> usize {
    let Some(first) = text.chars().next() else { return 0 };
    let is_symbol = |c| matches!(class(c), Class::Punctuation | Class::Symbol);
    if first.is_ascii_punctuation()
        && let length @ 1.. = run(&text[1..], |c| c.is_ascii_alphabetic())
    {
        return 1 + length;
    }
    let leads = !is_newline(first) && !is_symbol(first) && class(first) != Class::Letter;
    for lead in [if leads { first.len_utf8() } else { 0 }, 0] {
        if let length @ 1.. = Word::LettersAndMarks.matched(&text[lead..]) {
            return lead + length;
        }
    }
    let lead = usize::from(first == ' ');
    if let length @ 1.. = run(&text[lead..], is_symbol) {
        return lead + length + run(&text[lead + length..], is_newline);
    }
    lines_or_spaces(text)
}

impl Word {
    fn matched(self, text: &str) -> usize {
        let letter_or_mark = |c| matches!(class(c), Class::Letter | Class::Mark);
        match self {
            Self::Letters => run(text, |c| class(c) == Class::Letter),
            Self::LettersAndMarks => run(text, letter_or_mark),
            Self::ApartFromHan => match run(text, |c| class(c) == Class::Letter && !is_han(c)) {
                0 => 0,
                length => length + contraction(&text[length..], <[u8]>::eq_ignore_ascii_case),
            },
            Self::Cased { contractions } => {
                let head = run(text, |c| letter_or_mark(c) && !c.is_ascii_lowercase());
                let tail = run(&text[head..], |c| letter_or_mark(c) && !c.is_ascii_uppercase());
                // Trailing capitals start the next word, unless they are all there is.
                let length = match text[..head + tail].trim_end_matches(|c: char| c.is_ascii_uppercase()).len() {
                    0 => head,
                    length => length,
                };
                if length > 0 && contractions {
                    length + contraction(&text[length..], <[u8]>::eq_ignore_ascii_case)
                } else {
                    length
                }
            }
        }
    }
}

fn run(text: &str, belongs: impl Fn(char) -> bool) -> usize {
    text.find(|c| !belongs(c)).unwrap_or(text.len())
}

fn digits(text: &str, max: usize) -> usize {
    text.chars().take(max).take_while(|&c| class(c) == Class::Number).map(char::len_utf8).sum()
}

fn contraction(text: &str, same: fn(&[u8], &[u8]) -> bool) -> usize {
    let Some(rest) = text.strip_prefix('\'') else { return 0 };
    let follows = |ending: &&str| rest.as_bytes().get(..ending.len()).is_some_and(|it| same(it, ending.as_bytes()));
    ["s", "t", "re", "ve", "m", "ll", "d"].into_iter().find(follows).map_or(0, |ending| 1 + ending.len())
}

/// `\s*[\r\n]+|\s+(?!\S)|\s+`
fn lines_or_spaces(text: &str) -> usize {
    text[..run(text, |c| class(c) == Class::Space)].rfind(is_newline).map_or_else(|| spaces(text), |last| last + 1)
}

/// `\s+(?!\S)|\s+`: a run of spaces leaves its last one to the word that follows.
fn spaces(text: &str) -> usize {
    let length = run(text, |c| class(c) == Class::Space);
    match text[..length].char_indices().next_back() {
        Some((last @ 1.., _)) if length < text.len() => last,
        _ => length,
    }
}

/// The blocks that llama.cpp counts as Han.
fn is_han(c: char) -> bool {
    matches!(
        u32::from(c),
        0x3400..=0x4dbf | 0x4e00..=0x9fff | 0xf900..=0xfaff | 0x20000..=0x2a6df | 0x2a700..=0x2ebef | 0x2f800..=0x2fa1f
    )
}

fn is_newline(c: char) -> bool {
    matches!(c, '\r' | '\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_cuts_where_its_pattern_does() {
        let text = "I'LL  pay 12345€, camelCase's e\u{301}a?\n\n  x";
        for (pre, expected) in [
            ("gpt-2", "I|'|LL| | pay| 12345|€,| camelCase|'s| e|\u{301}|a|?|\n\n | x"),
            ("smollm", "I|'|LL| | pay| |1|2|3|4|5|€,| camelCase|'s| e|\u{301}|a|?|\n\n | x"),
            ("default", "I|'|LL| | pay| |123|45|€|,| camelCase|'|s| e|\u{301}|a|?|\n\n | x"),
            ("llama-bpe", "I|'LL| | pay| |123|45|€,| camelCase|'s| e|\u{301}a|?\n\n| | x"),
            ("qwen2", "I|'LL| | pay| |1|2|3|4|5|€,| camelCase|'s| e|\u{301}a|?\n\n| | x"),
            ("qwen35", "I|'LL| | pay| |1|2|3|4|5|€,| camelCase|'s| e\u{301}a|?\n\n| | x"),
            ("glm5", "I|'LL| | pay| |123|45|€,| camelCase|'s| e|\u{301}a|?\n\n| | x"),
            ("deepseek-v3", "I|'LL| | pay| |123|45|€,| camelCase|'s| e\u{301}a|?\n\n| | x"),
            ("gemma4", "I'LL  pay 12345€, camelCase's e\u{301}a?|\n\n|  x"),
            ("kimi-k2", "I'LL| | pay| |123|45|€,| camelCase's| e|\u{301}a|?\n\n| | x"),
            ("gpt-4o", "I'LL| | pay| |123|45|€,| camel|Case's| e\u{301}a|?\n\n| | x"),
        ] {
            assert_eq!(cut(pre, text), expected, "{pre}");
        }
    }

    #[test]
    fn deepseek_sets_han_apart_and_joins_only_ascii_to_a_sign() {
        assert_eq!(
            cut("deepseek-v3", "a中文かなb .self.é ~x\u{1}\u{1}+"),
            "a|中文かな|b| .|self|.|é| ~|x|\u{1}\u{1}|+"
        );
        assert_eq!(cut("deepseek-v3", "a.self~xé"), "a|.self|~x|é");
    }

    #[test]
    fn kimi_sets_han_apart() {
        assert_eq!(cut("kimi-k2", "a中文かな  文,字's"), "a|中文|かな| | |文|,|字|'s");
    }

    fn cut(pre: &str, text: &str) -> String {
        let mut found = Vec::new();
        words(Pre::named(pre).unwrap().rules, text, &mut |word| found.push(word.to_owned()));
        found.join("|")
    }
}
