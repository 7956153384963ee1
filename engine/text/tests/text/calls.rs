//! What holds for calls in every form.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};
use strata_text::Reasoning::{Off, Open, Optional};
use strata_text::ToolFormat::{Bare, Gemma, Xml};
use strata_text::{Delta, Reasoning, Reply, ReplyParser, ReplyStream, Tool, ToolFormat};

use crate::reply::{cut, parse, seeded, syntax};
use crate::written::{Arguments, FORMS, written};
use crate::{strings, tokenizer};

/// What may stand before a call that is made.
const PROSE: [&str; 8] = [
    "",
    "Let me look.",
    "I'll run `ls`:\n",
    "It has:\n```sh\nls\n```\n\n",
    "1. First\n   ~~~\n   a\n   ~~~\n",
    "````md\n```\n````\n",
    "> Old\n\nA 5\" disk, and a stray `.\n\n",
    "Calls start with `<tool_call>` or `[TOOL_CALLS]`.\n",
];

/// Ways to show a call without making it. `@` stands for the call.
const QUOTATIONS: [&str; 14] = [
    "It would look like this:\n```\n@\n```",
    "It would look like this:\n\n```xml\n@\n```\nShall I?",
    "```json\n@\n```",
    "So: ```xml\n@```",
    "~~~\n@\n~~~\n",
    "````md\n```\n@\n```\n````",
    "```md\n```xml\na\n```\n@\n```",
    "- Try:\n  ```\n  @\n  ```",
    "Unclosed:\n```\n@",
    "You could write `@`",
    "``@`` does it.",
    "> @",
    "It says \"@\".",
    "A call such as @ would delete it.",
];

/// A tool `f` that takes these arguments, and needs the first.
fn tool(arguments: &Arguments) -> Tool {
    let kind = |value: &Value| if value.is_string() { json!({ "type": "string" }) } else { json!({}) };
    let properties: Value = arguments.iter().map(|(key, value)| (key.clone(), kind(value))).collect();
    Tool::new("f", "", json!({ "properties": properties, "required": Vec::from_iter(arguments.keys().take(1)) }))
}

/// The reply, which must be the same whole and in pieces of these lengths.
#[track_caller]
fn read(format: ToolFormat, reasoning: Reasoning, tool: &Tool, text: &str, lengths: &[usize]) -> Reply {
    let parser = || ReplyParser::new(syntax(reasoning, format), std::slice::from_ref(tool));
    let whole = parse(parser(), [text]);
    assert_eq!(whole, parse(parser(), cut(text, lengths)), "{text}");
    whole
}

fn called(reply: &Reply) -> Vec<Arguments> {
    reply.calls.iter().map(|call| serde_json::from_str(&call.arguments).expect(&call.arguments)).collect()
}

/// Arguments whose strings hold all that a form can carry.
fn arguments() -> impl Strategy<Value = Arguments> {
    let text = "(true|None|<think>|```|<tool_call>|\\[TOOL_CALLS\\]|</parameter>x|</function>x|</arg_value>x|\
                [`\"'\\\\,:=(){}\\[\\]<>|/ \n\t\u{1}1né😀]){0,8}";
    let leaf = prop_oneof![
        3 => text.prop_map(Value::from),
        1 => any::<Option<bool>>().prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        1 => (-1e9..1e9).prop_map(Value::from),
    ];
    let members = |value| prop::collection::vec(("[a-z_][a-z1-]{0,2}", value), 0..4).prop_map(Arguments::from_iter);
    let value = leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            members(inner).prop_map(Value::from)
        ]
    });
    members(value.boxed())
}

fn lengths() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(1..9usize, 1..8)
}

fn object(value: Value) -> Arguments {
    serde_json::from_value(value).unwrap()
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_well_formed_call_comes_through_whole(
        arguments in arguments(),
        count in 1..4usize,
        prose in select(&PROSE[..]),
        thinks: bool,
        lengths in lengths(),
    ) {
        for format in FORMS {
            let [open, close] = syntax(Optional, format).thoughts.tags();
            let (thought, calls) = (if thinks { "A ``` fence?" } else { "" }, vec![arguments.clone(); count]);
            // Llama's calls are the whole answer.
            let prose = if format == Bare { "" } else { prose };
            let text = [open, thought, close, prose, &written(format, "f", &calls)].concat();
            let reply = read(format, Optional, &tool(&arguments), &text, &lengths);
            prop_assert_eq!(called(&reply), calls, "{}", text);
            prop_assert_eq!((&*reply.reasoning, &*reply.text), (thought, prose.trim_end()), "{}", text);
        }
    }

    #[test]
    fn a_quoted_call_is_text_and_one_after_it_is_made(
        arguments in arguments(),
        quotation in select(&QUOTATIONS[..]),
        lengths in lengths(),
    ) {
        for format in FORMS {
            let (call, tool) = (written(format, "f", std::slice::from_ref(&arguments)), tool(&arguments));
            let text = quotation.replace('@', &call);
            let reply = read(format, Off, &tool, &text, &lengths);
            prop_assert_eq!((&reply.text, called(&reply)), (&text, Vec::new()));
            if format != Bare && !quotation.starts_with("Unclosed") {
                let reply = read(format, Off, &tool, &format!("{text}\n\n{call}"), &lengths);
                prop_assert_eq!((&*reply.text, called(&reply)), (text.trim_end(), vec![arguments.clone()]));
            }
        }
    }

    #[test]
    fn a_call_in_reasoning_counts_only_if_the_reply_ends_there(arguments in arguments(), lengths in lengths()) {
        for format in FORMS.into_iter().filter(|&format| format != Bare) {
            let (call, tool) = (written(format, "f", std::slice::from_ref(&arguments)), tool(&arguments));
            let close = syntax(Open, format).thoughts.tags()[1];
            for thought in [format!("Perhaps\n{call}\nNo, ask first."), format!("Perhaps\n{call}")] {
                let reply = read(format, Open, &tool, &format!("{thought}\n{close}Which one?"), &lengths);
                prop_assert_eq!((&reply.reasoning, &*reply.text, called(&reply)), (&thought, "Which one?", Vec::new()));
            }
            let reply = read(format, Open, &tool, &format!("Perhaps\n{call}\n"), &lengths);
            prop_assert_eq!((&*reply.reasoning, called(&reply)), ("Perhaps", vec![arguments.clone()]));
        }
    }

    #[test]
    fn a_call_of_no_declared_tool_is_text(arguments in arguments(), lengths in lengths()) {
        for format in FORMS {
            let text = written(format, "ff", std::slice::from_ref(&arguments));
            let reply = read(format, Off, &tool(&arguments), &text, &lengths);
            prop_assert_eq!((&reply.text, called(&reply)), (&text, Vec::new()));
        }
    }

    #[test]
    fn any_damage_gives_arguments_that_parse_or_else_the_text(
        reasoning in select(&[Off, Optional, Open][..]),
        arguments in arguments(),
        edits in prop::collection::vec((any::<Index>(), 0..12usize, "[\"'\\\\,=(){}\\[\\]< \nu]{0,2}"), 1..4),
        lengths in lengths(),
    ) {
        for format in FORMS {
            let mut chars = Vec::from_iter(written(format, "f", &[arguments.clone(), arguments.clone()]).chars());
            for (at, removed, added) in &edits {
                let at = at.index(chars.len() + 1);
                chars.splice(at..chars.len().min(at + removed), added.chars());
            }
            let text = String::from_iter(chars);
            let reply = read(format, reasoning, &tool(&arguments), &text, &lengths);
            if called(&reply).is_empty() && reasoning == Off {
                prop_assert_eq!(reply.text, text);
            }
        }
    }
}

/// The tags, markers and signs of a call, as ranges of its bytes.
fn marks(call: &str) -> Vec<std::ops::Range<usize>> {
    let (mut marks, mut at) = (Vec::new(), 0);
    while let Some(c) = call[at..].chars().next() {
        let is_marker = c == '[' && call[at + 1..].starts_with(char::is_uppercase);
        let end = if c == '<' || is_marker { at + call[at..].find(['>', ']']).unwrap() + 1 } else { at + c.len_utf8() };
        marks.extend("<[]{}()\",:=".contains(c).then_some(at..end));
        at = end;
    }
    marks
}

#[test]
fn a_call_that_lacks_any_mark_or_its_end_is_repaired_or_stays_text() {
    let arguments = object(json!({ "path": "notes.txt", "text": "Buy milk.", "n": 12 }));
    // Without its opening tag, an optional argument is the end of a well-formed value before it.
    let (mut wrong, mut tool) = (Vec::new(), tool(&arguments));
    tool.parameters["required"] = json!(["path", "text", "n"]);
    for format in FORMS {
        let call = written(format, "f", std::slice::from_ref(&arguments));
        let (marks, mut repaired) = (marks(&call), 0);
        let without = marks.iter().map(|mark| [&call[..mark.start], &call[mark.end..]].concat().replace("\n\n", "\n"));
        for text in without.chain(call.char_indices().map(|(at, _)| call[..at].to_owned())) {
            let reply = read(format, Off, &tool, &text, &[1]);
            match &called(&reply)[..] {
                [] if reply.text == text => {}
                [found] if *found == arguments => repaired += 1,
                _ => wrong.push(format!("{text:?} gave {reply:?}")),
            }
        }
        assert!(repaired > 0, "{format:?}");
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_value_may_hold_a_whole_call() {
    // Gemma's strings cannot hold its quote.
    let inner = |format| written(format, "f", &[object(if format == Gemma { json!({}) } else { json!({ "s": "x" }) })]);
    for format in FORMS {
        let arguments = object(json!({ "s": format!("Write:\n{}\nas shown.", inner(format)), "n": 1 }));
        let text = written(format, "f", std::slice::from_ref(&arguments));
        assert_eq!(called(&read(format, Off, &tool(&arguments), &text, &[1])), [arguments], "{text}");
    }
}

#[test]
fn a_strict_tool_gets_no_call_that_breaks_its_schema() {
    let mut strict = tool(&object(json!({ "city": "Paris" })));
    strict.strict = true;
    for (format, (key, calls)) in FORMS.into_iter().flat_map(|it| [(it, ("city", 1)), (it, ("town", 0))]) {
        let text = written(format, "f", &[object(json!({ key: "Paris" }))]);
        assert_eq!(read(format, Off, &strict, &text, &[1]).calls.len(), calls, "{text}");
    }
}

#[test]
fn a_limit_leaves_the_arguments_open_and_a_forced_call_streams() {
    let arguments = object(json!({ "s": "/home/ada" }));
    let half = [Delta::Call("f".into()), Delta::Arguments("{\"s\":\"/home".into())];
    for format in FORMS {
        let text = written(format, "f", std::slice::from_ref(&arguments));
        let start = &text[..text.find("/ada").unwrap()];
        let parser = || ReplyParser::new(syntax(Off, format), &[tool(&arguments)]);
        assert_eq!(parser().forced().push(start), half, "{format:?}");
        let mut free = parser();
        assert_eq!(free.push(start), [], "{format:?}");
        assert_eq!(free.cut_short(), if format == Bare { vec![Delta::Text(start.into())] } else { half.to_vec() });

        let mut thinking = ReplyParser::new(syntax(Open, format), &[tool(&arguments)]);
        let mut reply = Reply::default();
        reply.extend([thinking.push(&text), thinking.cut_short()].concat());
        assert_eq!((reply.reasoning, reply.calls), (text, Vec::new()), "the model might have gone on to reject it");
    }
}

#[test]
fn stop_strings_end_the_answer_and_neither_reasoning_nor_calls() {
    let (tokenizer, arguments) = (Arc::new(tokenizer()), object(json!({ "s": "a STOP" })));
    for format in FORMS.into_iter().filter(|&format| format != Bare) {
        let (syntax, call) = (syntax(Open, format), written(format, "f", std::slice::from_ref(&arguments)));
        let parser = ReplyParser::new(syntax, &[tool(&arguments)]);
        let (mut stream, mut reply) = (ReplyStream::new(&tokenizer, parser, &strings(["STOP"])), Reply::default());
        let text = format!("I STOP here.{}{call}\nOne STOP two\n{call}", syntax.thoughts.tags()[1]);
        reply.extend(tokenizer.encode(&text).into_iter().flat_map(|token| stream.push(token)));
        reply.extend(stream.finish(false));
        assert_eq!((&*reply.reasoning, &*reply.text, stream.stopped()), ("I STOP here.", "One ", Some("STOP")));
        assert_eq!(called(&reply), std::slice::from_ref(&arguments), "{format:?}");
    }
}

/// Reading any of these anew at each token would take minutes.
#[test]
fn long_replies_take_linear_work() {
    const BYTES: usize = 200_000;
    let short = object(json!({ "s": "x" }));
    for format in FORMS {
        let long = object(json!({ "s": "<b>\"</tool_call x\n".repeat(BYTES / 20) }));
        let call = written(format, "f", std::slice::from_ref(&short));
        let (begun, count) = (&call[..call.rfind('x').unwrap()], BYTES / call.len());
        for (reasoning, text, calls) in [
            (Off, written(format, "f", &[long]), Some(1)),
            (Off, written(format, "f", &vec![short.clone(); count]), Some(count)),
            (Off, " ".repeat(BYTES) + &call, Some(1)),
            (Off, begun.repeat(count), None),
            (Open, format!("`{begun}` ").repeat(count), None),
            (Open, format!("{begun}{call}{}", "<tool_call>".repeat(BYTES / 11)), None),
        ] {
            let parser = ReplyParser::new(syntax(reasoning, format), &[tool(&short)]);
            let reply = parse(parser, cut(&text, &[4]));
            assert!(calls.is_none_or(|calls| calls == reply.calls.len()), "{text:.200}");
        }
    }
}

#[test]
fn a_long_call_is_given_out_as_soon_as_a_short_one() {
    let arguments = object(json!({ "s": "x".repeat(50_000) }));
    let mut parser = ReplyParser::new(syntax(Off, Xml), &[tool(&arguments)]);
    let text = written(Xml, "f", &[arguments]) + "\n";
    assert_eq!(cut(&text, &[4]).iter().flat_map(|piece| parser.push(piece)).count(), 2);
}
