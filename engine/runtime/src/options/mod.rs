//! The options of the engine.

mod device;
mod sampling;
mod values;

pub use self::device::{Device, PerStage, Stages};
pub use self::sampling::SamplingOptions;
pub use self::values::{Auto, Count, DecodeStep, ExpertCache, Mtp, Percent, PleIo};
use crate::error::refuse;
use crate::{KvFormat, Result};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use strata_models::vision::MOST_TOKENS;
use strata_ops::kv::PAGE_CELLS;
use strata_ops::{MAX_DECODE_ROWS, MAX_WINDOW};

const MAX_THREADS: usize = 1024;
const MAX_PREFILL: usize = 32768;
const MAX_ROPE_SCALE: f32 = 64.0;

/// What to load, and how. The same type reads a command line (through clap) and a table (through serde, with
/// underscores in its keys). An option is honoured, or refused by name.
#[derive(Clone, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Options {
    /// A GGUF file, a first shard, a safetensors folder, `hf:owner/repo[:quant]` or `synth:preset`
    #[arg(short, long, alias = "native", required = false, required_unless_present = "pack", default_value = "")]
    #[arg(hide_default_value = true, help_heading = "Model")]
    pub model: String,
    /// The model's encoder of images: a GGUF file, `hf:owner/repo[:quant]` or `synth:preset`
    #[arg(long, value_name = "MMPROJ", help_heading = "Model")]
    pub mmproj: Option<String>,
    /// Scale images down to at most this many tokens; by default the encoder's own limit
    #[arg(long, value_name = "N", help_heading = "Model")]
    pub image_max_tokens: Option<usize>,
    /// Where the model runs. Several, with commas, share its blocks in that order
    #[arg(long, value_name = "auto|cpu|cuda[:N]|vulkan[:N]", default_value_t, help_heading = "Model")]
    pub device: Device,
    /// The blocks of each device; by default the plan chooses
    #[arg(long, value_name = "N,N", help_heading = "Model")]
    pub layers: Option<PerStage>,
    /// Threads that compute on the CPU; by default one for each core
    #[arg(long, value_name = "N", help_heading = "Model")]
    pub threads: Option<usize>,
    /// Tokens in one conversation; by default the model's own limit, or the most that fits
    #[arg(long, value_name = "auto|N", default_value_t, help_heading = "Model")]
    pub max_context: Auto<Count>,
    /// Stretch the context that the model was trained for by this factor, with YaRN
    #[arg(long, value_name = "N", help_heading = "Model")]
    pub rope_scale: Option<f32>,
    /// The format of the KV cache
    #[arg(long, value_name = "f16|q8_0|int8|k8v4|q4_0|f32", default_value_t, help_heading = "KV cache")]
    pub kv: KvFormat,
    /// Allocate all KV at load; by default it grows, and the expert cache gives way
    #[arg(long, help_heading = "KV cache")]
    pub kv_whole: bool,
    /// Keep this many cells of KV in VRAM, and the rest in RAM
    #[arg(long, value_name = "N", help_heading = "KV cache")]
    pub kv_resident: Option<Count>,
    /// A cap on all that the process takes on each card, the driver's own context included
    #[arg(long, value_name = "N", help_heading = "Memory")]
    pub vram_budget_mib: Option<usize>,
    /// Such a cap for each device of --device, with 0 for the CPU
    #[arg(long, value_name = "N,N", help_heading = "Memory")]
    pub stage_vram_mib: Option<PerStage>,
    /// VRAM to leave free for other programs; by default 512, or 0 with a budget
    #[arg(long, value_name = "N", help_heading = "Memory")]
    pub vram_reserve_mib: Option<usize>,
    /// The share of the GPU's misses that the CPU computes
    #[arg(long, value_name = "auto|P%", default_value_t, help_heading = "Memory")]
    pub cpu_share: Auto<Percent>,
    /// How a decode step meets experts that VRAM lacks; by default whole, but cut under Windows or with experts on disk
    #[arg(long, value_name = "auto|whole|cut", default_value_t, help_heading = "Memory")]
    pub decode_step: Auto<DecodeStep>,
    /// Experts in VRAM: slots in all, or a share
    #[arg(long, value_name = "auto|N|P%", default_value_t, help_heading = "Memory")]
    pub expert_cache: Auto<ExpertCache>,
    /// Experts in RAM, by size; the rest stream from disk
    #[arg(long, value_name = "N", help_heading = "Memory")]
    pub resident_budget_gib: Option<f64>,
    /// Experts in RAM, by slots for each layer; 0 is auto
    #[arg(long, value_name = "auto|N", default_value_t, help_heading = "Memory")]
    pub cap: Auto<Count>,
    /// Experts in RAM, from a budget in GB for the whole process; by default `RAM_GB`, or 88% of what is available
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Memory")]
    pub ram_gb: Option<f64>,
    /// Start the expert cache from the usage saved in this file, and update it
    #[arg(long, value_name = "FILE", help_heading = "Memory")]
    pub expert_profile: Option<PathBuf>,
    /// The rows that a prompt's kernels take at once: a multiple of 64
    #[arg(long, value_name = "auto|N", default_value_t, help_heading = "Model")]
    pub prefill: Auto<Count>,
    /// Drafts a step from the model's MTP block (0 to 7), or a side file that holds the block
    #[arg(long, value_name = "auto|N|FILE", default_value_t, help_heading = "Speculative decoding")]
    pub mtp: Auto<Mtp>,
    /// Tokens verified a step, the known one included (1 to 8); with no MTP block, drafts come from the prompt
    #[arg(long, value_name = "N", help_heading = "Speculative decoding")]
    pub spec: Option<usize>,
    /// Stop drafting at a token that the MTP block gives less than this probability
    #[arg(long, value_name = "P", help_heading = "Speculative decoding")]
    pub spec_min_p: Option<f32>,
    /// Draft nothing, and do not load the MTP block
    #[arg(long, help_heading = "Speculative decoding")]
    pub no_draft: bool,
    /// Requests answered at once; by default 1
    #[arg(long, value_name = "N", help_heading = "Model")]
    pub parallel: Option<usize>,
    /// RAM for checkpoints and parked conversations; by default up to 4096 of what the experts leave
    #[arg(long, value_name = "N", help_heading = "Prefix cache")]
    pub park_mib: Option<usize>,
    /// Also park conversations in this folder, where they outlive the process
    #[arg(long, value_name = "DIR", help_heading = "Prefix cache")]
    pub park_dir: Option<PathBuf>,
    /// The most that the folder of parked conversations may hold; by default 16384
    #[arg(long, value_name = "N", help_heading = "Prefix cache")]
    pub park_disk_mib: Option<usize>,
    /// How a model's n-gram table is read; by default direct, which keeps none of it in the process
    #[arg(long, value_name = "direct|mmap|ram", help_heading = "Memory")]
    pub ple_io: Option<PleIo>,
    /// Refused: experts are read from the GGUF itself
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "")]
    pack: Option<String>,
}

impl Options {
    /// The defaults, for this model.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    /// Refuses the values and combinations that are wrong for every model and machine. It reads no file.
    pub fn check(&self) -> Result<()> {
        if self.pack.is_some() {
            refuse!("--pack is not supported: experts are read from the GGUF itself, so give that file with -m");
        }
        let most = u32::MAX as usize;
        let ranges = [
            ("threads", self.threads, 1..=MAX_THREADS),
            ("max-context", self.max_context.given().map(|count| count.0), 1..=most),
            ("prefill", self.prefill.given().map(|count| count.0), PAGE_CELLS..=MAX_PREFILL),
            ("vram-budget-mib", self.vram_budget_mib, 1..=most),
            ("vram-reserve-mib", self.vram_reserve_mib, 0..=most),
            ("image-max-tokens", self.image_max_tokens, 1..=MOST_TOKENS),
            ("mtp", self.mtp_drafts(), 0..=MAX_WINDOW - 1),
            ("spec", self.spec, 1..=MAX_WINDOW),
            ("parallel", self.parallel, 1..=MAX_DECODE_ROWS),
            ("park-mib", self.park_mib, 0..=most),
            ("park-disk-mib", self.park_disk_mib, 1..=most),
        ];
        for (name, value, range) in ranges {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                refuse!("--{name} is {value}, but must be from {} to {}", range.start(), range.end());
            }
        }
        if let Some(Count(rows)) = self.prefill.given().filter(|rows| rows.0 % PAGE_CELLS != 0) {
            refuse!("--prefill is {rows}, but must be a multiple of 64, such as {}", rows.next_multiple_of(64));
        }
        let cache = if let Auto::Is(ExpertCache::Share(share)) = &self.expert_cache { Some(share) } else { None };
        for (name, share) in [("cpu-share", self.cpu_share.given()), ("expert-cache", cache)] {
            if let Some(share) = share.filter(|share| !(0.0..=100.0).contains(&share.0)) {
                refuse!("--{name} is {share}, but must be from 0% to 100%");
            }
        }
        if let Some(gib) = self.resident_budget_gib.filter(|gib| !(gib.is_finite() && *gib >= 0.0)) {
            refuse!("--resident-budget-gib is {gib}, but must be a number from 0 up");
        }
        if let Some(p) = self.spec_min_p.filter(|p| !(0.0..=1.0).contains(p)) {
            refuse!("--spec-min-p is {p}, but must be from 0 to 1");
        }
        if let Some(scale) = self.rope_scale.filter(|scale| !(1.0..=MAX_ROPE_SCALE).contains(scale)) {
            refuse!("--rope-scale is {scale}, but must be from 1 to {MAX_ROPE_SCALE}");
        }
        if self.park_disk_mib.is_some() && self.park_dir.is_none() {
            refuse!("--park-disk-mib needs --park-dir, the folder that it limits");
        }
        if self.image_max_tokens.is_some() && self.mmproj.is_none() {
            refuse!("--image-max-tokens needs --mmproj, the encoder of images");
        }
        self.check_stages().and_then(|()| self.check_conflicts())
    }

    fn check_stages(&self) -> Result<()> {
        let (device, stages) = (self.device, self.device.stages());
        for (name, given) in [("layers", &self.layers), ("stage-vram-mib", &self.stage_vram_mib)] {
            let Some(given @ PerStage(numbers)) = given else { continue };
            if numbers.len() != stages.len() {
                refuse!(
                    "--{name} is {given}, but must have one number for each device of --device, which is {device}; \
                     two are named as in --device cuda:0,cuda:1"
                );
            }
            for (&number, stage) in numbers.iter().zip(&stages) {
                match (name != "layers" && *stage == Device::Cpu, number) {
                    (true, 1..) => refuse!("--{name} is {given}, but the CPU has no VRAM; give it 0"),
                    (false, 0) => refuse!("--{name} is {given}, which leaves {stage} nothing; give it more"),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn check_conflicts(&self) -> Result<()> {
        if let (Some(gib), Some(cap)) = (self.resident_budget_gib, self.slots_per_layer()) {
            refuse!("--resident-budget-gib {gib} and --cap {cap} both size the experts in RAM; give one of them");
        }
        if let Some((drafts, spec)) = self.mtp_drafts().zip(self.spec).filter(|&(n, spec)| n > 0 && n + 1 != spec) {
            refuse!("--mtp {drafts} means --spec {}, but --spec is {spec}; give one of them", drafts + 1);
        }
        let drafting = [
            ("--mtp", !matches!(self.mtp, Auto::Auto | Auto::Is(Mtp::Drafts(0)))),
            ("--spec", self.spec.is_some_and(|spec| spec > 1)),
            ("--spec-min-p", self.spec_min_p.is_some()),
        ];
        if let Some((name, _)) = drafting.iter().find(|(_, given)| self.no_draft && *given) {
            refuse!("--no-draft and {name} contradict each other; give one of them");
        }
        Ok(())
    }

    pub(crate) fn mtp_drafts(&self) -> Option<usize> {
        if let Auto::Is(Mtp::Drafts(drafts)) = self.mtp { Some(drafts) } else { None }
    }

    pub(crate) fn slots_per_layer(&self) -> Option<usize> {
        self.cap.given().map(|count| count.0).filter(|&slots| slots > 0)
    }
}
