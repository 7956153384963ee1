//! `strata run`.

mod args;
mod chat;
mod console;
mod report;

pub(crate) use self::args::Args;
use self::console::Console;
use self::report::{Profile, Report};
use crate::output::print;
use anyhow::Result;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Instant;
use strata_gguf::Rng;
use strata_runtime::text::{Chat, Message};
use strata_runtime::{Count, Engine, Error, MAX_PICTURE_BYTES, Picture, Request, Token};
use strata_system::{expand_home, read_text};

const DEFAULT_TOKENS_AFTER_IDS: usize = 128;

pub(crate) fn run(args: &Args) -> Result<()> {
    let pictures = args.image.iter().map(|path| picture(path)).collect::<Result<Vec<_>, _>>()?;
    let file = args.file.as_ref().map(|path| read_text(expand_home(path)).map_err(|cause| unreadable(path, cause)));
    let text = file.transpose()?.or(args.prompt.clone());
    let started = Instant::now();
    let engine = Engine::open(&args.options)?;
    let load_seconds = started.elapsed().as_secs_f64();
    // Until here a signal simply ends the process. From here on the engine has things to save when it is dropped.
    let console = Console::open()?;
    tracing::info!("loaded in {load_seconds:.2} s");
    if args.is_chat() {
        return chat::chat(args, &engine, &console, pictures);
    }

    for round in 0..u64::from(args.repeat) + u64::from(args.profile) {
        let (tokens, pictures) = prompt(args, &engine, text.as_deref(), pictures.clone(), round)?;
        let mut request = request(args, &engine, tokens);
        (request.pictures, request.cache_prompt) = (pictures, false);
        let profiled = round == u64::from(args.repeat);
        if profiled {
            engine.profile(true)?;
        }
        let before = engine.stats();
        // Timing wants no printing, and ids that were made up are not answered with text.
        let shown = !(args.json || profiled || args.synthetic.is_some());
        let (tokens, summary) = console.answer(&engine, request, shown)?;
        console.check()?;
        let report = Report::new(&engine, tokens, summary, &before);
        report.warn();
        let profile = profiled.then(|| Profile::take(&engine)).transpose()?;
        match (args.json, profile) {
            (true, profile) => print(format_args!("{}\n", report.json(load_seconds, profile.as_ref())))?,
            (false, Some(profile)) => print(profile)?,
            (false, None) if args.synthetic.is_some() => print(format_args!("{report}\n"))?,
            (false, None) => tracing::info!("{report}"),
        }
    }
    Ok(())
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    Error::Refused(format!("cannot read {}: {cause}", path.display()))
}

fn picture(path: &Path) -> Result<Picture, Error> {
    let mut bytes = Vec::new();
    let read =
        File::open(expand_home(path)).and_then(|file| file.take(MAX_PICTURE_BYTES as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| unreadable(path, cause))? > MAX_PICTURE_BYTES {
        return Err(Error::Refused(format!(
            "{} has more than {MAX_PICTURE_BYTES} bytes; make it smaller",
            path.display()
        )));
    }
    Ok(Picture::new(0, bytes))
}

fn prompt(
    args: &Args,
    engine: &Engine,
    text: Option<&str>,
    pictures: Vec<Picture>,
    round: u64,
) -> Result<(Vec<Token>, Vec<Picture>)> {
    if let Some(Count(length)) = args.synthetic {
        let (context, mut rng) = (engine.plan().max_context, Rng::new(round));
        anyhow::ensure!(length <= context, Error::ContextOverflow { prompt: length, context });
        return Ok(((0..length).map(|_| rng.below(engine.vocabulary()) as Token).collect(), pictures));
    }
    Ok(match text {
        None => (args.tokens.clone().unwrap_or_default(), pictures),
        Some(text) if args.raw => (engine.tokenizer().encode(text), pictures),
        Some(text) => {
            let (mut chat, mut message) = (new_chat(args), Message::user(text));
            message.pictures = pictures;
            chat.messages.push(message);
            let prompt = engine.chat_template().encode(engine.tokenizer(), &chat).map_err(Error::from)?;
            (prompt.tokens, prompt.pictures)
        }
    })
}

fn new_chat(args: &Args) -> Chat {
    let mut chat = Chat::from(args.system.iter().map(Message::system).collect::<Vec<_>>());
    chat.enable_thinking = args.no_think.then_some(false);
    chat
}

fn request(args: &Args, engine: &Engine, tokens: Vec<Token>) -> Request {
    let default = if args.tokens.is_some() || args.synthetic.is_some() { DEFAULT_TOKENS_AFTER_IDS } else { usize::MAX };
    let mut request = Request::new(tokens, args.max_tokens.unwrap_or(default));
    request.sampling = args.sampling(engine);
    request.ignore_eos = args.ignore_eos || args.synthetic.is_some();
    request
}
