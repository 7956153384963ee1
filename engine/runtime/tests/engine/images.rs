//! Pictures: against llama.cpp, against ourselves, and those that are refused.

use crate::stages::{blocks_of, staged};
use crate::support::*;
use image::{DynamicImage, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use strata_runtime::{
    Constraint, Engine, Error, Generated, KvFormat, MAX_PICTURE_BYTES, Picture, Plan, Request, Token,
};

/// Each small encoder, the model that it serves, and what record.py has made of the two.
const ENCODERS: [(&str, &str, &str); 8] = [
    ("qwen35moe", "qwen35moe", include_str!("../images/qwen35moe.json")),
    ("qwen35", "qwen35", include_str!("../images/qwen35.json")),
    ("qwen4exp", "qwen4exp", include_str!("../images/qwen4exp.json")),
    ("gemma4", "gemma4", include_str!("../images/gemma4.json")),
    ("gemma4-e", "gemma4-e", include_str!("../images/gemma4-e.json")),
    ("gemma4-unified", "gemma4", include_str!("../images/gemma4-unified.json")),
    ("minicpmv", "minicpmv", include_str!("../images/minicpmv.json")),
    ("minicpmv-4x", "minicpmv", include_str!("../images/minicpmv-4x.json")),
];

/// The same pixels as `draw` in record.py.
fn draw([width, height]: [u32; 2], seed: u32) -> RgbImage {
    let value = |x, y, c| (x * (c + 1) + (x / 23 + seed) * (y / 17 + c) * 37 + x * y % 31) as u8;
    RgbImage::from_fn(width, height, |x, y| Rgb([0, 1, 2].map(|c| value(x, y, c))))
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

pub fn png(size: [u32; 2], seed: u32) -> Vec<u8> {
    encoded(draw(size, seed), ImageFormat::Png)
}

pub fn mmproj(family: &str) -> String {
    resolve(&format!("synth:{family}-small-mmproj"))
}

fn seeing(family: &str, mut changes: Value) -> Value {
    (changes["mmproj"], changes["image_max_tokens"]) = (mmproj(family).into(), 96.into());
    changes
}

/// What record.py writes.
#[derive(Deserialize)]
struct Reference {
    sha256: [String; 2],
    texts: [String; 3],
    sizes: [[u32; 2]; 2],
    seed: u32,
    margin: f32,
    prompt_tokens: usize,
    /// The likeliest tokens at each step of the greedy continuation.
    rows: Vec<Vec<(Token, f32)>>,
}

/// Allows only the given tokens, in order.
struct Forced(std::vec::IntoIter<Token>, Vec<u32>);

impl Constraint for Forced {
    fn mask(&mut self) -> Result<Option<&[u32]>, String> {
        let token = self.0.as_slice()[0];
        self.1 = (0..=token / 32).map(|word| u32::from(word == token / 32) << (token % 32)).collect();
        Ok(Some(&self.1))
    }

    fn accept(&mut self, _: Token) -> Result<(), String> {
        self.0.next().map(drop).ok_or("there are no more tokens".into())
    }
}

impl Reference {
    /// Our rows from `first` to `end`, when all tokens before the first are read as the prompt.
    fn ours(&self, engine: &Engine, files: &[Vec<u8>; 2], first: usize, end: usize) -> Vec<Generated> {
        let texts = self.texts.each_ref().map(|text| engine.tokenizer().encode(text));
        let chosen: Vec<_> = self.rows.iter().map(|row| row[0].0).collect();
        let mut request = request(&[&texts.concat(), &chosen[..first]].concat(), end - first);
        let places = [texts[0].len(), texts[0].len() + texts[1].len()];
        request.pictures = places.into_iter().zip(files).map(|(at, file)| Picture::new(at, &**file)).collect();
        request.logprobs = Some(engine.vocabulary());
        request.constraint = Some(Box::new(Forced(Vec::from(&chosen[first..]).into_iter(), Vec::new())));
        let answer = engine.generate(request).unwrap();
        assert_eq!(answer.summary.prompt_tokens, self.prompt_tokens + first);
        answer.tokens
    }

    /// For the decode and the prompt kernels: how often we choose another token where llama.cpp is sure, and the median
    /// distance of log-probabilities.
    fn compare(&self, engine: &Engine) -> [(usize, f32); 2] {
        let (files, count) = (self.sizes.map(|size| png(size, self.seed)), self.rows.len());
        let decoded = self.ours(engine, &files, 0, count);
        let read = (0..count).flat_map(|row| self.ours(engine, &files, row, row + 1)).collect();
        [decoded, read].map(|ours: Vec<Generated>| {
            let pairs = || self.rows.iter().zip(&ours);
            let sure = pairs().filter(|(row, _)| row[0].1 - row[1].1 > self.margin);
            assert!(10 * sure.clone().count() > 9 * count, "there are too many near ties");
            let distance = |ours: &Generated, &(token, theirs): &(Token, f32)| {
                (ours.top.iter().find(|entry| entry.0 == token).unwrap().1 - theirs).abs()
            };
            let mut distances: Vec<_> =
                pairs().flat_map(|(row, ours)| row.iter().map(|it| distance(ours, it))).collect();
            distances.sort_by(f32::total_cmp);
            (sure.filter(|(row, ours)| ours.top[0].0 != row[0].0).count(), distances[distances.len() / 2])
        })
    }
}

#[test]
fn each_family_sees_as_llama_cpp_does_and_would_not_with_other_positions() {
    ENCODERS.into_par_iter().for_each(|(family, model, reference)| {
        let (reference, model) =
            (serde_json::from_str::<Reference>(reference).unwrap(), format!("synth:{model}-small"));
        let hashes =
            [resolve(&model), mmproj(family)].map(|path| hex::encode(Sha256::digest(std::fs::read(path).unwrap())));
        assert_eq!(hashes, reference.sha256, "the files of {family} have changed; run record.py");
        let engine = open(&model, seeing(family, json!({})));
        let bound = if engine.plan().device == strata_runtime::Device::Cpu { 0.005 } else { 0.02 };
        let found = reference.compare(&engine);
        println!("{family}: {found:?}");
        assert!(found.iter().all(|&(wrong, distance)| wrong == 0 && distance <= bound), "{family}: {found:?}");

        // Every pair now turns by time, and none by the row or the column. Text is the same as before.
        let mut edit = Edit::of(&model);
        if !(family.starts_with("qwen") || family == "minicpmv") {
            return;
        }
        edit.metadata.set(format!("{}.rope.dimension_sections", engine.plan().architecture), vec![16, 0, 0, 0]);
        let found = reference.compare(&open(&edit.write().path, seeing(family, json!({}))));
        println!("{family} with other positions: {found:?}");
        assert!(found.iter().all(|&(_, distance)| distance > bound), "{family}: {found:?}");
    });
}

/// A prompt whose first image lies across the end of a page, and in which `seed` changes only the second.
fn illustrated(seed: u32) -> Request {
    let mut request = request(&prompt(1, 100), 8);
    request.pictures = vec![Picture::new(41, png([160, 96], 0)), Picture::new(60, png([64, 128], seed))];
    request
}

/// The tokens reused, and the answer.
fn ask(engine: &Engine, request: Request) -> (usize, Bits) {
    let answer = engine.generate(request).unwrap();
    (answer.summary.cached_tokens, bits(&answer))
}

#[test]
fn drafts_batches_chunks_and_threads_keep_the_bits() {
    for family in ["qwen35moe", "qwen4exp"] {
        let model = two_tokens(&small(family)).write();
        let plain = open(&model.path, seeing(family, json!({ "kv_whole": true })));
        // Two tokens are drawn at random, so that some drafts are right and some wrong.
        let tossing = |mut request: Request| {
            request.sampling = tossing_two(500.0, 20.0, 1);
            request
        };
        let text = || tossing(request(&prompt(2, 70), 8));
        let requests = || [tossing(illustrated(1)), tossing(illustrated(2)), text()];
        let expected = requests().map(|request| plain.generate(request).unwrap());
        assert_ne!(bits(&expected[0]), bits(&expected[1]));
        assert_eq!(bits(&expected[2]), ask(&open(&model.path, json!({})), text()).1, "text alone, without an encoder");

        let engine = open(&model.path, seeing(family, json!({ "mtp": 3, "parallel": 3, "prefill": 64, "threads": 2 })));
        let answers = together(&engine, requests().into());
        for (answer, expected) in answers.iter().zip(&expected) {
            assert_eq!(bits(answer.as_ref().unwrap()), bits(expected), "{family}");
        }
        assert!((1..engine.stats().drafted).contains(&engine.stats().accepted), "{:?}", engine.stats());
    }
}

#[test]
fn reuse_and_parking_tell_images_apart_in_every_format() {
    let cases = KvFormat::ALL.map(|kv| ("qwen35moe", kv)).into_iter().chain([("qwen4exp", KvFormat::Q8_0)]);
    for (family, kv) in cases {
        let (model, folder) = (small(family), tempfile::tempdir().unwrap());
        let with_boundary = |seed| {
            let mut request = illustrated(seed);
            request.boundaries = vec![59];
            request
        };
        let changes = seeing(family, json!({ "kv": kv, "park_dir": folder.path() }));
        let engine = open(&model, changes.clone());
        let (none, first) = ask(&engine, with_boundary(1));
        // The second image starts at 97.
        let (shared, second) = ask(&engine, with_boundary(2));
        assert_eq!((none, shared), (0, 97), "{family} {kv}");
        assert_ne!(first, second);
        assert_eq!(ask(&engine, with_boundary(1)), (97, first.clone()), "{family} {kv}, from RAM");
        drop(engine);

        let engine = open(&model, changes);
        // The repeat left a checkpoint before its last token.
        assert_eq!(ask(&engine, with_boundary(1)), (168, first.clone()), "{family} {kv}, from disk");
        let mut uncached = illustrated(2);
        uncached.cache_prompt = false;
        assert_eq!(ask(&engine, uncached).1, second);

        // With no boundary, the one checkpoint lies in the middle of the second image.
        let engine = open(&model, seeing(family, json!({ "kv": kv })));
        assert_eq!([(); 2].map(|()| ask(&engine, illustrated(1))), [(0, first.clone()), (128, first)]);
        assert_eq!(ask(&engine, illustrated(2)), (0, second));
    }
}

/// Gemma's rows see each other, so no batch or checkpoint may part them. MiniCPM-V's slices end up in different batches.
#[test]
fn no_chunk_cut_budget_or_cache_changes_the_bits_of_whole_or_sliced_images() {
    ["gemma4", "gemma4-e", "minicpmv"].into_par_iter().for_each(|family| {
        let with_boundaries = |seed| {
            let mut request = illustrated(seed);
            (request.pictures[0], request.boundaries) = (Picture::new(41, png([500, 350], 0)), vec![59]);
            request
        };
        let (model, folder) = (small(family), tempfile::tempdir().unwrap());
        let plain = open(&model, seeing(family, json!({})));
        let expected = [1, 2].map(|seed| {
            let mut request = with_boundaries(seed);
            request.cache_prompt = false;
            ask(&plain, request).1
        });
        assert_ne!(expected[0], expected[1]);
        let mut changes = json!({ "prefill": 64, "parallel": 2, "threads": 2, "park_dir": folder.path() });
        if plain.plan().experts > 0 {
            (changes["cap"], changes["expert_cache"]) = (json!(3), json!(0));
        }
        let layers = [1, blocks_of(&model) - 1];
        let engine = open(&model, seeing(family, staged(&layers, changes.clone())));
        let answers = together(&engine, [1, 2].map(with_boundaries).into());
        assert!(answers.iter().map(|answer| bits(answer.as_ref().unwrap())).eq(expected.clone()), "{family}");
        drop(engine);
        let (reused, again) = ask(&open(&model, seeing(family, changes)), with_boundaries(2));
        assert!(reused > 100 && again == expected[1], "{family}: {reused}");
    });
}

fn showing(file: Vec<u8>) -> Request {
    let mut request = request(&[], 1);
    request.pictures = vec![Picture::new(0, file)];
    request
}

#[test]
fn an_image_is_seen_upright_and_on_white() {
    let engine = open(DENSE, seeing("qwen35", json!({})));
    let answer = |file| ask(&engine, showing(file)).1;
    let (clear, white) =
        (RgbaImage::from_pixel(40, 30, Rgba([9, 9, 9, 0])), RgbImage::from_pixel(40, 30, Rgb([255; 3])));
    assert_eq!(answer(encoded(clear, ImageFormat::Png)), answer(encoded(white, ImageFormat::Png)));

    let jpeg = encoded(draw([96, 40], 0), ImageFormat::Jpeg);
    // An Exif segment whose one entry asks for a quarter turn.
    let exif = b"\xff\xe1\0\x22Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let turned = encoded(image::load_from_memory(&jpeg).unwrap().rotate90(), ImageFormat::Png);
    assert_eq!(answer([&jpeg[..2], exif, &jpeg[2..]].concat()), answer(turned));
}

#[test]
fn a_bad_image_fails_its_own_request() {
    let engine = open(DENSE, seeing("qwen35", json!({ "max_context": 64 })));
    let (good, mut huge) = (png([64, 64], 0), encoded(draw([8, 8], 0), ImageFormat::Jpeg));
    let frame = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    huge[frame + 5..][..4].copy_from_slice(&[0x27, 0x10, 0x27, 0x10]);
    let jpeg = encoded(draw([64, 64], 0), ImageFormat::Jpeg);
    let (cut, thumbnail) = (&jpeg[..jpeg.len() - 100], b"\xff\xe9\0\x06\xff\xd8\xff\xd9");
    for (file, words) in [
        (cut.to_vec(), "cut short"),
        ([&cut[..2], thumbnail, &cut[2..]].concat(), "cut short"),
        (b"GIF89a".to_vec(), "neither PNG nor JPEG"),
        (good[..20].to_vec(), "cannot be decoded"),
        (good[..good.len() / 2].to_vec(), "cannot be decoded"),
        ([good.clone(), vec![0; MAX_PICTURE_BYTES]].concat(), "bytes, and at most"),
        (huge, "10000 x 10000 pixels"),
        (png([201, 1], 0), "200 times"),
    ] {
        let error = engine.generate(showing(file)).unwrap_err();
        assert!(error.is_bad_input(), "{error}");
        assert_says(&error.to_string(), &[words]);
    }
    assert!(matches!(engine.generate(showing(png([320, 320], 0))), Err(Error::ContextOverflow { .. })));
    let mut beyond = showing(good.clone());
    beyond.pictures[0].at = 1;
    assert_says(&engine.generate(beyond).unwrap_err().to_string(), &["within the prompt"]);
    assert_says(&open(DENSE, json!({})).generate(showing(good.clone())).unwrap_err().to_string(), &["--mmproj"]);
    engine.generate(showing(good)).unwrap();
    engine.generate(showing([&jpeg, &b"a camera's video"[..]].concat())).unwrap();
}

#[test]
fn an_encoder_is_planned_or_refused_by_name() {
    assert_says(&refusal(MOE, json!({ "mmproj": resolve(MOE) })), &["qwen35moe file", "--mmproj"]);
    assert_says(&refusal(MOE, json!({ "image_max_tokens": 64 })), &["--image-max-tokens needs --mmproj"]);
    let mut edit = Edit::of("synth:qwen35moe-small-mmproj");
    edit.put("v.deepstack.0.norm.weight", &[32], strata_gguf::WeightType::F32, &[1.0; 32]);
    let deep = edit.write();
    assert_says(&refusal(MOE, json!({ "mmproj": deep.path })), &["v.deepstack.0.norm.weight"]);
    let mut edit = Edit::of(MOE);
    edit.metadata.set("qwen35moe.rope.section_order", "zyxt");
    let encoder = json!({ "mmproj": "synth:qwen35moe-small-mmproj" });
    assert_says(&refusal(&edit.write().path, encoder), &["rope.section_order", "zyxt"]);
    assert_says(&refusal(MOE, json!({ "mmproj": mmproj("gemma4") })), &["gemma4v", "not qwen35moe"]);
    assert_says(&refusal(MOE, json!({ "mmproj": mmproj("minicpmv") })), &["rope.section_order", "zyxt"]);
    let mut edit = Edit::of("synth:minicpmv-small-mmproj");
    edit.metadata.set("clip.projector_type", "resampler");
    let older = edit.write();
    assert_says(&refusal(MOE, json!({ "mmproj": older.path })), &["resampler", "minicpmv4_7"]);

    let real = |model: &str, mmproj: Option<&str>| {
        let table = json!({
            "model": model, "mmproj": mmproj, "device": gpu(), "vram_budget_mib": 15360, "max_context": 8192,
        });
        Plan::new(&serde_json::from_value(table).unwrap())
    };
    let encoder = Some("synth:qwen3.6-35b-mmproj");
    assert_says(&real("synth:qwen3.5-4b", encoder).unwrap_err().to_string(), &["projection_dim", "2560"]);
    let [blind, seeing] = [None, encoder].map(|mmproj| real("synth:qwen3.6-35b", mmproj).unwrap());
    assert!(seeing.notes.iter().any(|note| note.contains("only while it runs")), "{seeing}");
    // An idle encoder costs the experts no more than its kernels.
    assert!(seeing.vram_mib <= 15360.0 && blind.vram_expert_slots - seeing.vram_expert_slots < 10, "{seeing}");
}
