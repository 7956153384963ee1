//! The life of a request: how it ends, is refused, fails or is cancelled.

use crate::support::*;
use serde_json::json;
use std::ops::ControlFlow;
use std::sync::mpsc;
use strata_gguf::WeightType;
use strata_runtime::{Constraint, Engine, Error, Event, Finish, Request, Sampling, Token};

#[test]
fn a_request_ends_at_its_length_an_end_token_or_the_context() {
    let engine = open(LLAMA, json!({ "max_context": 20 }));
    let run = |length, max_tokens, ignore_eos| {
        let mut request = Request::new(prompt(1, length), max_tokens);
        request.sampling.logit_bias = vec![(engine.tokenizer().end_tokens()[0], 100.0)];
        request.ignore_eos = ignore_eos;
        let answer = engine.generate(request).unwrap();
        assert_eq!(answer.tokens.len(), answer.summary.generated_tokens);
        (answer.summary.finish, answer.tokens.len())
    };
    assert_eq!(run(5, 0, true), (Finish::Length, 0));
    assert_eq!(run(5, 3, true), (Finish::Length, 3));
    assert_eq!(run(5, 3, false), (Finish::End, 1));
    assert_eq!(run(5, usize::MAX, true), (Finish::Context, 16));
    assert_eq!(run(20, 3, true), (Finish::Context, 1));
}

#[test]
fn bad_requests_are_refused_before_they_queue() {
    let engine = open(LLAMA, json!({ "max_context": 20 }));
    let error = |tokens: &[Token], sampling| {
        let mut request = request(tokens, 1);
        request.sampling = sampling;
        let error = engine.generate(request).unwrap_err();
        assert!(error.is_bad_input());
        error
    };
    let plain = Sampling::default;
    assert_eq!(error(&[1; 21], plain()), Error::ContextOverflow { prompt: 21, context: 20 });
    assert_says(&error(&[], plain()).to_string(), &["empty"]);
    assert_says(&error(&[1024], plain()).to_string(), &["token 1024"]);
    let bad = [
        (sampling(|it| it.temperature = f32::NAN), "temperature"),
        (sampling(|it| it.top_p = 1.5), "top_p"),
        (sampling(|it| it.top_k = Some(0)), "top_k"),
        (sampling(|it| it.repeat_penalty = 0.0), "repeat_penalty"),
        (sampling(|it| it.logit_bias = vec![(5000, 1.0)]), "5000"),
        (sampling(|it| it.logit_bias = vec![(5, f32::INFINITY)]), "inf"),
    ];
    bad.into_iter().for_each(|(sampling, name)| assert_says(&error(&[1], sampling).to_string(), &[name]));
    assert_eq!(engine.stats().prompt_tokens, 0);
}

#[test]
fn bad_options_are_refused_by_name() {
    let cases = [
        (json!({ "prefill": 100 }), "--prefill is 100"),
        (json!({ "mtp": 8 }), "--mtp is 8"),
        (json!({ "threads": 0 }), "--threads is 0"),
        (json!({ "mtp": 2, "spec": 5 }), "--spec 3"),
        (json!({ "mtp": 2, "no_draft": true }), "--no-draft"),
        (json!({ "mtp": 7, "parallel": 16 }), "at most 3 drafts"),
        (json!({ "cap": 2, "resident_budget_gib": 1 }), "--cap 2"),
        (json!({ "ple_io": "mmap" }), "--ple-io"),
        (json!({ "park_mib": 1 << 30 }), "lower --park-mib (at most"),
        (json!({ "rope_scale": 0.25 }), "--rope-scale is 0.25"),
        (json!({ "pack": "x" }), "--pack"),
        (json!({ "park_disk_mib": 5 }), "--park-dir"),
        (json!({ "device": "cpu", "expert_cache": "30%" }), "--expert-cache 30% needs a GPU"),
        (json!({ "device": "cpu", "kv_resident": "1K" }), "--kv-resident 1024 needs a GPU"),
    ];
    cases.into_iter().for_each(|(changes, text)| assert_says(&refusal(MOE, changes), &[text]));
    let mut beyond = options(MOE, json!({}));
    beyond.cpu_share = strata_runtime::Percent(150.0).into();
    assert_says(&beyond.check().unwrap_err().to_string(), &["--cpu-share is 150%"]);
    let typed = options(MOE, json!({ "max_context": "32K", "kv": "Q8_0", "cpu_share": "12.5%", "mtp": "a/b.gguf" }));
    assert_eq!(serde_json::from_value::<strata_runtime::Options>(json!(typed)).unwrap(), typed);
}

/// Allows only the token after the last one, and fails after a few.
struct Counting {
    next: Token,
    mask: Vec<u32>,
    fault: Option<fn() -> Result<(), String>>,
}

impl Constraint for Counting {
    fn mask(&mut self) -> Result<Option<&[u32]>, String> {
        self.mask = vec![0; self.next as usize / 32];
        self.mask.push(1 << (self.next % 32));
        Ok(Some(&self.mask))
    }

    fn accept(&mut self, token: Token) -> Result<(), String> {
        self.next = token + 1;
        self.fault.filter(|_| token == 32).map_or(Ok(()), |fault| fault())
    }
}

#[test]
fn a_constraint_steers_its_own_request_and_fails_no_other() {
    let engine = open(MOE, json!({ "parallel": 4, "mtp": 2 }));
    let expected = fresh(&engine, &prompt(1, 9), 20);
    let counting = |fault| {
        let mut request = request(&prompt(2, 9), 5);
        request.constraint = Some(Box::new(Counting { next: 30, mask: Vec::new(), fault }));
        request
    };
    let faulty = [counting(Some(|| Err("no rule".into()))), counting(Some(|| panic!("a bug")))];
    let answers = together(&engine, [request(&prompt(1, 9), 20), counting(None)].into_iter().chain(faulty).collect());
    assert_eq!(bits(answers[0].as_ref().unwrap()), expected);
    assert_eq!(answers[1].as_ref().unwrap().ids(), [30, 31, 32, 33, 34]);
    assert_says(&answers[2].as_ref().unwrap_err().to_string(), &["no rule"]);
    assert_says(&answers[3].as_ref().unwrap_err().to_string(), &["a bug"]);
}

#[test]
fn a_request_is_cancelled_while_it_waits_reads_or_decodes() {
    let engine = open(MOE, json!({ "prefill": 64 }));
    let (sender, done) = mpsc::channel();
    let (release, held) = mpsc::channel::<()>();
    let submit = |tokens: Vec<Token>, stop: Box<dyn Fn(&Event) -> bool + Send>| {
        let sender = sender.clone();
        let sink = move |event| {
            if let Event::Done(summary) = &event {
                sender.send((summary.finish, summary.prompt_tokens, summary.generated_tokens)).unwrap();
            }
            if stop(&event) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        engine.submit(request(&tokens, 500), sink).unwrap()
    };
    let reading = move |event: &Event| held.recv().is_err() && matches!(event, Event::Progress { read: 128, .. });
    let _reading = submit(prompt(1, 300), Box::new(reading));
    drop(submit(prompt(2, 10), Box::new(|_| false)));
    let _decoding = submit(prompt(3, 20), Box::new(|event| matches!(event, Event::Token(_))));
    drop(release);
    let mut ends: Vec<_> = done.iter().take(3).collect();
    ends.sort_by_key(|end| end.1);
    assert_eq!(ends, [(10, 0), (20, 1), (300, 0)].map(|(read, generated)| (Finish::Cancelled, read, generated)));
    let stats = engine.stats();
    assert_eq!((stats.prompt_tokens, stats.active, stats.queued), (148, 0, 0));

    // What was read before the cancellation is not lost.
    let again = engine.generate(request(&prompt(1, 300), 3)).unwrap();
    assert_eq!((again.summary.cached_tokens, bits(&again)), (128, fresh(&engine, &prompt(1, 300), 3)));
}

#[test]
fn logits_that_are_not_finite_fail_one_request() {
    let mut edit = Edit::of(LLAMA);
    edit.change("output.weight", WeightType::F32, |head| head[700] = f32::NAN);
    let engine = open(&edit.write().path, json!({}));
    for _ in 0..2 {
        let error = engine.generate(request(&[1, 2, 3], 2)).unwrap_err();
        assert!(!error.is_bad_input() && error.to_string().contains("not finite"), "{error}");
    }
    assert!(engine.logits(&[1, 2], 2, 0, |_, _| panic!("no row is sound")).is_err());
}

/// The log-probability of each of a prompt's tokens but the first, the tokens that were reused, and the answer.
fn score(engine: &Engine, tokens: &[Token]) -> (Vec<f32>, usize, Bits) {
    let (mut request, (sender, events)) = (request(tokens, 4), mpsc::channel());
    request.prompt_logprobs = Some(1);
    let sink = move |event| sender.send(event).map_or(ControlFlow::Break(()), ControlFlow::Continue);
    let _ticket = engine.submit(request, sink).unwrap();
    let (mut logprobs, mut reused, mut answer) = (Vec::new(), 0, Vec::new());
    for event in events {
        match event {
            Event::Progress { scores, .. } => logprobs.extend(scores.iter().map(|token| token.logprob.unwrap())),
            Event::Token(token) => answer.push((token.id, token.digest.unwrap())),
            Event::Done(summary) => reused = summary.cached_tokens,
            other => panic!("{other:?}"),
        }
    }
    (logprobs, reused, answer)
}

#[test]
fn a_prompt_is_scored_by_its_logits_and_reuses_only_what_was_scored() {
    for (model, options) in [(LLAMA, json!({ "prefill": 64 })), (MOE, json!({ "prefill": 64, "mtp": 2 }))] {
        let engine = open(model, options);
        let ending = |seed| [prompt(1, 140), prompt(seed, 9)].concat();
        engine.generate(request(&ending(2), 1)).unwrap();
        let [shared, whole] = if model == LLAMA { [139, 148] } else { [128, 128] };
        for (tokens, expected) in [(ending(2), 0), (ending(3), shared), (ending(2), whole), (vec![7], 0)] {
            let (logprobs, reused, answer) = score(&engine, &tokens);
            assert_eq!((logprobs.len(), reused), (tokens.len() - 1, expected), "{model}");
            let check = |position: usize, logits: &[f32]| {
                let Some(&next) = tokens.get(position + 1) else { return };
                let sum: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
                let truth = f64::from(logits[next as usize]) - sum.ln();
                assert!((f64::from(logprobs[position]) - truth).abs() < 1e-4, "{model} at {position}");
            };
            engine.logits(&tokens, tokens.len(), 0, check).unwrap();
            assert_eq!(answer, fresh(&engine, &tokens, 4), "{model}");
        }
    }
}

#[test]
fn a_prompt_is_copied_from_a_request_that_is_still_answering() {
    let models = [LLAMA.into(), MOE.into(), small("gemma4"), small("deepseek4")];
    for (model, drafts) in models.iter().zip([None, Some(2), None, None]) {
        let mut options = json!({ "parallel": 2, "prefill": 64 });
        drafts.into_iter().for_each(|drafts| options["mtp"] = json!(drafts));
        let (engine, tokens) = (std::sync::Arc::new(open(model, options)), prompt(1, 150));
        let (sender, events) = mpsc::channel();
        // The second is submitted at the first token of the first, which has 39 more to go.
        let (weak, mut second, mut tickets) = (std::sync::Arc::downgrade(&engine), Some(request(&tokens, 6)), vec![]);
        let sink = move |event| {
            if let Some(request) = second.take_if(|_| matches!(event, Event::Token(_))) {
                let sender = sender.clone();
                let sink = move |event| sender.send(event).map_or(ControlFlow::Break(()), ControlFlow::Continue);
                tickets.push(weak.upgrade().unwrap().submit(request, sink).unwrap());
            }
            ControlFlow::Continue(())
        };
        let _ticket = engine.submit(request(&tokens, 40), sink).unwrap();
        let (mut answer, mut reused) = (Vec::new(), 0);
        for event in events {
            match event {
                Event::Token(token) => answer.push((token.id, token.digest.unwrap())),
                Event::Done(summary) => reused = summary.cached_tokens,
                _ => {}
            }
        }
        assert_eq!((reused, answer), (if model == LLAMA { 149 } else { 128 }, fresh(&engine, &tokens, 6)), "{model}");
    }
}
