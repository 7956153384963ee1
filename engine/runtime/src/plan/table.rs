//! A plan in words.

use super::{Plan, mib};
use crate::Device;
use std::fmt::{self, Display, Formatter};

impl Plan {
    /// The plan in one line.
    pub fn summary(&self) -> String {
        let Self { architecture, device, device_name, threads, max_context, kv, experts, .. } = self;
        let mut line = format!("{architecture} on {device} ({device_name}, {threads} threads), ");
        line += &format!("context {max_context} in {kv} ({:.0} MiB), ", self.kv_mib);
        let on_gpu = |text: String| if *device != Device::Cpu { text } else { String::new() };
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

        writeln!(f, "\n{:<42}{:>10}{:>10}", "MiB, with the context full", "VRAM", "RAM")?;
        let parts = self.memory.iter().map(|part| (part.name.as_str(), [mib(part.vram_bytes), mib(part.ram_bytes)]));
        for (name, sizes) in parts.chain([("total", [self.vram_mib, self.ram_mib])]) {
            let [vram, ram] = sizes.map(|size| if size > 0.0 { format!("{size:.1}") } else { "-".into() });
            writeln!(f, "{name:<42}{vram:>10}{ram:>10}")?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nnote: {note}"))
    }
}
