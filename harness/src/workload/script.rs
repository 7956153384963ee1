//! Makes the tokens of a sample. They depend on the model, the workload and the repeat, and never on the program.

use crate::error::{BadInput, refuse};
use crate::experiment::{Prompt, Sampling, Workload};
use crate::host::{files, hash};
use crate::model::Model;
use anyhow::Result;
use serde::Deserialize;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use strata_gguf::Rng;
use strata_text::{Chat, Encode, Message, Role, Token};

const STOCK_TEXT: &str =
    concat!(include_str!("../../../manifests/texts/prose.txt"), include_str!("../../../manifests/texts/code.txt"));

/// The prompts of one sample.
#[derive(Default)]
pub struct Script {
    /// Read before the clock starts; every first turn begins with it.
    pub prefix: Vec<Token>,
    pub streams: Vec<Stream>,
    pub new_tokens: usize,
    pub reuse: bool,
    pub sampling: Option<Sampling>,
    /// Under load, the seconds at which each stream sends its request.
    pub schedule: Option<Vec<f64>>,
    /// The limits on the time to the first token and on the gaps after it, in milliseconds.
    pub limits: [Option<f64>; 2],
}

/// One conversation.
#[derive(Default)]
pub struct Stream {
    pub turns: Vec<Turn>,
    /// What the reply should contain.
    pub needle: Option<String>,
}

#[derive(Clone, Default)]
pub struct Turn {
    pub tokens: Vec<Token>,
    /// Whether `tokens` go after the last prompt and its reply, and are not the whole prompt.
    pub follows: bool,
    /// Where messages end.
    pub boundaries: Vec<usize>,
}

impl Script {
    /// The most positions that one of its conversations fills. The last token of a reply fills none.
    pub fn context(&self) -> usize {
        let grow = |length: &mut usize, turn: &Turn| {
            *length = if turn.follows { *length } else { 0 } + turn.tokens.len() + self.new_tokens;
            Some(*length - 1)
        };
        self.streams.iter().flat_map(|stream| stream.turns.iter().scan(self.prefix.len(), grow)).max().unwrap_or(0)
    }

    pub fn hash(&self) -> String {
        let turns = self.streams.iter().flat_map(|stream| &stream.turns);
        // Samples with the same hash must give the same tokens.
        let sampling = self.sampling.map(|sampling| serde_json::json!(sampling).to_string()).unwrap_or_default();
        let tokens = self.prefix.iter().chain(turns.flat_map(|turn| &turn.tokens)).copied();
        hash::short(tokens.chain(sampling.bytes().map(Token::from)))
    }
}

/// Makes scripts. It reads each file once, so an edit during a run changes nothing.
pub struct Library {
    root: PathBuf,
    files: BTreeMap<String, String>,
    texts: HashMap<(PathBuf, Option<String>), Vec<Token>>,
}

/// The `index`th of a sequence of fractions, of which any few are far apart.
fn fraction(origin: f32, index: usize) -> f64 {
    const GOLDEN: f64 = 0.618_033_988_749_895;
    (f64::from(origin) + index as f64 * GOLDEN).fract()
}

/// The same, as a place in `0..=room`.
fn spread(origin: f32, index: usize, room: usize) -> usize {
    (fraction(origin, index) * (room + 1) as f64) as usize
}

/// The length of prompt number `index`. Each doubling has as many prompts as the next. The first is the longest, so
/// that a workload which does not fit fails at once.
fn prompt_length(workload: &Workload, index: usize) -> usize {
    let longest = workload.prompt_tokens as f64;
    let shortest = workload.min_prompt_tokens.unwrap_or(workload.prompt_tokens) as f64;
    (longest * (shortest / longest).powf(fraction(0.0, index))).round() as usize
}

/// The times of a Poisson process. They are the same at every rate but for their scale, so that rates compare well.
fn schedule(workload: &Workload, rate: f64, repeat: usize) -> Vec<f64> {
    let mut rng = Rng::new(workload.seed).fork(repeat as u64);
    let times = std::iter::successors(Some(0.0), |time| Some(time - (1.0 - f64::from(rng.uniform())).ln() / rate));
    times.take(workload.conversations()).collect()
}

impl Library {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), files: BTreeMap::new(), texts: HashMap::new() }
    }

    /// The name and the text of each file that it has read.
    pub fn files(&self) -> impl Iterator<Item = (&String, &String)> {
        self.files.iter()
    }

    pub fn read(&mut self, file: &str) -> Result<&str> {
        if !self.files.contains_key(file) {
            self.files.insert(file.to_owned(), files::read_text(&files::resolve(&self.root, file))?);
        }
        Ok(&self.files[file])
    }

    pub fn script(&mut self, model: &Model, workload: &Workload, repeat: usize) -> Result<Script> {
        // Workloads that share a process must not warm its expert cache for each other.
        let labels = [workload.prompt_tokens, workload.new_tokens, workload.prefix_tokens, workload.streams];
        let rng = labels.iter().fold(Rng::new(workload.seed), |rng, &label| rng.fork(label as u64));
        let rng = workload.request_rate.iter().fold(rng, |rng, rate| rng.fork(rate.to_bits()));
        let (repeat, count) = (if workload.same_prompt { 0 } else { repeat }, workload.conversations());
        let prefix = match workload.prefix_tokens {
            0 => Vec::new(),
            length => self.stretch(model, workload, &rng.fork(0), 0, length, true)?,
        };
        let mut streams = Vec::new();
        for index in repeat * count..(repeat + 1) * count {
            streams.push(match workload.prompt {
                Prompt::Conversations => self.conversation(model, workload, index)?,
                Prompt::Needle => self.needle(model, workload, &rng, index)?,
                _ => self.turns(model, workload, &rng, index)?,
            });
        }
        let has_history = !prefix.is_empty() || streams.iter().any(|stream| stream.turns.len() > 1);
        let seed = rng.fork(repeat as u64).below(1 << 30) as u32;
        Ok(Script {
            prefix,
            streams,
            new_tokens: workload.new_tokens,
            reuse: workload.reuse.unwrap_or(has_history),
            sampling: workload.sampling().map(|sampling| Sampling { seed, ..sampling }),
            schedule: workload.request_rate.map(|rate| schedule(workload, rate, repeat)),
            limits: [workload.ttft_limit_ms, workload.itl_limit_ms],
        })
    }

    fn turns(&mut self, model: &Model, workload: &Workload, rng: &Rng, index: usize) -> Result<Stream> {
        let turn = |turn: usize| {
            let length = if turn == 0 { prompt_length(workload, index) } else { workload.turn_tokens };
            let opens = turn == 0 && workload.prefix_tokens == 0;
            let tokens = self.stretch(model, workload, &rng.fork(1 + turn as u64), index, length, opens)?;
            Ok(Turn { tokens, follows: true, boundaries: Vec::new() })
        };
        Ok(Stream { turns: (0..workload.turns).map(turn).collect::<Result<_>>()?, needle: None })
    }

    /// `length` tokens of the workload's kind. A text that `opens` a conversation starts as the model expects.
    fn stretch(
        &mut self,
        model: &Model,
        workload: &Workload,
        rng: &Rng,
        index: usize,
        length: usize,
        opens: bool,
    ) -> Result<Vec<Token>> {
        let (ids, origin) = (&model.ordinary, rng.clone().uniform());
        Ok(match workload.prompt {
            Prompt::Runs => {
                let room = ids.len().checked_sub(length + workload.new_tokens).unwrap_or(ids.len() - 1);
                ids.iter().cycle().skip(spread(origin, index, room)).take(length).copied().collect()
            }
            Prompt::Scattered => {
                let mut rng = rng.fork(index as u64);
                (0..length).map(|_| ids[rng.below(ids.len())]).collect()
            }
            _ => {
                let text = self.text(model, workload)?;
                let Some(room) = text.len().checked_sub(length) else {
                    let name = workload.file.as_deref().unwrap_or("the built-in text");
                    refuse!("{name} has {} tokens, but a prompt needs {length}; name a longer `file`", text.len());
                };
                let start = if opens { model.tokenizer.encode("") } else { Vec::new() };
                start.iter().chain(&text[spread(origin, index, room)..]).take(length).copied().collect()
            }
        })
    }

    /// All the tokens of the workload's text.
    pub fn text(&mut self, model: &Model, workload: &Workload) -> Result<&[Token]> {
        let key = (model.paths[0].clone(), workload.file.clone());
        if !self.texts.contains_key(&key) {
            let read = |file: &String| self.read(file).map(str::to_owned);
            let text = workload.file.as_ref().map_or_else(|| Ok(STOCK_TEXT.replace('\r', "")), read)?;
            if text.is_empty() {
                refuse!("{} is empty", workload.file.as_deref().unwrap_or_default());
            }
            self.texts.insert(key.clone(), model.tokenizer.encode_with(&text, Encode::TEXT));
        }
        Ok(&self.texts[&key])
    }

    fn needle(&mut self, model: &Model, workload: &Workload, rng: &Rng, index: usize) -> Result<Stream> {
        let number = (10_000 + rng.fork(index as u64).below(90_000)).to_string();
        let encode = |text: &str| model.tokenizer.encode_with(text, Encode::TEXT);
        let needle = encode(&format!("\n\nRemember this: the pass key is {number}.\n\n"));
        let question = encode("\n\nWhat is the pass key? The pass key is");
        let mut tokens = model.tokenizer.encode("");
        let filler = workload.prompt_tokens.saturating_sub(tokens.len() + needle.len() + question.len());
        let depth = tokens.len() + spread(0.5, index, filler);
        tokens.extend(self.text(model, workload)?.iter().cycle().take(filler));
        tokens.splice(depth..depth, needle);
        tokens.extend(question);
        Ok(Stream { turns: vec![Turn { tokens, ..Turn::default() }], needle: Some(number) })
    }

    /// A turn for each message that an assistant would answer. Its history has the file's replies, not the model's.
    fn conversation(&mut self, model: &Model, workload: &Workload, index: usize) -> Result<Stream> {
        let file = workload.file.as_deref().unwrap_or_default();
        let path = files::resolve(&self.root, file);
        let conversations = conversations(&path, self.read(file)?)?;
        let messages = &conversations[index % conversations.len()];
        let mut stream = Stream::default();
        for end in (0..messages.len()).filter(|&at| awaits_reply(&messages[at])) {
            let chat = Chat::from(messages[..=end].to_vec());
            let prompt = model.template.encode(&model.tokenizer, &chat);
            let prompt = prompt.map_err(|error| BadInput(format!("{}: {error}", path.display())))?;
            stream.turns.push(Turn { tokens: prompt.tokens, follows: false, boundaries: prompt.boundaries });
        }
        Ok(stream)
    }
}

fn awaits_reply(message: &Message) -> bool {
    matches!(message.role, Role::User | Role::Tool)
}

fn conversations(path: &Path, text: &str) -> Result<Vec<Vec<Message>>> {
    #[derive(Deserialize)]
    struct Line {
        #[serde(alias = "conversations")]
        messages: Vec<Said>,
    }
    #[derive(Deserialize)]
    struct Said {
        #[serde(alias = "from")]
        role: String,
        #[serde(alias = "value")]
        content: String,
    }
    let parse = |line: &str| -> Result<Vec<Message>, String> {
        let shape = r#"each line is like {"messages": [{"role": "user", "content": "..."}]}"#;
        // The parser sees one line at a time, so the line that it names would mislead.
        let explain = |error: serde_json::Error| format!("{}; {shape}", error.to_string().replace("line 1 ", ""));
        let line: Line = serde_json::from_str(line).map_err(explain)?;
        let message = |said: Said| {
            let role = match said.role.trim().to_lowercase().as_str() {
                "human" => Some(Role::User),
                "gpt" => Some(Role::Assistant),
                name => Role::named(name),
            };
            let unknown = || format!("unknown role `{}`; the roles are system, user, assistant and tool", said.role);
            Ok(Message::new(role.ok_or_else(unknown)?, said.content))
        };
        let messages = line.messages.into_iter().map(message).collect::<Result<Vec<_>, String>>()?;
        if messages.iter().any(awaits_reply) { Ok(messages) } else { Err("no message is from a user".to_owned()) }
    };
    let mut conversations = Vec::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let located = |problem| BadInput(format!("{}, line {number}: {problem}", path.display()));
        conversations.push(parse(line).map_err(located)?);
    }
    if conversations.is_empty() {
        refuse!("{} has no conversations", path.display());
    }
    Ok(conversations)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_come_as_in_a_poisson_process() {
        let workload = Workload { request_rate: Some(4.0), requests: Some(1000), ..Workload::default() };
        let gaps: Vec<_> = schedule(&workload, 4.0, 0).windows(2).map(|pair| pair[1] - pair[0]).collect();
        let share_above = |seconds: f64| gaps.iter().filter(|&&gap| gap > seconds).count() as f64 / 999.0;
        for seconds in [0.0, 0.05, 0.25, 0.75] {
            assert!((share_above(seconds) - (-4.0 * seconds).exp()).abs() < 0.04, "{seconds}");
        }
        assert_ne!(schedule(&workload, 4.0, 0), schedule(&workload, 4.0, 1));
    }
}
