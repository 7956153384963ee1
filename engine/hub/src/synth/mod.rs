//! Seeded models: the same bytes on every machine, with nothing to download.

mod mix;
mod planted;
mod presets;
mod tokenizer;
mod unplanted;
mod vision;

use crate::blueprint::{Blueprint, Fill, fitting_type, set_file_type};
use crate::part::{Part, Role};
use crate::{Error, Result};
use mix::Mix;
use presets::{PRESETS, Preset};
use strata_gguf::{Rng, TensorInfo, WeightType, quantize, random_blocks};
use vision::{ENCODERS, Encoder};

/// Part of every cached file's name. Raise it whenever the bytes of any preset change.
const VERSION: u32 = 1;

/// A preset, with the weight type that was asked for.
pub(crate) struct Synth {
    name: &'static str,
    kind: Kind,
    quant: Option<WeightType>,
}

enum Kind {
    Model(&'static Preset),
    Encoder(&'static Encoder),
}

/// The models that `synth:` accepts. It also accepts encoders of images, whose names end in `-mmproj`.
pub fn presets() -> impl Iterator<Item = &'static str> {
    PRESETS.iter().map(|preset| &*preset.name)
}

impl Synth {
    pub(crate) fn new(name: &str, quant: Option<WeightType>) -> Result<Self> {
        let models = PRESETS.iter().map(|preset| {
            let is_default = preset.mix == Mix::Uniform && quant == Some(WeightType::F32);
            Self { name: &preset.name, kind: Kind::Model(preset), quant: quant.filter(|_| !is_default) }
        });
        let all = models.chain(ENCODERS.iter().map(|it| Self { name: it.name, kind: Kind::Encoder(it), quant }));
        all.clone().find(|synth| synth.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = all.map(|synth| synth.name).collect::<Vec<_>>().join(", ");
            Error::input(format!("synth:{name}"), format!("no such preset; the presets are {known}"))
        })
    }

    pub(crate) fn cache_name(&self) -> String {
        let quant = self.quant.map_or(String::new(), |ty| format!("-{}", ty.name().to_lowercase()));
        format!("synth-{}{quant}-v{VERSION}", self.name)
    }

    pub(crate) fn blueprint(&self) -> Blueprint<'static> {
        match self.kind {
            Kind::Model(preset) => self.model(preset),
            Kind::Encoder(encoder) => encoder.blueprint(self.quant.unwrap_or(encoder.ty)),
        }
    }

    fn model(&self, preset: &'static Preset) -> Blueprint<'static> {
        let mut metadata = preset.metadata();
        set_file_type(&mut metadata, self.quant.unwrap_or(preset.mix.main_type()));
        tokenizer::describe(preset.vocabulary(), &preset.pre_tokenizer, &preset.markers, &mut metadata);
        let tensors = preset.parts().into_iter().map(|part| {
            let ty = self.weight_type(preset, &part);
            let rng = stream(self.name, &part.name);
            let fill = match part.role {
                Role::ExpertIds => expert_ids(preset.size("expert_count"), &part, rng),
                Role::RopeDivisors => rope_divisors(&part),
                _ if preset.planted => planted::fill(&part, ty),
                _ => unplanted::fill(preset, &part, ty, rng),
            };
            (TensorInfo::new(part.name, part.shape, ty), fill)
        });
        Blueprint { metadata, tensors: tensors.collect() }
    }

    fn weight_type(&self, preset: &Preset, part: &Part) -> WeightType {
        let chosen = match preset.mix {
            Mix::Uniform => part.role.is_matrix(),
            _ => matches!(part.role, Role::FfnIn | Role::FfnOut),
        };
        let usual = preset.mix.weight_type(preset.size("block_count") - preset.size("nextn_predict_layers"), part);
        fitting_type(self.quant.filter(|_| chosen).unwrap_or(usual), part.shape[0])
    }
}

/// The numbers of one tensor. They depend on names alone, and so not on which other tensors a model has.
fn stream(model: &str, tensor: &str) -> Rng {
    model.bytes().chain(tensor.bytes()).fold(Rng::new(0), |rng, byte| rng.fork(byte.into()))
}

/// Makes each row's values with `row_values`, and quantizes them.
fn from_values(
    columns: usize,
    ty: WeightType,
    row_values: impl Fn(usize, &mut [f32]) + Sync + 'static,
) -> Fill<'static> {
    Box::new(move |rows, bytes| {
        let mut values = vec![0.0; columns];
        for (row, bytes) in rows.zip(bytes.chunks_exact_mut(ty.row_bytes(columns))) {
            row_values(row, &mut values);
            quantize(ty, &values, bytes);
        }
        Ok(())
    })
}

/// Makes each row of random blocks, with the deviation that `row_std` gives it.
fn from_blocks(
    part: &Part,
    ty: WeightType,
    rng: Rng,
    row_std: impl Fn(usize) -> f32 + Sync + 'static,
) -> Fill<'static> {
    let row_bytes = ty.row_bytes(part.shape[0]);
    Box::new(move |rows, bytes| {
        for (row, bytes) in rows.zip(bytes.chunks_exact_mut(row_bytes)) {
            random_blocks(ty, rng.fork(row as u64).next_u64(), row_std(row), bytes);
        }
        Ok(())
    })
}

/// Different experts for each token, all equally likely.
fn expert_ids(count: usize, part: &Part, rng: Rng) -> Fill<'static> {
    from_values(part.shape[0], WeightType::I32, move |token, ids| {
        let (mut rng, mut left) = (rng.fork(token as u64), Vec::from_iter(0..count));
        ids.fill_with(|| left.swap_remove(rng.below(left.len())) as f32);
    })
}

/// As in Gemma 4, the first quarter of the pairs turn and the others stand still.
fn rope_divisors(part: &Part) -> Fill<'static> {
    from_values(part.shape[0], WeightType::F32, |_, divisors| {
        let (turning, still) = divisors.split_at_mut(divisors.len() / 4);
        turning.fill(1.0);
        still.fill(1e30);
    })
}

/// The deviation with which a matrix keeps the size of what it multiplies.
fn unit_gain(part: &Part) -> f32 {
    1.0 / (part.shape[0] as f32).sqrt()
}

#[cfg(test)]
mod tests;
