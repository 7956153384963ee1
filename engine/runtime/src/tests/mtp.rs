//! The MTP block's own logits, which no request shows.

use crate::files::Files;
use crate::ngram_table::NgramTable;
use crate::plan::{Layout, Machine};
use crate::{Auto, Count, Options, PleIo, Token, backend, devices};
use strata_ops::sift::Sieve;
use strata_ops::{Batch, BatchKind, Segment};

type BestTwo = [(Token, f32); 2];

/// For each of three steps, the known token and three drafts: their best two tokens, with the probability of each among
/// the best ten. They are from the log of `llama-server` f5e6915 on a seeded model, with
/// `--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0 -v`.
type Recorded = [(Token, [BestTwo; 3]); 3];

/// Drafts from here are past the seeded models' windows and selections, and cross the end of a page.
const LONG: usize = 126;

#[test]
fn qwen35moe_drafts_as_it_does_in_llama_cpp() {
    let recorded = [
        (573, [[(876, 0.207), (477, 0.196)], [(775, 0.830), (524, 0.078)], [(698, 0.625), (392, 0.088)]]),
        (782, [[(31, 0.784), (23, 0.073)], [(637, 0.213), (801, 0.213)], [(919, 0.526), (491, 0.081)]]),
        (604, [[(910, 0.296), (418, 0.263)], [(439, 0.710), (801, 0.089)], [(365, 0.607), (348, 0.105)]]),
    ];
    check("synth:qwen35moe-small", 70, recorded);
}

#[test]
fn qwen4exp_drafts_as_it_does_in_llama_cpp() {
    let recorded = [
        (299, [[(1008, 0.384), (796, 0.338)], [(576, 0.643), (279, 0.147)], [(911, 0.692), (576, 0.110)]]),
        (911, [[(274, 0.177), (33, 0.132)], [(494, 0.731), (629, 0.068)], [(489, 0.774), (396, 0.047)]]),
        (396, [[(626, 0.298), (872, 0.225)], [(886, 0.252), (396, 0.155)], [(274, 0.445), (1015, 0.154)]]),
    ];
    check("synth:qwen4exp-small", LONG, recorded);
}

#[test]
fn deepseek4_drafts_as_it_does_in_llama_cpp() {
    let recorded = [
        (439, [[(1004, 0.324), (504, 0.312)], [(875, 0.765), (468, 0.053)], [(23, 0.369), (349, 0.285)]]),
        (838, [[(947, 0.339), (480, 0.209)], [(414, 0.786), (307, 0.063)], [(635, 0.472), (906, 0.110)]]),
        (619, [[(673, 0.623), (314, 0.135)], [(73, 0.255), (784, 0.162)], [(23, 0.382), (833, 0.245)]]),
    ];
    check("synth:deepseek4-small", LONG, recorded);
}

#[test]
fn glm5_next_drafts_as_it_does_in_llama_cpp() {
    let recorded = [
        (377, [[(912, 0.257), (388, 0.164)], [(345, 0.368), (525, 0.216)], [(599, 0.514), (377, 0.465)]]),
        (429, [[(947, 0.260), (267, 0.174)], [(999, 0.501), (649, 0.381)], [(542, 0.315), (879, 0.223)]]),
        (805, [[(24, 0.359), (443, 0.191)], [(345, 0.151), (547, 0.151)], [(495, 0.759), (418, 0.116)]]),
    ];
    check("synth:glm5-next-small", LONG, recorded);
}

fn check(preset: &str, length: usize, recorded: Recorded) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    strata_hub::import(preset, &path, None).unwrap();
    let mut options = Options::new(path.to_str().unwrap());
    options.device = std::env::var("STRATA_TEST_DEVICE").unwrap_or("cpu".into()).parse().unwrap();
    (options.threads, options.max_context) = (Some(1), Auto::Is(Count(192)));
    let model = Files::open(&options).unwrap().model(&options).unwrap();
    let gpu = devices::find(options.device);
    let layout = Layout::new(&model, &options, &Machine::with(&gpu)).unwrap();
    let mut backend = backend::open(&model, &layout, &options, &gpu).unwrap();
    let table = model.ngrams.as_ref().map(|ngrams| NgramTable::open(ngrams, PleIo::Direct).unwrap());
    // Runs the tokens from `position` on.
    let mut run = |stage, kind, position, tokens: &[Token]| {
        let (before, tokens) = tokens.split_at(position);
        let rows = tokens.len();
        let tentative = if kind == BatchKind::Decode { rows - 1 } else { 0 };
        let segments = &[Segment { slot: 0, position, rows, tentative }];
        let feed = table.as_ref().filter(|_| stage == model.passes.main).map(|table| table.feed([[before, tokens]]));
        backend.run(stage, &Batch { kind, segments, tokens, feed: feed.as_ref().map(|feed| feed as _) }).unwrap();
        backend.head(rows - 1..rows).unwrap();
        backend.logits(rows - 1).unwrap()
    };

    let mut tokens: Vec<Token> = (0..length as Token).map(|index| (37 * index + 11) % 1000).collect();
    run(model.passes.main, BatchKind::Prompt, 0, &tokens[..64]);
    run(model.passes.main, BatchKind::Prompt, 64, &tokens);
    let mut errors = Vec::new();
    for (position, (known, drafts)) in (length..).zip(recorded) {
        tokens.truncate(position);
        tokens.push(known);
        for (depth, recorded) in drafts.into_iter().enumerate() {
            let logits = run(model.passes.draft.unwrap(), BatchKind::Decode, position + depth, &tokens);
            let ten: f32 =
                Sieve { count: 10, ..Sieve::default() }.row(&logits).best.iter().map(|best| best.1.exp()).sum();
            errors.extend(recorded.map(|(token, expected)| logits[token as usize].exp() / ten - expected));
            tokens.push(recorded[0].0);
        }
        run(model.passes.main, BatchKind::Decode, position, &tokens);
    }
    assert!(errors.iter().all(|error| error.abs() < 0.004), "{errors:.4?}");
}
