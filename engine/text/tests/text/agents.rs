//! What agents send gets through every template.

use serde_json::json;
use strata_text::{Chat, ChatTemplate, Effort, Message, Reasoning, ReasoningFormat, Role, TextError, Tool, ToolCall};

use crate::{metadata, tokenizer};

fn template(source: &str) -> ChatTemplate {
    ChatTemplate::new(source, &tokenizer())
}

fn templates() -> Vec<ChatTemplate> {
    let sources = [
        include_str!("strict.jinja"),
        include_str!("channel.jinja"),
        include_str!("brackets.jinja"),
        include_str!("harmony.jinja"),
        include_str!("queue.jinja"),
        include_str!("unlisted.jinja"),
    ];
    sources.map(template).into_iter().chain([ChatTemplate::from_gguf(&metadata(), &tokenizer()).unwrap()]).collect()
}

/// A chat with a message for each letter, and the texts that its prompt must hold. The letters stand for **s**ystem,
/// **u**ser, **a**ssistant, an **e**mpty answer, a **c**all, **p**arallel calls with text beside them, and a **r**esult.
fn chat(letters: &str) -> (Chat, Vec<String>) {
    let (mut chat, mut texts, mut open) = (Chat::default(), vec!["«about»".to_owned()], Vec::new());
    let mut text = || {
        texts.push(format!("«{}»", texts.len()));
        texts[texts.len() - 1].clone()
    };
    for (at, letter) in letters.char_indices() {
        let mut message = match letter {
            's' => Message::system(text()),
            'u' => Message::user(text()),
            'a' | 'p' => Message::assistant(text()),
            'r' => Message::new(Role::Tool, text()),
            _ => Message::assistant(""),
        };
        for number in 0..usize::from(letter == 'c') + 2 * usize::from(letter == 'p') {
            let id = format!("toolu_{at:012}{number:012}");
            let arguments = json!({ "command": text(), "deep": { "list": [1, null, true] } }).to_string();
            message.tool_calls.push(ToolCall::new(Some(id.clone()), "shell", arguments));
            message.reasoning = Some("hm".into());
            open.insert(0, id);
        }
        message.tool_call_id = (letter == 'r').then(|| open.pop().unwrap_or("call_lost".into()));
        chat.messages.push(message);
    }
    let properties = json!({
        "command": { "type": "string", "description": "What to run" },
        "deep": { "type": "object", "additionalProperties": true },
        "either": { "type": ["string", "null"], "enum": ["a", null] },
        "list": { "type": "array", "items": { "anyOf": [{ "$ref": "#/$defs/a" }, { "type": "integer" }] } },
        "pair": { "type": "array", "items": [{ "type": "string" }, {}] },
        "any": true,
        "unknown": {},
    });
    let parameters = json!({ "type": "object", "properties": properties, "$defs": { "a": { "const": 1 } } });
    chat.tools = vec![Tool::new("shell", "«about»", parameters), Tool::new("bare", "", json!({}))];
    (chat, texts)
}

/// What a template loses or refuses of the orders of turns that agents send.
fn faults(template: &ChatTemplate) -> Vec<String> {
    let orders = "u su ssuu sucr suprr sucrprrau sucru sucrs sucrsu suacr suaau sueu sausu scr sprrcr sacru s sr sur \
                  sucu suprucr sucrr susuasu";
    let fault = |letters: &str, reasons: bool| {
        let (mut chat, mut texts) = chat(letters);
        chat.reasoning_effort = Some(if reasons { Effort::XHigh } else { Effort::None });
        match template.render(&chat) {
            Ok(prompt) => texts.retain(|text| !prompt.contains(text)),
            Err(error) => return Some(format!("{letters}: {error}")),
        }
        (!texts.is_empty()).then(|| format!("{letters}: it lacks {texts:?}"))
    };
    orders.split(' ').filter_map(|letters| fault(letters, true).or_else(|| fault(letters, false))).collect()
}

#[test]
fn any_order_of_turns_gets_through_with_nothing_lost() {
    for template in templates() {
        assert_eq!(faults(&template), [""; 0], "{}", template.source());
    }
}

#[test]
#[ignore = "needs STRATA_TEMPLATES, a folder of .jinja files"]
fn any_order_of_turns_gets_through_published_templates() {
    let (folder, mut report) = (std::env::var("STRATA_TEMPLATES").unwrap(), String::new());
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")) {
        let faults = faults(&template(&std::fs::read_to_string(&path).unwrap()));
        report.extend(faults.iter().map(|fault| format!("{}: {fault}\n", path.display())));
    }
    assert!(report.is_empty(), "{report}");
}

#[test]
fn short_ids_pair_calls_with_results_and_stay_from_turn_to_turn() {
    let template = template(include_str!("brackets.jinja"));
    let prompt = template.render(&chat("suprrcr").0).unwrap();
    let ids = |mark: &str| Vec::from_iter(prompt.split(mark).skip(1).map(|rest| &rest[..9]));
    let calls = ids("[CALL_ID]");
    assert!(calls == ids("[tool ") && calls.len() == 3 && calls[0] != calls[1], "{prompt}");
    assert!(prompt.starts_with(&template.render(&chat("suprr").0).unwrap()));
    let syntax = template.encode(&tokenizer(), &chat("u").0).unwrap().syntax;
    assert_eq!((syntax.reasoning, syntax.thoughts), (Reasoning::Optional, ReasoningFormat::Brackets));
}

#[test]
fn a_deferred_tool_is_described_where_it_is_loaded() {
    for template in templates() {
        let (mut before, mut after) = (chat("suc").0, chat("sucr").0);
        let mut fetch = Tool::new("Fetch", "«fetches»", json!({}));
        fetch.deferred = true;
        before.add_generation_prompt = Some(false);
        before.messages.truncate(2);
        after.tools.push(fetch);
        assert!(!template.render(&after).unwrap().contains("«fetches»"));
        after.messages[3].loaded_tools.push("Fetch".into());
        let (before, after) = (template.render(&before).unwrap(), template.render(&after).unwrap());
        let head = &before[..before.find("«2»").unwrap()];
        assert!(after.starts_with(head) && after.find("«fetches»") > after.find("«4»"), "{after}");
    }
}

/// Pairing each result with its call by a search would take minutes.
#[test]
fn many_calls_in_a_message_take_linear_work() {
    let (mut chat, count) = (chat("u").0, 50_000);
    let mut calling = Message::assistant("");
    calling.tool_calls = (0..count).map(|id| ToolCall::new(Some(format!("call_{id}")), "shell", "{}")).collect();
    chat.messages.push(calling);
    chat.messages.extend((0..count).rev().map(|id| {
        let mut result = Message::new(Role::Tool, "done");
        result.tool_call_id = Some(format!("call_{id}"));
        result
    }));
    assert_eq!(template(include_str!("brackets.jinja")).render(&chat).unwrap().matches("done").count(), count);
}

#[test]
fn a_template_gets_the_nearest_effort_that_it_takes() {
    use Effort::{High, Low, Max, Medium, Minimal, None as Nothing, XHigh};
    let raises = "{{ reasoning_effort if reasoning_effort in ['low', 'medium', 'xhigh'] else raise_exception('no') }}";
    let falls_back = "Effort: {{ (reasoning_effort if reasoning_effort in ['low', 'high'] else 'max') | capitalize }}";
    let adds = "{{ {'high': 'hard', 'max': 'hardest'}[reasoning_effort] | default('plain') }}";
    for (source, expected) in [
        (raises, "low low low medium xhigh xhigh xhigh"),
        (falls_back, "Low Low Low High High Max Max"),
        (adds, "plain plain plain plain hard hardest hardest"),
        ("{{ reasoning_effort }}", "none minimal low medium high xhigh max"),
        ("<think>{{ enable_thinking }}", "False False True True True True True"),
    ] {
        let (template, mut chat) = (template(source), chat("u").0);
        let found = [Nothing, Minimal, Low, Medium, High, XHigh, Max].map(|effort| {
            chat.reasoning_effort = Some(effort);
            template.render(&chat).unwrap().rsplit([' ', '>']).next().unwrap().to_owned()
        });
        assert_eq!(found.join(" "), expected, "{source}");
    }
}

#[test]
fn the_last_turn_is_opened_continued_or_left_as_the_chat_says() {
    let template = template(
        "{% for m in messages %}{{ m.content }};{% endfor %}\
         {% if add_generation_prompt %}>{{ '<think>' if enable_thinking }}{% endif %}",
    );
    let rendered = |last: Message, opens, continues| {
        let mut chat = Chat::from(vec![Message::user("u"), last]);
        (chat.add_generation_prompt, chat.continue_final_message) = (opens, continues);
        template.render(&chat)
    };
    assert_eq!(rendered(Message::user("v"), None, None).unwrap(), "u;v;><think>");
    assert_eq!(rendered(Message::user("v"), Some(false), None).unwrap(), "u;v;");
    assert_eq!(rendered(Message::assistant("a"), None, None).unwrap(), "u;>a");
    assert_eq!(rendered(Message::assistant("a"), Some(false), Some(true)).unwrap(), "u;>a");
    assert_eq!(rendered(Message::assistant("a"), Some(false), Some(false)).unwrap(), "u;a;");
    assert_eq!(rendered(Message::assistant("a"), None, Some(false)).unwrap(), "u;a;><think>");
    assert!(matches!(rendered(Message::user("v"), None, Some(true)), Err(TextError::Chat(_))));
    let mut thinking = Message::assistant("");
    thinking.reasoning = Some("First,".into());
    assert_eq!(rendered(thinking, None, None).unwrap(), "u;><think>First,");
}

#[test]
fn a_file_gives_the_template_in_it_or_a_refusal() {
    let (source, tokenizer) = ("{{ messages[-1].content }}!", tokenizer());
    let named = json!([{ "name": "rag", "template": "?" }, { "name": "default", "template": source }]);
    for text in [
        source.into(),
        json!({ "chat_template": source }).to_string(),
        format!("\u{feff}{:#}\r\n", json!({ "chat_template": named })),
    ] {
        assert_eq!(ChatTemplate::from_file(&text, &tokenizer).unwrap().source(), source);
    }
    for text in
        ["", "chatml", "You are a helpful assistant.", r#"{"bos_token": "{{ messages }}"}"#, "{\"chat_template\": "]
    {
        assert!(matches!(ChatTemplate::from_file(text, &tokenizer), Err(TextError::NoTemplate(_))), "{text}");
    }
}

#[test]
fn harmony_gives_each_call_a_message_and_its_own_result() {
    let (template, mut chat) = (template(include_str!("harmony.jinja")), chat("uprr").0);
    chat.messages[1].tool_calls[1].name = "bare".into();
    chat.messages.swap(2, 3);
    chat.reasoning_effort = Some(Effort::Max);
    let prompt = template.render(&chat).unwrap();
    let parts =
        ["Effort high", "analysis<|message|>hm\n\n«2»", "«3»", "shell<|message|>«5»", "«4»", "bare<|message|>«6»"];
    assert!(parts.map(|part| prompt.find(part).expect(part)).is_sorted() && !prompt.contains("final"), "{prompt}");

    chat.messages.push(Message::assistant("So"));
    assert!(template.render(&chat).unwrap().ends_with("<|end|><|start|>assistant<|channel|>final<|message|>So"));
    chat.messages[4].reasoning = Some("hm".into());
    let end = "assistant<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>So";
    assert!(template.render(&chat).unwrap().ends_with(end));
}

#[test]
fn kimis_ids_name_and_count_the_calls() {
    let prompt = template(include_str!("queue.jinja")).render(&chat("uprrcr").0).unwrap();
    for id in (0..3).map(|count| format!("functions.shell:{count}")) {
        assert!(prompt.contains(&format!("<|tool_call_begin|>{id}<")), "{prompt}");
        assert!(prompt.contains(&format!("[tool {id} {id}]")), "{prompt}");
    }
}

#[test]
fn tools_that_a_template_leaves_unlisted_are_described_in_its_own_form() {
    let prompt = template(include_str!("unlisted.jinja")).render(&chat("ucr").0).unwrap();
    assert!(prompt.contains("name<｜tool▁sep｜>{...}") && prompt.contains("shell<｜tool▁sep｜>{"), "{prompt}");
    assert!(prompt.ends_with("[tool]«3»") && !prompt.contains("<tool_call>"), "{prompt}");
}

#[test]
fn a_template_that_fails_on_the_type_null_still_lists_the_tools() {
    let source = "<tool_call>{{ raise_exception('null') if '\"null\"' in tools | tojson }}[{{ tools | tojson }}]";
    let prompt = template(source).render(&chat("u").0).unwrap();
    assert!(prompt.contains(r#""either": {"type": ["string"], "#), "{prompt}");
}
