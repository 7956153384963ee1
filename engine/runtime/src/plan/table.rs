//! A plan in words.

use super::{Plan, StagePlan, mib};
use std::fmt::{self, Display, Formatter};

impl Plan {
    /// The plan in one line.
    pub fn summary(&self) -> String {
        let Self { architecture, device, device_name, threads, max_context, kv, experts, .. } = self;
        let mut line = format!("{architecture} on {device} ({device_name}, {threads} threads), ");
        line += &format!("context {max_context} in {kv} ({:.0} MiB), ", self.kv_mib);
        let on_gpu = |text: String| if self.vram_mib > 0.0 { text } else { String::new() };
        if *experts > 0 {
            let vram = on_gpu(format!("{} in VRAM and ", self.vram_expert_slots));
            line += &format!("{experts} experts: {vram}{} in RAM, ", self.ram_expert_slots);
        }
        line + &on_gpu(format!("VRAM {:.0} MiB, ", self.vram_mib)) + &format!("RAM {:.0} MiB", self.ram_mib)
    }
}

/// The table of where every MiB goes, with the notes.
impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "model     {}, {:.0} MiB read for a token", self.architecture, mib(self.weight_bytes_per_token))?;
        writeln!(f, "device    {} ({}), {} threads", self.device, self.device_name, self.threads)?;
        let Self { parallel, max_context, kv, kv_bytes_per_token, prefill, prefill_span, max_drafts, .. } = self;
        writeln!(f, "context   {parallel} x {max_context} tokens in {kv}, {kv_bytes_per_token} bytes a token")?;
        writeln!(f, "prompts   chunks of {prefill}, spans of {prefill_span}")?;
        match (max_drafts, self.mtp) {
            (0, _) => writeln!(f, "drafts    none")?,
            (_, true) => writeln!(f, "drafts    up to {max_drafts}, from the MTP block")?,
            (_, false) => writeln!(f, "drafts    up to {max_drafts}, from the prompt")?,
        }
        match (self.experts, self.vram_expert_slots, self.ram_expert_slots) {
            (0, ..) => writeln!(f, "experts   none, so no expert cache")?,
            (all, vram, ram) => writeln!(f, "experts   {all}, with {vram} slots in VRAM and {ram} in RAM")?,
        }
        for (stage, number) in self.stages.iter().zip(1..).filter(|_| self.stages.len() > 1) {
            let StagePlan { device, first_block, blocks, experts, vram_expert_slots, ram_expert_slots, .. } = stage;
            write!(f, "stage {number:<4}{device}, blocks {first_block} to {}", first_block + blocks - 1)?;
            if *experts > 0 {
                write!(f, ", {experts} experts: {vram_expert_slots} in VRAM and {ram_expert_slots} in RAM")?;
            }
            writeln!(f)?;
        }

        // With several stages, each GPU has a column before that of all VRAM.
        let on_gpu = |&stage: &usize| self.stages.len() > 1 && self.stages[stage].vram_mib > 0.0;
        let columns: Vec<_> = (0..self.stages.len()).filter(on_gpu).collect();
        write!(f, "\n{:<42}", "MiB, with the context full")?;
        columns.iter().try_for_each(|&stage| write!(f, "{:>10}", self.stages[stage].device))?;
        writeln!(f, "{:>10}{:>10}", "VRAM", "RAM")?;
        let mut row = |name: &str, of_stage: &dyn Fn(usize) -> f64, totals: [f64; 2]| {
            let sizes = columns.iter().map(|&stage| of_stage(stage)).chain(totals);
            let cells = sizes.map(|size| if size > 0.0 { format!("{size:>10.1}") } else { format!("{:>10}", "-") });
            writeln!(f, "{name:<42}{}", cells.collect::<String>())
        };
        for part in &self.memory {
            row(&part.name, &|stage| mib(part.stage_vram_bytes[stage]), [part.vram_bytes, part.ram_bytes].map(mib))?;
        }
        row("total", &|stage| self.stages[stage].vram_mib, [self.vram_mib, self.ram_mib])?;
        self.notes.iter().try_for_each(|note| write!(f, "\nnote: {note}"))
    }
}
