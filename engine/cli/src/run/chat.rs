//! A chat in the terminal.

use super::console::{Console, Input};
use super::report::Report;
use super::{Args, new_chat, picture, request};
use anyhow::Result;
use std::io::{self, IsTerminal, Write};
use strata_runtime::text::{Chat, Message, Reply, ReplyParser, TextStream};
use strata_runtime::{Engine, Error, Picture};

const HELP: &str = "Type a message. Ctrl-C cuts an answer short, /image FILE adds an image to the next message,\n\
                    /clear starts afresh, and /quit or Ctrl-D ends.\n";

/// Answers each line of standard input as the next message of one conversation.
pub(super) fn chat(args: &Args, engine: &Engine, console: &Console, mut pictures: Vec<Picture>) -> Result<()> {
    let (mut chat, interactive) = (new_chat(args), io::stdin().is_terminal());
    let hint = |text: &str| drop(interactive.then(|| io::stderr().write_all(text.as_bytes())));
    // A person can try again, and a script cannot.
    let forgiven = |error: &anyhow::Error| interactive && error.downcast_ref().is_some_and(Error::is_bad_input);
    hint(HELP);
    let input = Input::new();
    loop {
        hint("\n> ");
        let line = match console.read_line(&input) {
            Ok(Some(line)) => line,
            Err(error) if forgiven(&error) => {
                tracing::error!("{error}");
                continue;
            }
            end => return end.map(drop),
        };
        let line = line.trim();
        match line.split_once(' ').unwrap_or((line, "")) {
            ("", _) => {}
            ("/quit" | "/exit", "") => return Ok(()),
            ("/help" | "/?", "") => hint(HELP),
            ("/clear", "") => (chat, pictures) = (new_chat(args), Vec::new()),
            ("/image", path) => match checked_image(engine, path.trim()).map_err(Into::into) {
                Ok(picture) => pictures.push(picture),
                Err(error) if forgiven(&error) => tracing::error!("{error}"),
                Err(error) => return Err(error),
            },
            _ => {
                let mut message = Message::user(line);
                message.pictures = std::mem::take(&mut pictures);
                chat.messages.push(message);
                match turn(args, engine, console, &chat) {
                    Ok(answer) => chat.messages.push(answer),
                    Err(error) if forgiven(&error) => {
                        tracing::error!("{error}; the message is dropped, and /clear starts afresh");
                        chat.messages.pop();
                    }
                    Err(error) => return Err(error),
                }
                if interactive {
                    console.forget_interrupt();
                }
            }
        }
    }
}

fn checked_image(engine: &Engine, path: &str) -> Result<Picture, Error> {
    if path.is_empty() {
        return Err(Error::Refused("/image needs the name of a PNG or JPEG file".into()));
    }
    let picture = picture(path.as_ref())?;
    engine.count_tokens(&[], std::slice::from_ref(&picture)).map(|_| picture)
}

fn turn(args: &Args, engine: &Engine, console: &Console, chat: &Chat) -> Result<Message> {
    let prompt = engine.chat_template().encode(engine.tokenizer(), chat).map_err(Error::from)?;
    let mut request = request(args, engine, prompt.tokens);
    (request.boundaries, request.pictures) = (prompt.boundaries, prompt.pictures);
    let before = engine.stats();
    let (tokens, summary) = console.answer(engine, request, true)?;

    let mut text = TextStream::new(engine.tokenizer(), &[]).keeping(prompt.syntax.markers());
    let (mut parser, mut reply) = (ReplyParser::new(prompt.syntax, &[]), Reply::default());
    tokens.iter().for_each(|&token| reply.extend(parser.push(&text.push(token))));
    reply.extend(parser.finish());
    let report = Report::new(engine, tokens, summary, &before);
    report.warn();
    tracing::info!("{report}");
    let mut answer = Message::assistant(reply.text);
    answer.reasoning = Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty());
    Ok(answer)
}
