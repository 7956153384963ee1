//! Seeded `qwen3vl_merger` encoders, for `--mmproj`.

use super::{from_values, stream};
use crate::blueprint::{Blueprint, fitting_type, set_file_type};
use strata_gguf::{Metadata, TensorInfo, WeightType};
use strata_models::{Choices, Described};

const PATCH: usize = 16;

pub(super) struct Encoder {
    pub(super) name: &'static str,
    pub(super) ty: WeightType,
    blocks: usize,
    width: usize,
    heads: usize,
    ffn_width: usize,
    /// Patches along the table of learned positions.
    side: usize,
    model_width: usize,
}

/// As in the real one, heads are 72 wide and the feed-forward network is no multiple of 32.
const fn small(name: &'static str) -> Encoder {
    Encoder { name, ty: WeightType::F32, blocks: 2, width: 288, heads: 4, ffn_width: 336, side: 6, model_width: 256 }
}

pub(super) static ENCODERS: [Encoder; 4] = [
    small("qwen35moe-small-mmproj"),
    small("qwen35-small-mmproj"),
    small("qwen4exp-small-mmproj"),
    Encoder {
        name: "qwen3.6-35b-mmproj",
        ty: WeightType::F16,
        blocks: 27,
        width: 1152,
        heads: 16,
        ffn_width: 4304,
        side: 48,
        model_width: 2048,
    },
];

impl Encoder {
    /// `ty` is that of the matrices.
    pub(super) fn blueprint(&self, ty: WeightType) -> Blueprint<'static> {
        let metadata = self.metadata(ty);
        let choices = Choices { has: &|_| false, rows: &|_| Some(self.side * self.side) };
        let tensors = strata_models::outline(&metadata, choices).expect("an encoder has its architecture's keys");
        let tensors = tensors.into_iter().map(|Described { name, shape }| {
            let (ty, mean, std) = match (&*name, &shape[..]) {
                ("v.patch_embd.bias", _) => (WeightType::F32, 0.0, 0.3),
                ("v.position_embd.weight", _) => (WeightType::F32, 0.0, 0.7),
                (name, [_]) => (WeightType::F32, f32::from(name.ends_with(".weight")), 0.2),
                // The gain keeps attention from being flat, which would hide its positions.
                (_, &[columns, _]) => (ty, 0.0, 1.3 / (columns as f32).sqrt()),
                _ => (ty, 0.0, 0.04),
            };
            let (rng, ty) = (stream(self.name, &name), fitting_type(ty, shape[0]));
            let fill = from_values(shape[0], ty, move |row, values| {
                let mut rng = rng.fork(row as u64);
                values.fill_with(|| mean + std * rng.normal());
            });
            (TensorInfo::new(name, shape, ty), fill)
        });
        Blueprint { tensors: tensors.collect(), metadata }
    }

    fn metadata(&self, ty: WeightType) -> Metadata {
        let mut metadata = Metadata::new();
        metadata
            .set("general.architecture", "clip")
            .set("general.type", "mmproj")
            .set("general.name", format!("Seeded {}", self.name))
            .set("clip.has_vision_encoder", true)
            .set("clip.projector_type", "qwen3vl_merger")
            .set("clip.use_gelu", true)
            .set("clip.vision.attention.layer_norm_epsilon", 1e-6f32)
            .set("clip.vision.image_mean", vec![0.5f32, 0.45, 0.4])
            .set("clip.vision.image_std", vec![0.5f32, 0.4, 0.6]);
        for (key, size) in [
            ("block_count", self.blocks),
            ("embedding_length", self.width),
            ("attention.head_count", self.heads),
            ("feed_forward_length", self.ffn_width),
            ("projection_dim", self.model_width),
            ("patch_size", PATCH),
            ("image_size", PATCH * self.side),
            ("spatial_merge_size", 2),
        ] {
            metadata.set(format!("clip.vision.{key}"), size as u32);
        }
        set_file_type(&mut metadata, ty);
        metadata
    }
}
