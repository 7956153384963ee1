//! Runs a model as two ranges of blocks, and checks their logits against those of a whole engine.
//!
//! `cargo run --release --example chain -- hf:HuggingFaceTB/SmolLM2-135M-Instruct`

use strata::{Blocks, Engine, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = Options::new(std::env::args().nth(1).ok_or("usage: chain MODEL")?);
    (options.max_context, options.no_draft) = (256.into(), true);
    let engine = Engine::open(&options)?;
    let blocks: usize = engine.plan().stages.iter().map(|stage| stage.blocks).sum();
    let (mut front, mut back) = (Blocks::open(&options, 0..blocks / 2)?, Blocks::open(&options, blocks / 2..blocks)?);
    for range in [&front, &back] {
        println!("blocks {:?}: {}", range.range(), range.plan().summary());
    }

    let mut tokens = engine.tokenizer().encode("The capital of France is");
    for _ in 0..8 {
        let new = &tokens[front.tokens(0)?.len()..];
        // These are plain numbers, which could go to another process or machine.
        let hidden = front.run(0, new, &[])?;
        let logits = back.run(0, new, &hidden)?;
        engine.logits(&tokens, tokens.len(), tokens.len() - 1, |_, whole| assert_eq!(logits, whole))?;
        let best = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(&b.1));
        tokens.extend(best.map(|(token, _)| token));

        // A range can put a sequence away, and take it up again.
        let saved = back.save(0)?;
        back.clear(0)?;
        back.restore(0, &saved)?;
    }
    println!("{}", engine.tokenizer().decode(&tokens));
    Ok(())
}
