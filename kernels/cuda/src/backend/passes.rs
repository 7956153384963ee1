//! Runs batches and the head.

use super::trace::Copies;
use super::{Cuda, Last, Setup};
use crate::driver::Address;
use crate::executor::Recording;
use crate::layout::{BATCH_BYTES, Bump, Frame, SUMMARIES, SUMMARY_BYTES, max_graphs};
use crate::lower::{DecodeShape, HostRows, Step, segment_words};
use crate::tiers::Staging;
use std::ops::Range;
use std::sync::Mutex;
use strata_gguf::Tensor;
use strata_ops::{
    Activation, Backend, Batch, BatchKind, Choice, Error, MAX_DECODE_ROWS, MAX_WINDOW, Op, Result, Segment, StageId,
    Tap,
};

/// A recorded decode batch, with the host's part in it.
pub struct DecodeGraph {
    /// The index of the stage, and the shape.
    key: (usize, DecodeShape),
    recording: Recording,
    fills: Vec<(HostRows, Address)>,
    /// Each layer of experts, how many of them a row uses, and their activation.
    routed: Vec<(usize, usize, Activation)>,
}

impl Cuda {
    pub(super) fn run_batch(&mut self, stage: StageId, batch: &Batch, tap: Option<Tap>) -> Result<()> {
        let setup = self.setup.clone();
        let ops = &setup.program[stage];
        batch.check(&setup.limits)?;
        if batch.kind == BatchKind::Prompt && !ops.prompts {
            return Err(Error::Refused("this stage takes no prompts".into()));
        }
        let tables =
            ops.ops().filter_map(|op| if let Op::Embed { table, .. } = op { Some(table.rows()) } else { None });
        if let Some((&token, vocabulary)) = batch.tokens.iter().max().zip(tables.min())
            && token as usize >= vocabulary
        {
            return Err(Error::Refused(format!("token {token} is not in a vocabulary of {vocabulary}")));
        }
        if ops.ops().any(|op| matches!(op, Op::Feed { .. })) && batch.feed.is_none() {
            return Err(Error::Refused("this stage needs a batch with a feed".into()));
        }
        let mut progress = self.progress.clone();
        let recurrent = ops.is_recurrent();
        let replay = |segment: &Segment| if recurrent { progress[segment.slot].advance(segment) } else { Ok(0) };
        let replays: Vec<usize> = batch.segments.iter().map(replay).collect::<Result<_>>()?;

        self.finish()?;
        let needs: Vec<_> =
            batch.segments.iter().map(|segment| (segment.slot, segment.position + segment.rows)).collect();
        self.arena.grow(&needs, &setup.layout, &self.executor.stream)?;
        (self.progress, self.last) = (progress, None);
        let (rows, cells) = (batch.tokens.len(), needs.iter().map(|&(_, cells)| cells).sum());
        let frame = match batch.kind {
            BatchKind::Decode => self.decode(&setup, stage, batch, &replays, cells, tap)?,
            BatchKind::Prompt => {
                self.prompt(&setup, stage, batch, replays[0], tap).inspect_err(|_| self.tiers.abandon_prompt())?
            }
        };
        self.last = Some(Last { stage, frame, rows, scored: 0..0 });
        Ok(())
    }

    fn decode(
        &mut self,
        setup: &Setup,
        stage: StageId,
        batch: &Batch,
        replays: &[usize],
        cells: usize,
        tap: Option<Tap>,
    ) -> Result<Frame> {
        let (host, rows) = (&setup.layout.host, batch.tokens.len());
        self.tiers.fit(self.arena.room(0)?, &self.executor.stream)?;
        self.tiers.begin_step(&self.executor.stream)?;
        let key = (stage.index(), DecodeShape { rows, segments: batch.segments.len() });
        let copies =
            tap.as_ref().map(|_| Copies::new(&setup.program[stage], &setup.layout.decode, rows)).transpose()?;
        let graph = if copies.is_some() { self.record(setup, key, copies.as_ref()) } else { self.graph(setup, key) }?;

        let (segments, owners) =
            self.host.slice::<u8>(host.batch, BATCH_BYTES).split_at_mut(BATCH_BYTES - MAX_DECODE_ROWS);
        let (mut words, mut first_row) = (segments.as_chunks_mut::<4>().0.iter_mut(), 0);
        for (index, (segment, &replay)) in batch.segments.iter().zip(replays).enumerate() {
            for (value, word) in segment_words(segment, first_row, replay).into_iter().zip(&mut words) {
                *word = (value as u32).to_le_bytes();
            }
            owners[first_row..][..segment.rows].fill(index as u8);
            first_row += segment.rows;
        }
        graph.fills.iter().try_for_each(|(source, to)| self.fill(source, batch, 0..rows, *to))?;
        host.mailbox.clear(&self.host);
        let mut launch = || self.executor.replay(&graph.recording, cells);
        let served = if setup.tiered {
            let serve = || self.tiers.serve(&graph.routed, rows, &host.mailbox, &mut self.host, &mut self.runner);
            self.standby.launch_and_answer(launch, serve)?
        } else {
            launch()?;
            self.certain_hits += graph.routed.iter().map(|&(_, used, _)| (rows * used) as u64).sum::<u64>();
            Ok(())
        };
        match copies.zip(tap) {
            Some((copies, tap)) => {
                self.finish()?;
                served?;
                copies.hand_over(tap);
            }
            None => {
                self.graphs.push(graph);
                // If the device has failed, its own error says more than the silence did.
                served.or_else(|error| self.finish().and(Err(error)))?;
            }
        }
        Ok(setup.layout.decode.clone())
    }

    /// Records the graphs of one sequence, so that no answer waits for them. A stage without prompts is a draft's.
    pub(super) fn record_graphs(&mut self) -> Result<()> {
        let setup = self.setup.clone();
        for (index, stage) in setup.program.stages.iter().enumerate() {
            for rows in 1..=if stage.prompts { setup.limits.decode_rows.min(MAX_WINDOW) } else { 1 } {
                let graph = self.graph(&setup, (index, DecodeShape { rows, segments: 1 }))?;
                self.graphs.push(graph);
            }
        }
        Ok(())
    }

    /// Takes a graph from those that are kept, or records it.
    fn graph(&mut self, setup: &Setup, key: (usize, DecodeShape)) -> Result<DecodeGraph> {
        if let Some(index) = self.graphs.iter().rposition(|graph| graph.key == key) {
            return Ok(self.graphs.remove(index));
        }
        if self.graphs.len() == max_graphs(&setup.limits) {
            self.graphs.remove(0);
        }
        self.record(setup, key, None)
    }

    fn record(&mut self, setup: &Setup, key: (usize, DecodeShape), copies: Option<&Copies>) -> Result<DecodeGraph> {
        let stage = &setup.program.stages[key.0];
        let mut steps = setup.target().decode(stage, key.1);
        if let Some(copies) = copies {
            steps = copies.among(steps);
        }
        let launches: Vec<_> = steps.iter().filter_map(Step::launch).collect();
        let recording = self.executor.record(&launches, copies.is_none())?;
        let fills = steps.into_iter().filter_map(|step| match step {
            Step::Fill { rows, to } => Some((rows, to)),
            _ => None,
        });
        let routed = stage.ops().filter_map(|op| match op {
            Op::Experts(op) => Some((setup.layout.experts.layer_of(op), op.router.used, op.activation)),
            _ => None,
        });
        Ok(DecodeGraph { key, recording, fills: fills.collect(), routed: routed.collect() })
    }

    /// Takes the batch through one layer at a time, so that a layer's missing experts cross the bus once.
    fn prompt(
        &mut self,
        setup: &Setup,
        stage: StageId,
        batch: &Batch,
        replay: usize,
        mut tap: Option<Tap>,
    ) -> Result<Frame> {
        let Setup { program, limits, layout, tiered, .. } = setup;
        let (stage, whole) = (&program[stage], batch.segments[0]);
        let workspace = Frame::prompt_bytes(program, limits, whole.rows);
        let mut staging = tiered.then(|| Staging::new(&layout.experts, stage, limits, whole.rows));
        let room = self.arena.room(workspace + staging.as_ref().map_or(0, Staging::bytes))?;
        self.tiers.fit(room, &self.executor.stream)?;
        let mut borrowed = Bump::at(self.arena.base() + room);
        let frame = Frame::take(&mut borrowed, program, limits, BatchKind::Prompt, whole.rows);
        match &mut staging {
            Some(staging) => {
                staging.address = borrowed.take(0);
                self.tiers.begin_prompt(staging, layout)?;
            }
            None => self.tiers.publish(&self.executor.stream)?,
        }

        let mut earlier_ops = 0;
        for layer in &stage.layers {
            let mut tapped = 0;
            for chunk in chunks(whole, limits.chunk) {
                let first = chunk.position - whole.position;
                for step in setup.target().chunk(&frame, layer, chunk, first, if first == 0 { replay } else { 0 }) {
                    match (step, &staging) {
                        (Step::Launch(launch), _) => {
                            self.executor.launch(&launch, BatchKind::Prompt, chunk.position + chunk.rows)?;
                        }
                        (Step::Fill { rows, to }, _) => {
                            self.executor.finish()?;
                            self.fill(&rows, batch, first..first + chunk.rows, to)?;
                        }
                        (Step::Routed { layer }, Some(staging)) => {
                            self.tiers.await_experts(staging, layout, layer, &mut self.host, &mut self.executor)?;
                        }
                        (Step::Routed { .. }, None) => {}
                        (Step::Done(done), _) => {
                            if let Some(tap) = &mut tap {
                                self.tap_prompt(&layer[tapped..done], earlier_ops + tapped, &frame, chunk.rows, tap)?;
                                tapped = done;
                            }
                        }
                    }
                }
            }
            earlier_ops += layer.len();
            if let Some(staging) = staging.as_mut().filter(|_| layer.iter().any(|op| matches!(op, Op::Experts(_)))) {
                self.tiers.end_layer(staging, layout, &self.executor.stream)?;
            }
        }
        Ok(frame)
    }

    /// Writes some of a batch's rows to pinned RAM.
    fn fill(&mut self, source: &HostRows, batch: &Batch, rows: Range<usize>, to: Address) -> Result<()> {
        match source {
            HostRows::Embed { table, scale } => self.embed(table, *scale, batch, rows, to),
            HostRows::Feed { buffer, .. } => {
                let out = self.host.slice(to, rows.len() * source.stride());
                batch.feed.expect("the batch was checked").fill(*buffer, rows, source.stride(), out)?;
            }
        }
        Ok(())
    }

    fn embed(&mut self, table: &Tensor, scale: f32, batch: &Batch, rows: Range<usize>, to: Address) {
        const ROWS_IN_TASK: usize = 32;
        let (width, row_bytes) = (table.columns(), table.ty.row_bytes(table.columns()));
        let (stride, tokens) = (width.next_multiple_of(16), &batch.tokens[rows.clone()]);
        let out = self.host.slice::<f32>(to, tokens.len() * stride);
        let tasks: Vec<_> =
            out.chunks_mut(ROWS_IN_TASK * stride).zip(tokens.chunks(ROWS_IN_TASK)).map(Mutex::new).collect();
        let run = |task: usize| {
            let (out, tokens) = &mut *tasks[task].lock().expect("each task is taken once");
            for ((row, &token), index) in out.chunks_mut(stride).zip(*tokens).zip(rows.start + task * ROWS_IN_TASK..) {
                let (row, stored) = (&mut row[..width], &table.data()[token as usize * row_bytes..][..row_bytes]);
                match batch.feed.and_then(|feed| feed.embedding(index)) {
                    Some(own) => row.copy_from_slice(own),
                    None => strata_gguf::dequantize(table.ty, stored, row),
                }
                row.iter_mut().for_each(|value| *value *= scale);
            }
        };
        if tasks.len() == 1 { run(0) } else { self.runner.pool().run(tasks.len(), &run) }
    }

    pub(super) fn score(&mut self, rows: Range<usize>) -> Result<Vec<Choice>> {
        let (setup, last) = (self.setup.clone(), self.last()?);
        let head =
            setup.program[last.stage].head.as_ref().ok_or_else(|| Error::Refused("this stage has no head".into()))?;
        if rows.is_empty() || rows.end > last.rows || rows.len() > setup.limits.decode_rows {
            let (count, most) = (last.rows, setup.limits.decode_rows);
            return Err(Error::Refused(format!(
                "the head takes 1 to {most} of the batch's {count} rows, not {rows:?}"
            )));
        }
        if last.frame.kind == BatchKind::Prompt {
            let input = last.frame.buffers[head.input.index()].starting_at(rows.start);
            crate::driver::bind()?;
            for launch in setup.target().head(head, input, rows.len()).iter().filter_map(Step::launch) {
                self.executor.launch(launch, BatchKind::Prompt, 0)?;
            }
        }
        self.finish()?;
        self.last.iter_mut().for_each(|last| last.scored = rows.clone());
        let first =
            setup.layout.host.summaries + (rows.start - self.last()?.first_on_device()) * SUMMARIES * SUMMARY_BYTES;
        let words = self.host.slice::<u32>(first, rows.len() * SUMMARIES * SUMMARY_BYTES / 4);
        Ok(words.as_chunks().0.chunks(SUMMARIES).map(choice).collect())
    }
}

/// Cuts a prompt batch at multiples of 64, into pieces of at most `size` rows.
fn chunks(whole: Segment, size: usize) -> impl Iterator<Item = Segment> {
    let end = whole.position + whole.rows;
    let chunk_at = move |position: usize| {
        let stop = if end - position <= size { end } else { (position + size) / 64 * 64 };
        (position < end).then_some(Segment { position, rows: stop - position, ..whole })
    };
    std::iter::successors(chunk_at(whole.position), move |chunk| chunk_at(chunk.position + chunk.rows))
}

/// Merges the summaries of `choose.cu`: the largest logit, its token, and the mass.
fn choice(summaries: &[[u32; 4]]) -> Choice {
    let parts =
        || summaries.iter().map(|&[largest, token, mass, _]| (f32::from_bits(largest), token, f32::from_bits(mass)));
    let best = parts().reduce(|a, b| if b.0 > a.0 || (b.0 == a.0 && b.1 < a.1) { b } else { a });
    let (top, token, _) = best.expect("a row has summaries");
    Choice { token, probability: 1.0 / parts().map(|(largest, _, mass)| mass * (largest - top).exp()).sum::<f32>() }
}
