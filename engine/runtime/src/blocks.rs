//! A range of a model's blocks, for programs that chain ranges themselves.

use crate::devices;
use crate::error::refuse;
use crate::files::Files;
use crate::ngram_table::{NgramTable, Rows};
use crate::plan::{Layout, Machine};
use crate::{Auto, Error, Options, Plan, Result, Token, backend, hash};
use std::fmt::{self, Debug, Formatter};
use std::ops::Range;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{Backend, Batch, BatchKind, Buffer, Feed, Op, Segment, StageId};

/// Starts a saved state. Then come, as little-endian `u64`, a hash of what it belongs to and the number of tokens; the
/// tokens as `u32`; the pages; the backend's state; and a hash of all that.
const MAGIC: &[u8; 8] = b"STRATAB1";

/// Consecutive blocks of a model, loaded without the others.
///
/// The range that starts at block 0 embeds the tokens. Each later one takes the hidden states that the range before it
/// gave, and the one that ends at the last block gives logits. On devices of one kind, these are an
/// [`Engine`](crate::Engine)'s, bit for bit.
///
/// ```no_run
/// use strata_runtime::{Blocks, Options};
///
/// let options = Options::new("eight-blocks.gguf");
/// let (mut front, mut back) = (Blocks::open(&options, 0..4)?, Blocks::open(&options, 4..8)?);
/// let hidden = front.run(0, &[11, 12, 13], &[])?;
/// let logits = back.run(0, &[11, 12, 13], &hidden)?;
/// # Ok::<(), strata_runtime::Error>(())
/// ```
pub struct Blocks {
    backend: Box<dyn Backend>,
    files: Files,
    plan: Plan,
    range: Range<usize>,
    model_blocks: usize,
    vocabulary: usize,
    pass: StageId,
    /// The streams that make a row of hidden states, in and out.
    inputs: Columns,
    outputs: Columns,
    /// Those of the outputs that it writes. The others only pass through.
    written: Vec<Buffer>,
    has_pages: bool,
    ngrams: Option<NgramTable>,
    /// What a saved state depends on, besides the model.
    setting: String,
    sequences: Vec<Vec<Token>>,
}

/// Streams that lie side by side in a row.
struct Columns(Vec<(Buffer, Range<usize>)>);

impl Columns {
    fn new(program: &strata_ops::Program, layer: usize) -> Self {
        let mut end = 0;
        let place = |buffer: Buffer| {
            end += program[buffer].width;
            (buffer, end - program[buffer].width..end)
        };
        Self(program.crossing(layer).into_iter().map(place).collect())
    }

    fn width(&self) -> usize {
        self.0.last().map_or(0, |(_, columns)| columns.end)
    }

    /// One stream's part of each of some rows.
    fn of<'a>(&self, buffer: Buffer, rows: &'a [f32]) -> Option<impl Iterator<Item = &'a [f32]> + use<'a>> {
        let columns = self.0.iter().find(|(own, _)| *own == buffer)?.1.clone();
        Some(rows.chunks(self.width()).map(move |row| &row[columns.clone()]))
    }
}

struct Inputs<'a> {
    columns: &'a Columns,
    hidden: &'a [f32],
    ngrams: Option<Rows<'a>>,
}

impl Feed for Inputs<'_> {
    fn fill(&self, buffer: Buffer, rows: Range<usize>, stride: usize, out: &mut [f32]) -> strata_ops::Result<()> {
        let width = self.columns.width();
        let Some(from) = self.columns.of(buffer, &self.hidden[rows.start * width..rows.end * width]) else {
            return self.ngrams.as_ref().expect("only n-grams are fed besides").fill(buffer, rows, stride, out);
        };
        out.chunks_mut(stride).zip(from).for_each(|(out, row)| out[..row.len()].copy_from_slice(row));
        Ok(())
    }
}

impl Debug for Blocks {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blocks").field("range", &self.range).field("plan", &self.plan).finish_non_exhaustive()
    }
}

/// The options with drafts and parking off. It refuses those that only an engine can honour.
fn for_blocks(options: &Options) -> Result<Options> {
    options.check()?;
    let engines_own = [
        ("mmproj", options.mmproj.is_some()),
        ("mtp", options.mtp != Auto::Auto && options.mtp_drafts() != Some(0)),
        ("spec", options.spec.is_some_and(|spec| spec > 1)),
        ("spec_min_p", options.spec_min_p.is_some()),
        ("park_mib", options.park_mib.is_some_and(|mib| mib > 0)),
        ("park_dir", options.park_dir.is_some()),
        ("expert_profile", options.expert_profile.is_some()),
    ];
    if let Some((name, _)) = engines_own.into_iter().find(|&(_, given)| given) {
        refuse!("a range of blocks does not take the option `{name}`; leave it out");
    }
    let mut options = options.clone();
    (options.no_draft, options.park_mib) = (true, Some(0));
    Ok(options)
}

impl Blocks {
    /// Plans and loads blocks `range.start` to `range.end - 1`. The budgets of `options` count only those, and its
    /// `parallel` is the number of sequences. Options for images, drafts, parking and the expert profile are refused.
    pub fn open(options: &Options, range: Range<usize>) -> Result<Self> {
        let options = &for_blocks(options)?;
        let found = devices::find(options.device);
        let machine = Machine::with(&found);
        machine.require(options.device)?;
        let files = Files::open(options)?;
        let model = files.model(options)?;
        let (model_blocks, pass) = (model.passes.blocks, model.passes.main);
        if range.is_empty() || range.end > model_blocks {
            refuse!("{range:?} is no range of the model's {model_blocks} blocks");
        }
        let layout = Layout::of_blocks(&model, range.clone(), options, &machine)?;
        model.check_contents()?;
        layout.plan.log();

        let slices = || layout.stages.iter().map(|stage| &stage.slice);
        let has_ngrams = slices()
            .any(|slice| slice.program.ops().any(|op| matches!(op, Op::Feed { out } if !slice.inputs.contains(out))));
        let ngrams = model.ngrams.as_ref().filter(|_| has_ngrams);
        let end = if range.end == model_blocks { model.program[pass].layers.len() } else { range.end };
        let stretched = options.rope_scale.unwrap_or_default();
        Ok(Self {
            backend: backend::open(&model, &layout, options, &found)?,
            ngrams: ngrams.map(|ngrams| NgramTable::open(ngrams, options.ple_io.unwrap_or_default())).transpose()?,
            inputs: Columns::new(&model.program, range.start),
            outputs: Columns::new(&model.program, end),
            written: slices().flat_map(|slice| slice.outputs.clone()).collect(),
            has_pages: slices()
                .flat_map(|slice| &slice.program.caches)
                .any(|cache| !matches!(cache.cells, strata_ops::Cells::Window(_))),
            setting: format!("{range:?} {} {} {stretched}", layout.plan.arithmetic(), options.kv),
            sequences: vec![Vec::new(); layout.plan.parallel],
            vocabulary: model.vocabulary,
            plan: layout.plan,
            files,
            range,
            model_blocks,
            pass,
        })
    }

    /// The plan that it was loaded with.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Its blocks.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// How many blocks the whole model has.
    pub fn model_blocks(&self) -> usize {
        self.model_blocks
    }

    /// The values of hidden state that it takes for each token: 0 if it starts at the first block.
    pub fn input_width(&self) -> usize {
        self.inputs.width()
    }

    /// The values of hidden state that it gives for each token: 0 if it ends at the last block, and so gives logits.
    pub fn output_width(&self) -> usize {
        self.outputs.width()
    }

    /// The tokens that a sequence holds.
    pub fn tokens(&self, sequence: usize) -> Result<&[Token]> {
        match self.sequences.get(sequence) {
            Some(tokens) => Ok(tokens),
            None => refuse!("there is no sequence {sequence}: the option `parallel` is {}", self.sequences.len()),
        }
    }

    /// Continues a sequence with some tokens and their hidden states, a row for each token. It gives the hidden states
    /// for the next range or, if it ends at the last block, the logits of the last token.
    ///
    /// Bad input changes nothing. After any other error the sequence is empty.
    pub fn run(&mut self, sequence: usize, tokens: &[Token], hidden: &[f32]) -> Result<Vec<f32>> {
        let (length, context) = (self.tokens(sequence)?.len() + tokens.len(), self.plan.max_context);
        let (count, width, vocabulary) = (tokens.len(), self.input_width(), self.vocabulary);
        if count == 0 || hidden.len() != count * width {
            refuse!("{count} tokens came with {} values; give at least one, and {width} values for each", hidden.len());
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            refuse!("there is token {token}, but the vocabulary has {vocabulary} tokens");
        }
        if length > context {
            return Err(Error::ContextOverflow { prompt: length, context });
        }
        self.advance(sequence, tokens, hidden).inspect_err(|_| drop(self.clear(sequence)))
    }

    fn advance(&mut self, slot: usize, tokens: &[Token], hidden: &[f32]) -> Result<Vec<f32>> {
        let (span, width, mut out, mut rows) = (self.plan.prefill_span, self.input_width(), Vec::new(), 0);
        for (index, tokens) in tokens.chunks(span).enumerate() {
            rows = tokens.len();
            let (earlier, hidden) = (&self.sequences[slot], &hidden[index * span * width..][..rows * width]);
            let ngrams = self.ngrams.as_ref().map(|table| table.feed([[earlier, tokens]]));
            let (feed, position) = (&Inputs { columns: &self.inputs, hidden, ngrams }, earlier.len());
            let kind = if rows == 1 { BatchKind::Decode } else { BatchKind::Prompt };
            let segments = &[Segment { slot, position, rows, tentative: 0 }];
            self.backend.run(self.pass, &Batch { kind, segments, tokens, feed: Some(feed) })?;
            self.sequences[slot].extend(tokens);
            self.append_outputs(rows, hidden, &mut out)?;
        }
        if self.range.end == self.model_blocks {
            self.backend.head(rows - 1..rows)?;
            out = self.backend.logits(rows - 1)?;
        }
        let changed = |change| Error::Stopped(format!("{change}; load it again"));
        self.files.all().iter().try_for_each(|file| file.check()).map_err(changed)?;
        Ok(out)
    }

    /// Appends the hidden states of the last batch, which took `hidden`.
    fn append_outputs(&mut self, rows: usize, hidden: &[f32], out: &mut Vec<f32>) -> Result<()> {
        let (start, width) = (out.len(), self.outputs.width());
        out.resize(start + rows * width, 0.0);
        for (buffer, columns) in &self.outputs.0 {
            let values: Vec<f32> = match self.inputs.of(*buffer, hidden).filter(|_| !self.written.contains(buffer)) {
                Some(passing) => passing.flatten().copied().collect(),
                None => self.backend.read(*buffer)?,
            };
            let rows = out[start..].chunks_mut(width).zip(values.chunks(columns.len()));
            rows.for_each(|(out, row)| out[columns.clone()].copy_from_slice(row));
        }
        Ok(())
    }

    /// Empties a sequence.
    pub fn clear(&mut self, sequence: usize) -> Result<()> {
        self.tokens(sequence)?;
        self.sequences[sequence].clear();
        Ok(self.backend.release(sequence, 0)?)
    }

    /// The first use reads the whole model, to hash it.
    fn identity(&self) -> Result<[u8; 8]> {
        Ok(hash::of_bytes(format!("{} {}", self.files.identity()?.1, self.setting).as_bytes()).to_le_bytes())
    }

    fn page_bytes(&self, tokens: usize) -> usize {
        if self.has_pages { tokens.next_multiple_of(PAGE_CELLS) * self.plan.kv_bytes_per_token } else { 0 }
    }

    /// All that these blocks remember of a sequence, its tokens included.
    pub fn save(&mut self, sequence: usize) -> Result<Vec<u8>> {
        let tokens = self.tokens(sequence)?;
        let mut saved = [*MAGIC, self.identity()?, (tokens.len() as u64).to_le_bytes()].concat();
        saved.extend(tokens.iter().flat_map(|token| token.to_le_bytes()));
        let start = saved.len();
        saved.resize(start + self.page_bytes(tokens.len()), 0);
        self.backend.save_pages(sequence, 0, &mut saved[start..])?;
        if !self.sequences[sequence].is_empty() {
            saved.extend(self.backend.save_state(sequence)?);
        }
        saved.extend(hash::of_bytes(&saved).to_le_bytes());
        Ok(saved)
    }

    /// Makes any sequence what [`save`](Self::save) gave, here or in another process. It refuses bytes that are damaged,
    /// or that belong to another model, range, KV format or kind of device, and then changes nothing.
    pub fn restore(&mut self, sequence: usize, saved: &[u8]) -> Result<()> {
        self.tokens(sequence)?;
        let damaged = || Error::Refused("these bytes are no saved state of a range of blocks, or are damaged".into());
        let whole = saved.split_last_chunk().filter(|(body, sum)| hash::of_bytes(body).to_le_bytes() == **sum);
        let (head, mut rest) = whole.and_then(|(body, _)| body.split_at_checked(24)).ok_or_else(damaged)?;
        let &[ref magic, identity, count] = head.as_chunks().0 else { unreachable!("the head has three words") };
        if magic != MAGIC {
            return Err(damaged());
        }
        if identity != self.identity()? {
            refuse!("this state belongs to another model, range of blocks, KV format or kind of device");
        }
        let (count, context) = (u64::from_le_bytes(count) as usize, self.plan.max_context);
        if count > context {
            return Err(Error::ContextOverflow { prompt: count, context });
        }
        let tokens = rest.split_off(..4 * count).ok_or_else(damaged)?.as_chunks().0;
        let pages = rest.split_off(..self.page_bytes(count)).ok_or_else(damaged)?;
        self.clear(sequence)?;
        if count > 0 {
            self.backend.load_pages(sequence, 0, pages)?;
            self.backend.load_state(sequence, count, rest)?;
        }
        self.sequences[sequence] = tokens.iter().map(|&token| Token::from_le_bytes(token)).collect();
        Ok(())
    }
}
