//! Holds a reply to a JSON schema or a tool call, by masking tokens with llguidance.

mod calls;
mod lark;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use strata_runtime::Constraint;
use strata_text::{Reasoning, Syntax, Token, Tokenizer};

pub use self::lark::Demand;
use crate::error::{ApiError, Result};

const MAX_GRAMMAR_BYTES: usize = 256 << 10;

/// Set if a schema proves too complex during the reply. The engine sees only a failure, but the request is at fault.
pub type Refusal = Arc<OnceLock<ApiError>>;

/// A model's vocabulary, indexed for masking.
pub struct Grammars {
    factory: ParserFactory,
    tokenizer: Arc<Tokenizer>,
    /// While it reasons, a model may neither end its turn nor start a call that the grammar would not see.
    while_reasoning: Arc<SimpleVob>,
    /// The token that opens reasoning.
    think: Option<Token>,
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
        let think = tokens.clone().rfind(|&token| words[token as usize] == thought_tags[0].as_bytes());
        let of_call =
            |word: &[u8]| word.ends_with(b"tool_call>") || (among(&markers, word) && !among(&thought_tags, word));
        for token in tokens.filter(|&token| !tokenizer.is_end(token) && !of_call(&words[token as usize])) {
            while_reasoning.allow_token(token);
        }
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment)
            .map_err(|error| ApiError::internal(format!("cannot index the vocabulary: {error}")))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, tokenizer: Arc::clone(tokenizer), while_reasoning: Arc::new(while_reasoning), think })
    }

    pub fn compile(&self, demand: &Demand, syntax: Syntax, refusal: &Refusal) -> Result<Box<dyn Constraint>> {
        let lark = demand.lark(syntax);
        if lark.len() > MAX_GRAMMAR_BYTES {
            let size = lark.len();
            return Err(ApiError::invalid(format!("the schemas take {size} bytes; the limit is {MAX_GRAMMAR_BYTES}")));
        }
        let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
        // The first mask is tried here, so that a bad schema is a refusal and costs the batch no time.
        let mask = matcher.compute_mask_or_eos().map_err(unenforceable)?;
        Ok(Box::new(Guide {
            matcher,
            mask,
            think: self.think.filter(|_| syntax.reasoning == Reasoning::Optional),
            reasoning: (syntax.reasoning == Reasoning::Open).then(Vec::new),
            think_end: syntax.thoughts.tags()[1].as_bytes(),
            tokenizer: Arc::clone(&self.tokenizer),
            while_reasoning: Arc::clone(&self.while_reasoning),
            refusal: Arc::clone(refusal),
        }))
    }
}

/// llguidance follows its message with a listing of the grammar, which the client never wrote.
fn unenforceable(error: impl ToString) -> ApiError {
    let reason: String = error.to_string().lines().next().unwrap_or_default().chars().take(300).collect();
    ApiError::invalid(format!(
        "the schema cannot be enforced: {}",
        reason.replace("NoExtensionBias", "no value fits it")
    ))
}

/// Leaves the reasoning free, and holds what follows to the grammar.
struct Guide {
    matcher: Matcher,
    mask: SimpleVob,
    /// As the reply's first token, this opens reasoning.
    think: Option<Token>,
    /// The last bytes of the reasoning, until it ends.
    reasoning: Option<Vec<u8>>,
    think_end: &'static [u8],
    tokenizer: Arc<Tokenizer>,
    while_reasoning: Arc<SimpleVob>,
    refusal: Refusal,
}

impl Guide {
    fn refuse(&self, error: impl ToString) -> String {
        self.refusal.get_or_init(|| unenforceable(error)).message.clone()
    }
}

impl Constraint for Guide {
    fn mask(&mut self) -> std::result::Result<Option<&[u32]>, String> {
        if self.reasoning.is_some() {
            return Ok(Some(self.while_reasoning.as_slice()));
        }
        self.mask = self.matcher.compute_mask_or_eos().map_err(|error| self.refuse(error))?;
        if let Some(think) = self.think {
            self.mask.allow_token(think);
        }
        Ok(Some(self.mask.as_slice()))
    }

    fn accept(&mut self, token: Token) -> std::result::Result<(), String> {
        if self.think.take() == Some(token) {
            self.reasoning = Some(Vec::new());
        }
        match &mut self.reasoning {
            Some(tail) => {
                tail.drain(..tail.len().saturating_sub(self.think_end.len()));
                tail.extend_from_slice(self.tokenizer.token_bytes(token));
                if tail.windows(self.think_end.len()).any(|window| window == self.think_end) {
                    self.reasoning = None;
                }
                Ok(())
            }
            None if self.tokenizer.is_end(token) => Ok(()),
            None => self.matcher.consume_token(token).map_err(|error| self.refuse(error)),
        }
    }
}
