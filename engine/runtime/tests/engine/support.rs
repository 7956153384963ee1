//! Seeded models, edited copies of them, and requests whose answers can be compared bit for bit.

use serde_json::{Value, json};
use std::ops::ControlFlow;
use std::path::Path;
use strata_gguf::{Gguf, Metadata, Rng, Tensor, TensorInfo, WeightType, Writer};
use strata_runtime::{Completion, Engine, Options, Request, Sampling, Token};
use tempfile::TempDir;

pub const MOE: &str = "synth:qwen35moe-small:q4_k";
pub const DENSE: &str = "synth:qwen35-small:q8_0";
pub const GRANITE: &str = "synth:granitemoe-small:q8_0";
pub const LLAMA: &str = "synth:llama-small:q8_0";

/// The quantized small preset of a family.
pub fn small(family: &str) -> String {
    format!("synth:{family}-small:q8_0")
}

/// The file of a preset, kept apart from the user's own cache.
pub fn resolve(model: &str) -> String {
    let mut hub = strata_hub::Hub::from_env();
    hub.cache = std::env::temp_dir().join("strata-test-models");
    hub.resolve(model).unwrap().to_str().unwrap().into()
}

/// The device of the tests that need a GPU.
pub fn gpu() -> String {
    std::env::var("STRATA_TEST_DEVICE").unwrap_or("cuda".into())
}

/// Small options with no drafts, and then `changes`.
pub fn options(model: &str, changes: Value) -> Options {
    let device = std::env::var("STRATA_TEST_DEVICE").unwrap_or("cpu".into());
    let model = if model.starts_with("synth:") { resolve(model) } else { model.into() };
    let mut table = json!({ "model": model, "device": device, "threads": 1, "max_context": 1024 });
    table["no_draft"] = json!(["mtp", "spec"].iter().all(|key| changes.get(key).is_none()));
    table.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(table).unwrap()
}

pub fn open(model: &str, changes: Value) -> Engine {
    Engine::open(&options(model, changes)).unwrap()
}

/// The text of a refusal that counts as bad input.
pub fn refusal(model: &str, changes: Value) -> String {
    let error = Engine::open(&options(model, changes)).expect_err("it is refused");
    assert!(error.is_bad_input(), "{error}");
    error.to_string()
}

pub fn prompt(seed: u64, length: usize) -> Vec<Token> {
    let mut rng = Rng::new(seed);
    (0..length).map(|_| rng.below(1000) as Token).collect()
}

pub fn request(tokens: &[Token], max_tokens: usize) -> Request {
    let mut request = Request::new(tokens, max_tokens);
    (request.ignore_eos, request.digests) = (true, true);
    request
}

/// Greedy sampling, after a change.
pub fn sampling(change: impl FnOnce(&mut Sampling)) -> Sampling {
    let mut sampling = Sampling::default();
    change(&mut sampling);
    sampling
}

/// Sampling that draws one of two tokens.
pub fn tossing_two(bias: f32, temperature: f32, seed: u64) -> Sampling {
    sampling(|it| {
        it.logit_bias = vec![(300, bias), (301, bias)];
        (it.temperature, it.top_k, it.seed) = (temperature, Some(2), Some(seed));
    })
}

/// Each token with the hash of its logits.
pub type Bits = Vec<(Token, u64)>;

pub fn bits(answer: &Completion) -> Bits {
    answer.tokens.iter().map(|token| (token.id, token.digest.unwrap())).collect()
}

/// The answer with nothing reused.
pub fn fresh(engine: &Engine, tokens: &[Token], max_tokens: usize) -> Bits {
    let mut request = request(tokens, max_tokens);
    request.cache_prompt = false;
    bits(&engine.generate(request).unwrap())
}

/// The answer to a prompt of one page and a bit.
pub fn answer(model: &str, changes: Value) -> Bits {
    fresh(&open(model, changes), &prompt(1, 70), 8)
}

pub fn mean_distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32
}

/// A model in memory, to be changed and written.
#[derive(Clone)]
pub struct Edit {
    pub metadata: Metadata,
    pub tensors: Vec<(TensorInfo, Vec<u8>)>,
}

/// A file that lasts as long as this does.
pub struct Written {
    pub path: String,
    pub folder: TempDir,
}

impl Edit {
    pub fn of(model: &str) -> Self {
        let file = Gguf::open(resolve(model)).unwrap();
        let tensors = file.tensors().iter().map(|tensor| (tensor.info(), tensor.data().to_vec())).collect();
        Self { metadata: file.metadata().clone(), tensors }
    }

    pub fn take(&mut self, name: &str) -> (TensorInfo, Vec<u8>) {
        self.tensors.remove(self.tensors.iter().position(|(info, _)| info.name == name).expect(name))
    }

    pub fn put(&mut self, name: &str, shape: &[usize], ty: WeightType, values: &[f32]) {
        let info = TensorInfo::new(name, shape, ty);
        let mut bytes = vec![0; info.bytes()];
        strata_gguf::quantize(ty, values, &mut bytes);
        self.tensors.push((info, bytes));
    }

    /// Changes a tensor's values, and stores them as `ty`.
    pub fn change(&mut self, name: &str, ty: WeightType, change: impl FnOnce(&mut [f32])) {
        let (info, bytes) = self.take(name);
        let mut values = vec![0.0; info.shape.iter().product()];
        strata_gguf::dequantize(info.ty, &bytes, &mut values);
        change(&mut values);
        self.put(name, &info.shape, ty, &values);
    }

    /// The model without its MTP block, and a side file with that block.
    pub fn split_off_mtp(&self) -> [Self; 2] {
        let (mut trunk, mut side) = (self.clone(), self.clone());
        let key = |key| format!("{}.{key}", self.metadata.string("general.architecture").unwrap());
        let blocks = self.metadata.usize(&key("block_count")).unwrap() - 1;
        let in_block = |name: &str| name.starts_with(&format!("blk.{blocks}."));
        trunk.tensors.retain(|(info, _)| !in_block(&info.name));
        trunk.metadata.set(key("block_count"), blocks as u32).remove(&key("nextn_predict_layers"));
        side.tensors.retain(|(info, _)| in_block(&info.name) || !info.name.starts_with("blk."));
        [trunk, side]
    }

    pub fn write(&self) -> Written {
        self.write_with(|path, infos| Writer::create(path.with_extension("gguf"), &self.metadata, infos).unwrap())
    }

    pub fn write_with(&self, create: impl FnOnce(&Path, &[TensorInfo]) -> Writer) -> Written {
        let folder = tempfile::tempdir().unwrap();
        let infos: Vec<_> = self.tensors.iter().map(|(info, _)| info.clone()).collect();
        let mut writer = create(&folder.path().join("model"), &infos);
        self.tensors.iter().for_each(|(_, bytes)| writer.write(bytes).unwrap());
        Written { path: writer.finish().unwrap().to_str().unwrap().into(), folder }
    }
}

/// A preset's headers after a change, in a file whose weights are a hole.
pub fn headers_with(model: &str, change: impl FnOnce(&mut Metadata, &mut [TensorInfo])) -> Written {
    let (file, folder) = (Gguf::open(resolve(model)).unwrap(), tempfile::tempdir().unwrap());
    let (mut metadata, mut infos) =
        (file.metadata().clone(), file.tensors().iter().map(Tensor::info).collect::<Vec<_>>());
    change(&mut metadata, &mut infos);
    let path = Writer::create(folder.path().join("model.gguf"), &metadata, &infos).unwrap().finish_sparse().unwrap();
    Written { path: path.to_str().unwrap().into(), folder }
}

/// Random weights accept no draft. This head knows two tokens, so about half of all guesses are right, while its
/// logits still depend on every bit of the state.
pub fn two_tokens(model: &str) -> Edit {
    let mut edit = Edit::of(model);
    edit.change("output.weight", WeightType::F32, |head| {
        let row = head[..256].to_vec();
        head.fill(0.0);
        head[300 * 256..][..256].copy_from_slice(&row);
        head[301 * 256..][..256].iter_mut().zip(row).for_each(|(out, value)| *out = -value);
    });
    edit
}

/// Random blocks of `ty` in place of every routed expert. They use every code, and scales of either sign.
pub fn with_experts(ty: WeightType) -> Edit {
    let mut edit = Edit::of(MOE);
    for (seed, (info, bytes)) in (0..).zip(&mut edit.tensors).filter(|(_, (info, _))| info.name.contains("_exps.")) {
        info.ty = ty;
        bytes.resize(info.bytes(), 0);
        strata_gguf::random_blocks(ty, seed, 0.06, bytes);
    }
    edit
}

/// Holds the engine up until all the requests are queued, in order, and waits for their answers.
pub fn together(engine: &Engine, requests: Vec<Request>) -> Vec<strata_runtime::Result<Completion>> {
    let (open, gate) = std::sync::mpsc::channel::<()>();
    let wait = move |_| gate.recv().map_or(ControlFlow::Break(()), ControlFlow::Continue);
    let _ticket = engine.submit(request(&[1], 0), wait).unwrap();
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for request in requests {
            threads.push(scope.spawn(|| engine.generate(request)));
            while (engine.stats().active, engine.stats().queued) != (1, threads.len()) {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        drop(open);
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn assert_same_with_some_accepted(drafted: &Completion, plain: &Completion) {
    assert_eq!(bits(drafted), bits(plain));
    assert!((1..drafted.summary.drafted).contains(&drafted.summary.accepted), "{:?}", drafted.summary);
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "`{text}` lacks one of {parts:?}");
}
