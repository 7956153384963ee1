//! The MTP block's own logits, which no request shows.

use crate::files::Files;
use crate::plan::{Layout, Machine};
use crate::sampling::log_probabilities;
use crate::{Auto, Count, Options, Token, backend};
use strata_ops::{Batch, BatchKind, Segment};

type BestTwo = [(Token, f32); 2];

/// For each of three steps, the known token and three drafts: their best two tokens, with the probability of each among
/// the best ten. They are from the log of `llama-server` f5e6915 on `synth:qwen35moe-small`, with
/// `--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0 -v`.
const RECORDED: [(Token, [BestTwo; 3]); 3] = [
    (573, [[(876, 0.207), (477, 0.196)], [(775, 0.830), (524, 0.078)], [(698, 0.625), (392, 0.088)]]),
    (782, [[(31, 0.784), (23, 0.073)], [(637, 0.213), (801, 0.213)], [(919, 0.526), (491, 0.081)]]),
    (604, [[(910, 0.296), (418, 0.263)], [(439, 0.710), (801, 0.089)], [(365, 0.607), (348, 0.105)]]),
];

#[test]
fn the_mtp_block_drafts_as_it_does_in_llama_cpp() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    strata_hub::import("synth:qwen35moe-small", &path, None).unwrap();
    let mut options = Options::new(path.to_str().unwrap());
    options.device = std::env::var("STRATA_TEST_DEVICE").unwrap_or("cpu".into()).parse().unwrap();
    (options.threads, options.max_context) = (Some(Count(1)), Auto::Is(Count(128)));
    let model = Files::open(&options).unwrap().model(&options).unwrap();
    let layout = Layout::new(&model, &options, &Machine::probe_for(options.device)).unwrap();
    let mut backend = backend::open(&model.program, &layout, &options).unwrap();
    let mut run = |stage, kind, position, tokens: &[Token]| {
        let rows = tokens.len();
        let tentative = if kind == BatchKind::Decode { rows - 1 } else { 0 };
        let segments = &[Segment { slot: 0, position, rows, tentative }];
        backend.run(stage, &Batch { kind, segments, tokens, feed: None }).unwrap();
        backend.head(rows - 1..rows).unwrap();
        backend.logits(rows - 1).unwrap()
    };

    let prompt: Vec<Token> = (0..70).map(|index| (37 * index + 11) % 1000).collect();
    run(model.passes.main, BatchKind::Prompt, 0, &prompt[..64]);
    run(model.passes.main, BatchKind::Prompt, 64, &prompt[64..]);
    for (position, (known, drafts)) in (prompt.len()..).zip(RECORDED) {
        let mut window = vec![known];
        for (depth, recorded) in drafts.into_iter().enumerate() {
            let logits = run(model.passes.draft.unwrap(), BatchKind::Decode, position + depth, &window[depth..]);
            let ten: f32 = log_probabilities(&logits, 10).0.iter().map(|best| logits[best.0 as usize].exp()).sum();
            for (token, expected) in recorded {
                let found = logits[token as usize].exp() / ten;
                assert!((found - expected).abs() < 0.004, "{found} for {expected} at {position}, depth {depth}");
            }
            window.push(recorded[0].0);
        }
        run(model.passes.main, BatchKind::Decode, position, &window);
    }
}
