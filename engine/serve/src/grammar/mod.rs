//! Holds a reply to a format, a tool's schema or a budget for reasoning, by masking tokens with llguidance.

mod calls;
mod constraints;
mod format;
mod gbnf;
mod guide;
mod keywords;
mod lark;
mod overlap;
mod schema;
mod terminals;
#[cfg(test)]
mod tests;
mod work;

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use strata_text::{Syntax, Token, Tokenizer};

pub use self::constraints::Constraints;
pub use self::format::Format;
use self::lark::Rules;
use crate::error::{ApiError, Result};

/// Set if a schema proves too complex during the reply. The engine sees only a failure, but the request is at fault.
pub type Refusal = Arc<OnceLock<ApiError>>;

/// A model's vocabulary, indexed for masking.
pub struct Grammars {
    factory: ParserFactory,
    /// While it reasons, a model may neither end its turn nor start a call that the grammar would not see.
    while_reasoning: Arc<[u32]>,
}

impl Grammars {
    pub fn new(tokenizer: &Arc<Tokenizer>, syntax: Syntax) -> Result<Self> {
        let (markers, thought_tags) = (syntax.markers(), syntax.thoughts.tags());
        let among = |texts: &[&str], bytes: &[u8]| texts.iter().any(|text| text.as_bytes() == bytes);
        let ends = tokenizer.end_tokens();
        let &end = ends.first().ok_or_else(|| ApiError::invalid("the model has no end token, which a schema needs"))?;
        let tokens = 0..tokenizer.len() as Token;
        let word = |token| match tokenizer.token_bytes(token) {
            bytes if among(&markers, bytes) => bytes.to_vec(),
            bytes if tokenizer.is_control(token) || tokenizer.is_end(token) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            }
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<Vec<u8>> = tokens.clone().map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(tokens.end, end), &words).with_eos_tokens(ends);
        let mut while_reasoning = trie.alloc_token_set();
        let of_call =
            |word: &[u8]| word.ends_with(b"tool_call>") || (among(&markers, word) && !among(&thought_tags, word));
        for token in tokens.filter(|&token| !tokenizer.is_end(token) && !of_call(&words[token as usize])) {
            while_reasoning.allow_token(token);
        }
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment)
            .map_err(|error| ApiError::internal(format!("cannot index the vocabulary: {error}")))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, while_reasoning: while_reasoning.as_slice().into() })
    }

    /// Compiles the grammar whose start `write` returns.
    fn matcher(&self, write: impl FnOnce(&mut Rules) -> String) -> std::result::Result<Matcher, String> {
        let mut rules = Rules::default();
        let start = write(&mut rules);
        let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(rules.finish(&start)?)));
        // The first mask is tried here, so that a bad schema is a refusal and costs the batch no time.
        matcher.compute_mask_or_eos().map_err(|error| error.to_string())?;
        Ok(matcher)
    }
}

/// llguidance follows its message with a listing of the grammar, which the client never wrote.
fn unenforceable(subject: &str, error: impl ToString) -> ApiError {
    let error = error.to_string();
    let regex_error = error.lines().find_map(|line| line.strip_prefix("error: "));
    let reason: String = regex_error.or(error.lines().next()).unwrap_or_default().chars().take(300).collect();
    ApiError::invalid(format!(
        "{subject} cannot be enforced: {}",
        reason.replace("NoExtensionBias", "no value fits it")
    ))
}
