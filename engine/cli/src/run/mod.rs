//! `strata run`.

mod args;
mod report;

pub(crate) use self::args::Args;
use self::report::{Profile, Report};
use anyhow::Result;
use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use strata_gguf::Rng;
use strata_runtime::text::{Chat, Message, Reply, ReplyParser, TextStream};
use strata_runtime::{Count, Engine, Error, Event, MAX_PICTURE_BYTES, Picture, Request, Summary, Token};

const DEFAULT_TOKENS_AFTER_IDS: usize = 128;

/// Text is printed this often. Waking for every token would take a core from the kernels.
const PRINT_INTERVAL: Duration = Duration::from_millis(30);

pub(crate) fn run(args: &Args) -> Result<()> {
    let pictures = args.image.iter().map(|path| picture(path)).collect::<Result<Vec<_>, _>>()?;
    let file = args.file.as_ref().map(|path| std::fs::read_to_string(path).map_err(|cause| unreadable(path, cause)));
    // Editors on Windows start a file with a byte order mark.
    let text = file.transpose()?.map(|text| text.trim_start_matches('\u{feff}').into()).or(args.prompt.clone());
    let started = Instant::now();
    let engine = Engine::open(&args.options)?;
    let load_seconds = started.elapsed().as_secs_f64();
    tracing::info!("loaded in {load_seconds:.2} s");
    if args.is_chat() {
        return chat(args, &engine, pictures);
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
        let (tokens, summary) = if args.json || profiled || args.synthetic.is_some() {
            engine.generate(request).map(|answer| (answer.ids(), answer.summary))?
        } else {
            stream(&engine, request)?
        };
        let report = Report::new(&engine, tokens, summary, &before);
        let profile = profiled.then(|| Profile::take(&engine)).transpose()?;
        match (args.json, profile) {
            (true, profile) => writeln!(io::stdout(), "{}", report.json(load_seconds, profile.as_ref()))?,
            (false, Some(profile)) => write!(io::stdout(), "{profile}")?,
            (false, None) if args.synthetic.is_some() => writeln!(io::stdout(), "{report}")?,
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
    let read = File::open(path).and_then(|file| file.take(MAX_PICTURE_BYTES as u64 + 1).read_to_end(&mut bytes));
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
            let mut chat = new_chat(args);
            chat.messages.push(question(text, pictures));
            let prompt = engine.chat_template().encode(engine.tokenizer(), &chat)?;
            (prompt.tokens, prompt.pictures)
        }
    })
}

fn new_chat(args: &Args) -> Chat {
    let mut chat = Chat::from(Vec::from_iter(args.system.iter().map(Message::system)));
    chat.enable_thinking = args.no_think.then_some(false);
    chat
}

fn question(text: &str, pictures: Vec<Picture>) -> Message {
    let mut message = Message::user(text);
    message.pictures = pictures;
    message
}

fn request(args: &Args, engine: &Engine, tokens: Vec<Token>) -> Request {
    let default = if args.tokens.is_some() || args.synthetic.is_some() { DEFAULT_TOKENS_AFTER_IDS } else { usize::MAX };
    let mut request = Request::new(tokens, args.max_tokens.map_or(default, |count| count.0));
    request.sampling = args.sampling(engine);
    request.ignore_eos = args.ignore_eos || args.synthetic.is_some();
    request
}

/// Prints the answer as it comes.
fn stream(engine: &Engine, request: Request) -> Result<(Vec<Token>, Summary)> {
    let (sender, events) = mpsc::channel();
    let _ticket = engine
        .submit(request, move |event| sender.send(event).map_or(ControlFlow::Break(()), ControlFlow::Continue))?;
    let (mut text, mut tokens, mut out) = (TextStream::new(engine.tokenizer(), &[]), Vec::new(), io::stdout());
    while let Ok(first) = events.recv() {
        for event in std::iter::once(first).chain(events.try_iter()) {
            match event {
                Event::Token(token) => {
                    tokens.push(token.id);
                    write!(out, "{}", text.push(token.id))?;
                }
                Event::Done(summary) => {
                    writeln!(out, "{}", text.finish())?;
                    return Ok((tokens, summary));
                }
                Event::Failed(error) => return Err(error.into()),
                _ => {}
            }
        }
        out.flush()?;
        std::thread::sleep(PRINT_INTERVAL);
    }
    anyhow::bail!("the engine stopped before the answer ended")
}

/// Answers each line of standard input as the next message of one conversation.
fn chat(args: &Args, engine: &Engine, mut pictures: Vec<Picture>) -> Result<()> {
    let mut chat = new_chat(args);
    let interactive = io::stdin().is_terminal();
    if interactive {
        eprintln!(
            "Type a message. /image FILE adds a picture to the next, /clear starts afresh, and /quit or Ctrl-D ends."
        );
    }
    let mut lines = io::stdin().lock().split(b'\n');
    loop {
        if interactive {
            eprint!("\n> ");
        }
        let Some(line) = lines.next().transpose()? else { return Ok(()) };
        match String::from_utf8_lossy(&line).trim() {
            "" => {}
            "/quit" | "/exit" => return Ok(()),
            "/clear" => (chat, pictures) = (new_chat(args), Vec::new()),
            line if line.starts_with("/image ") => {
                let read = picture(line["/image ".len()..].trim().as_ref());
                match read.and_then(|picture| engine.count_tokens(&[], std::slice::from_ref(&picture)).map(|_| picture))
                {
                    Ok(picture) => pictures.push(picture),
                    Err(error) if interactive => tracing::error!("{error}"),
                    Err(error) => return Err(error.into()),
                }
            }
            line => {
                chat.messages.push(question(line, std::mem::take(&mut pictures)));
                match turn(args, engine, &chat) {
                    Ok(answer) => chat.messages.push(answer),
                    Err(error) if interactive && error.downcast_ref().is_some_and(Error::is_bad_input) => {
                        tracing::error!("{error}; the message is dropped, and /clear starts afresh");
                        chat.messages.pop();
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

fn turn(args: &Args, engine: &Engine, chat: &Chat) -> Result<Message> {
    let prompt = engine.chat_template().encode(engine.tokenizer(), chat)?;
    let mut request = request(args, engine, prompt.tokens);
    (request.boundaries, request.pictures) = (prompt.boundaries, prompt.pictures);
    let before = engine.stats();
    let (tokens, summary) = stream(engine, request)?;

    let mut text = TextStream::new(engine.tokenizer(), &[]).keeping(prompt.syntax.markers());
    let (mut parser, mut reply) = (ReplyParser::new(prompt.syntax, &[]), Reply::default());
    tokens.iter().for_each(|&token| reply.extend(parser.push(&text.push(token))));
    reply.extend(parser.finish());
    tracing::info!("{}", Report::new(engine, tokens, summary, &before));
    let mut answer = Message::assistant(reply.text);
    answer.reasoning = Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty());
    Ok(answer)
}
