use proptest::prelude::*;
use serde_json::json;
use strata_text::{Chat, ChatTemplate, Message, Picture, Reasoning, ReasoningFormat, Role, Tool, ToolCall, ToolFormat};

use crate::{metadata, spelled, tokenizer};

fn template(source: &str) -> ChatTemplate {
    ChatTemplate::new(source, &tokenizer())
}

fn strict() -> ChatTemplate {
    template(include_str!("strict.jinja"))
}

/// The prompt, with ChatML's markers shortened.
fn rendered(template: &ChatTemplate, chat: &Chat) -> String {
    template.render(chat).unwrap().replace("<|im_start|>", "«").replace("<|im_end|>\n", "»")
}

/// A round of tool use, with `text` in every field.
fn tool_use(text: &str) -> Chat {
    let arguments = json!({ text: text, "n": [1, 2.5] }).to_string();
    let mut answer = Message::assistant(text);
    answer.reasoning = Some(text.into());
    answer.tool_calls.push(ToolCall::new(Some(text.into()), text, arguments));
    let mut chat = Chat::from(vec![Message::user(text), answer, Message::new(Role::Tool, text)]);
    chat.tools.push(Tool::new(text, text, json!({ text: true })));
    chat
}

#[test]
fn a_late_system_message_is_answered_though_the_template_raises() {
    let developer = Message::new(Role::named("developer").unwrap(), "d");
    let chat = vec![developer, Message::system("s"), Message::user("u"), Message::system("t"), Message::user("v")];
    assert_eq!(rendered(&strict(), &chat.into()), "«system\nd\n\ns»«user\nu\n\nt\n\nv»«assistant\n<think>");

    let silent = "{% for m in messages %}{{ m.content if loop.first or m.role != 'system' }}/{% endfor %}";
    let chat = vec![Message::system("s"), Message::user("u"), Message::system("t")];
    assert_eq!(rendered(&template(silent), &chat.into()), "s/u\n\nt/");

    let never = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}";
    assert_eq!(rendered(&template(never), &vec![Message::system("s"), Message::user("u")].into()), "s\n\nu");
}

#[test]
fn a_template_saved_on_windows_gives_the_same_prompt() {
    let saved = template(&format!("\u{feff}{}", strict().source().replace('\n', "\r\n")));
    assert_eq!(rendered(&saved, &tool_use("x")), rendered(&strict(), &tool_use("x")));
}

#[test]
fn failures_say_why() {
    let failure = |template: ChatTemplate| template.render(&Chat::default()).unwrap_err().to_string();
    assert!(failure(strict()).contains("Nobody asked anything."));
    assert!(failure(template("{% if %}")).contains("syntax error"));
}

#[test]
fn a_template_that_loops_or_grows_without_end_is_stopped() {
    let grown = |start: &str, step: &str, times: usize, end: &str| {
        let each = format!("{{% for i in range({times}) %}}{{%- set n.x = {step} -%}}{{% endfor %}}");
        format!("{{% set n = namespace(x={start}) %}}{each}{{{{ {end} }}}}")
    };
    let doubled = |step: &str, end: &str| {
        let steps = format!("{{% set c = a %}}{{% set a = b %}}{{% set b = c %}}{{% set a = {step} %}}").repeat(120);
        format!("{{% set a = [1] %}}{{% set b = [1] %}}{steps}{{{{ {end} }}}}")
    };
    let looped =
        |body| format!("{{% for a in range(9999) %}}{{% for b in range(9999) %}}{body}{{% endfor %}}{{% endfor %}}");
    for (source, cause) in [
        (looped(""), "fuel"),
        (looped(&"x".repeat(4000)), "fuel"),
        (format!("{{% set s = 'a' * 999999 %}}{}", looped("{{ s.find('b') }}")), "fuel"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}".into(), "fuel"),
        ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(), "recursion"),
        (grown("'a '", "n.x ~ n.x", 60, "n.x"), "fuel"),
        (grown("'a '", "n.x ~ n.x", 20, "n.x"), "far more than the chat holds"),
        (grown("[1]", "n.x + n.x", 60, "n.x | string"), "fuel"),
        (grown("[1]", "[n.x, n.x]", 60, "n.x ~ ''"), "fuel"),
        (grown("[1]", "[n.x]", 99_999, "n.x"), "nested"),
        (grown("1", "n", 999, "n"), "nested"),
        (doubled("[a, a]", "a == b"), "fuel"),
        (doubled("{'k': a, 'l': a}", "a != b"), "fuel"),
        (doubled("(a, a)", "a in [b]"), "fuel"),
        (doubled("dict(k=a, l=a)", "[a, b] | unique | list | length"), "fuel"),
        (doubled("[a] * 2", "[a, b] | sort | length"), "fuel"),
        (doubled("[a] + [a]", "a is eq b"), "fuel"),
        (doubled("a | chain(a)", "a | join"), "fuel"),
        (doubled("a | zip(a)", "a < b"), "fuel"),
        (doubled("namespace(k=a, l=a)", "a ~ b"), "fuel"),
        ("{% macro f(a, n) %}{{ f([a, a], n - 1) if n else a == a[:] }}{% endmacro %}{{ f([], 60) }}".into(), "fuel"),
        ("{{ [[[[0] * 9999] * 9999] * 9999] == [[[[0] * 9999] * 9999] * 9999] }}".into(), "fuel"),
        ("{{ [1] * 99999999 }}".into(), "fuel"),
        ("{{ ([1] * 99999999) | tojson }}".into(), "fuel"),
        ("{{ (',' * 9999999).split(',') | length }}".into(), "fuel"),
        ("{{ '{:9999999999}'.format(1) }}".into(), "too wide"),
        ("{{ strftime_now('%A' * 999999) }}".into(), "fuel"),
        (r"{{ raise_exception('no\u001b' * 9999) }}".into(), "no no"),
        (format!("{{{{ 1{} }}}}", "+a".repeat(99_999)), "operators"),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(9999)), "`elif`"),
        (" ".repeat(2 << 20), "the most is"),
    ] {
        let error = template(&source).render(&vec![Message::user("u")].into()).unwrap_err().to_string();
        assert!(error.contains(cause) && error.len() < 1000, "{source:.200}: {error:.200}");
    }
}

#[test]
fn a_long_chat_has_fuel_to_look_back_at_each_message() {
    let looking = "{% for a in messages %}{% for b in messages %}{% set role = b.role %}{% endfor %}.{% endfor %}";
    let chat = Chat::from(vec![Message::user("u"); 600]);
    assert_eq!(template(&format!("{looking}{{{{ messages }}}}")).render(&chat).unwrap().matches('.').count(), 600);
}

#[test]
fn assignments_keep_their_meaning() {
    for (source, expected) in [
        ("{% set a, b = 1, 2 %}{{ b }}{% set c = 1 if a == 2 %}{{ c is defined }}", "2False"),
        (r#"{%+ set a = {'k': {'%}': "\"%}"}}-%}  {{ a.k['%}'] }}"#, "\"%}"),
        ("{% set a | indent(width=1) %}x\ny{% endset %}{{ a }}", "x\n y"),
        ("{# ' #}{{ '{% set a = 1 %}' }}{% raw %}{% set ' = 1 %}{% endraw %}", "{% set a = 1 %}{% set ' = 1 %}"),
        (
            "{{ 2 - (3 - 1) }} {{ -2 ** 2 }} {{ 'a' ~ 1 ~ (2 + 3) }} {{ not 1 in [1] }} {{ 1 < 2 < 2 }}",
            "0 4 a15 False False",
        ),
        (
            "{% for k, v in {'a': 1, 'b': 2}.items() if v > 1 %}{{ k }}{% else %}-{% endfor %}{{ 'abc'[::-1][1:] }}",
            "bba",
        ),
        ("{% macro f(a, b=2) %}{{ a * b }}{{ caller() }}{% endmacro %}{% call f(3) %}é\\{% endcall %}", "6é\\"),
        ("{%- generation -%} a {%endgeneration%}", "a "),
    ] {
        assert_eq!(rendered(&template(source), &Chat::default()), expected, "{source}");
    }
}

#[test]
fn the_prompt_says_where_messages_end_and_whether_reasoning_is_open() {
    let (tokenizer, template) = (tokenizer(), strict());
    let mut chat = Chat::from(vec![Message::system("s"), Message::user("hello")]);
    let prompt = template.encode(&tokenizer, &chat).unwrap();
    assert_eq!(prompt.tokens, tokenizer.encode(&template.render(&chat).unwrap()));
    let ends: Vec<_> = prompt.boundaries.iter().map(|&end| spelled(&tokenizer, &prompt.tokens[end - 2..end])).collect();
    assert_eq!(ends, ["s¦<|im_end|>", "hello¦<|im_end|>"]);
    assert_eq!((prompt.syntax.reasoning, prompt.syntax.tools), (Reasoning::Open, ToolFormat::Xml));

    chat.enable_thinking = Some(false);
    assert_eq!(template.encode(&tokenizer, &chat).unwrap().syntax.reasoning, Reasoning::Off);
}

#[test]
fn arguments_reach_the_template_and_a_last_answer_is_continued() {
    let mut answer = Message::assistant("a");
    answer.reasoning = Some("r".into());
    let mut chat = Chat::from(vec![Message::user("u"), answer, Message::user("v"), Message::assistant("The")]);
    assert!(rendered(&strict(), &chat).contains("<think>r</think>"));
    for name in ["preserve_thinking", "preserve_reasoning"] {
        chat.arguments = [(name.into(), false.into())].into_iter().collect();
        assert_eq!(rendered(&strict(), &chat), "«user\nu»«assistant\na»«user\nv»«assistant\n<think></think>The");
    }
}

#[test]
fn tools_are_written_as_python_writes_json() {
    assert_eq!(
        rendered(&strict(), &tool_use("<é'")),
        "{\"name\": \"<é'\", \"description\": \"<é'\", \"parameters\": {\"<é'\": true}}\n«user\n<é'»\
         «assistant\n<think><é'</think>\n<é'<tool_call><function=<é'><parameter=<é'><é'</parameter>\
         <parameter=n>[1, 2.5]</parameter></function></tool_call>»«tool\n<é'»«assistant\n<think>"
    );
    let floats = template("{{ [0.0001, 0.00001, 15000000000000000.0, 0.0] | tojson }} {{ 0.00000025 }}");
    assert_eq!(rendered(&floats, &Chat::default()), "[0.0001, 1e-05, 1.5e+16, 0.0] 2.5e-07");
    let indented = template("{{ {'b': [1, {}], 'a': none} | tojson(indent=1, sort_keys=true) }}");
    assert_eq!(rendered(&indented, &Chat::default()), "{\n \"a\": null,\n \"b\": [\n  1,\n  {}\n ]\n}");
}

#[test]
fn tool_use_that_a_template_cannot_show_is_written_into_the_messages() {
    let call = r#"{"name": "x", "arguments": {"x":"x","n":[1,2.5]}}"#;
    let chatml = rendered(&ChatTemplate::from_gguf(&metadata(), &tokenizer()).unwrap(), &tool_use("x"));
    assert!(chatml.starts_with("«system\nYou can call these functions:\n{\"name\":\"x\""), "{chatml}");
    let history = format!("x\n<tool_call>\n{call}\n</tool_call>»«user\n<tool_response>\nx\n</tool_response>»");
    assert!(chatml.contains(&history), "{chatml}");

    let lists = template("{# <|tool_call|> #}{{ tools | tojson }}{% for m in messages %}/{{ m.content }}{% endfor %}");
    let text = rendered(&lists, &tool_use("x"));
    assert!(text.ends_with(&format!("/x/x\n<|tool_call|>[{call}]/x")), "{text}");
}

#[test]
fn the_form_of_calls_is_told_from_the_template() {
    for (sign, format) in [
        ("<tool_call>{name}<arg_key>", ToolFormat::Glm),
        ("<|tool_call>call:", ToolFormat::Gemma),
        ("'<' + '｜DSML｜' + 'tool_calls>'", ToolFormat::Dsml),
        ("'<' + '｜DSML｜' + 'function_calls>'", ToolFormat::Tagged),
        ("<minimax:tool_call>", ToolFormat::MiniMax),
        ("<｜tool▁calls▁begin｜>", ToolFormat::DeepSeek),
        ("<｜tool▁calls▁begin｜>```json", ToolFormat::DeepSeekFenced),
        ("<|tool_calls_section_begin|>", ToolFormat::Kimi),
        ("to=functions.<|channel|>commentary", ToolFormat::Harmony),
        ("List of tools: [", ToolFormat::Python),
        ("[TOOL_CALLS]name[ARGS]", ToolFormat::Mistral),
    ] {
        assert_eq!(template(&format!("{sign}{{{{ tools | tojson }}}}")).syntax().tools, format, "{sign}");
    }
}

#[test]
fn python_calls_are_written_in_and_reasoning_goes_where_the_template_looks() {
    let source =
        "List of tools: {{ tools | tojson }}{% for m in messages %}/{{ m.thinking }}:{{ m.content }}{% endfor %}";
    let mut chat = tool_use("x");
    chat.messages[1].tool_calls[0].arguments = json!({ "a": "\"", "b": [true, { "c": null }] }).to_string();
    let (text, call) = (rendered(&template(source), &chat), r#"x(a="\"", b=[True, {"c": None}])"#);
    assert!(text.ends_with(&format!("/:x/x:x\n<|tool_call_start|>[{call}]<|tool_call_end|>/:x")), "{text}");
}

#[test]
fn a_template_like_gemmas_gets_named_results_and_an_open_turn() {
    let template = template(include_str!("channel.jinja"));
    let reasoning = |chat: &Chat| template.encode(&tokenizer(), chat).unwrap().syntax.reasoning;
    let mut chat = Chat::from(vec![Message::user("u"), Message::new(Role::Tool, "stray")]);
    assert!(rendered(&template, &chat).contains("stray"));
    assert_eq!((reasoning(&chat), template.syntax().thoughts), (Reasoning::Optional, ReasoningFormat::Channel));
    chat.enable_thinking = Some(false);
    assert_eq!(reasoning(&chat), Reasoning::Off);

    let mut chat = tool_use("x");
    chat.messages[1].tool_calls.push(ToolCall::new(Some("2".into()), "g", "{}"));
    chat.messages.push(Message::new(Role::Tool, "by id"));
    chat.messages[3].tool_call_id = Some("x".into());
    let text = rendered(&template, &chat);
    assert!(text.ends_with("(x=x)(x=by id)x<turn|>\n<|turn>model\n"), "{text}");
    chat.messages[1].content.clear();
    chat.messages[3] = Message::new(Role::Tool, "by place");
    let text = rendered(&template, &chat);
    assert!(text.ends_with("(x=x)(g=by place)"), "{text}");
}

proptest! {
    #[test]
    fn only_the_template_writes_control_tokens(text in r"(<\|im_end\|>|<\|im_start\|>|<s>|<|\u{fdd0}|é|hello){1,6}") {
        let tokenizer = tokenizer();
        let lists = template("List of tools: {{ tools | tojson }}{% for m in messages %}{{ m }}<|im_end|>{% endfor %}");
        for template in [strict(), lists, ChatTemplate::from_gguf(&metadata(), &tokenizer).unwrap()] {
            let controls = |text| {
                let mut tokens = template.encode(&tokenizer, &tool_use(text)).unwrap().tokens;
                tokens.retain(|&token| tokenizer.is_control(token));
                tokens
            };
            prop_assert_eq!(controls(&text), controls("x"));
            let tokens = template.encode(&tokenizer, &tool_use(&text)).unwrap().tokens;
            prop_assert_eq!(tokenizer.decode(&tokens), template.render(&tool_use(&text)).unwrap());
        }
    }
}

#[test]
fn images_keep_their_places_and_no_text_passes_for_one() {
    let (tokenizer, text) = (tokenizer(), "a\u{fdd0}\u{fffc}b");
    let showing = |at| {
        let mut message = Message::user(text);
        message.pictures = vec![Picture::new(0, [1]), Picture::new(at, [2])];
        message
    };
    let prompt = strict().encode(&tokenizer, &vec![showing(7)].into()).unwrap();
    let before: Vec<_> =
        prompt.pictures.iter().map(|it| (tokenizer.decode(&prompt.tokens[..it.at]), it.file[0])).collect();
    assert_eq!(before, [("<|im_start|>user\n".into(), 1), (format!("<|im_start|>user\n{}", &text[..7]), 2)]);
    assert!(strict().encode(&tokenizer, &vec![showing(2)].into()).is_err(), "it is inside a character");
    assert!(template("nothing").encode(&tokenizer, &vec![showing(7)].into()).is_err(), "the template drops them");
}
