//! Seeded encoders of images, for `--mmproj`.

use super::{Synth, from_values, stream};
use crate::blueprint::{Blueprint, Fill, fitting_type, set_file_type};
use crate::part::matches;
use strata_gguf::{Metadata, TensorInfo, WeightType};
use strata_models::{Choices, Described};

pub(super) struct Encoder {
    pub(super) name: &'static str,
    pub(super) ty: WeightType,
    projector: &'static str,
    /// Patterns for the tensors that it has, of those that it can do without.
    has: &'static [&'static str],
    blocks: usize,
    width: usize,
    heads: usize,
    ffn_width: usize,
    patch: usize,
    /// Pixels along the image that it was trained on, or along a slice.
    side: usize,
    /// The rows of the table of learned positions.
    positions: usize,
    model_width: usize,
    /// Any further keys.
    keys: &'static [(&'static str, u32)],
}

/// As in the real ones, heads are 72 wide and the feed-forward network is no multiple of 32.
const QWEN: Encoder = Encoder {
    name: "qwen35moe-small-mmproj",
    ty: WeightType::F32,
    projector: "qwen3vl_merger",
    has: &["*.bias", "*_qkv"],
    blocks: 2,
    width: 288,
    heads: 4,
    ffn_width: 336,
    patch: 16,
    side: 96,
    positions: 36,
    model_width: 256,
    keys: &[("spatial_merge_size", 2)],
};

const GEMMA: Encoder =
    Encoder { name: "gemma4-small-mmproj", projector: "gemma4v", has: &["v.std_*"], positions: 640, keys: &[], ..QWEN };

const MINICPM: Encoder = Encoder {
    name: "minicpmv-small-mmproj",
    projector: "minicpmv4_7",
    has: &["*.bias"],
    patch: 14,
    side: 224,
    positions: 70 * 70,
    keys: &[("max_slice_nums", 5)],
    ..QWEN
};

const fn real(name: &'static str, model_width: usize, like: Encoder) -> Encoder {
    Encoder { name, ty: WeightType::F16, blocks: 27, width: 1152, heads: 16, ffn_width: 4304, model_width, ..like }
}

pub(super) static ENCODERS: [Encoder; 10] = [
    QWEN,
    Encoder { name: "qwen35-small-mmproj", ..QWEN },
    Encoder { name: "qwen4exp-small-mmproj", ..QWEN },
    Encoder { side: 768, positions: 48 * 48, ..real("qwen3.6-35b-mmproj", 2048, QWEN) },
    GEMMA,
    Encoder { name: "gemma4-e-small-mmproj", has: &["v.blk.*put_m*"], width: 192, heads: 3, ffn_width: 320, ..GEMMA },
    Encoder {
        name: "gemma4-unified-small-mmproj",
        projector: "gemma4uv",
        has: &["v.*.bias"],
        blocks: 0,
        width: 256,
        ..GEMMA
    },
    Encoder { positions: 20480, ..real("gemma4-26b-mmproj", 2816, GEMMA) },
    MINICPM,
    Encoder {
        name: "minicpmv-4x-small-mmproj",
        projector: "minicpmv4_6",
        side: 112,
        keys: &[("max_slice_nums", 5), ("projector.scale_factor", 2)],
        ..MINICPM
    },
];

/// The rows of the small model's embedding for the tokens between slices.
fn separators() -> Fill<'static> {
    let Blueprint { metadata, mut tensors } = Synth::new("minicpmv-small", None).expect("it is a preset").blueprint();
    let tokens = metadata.strings("tokenizer.ggml.tokens").expect("it has a vocabulary");
    let ids =
        ["</image>", "<slice>", "</slice>", "Ċ"].map(|text| tokens.iter().position(|&it| it == text).unwrap_or(0));
    let (info, embedding) = tensors.swap_remove(0);
    Box::new(move |rows, bytes| {
        let mut each = ids[rows].iter().zip(bytes.chunks_mut(info.ty.row_bytes(info.shape[0])));
        each.try_for_each(|(&id, bytes)| embedding(id..id + 1, bytes))
    })
}

impl Encoder {
    /// `ty` is that of the matrices.
    pub(super) fn blueprint(&self, ty: WeightType) -> Blueprint<'static> {
        let (metadata, has) = (self.metadata(ty), |name: &str| self.has.iter().any(|pattern| matches(pattern, name)));
        let choices = Choices { has: &has, rows: &|_| Some(self.positions) };
        let tensors = strata_models::outline(&metadata, choices).expect("an encoder has its architecture's keys");
        let tensors = tensors.into_iter().map(|Described { name, shape }| {
            let (ty, mean, std) = match (&*name, &shape[..]) {
                ("v.tok_embd_sep", _) => return (TensorInfo::new(name, shape, WeightType::F32), separators()),
                (name, _) if name.ends_with("_min") => (WeightType::F32, -1.5, 0.2),
                (name, _) if name.ends_with("_max") => (WeightType::F32, 2.0, 0.2),
                // Gemma's scores have no scale of their own.
                (name, _) if matches("*.attn_*_norm", name) => (WeightType::F32, 0.45, 0.1),
                ("v.std_scale", _) => (WeightType::F32, 1.0, 0.2),
                ("v.std_bias", _) => (WeightType::F32, 0.0, 9.0),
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
            .set("clip.projector_type", self.projector)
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
            ("patch_size", self.patch),
            ("image_size", self.side),
        ] {
            metadata.set(format!("clip.vision.{key}"), size as u32);
        }
        self.keys.iter().for_each(|&(key, value)| _ = metadata.set(format!("clip.vision.{key}"), value));
        set_file_type(&mut metadata, ty);
        metadata
    }
}
