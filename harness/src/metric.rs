//! What a sample can measure. A new metric is a line here and a line where it is measured.

use crate::stats::Estimate;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What is known of each metric.
pub type Figures = BTreeMap<Metric, Estimate>;

/// How samples become one figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    /// A timing: the median, with an interval.
    Timed,
    /// A count or size that noise does not touch: the median.
    Counted,
    /// The largest.
    Peak,
    /// The mean.
    Mean,
    /// Not from samples, but from what a quality or task oracle scored: a figure with an interval.
    Scored,
}

/// Which way is an improvement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Better {
    Higher,
    Lower,
}

macro_rules! metrics {
    ($($variant:ident $name:literal $fold:ident $better:ident $title:literal;)*) => {
        /// One measured quantity.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Metric {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Metric {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in manifests and CSV files.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            /// Its name in tables and on axes, with the unit.
            pub fn title(self) -> &'static str {
                [$($title),*][self as usize]
            }

            pub fn fold(self) -> Fold {
                [$(Fold::$fold),*][self as usize]
            }

            pub fn better(self) -> Better {
                [$(Better::$better),*][self as usize]
            }
        }
    };
}

metrics! {
    Decode "decode_tok_s" Timed Higher "decode tok/s";
    Prefill "prefill_tok_s" Timed Higher "prompt tok/s";
    Ttft "ttft_ms" Timed Lower "TTFT ms";
    DecodeBandwidth "decode_gb_s" Timed Higher "decode GB/s";
    Total "total_tok_s" Timed Higher "all streams tok/s";
    GapP50 "itl_p50_ms" Timed Lower "token gap p50 ms";
    GapP90 "itl_p90_ms" Timed Lower "token gap p90 ms";
    GapP99 "itl_p99_ms" Timed Lower "token gap p99 ms";
    Load "load_s" Timed Lower "load s";
    FirstToken "first_token_s" Timed Lower "start to first token s";
    VramPeak "vram_peak_mib" Peak Lower "peak VRAM MiB";
    RssPeak "rss_peak_mib" Peak Lower "peak RSS MiB";
    VramHeld "vram_held_mib" Peak Lower "VRAM held after MiB";
    RssHeld "rss_held_mib" Peak Lower "RSS held after MiB";
    VramGrowth "vram_growth_mib" Peak Lower "VRAM growth MiB";
    RssGrowth "rss_growth_mib" Peak Lower "RSS growth MiB";
    VramPlan "vram_plan_mib" Counted Lower "planned VRAM MiB";
    VramOfPlan "vram_of_plan" Peak Lower "peak / planned VRAM";
    RamPlan "ram_plan_mib" Counted Lower "planned RAM MiB";
    RssOfPlan "rss_of_plan" Peak Lower "peak RSS / planned RAM";
    Kv "kv_mib" Counted Lower "KV MiB";
    KvPerToken "kv_bytes_per_token" Counted Lower "KV bytes/token";
    HitRate "expert_hit_rate" Counted Higher "expert hit rate";
    VramSlots "vram_expert_slots" Counted Higher "VRAM slots";
    RamSlots "ram_expert_slots" Counted Higher "RAM slots";
    Replacements "expert_replacements" Counted Lower "replacements";
    Bus "bus_mib" Counted Lower "bus MiB";
    Disk "disk_mib" Counted Lower "disk MiB";
    DiskRate "disk_gb_s" Timed Higher "disk GB/s";
    CpuPool "cpu_pool_ms" Timed Lower "CPU pool ms";
    Acceptance "draft_acceptance" Counted Higher "draft acceptance";
    Needle "needle_found" Mean Higher "needles found";
    TokensRead "tokens_read" Counted Lower "tokens read";
    TokensCached "tokens_cached" Counted Higher "tokens reused";
    TokensGenerated "tokens_generated" Counted Higher "tokens generated";
    PageCache "page_cache_share" Mean Higher "file in page cache";
    OtherLoad "other_load_cores" Mean Lower "other load, cores";
    Wait "wait_ms" Timed Lower "wait ms";
    ModelSize "model_mib" Counted Lower "model MiB";
    KlMean "kl_mean" Scored Lower "mean KL";
    KlTail "kl_p99" Scored Lower "KL p99";
    Top1 "top1" Scored Higher "same best token";
    Perplexity "perplexity" Scored Lower "perplexity";
    PerplexityRatio "perplexity_ratio" Scored Lower "perplexity change";
    TaskAccuracy "task_accuracy" Scored Higher "task accuracy";
    TtftP50 "ttft_p50_ms" Timed Lower "TTFT p50 ms";
    TtftP90 "ttft_p90_ms" Timed Lower "TTFT p90 ms";
    TtftP99 "ttft_p99_ms" Timed Lower "TTFT p99 ms";
    GapMax "itl_max_ms" Peak Lower "longest token gap ms";
    WaitP99 "wait_p99_ms" Timed Lower "wait p99 ms";
    Requests "requests_s" Timed Higher "requests/s";
    WithinLimits "within_limits" Mean Higher "within limits";
    Elapsed "elapsed_s" Timed Lower "elapsed s";
    Misses "expert_misses" Counted Lower "expert misses";
    Allocations "allocations" Counted Lower "allocations";
    Allocated "allocated_mib" Counted Lower "allocated MiB";
    Launches "launches" Counted Lower "launches";
    KernelRead "kernel_read_mib" Counted Lower "MiB read by kernels";
    Card0Peak "vram_peak_gpu0_mib" Peak Lower "peak VRAM MiB, GPU 0";
    Card1Peak "vram_peak_gpu1_mib" Peak Lower "peak VRAM MiB, GPU 1";
    Card2Peak "vram_peak_gpu2_mib" Peak Lower "peak VRAM MiB, GPU 2";
    Card3Peak "vram_peak_gpu3_mib" Peak Lower "peak VRAM MiB, GPU 3";
}

impl Metric {
    /// The peak VRAM on each of the first cards.
    pub const CARD_PEAKS: [Self; 4] = [Self::Card0Peak, Self::Card1Peak, Self::Card2Peak, Self::Card3Peak];

    /// Those that a quality oracle measures.
    pub const QUALITY: [Self; 5] = [Self::KlMean, Self::KlTail, Self::Top1, Self::Perplexity, Self::PerplexityRatio];

    /// Whether each sample has its own value.
    pub fn is_sampled(self) -> bool {
        self.fold() != Fold::Scored && ![Self::ModelSize, Self::Launches, Self::KernelRead].contains(&self)
    }

    /// Whether two runs of one build may differ in it.
    pub fn is_noisy(self) -> bool {
        matches!(self.fold(), Fold::Timed | Fold::Peak)
    }
}

/// Measured values. What was not measured is absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics(BTreeMap<Metric, f64>);

impl Metrics {
    /// Stores a value, unless there is none or it is a quotient by zero.
    pub fn set(&mut self, metric: Metric, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into().filter(|value| value.is_finite()) {
            self.0.insert(metric, crate::stats::tidy(value));
        }
    }

    pub fn get(&self, metric: Metric) -> Option<f64> {
        self.0.get(&metric).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Metric, f64)> {
        self.0.iter().map(|(&metric, &value)| (metric, value))
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }
}

/// Bytes in a MiB.
pub const MIB: f64 = (1 << 20) as f64;
