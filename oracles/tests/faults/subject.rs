//! An engine on a small seeded model, perhaps with a fault, and the oracles' questions to it.

use crate::Outcome;
use crate::faults::Planted;
use crate::misread::{Misread, Misreading};
use std::path::Path;
use std::sync::Arc;
use strata_gguf::Rng;
use strata_ops::{Inspection, Program};
use strata_oracles::recording::{PROGRAM_BOUND, Question, Reference, fixed_bound};
use strata_oracles::truth::{self, Budget, Findings};
use strata_runtime::{Device, Engine, KvFormat, Options};

/// Past two pages, every window and every selection of the small models.
const PROMPT: usize = 150;
const DECODED: usize = 24;

#[derive(Clone, Copy)]
pub struct Setting {
    pub device: Device,
    pub family: &'static str,
    pub weights: &'static str,
    pub kv: KvFormat,
}

impl Setting {
    /// llama.cpp has no other KV formats like ours.
    pub fn is_recorded(self) -> bool {
        [KvFormat::F16, KvFormat::Q8_0].contains(&self.kv)
    }

    fn preset(self, between: &str) -> String {
        let quant = if self.weights == "f32" { String::new() } else { format!("{between}{}", self.weights) };
        format!("synth{between}{}-small{quant}", self.family)
    }

    fn open(self, path: &Path, device: Device) -> Outcome<Engine> {
        let mut options = Options::new(path.to_string_lossy());
        (options.device, options.kv, options.threads) = (device, self.kv, Some(1));
        (options.max_context, options.vram_budget_mib) = (1024.into(), (device == Device::Cuda).then_some(2048));
        Ok(Engine::open(&options)?)
    }
}

pub struct Subject {
    setting: Setting,
    engine: Engine,
    /// What the backend is meant to compute, if it was loaded with something else.
    meant: Option<Arc<Program>>,
    misread: Option<Misread>,
    _folder: tempfile::TempDir,
}

fn unlimited(lengths: Vec<usize>) -> Budget {
    Budget::new(lengths, f64::INFINITY, f64::INFINITY)
}

impl Subject {
    pub fn open(setting: Setting, planted: Option<&Planted>) -> Outcome<Self> {
        let mut hub = strata_hub::Hub::from_env();
        hub.cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache");
        let (right, folder) = (hub.resolve(&setting.preset(":"))?, tempfile::tempdir()?);
        let (mut path, mut meant) = (right.clone(), None);
        if let Some(Planted::Program(edit) | Planted::Kernel(edit)) = planted {
            path = folder.path().join("edited.gguf");
            edit.apply(&right, &path)?;
        }
        if let Some(Planted::Kernel(_)) = planted {
            meant = Some(setting.open(&right, Device::Cpu)?.inspect(vec![0], |it| Ok(Arc::new(it.program.clone())))?);
        }
        let misread = if let Some(&Planted::Backend(misread)) = planted { Some(misread) } else { None };
        Ok(Self { setting, engine: setting.open(&path, setting.device)?, meant, misread, _folder: folder })
    }

    fn inspect<T: Send + 'static>(
        &self,
        tokens: Vec<u32>,
        work: impl FnOnce(Inspection) -> strata_ops::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        let (meant, misread) = (self.meant.clone(), self.misread);
        Ok(self.engine.inspect(tokens, move |inspection| {
            let Inspection { backend, program, limits, stage, slot, tokens, feed } = inspection;
            let program = meant.as_deref().unwrap_or(program);
            let mut misreading;
            let backend: &mut dyn strata_ops::Backend = match misread {
                Some(misread) => {
                    misreading = Misreading::new(backend, misread, program, limits.kv);
                    &mut misreading
                }
                None => backend,
            };
            work(Inspection { backend, program, limits, stage, slot, tokens, feed })
        })?)
    }

    /// The truth oracle, on random tokens.
    pub fn examine(&self, seed: u64) -> Outcome<Findings> {
        let mut rng = Rng::new(seed);
        let tokens: Vec<u32> = (0..PROMPT + DECODED).map(|_| rng.below(self.engine.vocabulary()) as u32).collect();
        let budget = unlimited(vec![tokens.len()]);
        Ok(self.inspect(tokens, move |inspection| truth::examine(inspection, PROMPT, &budget))?.judge())
    }

    /// Whether the reference oracle passes, with the right model's recording from a folder.
    pub fn agrees(&self, folder: &Path) -> Outcome<bool> {
        let Setting { device, weights, kv, .. } = self.setting;
        let text = std::fs::read_to_string(folder.join(format!("{}.{kv}.json", self.setting.preset("-"))))?;
        let (reference, on_cpu): (Reference, _) = (serde_json::from_str(&text)?, device == Device::Cpu);
        let ours =
            &mut |it: Question| self.inspect(it.tokens.clone(), move |inspection| truth::answers(inspection, &it));
        if !reference.has_truth() {
            let bound = fixed_bound(weights != "f32", kv.name(), on_cpu);
            return Ok(reference.fixed_agreement(reference.margin, ours)?.iter().all(|path| path.passes(bound)));
        }
        let truth = &mut |it: Question| {
            let budget = unlimited(reference.lengths());
            let answers =
                self.inspect(it.tokens.clone(), move |inspection| Ok(truth::true_answers(inspection, &it, &budget)));
            answers?.ok_or("the truth is beyond a budget without limits".into())
        };
        let distance: Outcome<_> = reference.distance(truth);
        Ok(distance?.is_within(PROGRAM_BOUND)
            && reference.agreement(on_cpu, reference.margin, ours)?.iter().all(|path| path.passes()))
    }
}
