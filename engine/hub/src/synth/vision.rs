//! Seeded `qwen3vl_merger` encoders, for `--mmproj`.

use super::{from_values, stream};
use crate::blueprint::{Blueprint, fitting_type, set_file_type};
use crate::shape::{qwen4exp, qwen35};
use strata_gguf::{Metadata, TensorInfo, WeightType};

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
const fn small(name: &'static str, model_width: usize) -> Encoder {
    Encoder { name, ty: WeightType::F32, blocks: 2, width: 288, heads: 4, ffn_width: 336, side: 6, model_width }
}

pub(super) static ENCODERS: [Encoder; 4] = [
    small("qwen35moe-small-mmproj", qwen35::SMALL.width),
    small("qwen35-small-mmproj", qwen35::SMALL_DENSE.width),
    small("qwen4exp-small-mmproj", qwen4exp::SMALL.width),
    Encoder {
        name: "qwen3.6-35b-mmproj",
        ty: WeightType::F16,
        blocks: 27,
        width: 1152,
        heads: 16,
        ffn_width: 4304,
        side: 48,
        model_width: qwen35::REAL.width,
    },
];

impl Encoder {
    /// `ty` is that of the matrices.
    pub(super) fn blueprint(&self, ty: WeightType) -> Blueprint<'static> {
        let Self { width, ffn_width, .. } = *self;
        let mut tensors = Vec::new();
        let mut add = |name: String, shape: &[usize], ty, mean: f32, std: f32| {
            let (rng, ty) = (stream(self.name, &name), fitting_type(ty, shape[0]));
            let fill = from_values(shape[0], ty, move |row, values| {
                let mut rng = rng.fork(row as u64);
                values.fill_with(|| mean + std * rng.normal());
            });
            tensors.push((TensorInfo::new(name, shape, ty), fill));
        };
        for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
            add(name.into(), &[PATCH, PATCH, 3, width], ty, 0.0, 0.04);
        }
        add("v.patch_embd.bias".into(), &[width], WeightType::F32, 0.0, 0.3);
        add("v.position_embd.weight".into(), &[width, self.side * self.side], WeightType::F32, 0.0, 0.7);
        // A norm has no columns.
        let block = [
            ("ln1", None, width),
            ("attn_qkv", Some(width), 3 * width),
            ("attn_out", Some(width), width),
            ("ln2", None, width),
            ("ffn_up", Some(width), ffn_width),
            ("ffn_down", Some(ffn_width), width),
        ];
        let blocks =
            (0..self.blocks).flat_map(|i| block.map(|(name, from, to)| (format!("v.blk.{i}.{name}"), from, to)));
        let merger = [
            ("v.post_ln", None, width),
            ("mm.0", Some(4 * width), 4 * width),
            ("mm.2", Some(4 * width), self.model_width),
        ];
        for (name, columns, rows) in blocks.chain(merger.map(|(name, from, to)| (name.into(), from, to))) {
            let weight = format!("{name}.weight");
            match columns {
                // The gain keeps attention from being flat, which would hide its positions.
                Some(columns) => add(weight, &[columns, rows], ty, 0.0, 1.3 / (columns as f32).sqrt()),
                None => add(weight, &[rows], WeightType::F32, 1.0, 0.2),
            }
            add(format!("{name}.bias"), &[rows], WeightType::F32, 0.0, 0.2);
        }
        Blueprint { metadata: self.metadata(ty), tensors }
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
