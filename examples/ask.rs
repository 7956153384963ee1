//! Asks a model two questions in one conversation, and streams the answers.
//!
//! `cargo run --release --example ask -- hf:HuggingFaceTB/SmolLM2-135M-Instruct`

use std::io::Write;
use std::ops::ControlFlow;
use std::sync::mpsc;
use strata::text::{Chat, Message, TextStream};
use strata::{Engine, Event, KvFormat, Options, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = Options::new(std::env::args().nth(1).ok_or("usage: ask MODEL")?);
    options.kv = KvFormat::Q8_0;
    options.max_context = 2048.into();
    let engine = Engine::open(&options)?;
    println!("{}", engine.plan().summary());

    let mut chat = Chat::default();
    chat.enable_thinking = Some(false);
    for question in ["What is the capital of France?", "Which river runs through it?"] {
        println!("\n> {question}");
        chat.messages.push(Message::user(question));
        let prompt = engine.chat_template().encode(engine.tokenizer(), &chat)?;
        let mut request = Request::new(prompt.tokens, 64);
        request.boundaries = prompt.boundaries;

        let (sender, events) = mpsc::channel();
        let _ticket = engine.submit(request, move |event| match sender.send(event) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        })?;
        let (mut stream, mut answer) = (TextStream::new(engine.tokenizer(), &[]), String::new());
        for event in events {
            match event {
                Event::Token(token) => {
                    let text = stream.push(token.id);
                    print!("{text}");
                    std::io::stdout().flush()?;
                    answer += &text;
                }
                Event::Done(done) => {
                    println!("\n({} of {} prompt tokens reused)", done.cached_tokens, done.prompt_tokens)
                }
                Event::Failed(error) => return Err(error.into()),
                _ => {}
            }
        }
        chat.messages.push(Message::assistant(answer));
    }
    Ok(())
}
