//! What is particular to each form of call.

use serde_json::json;
use strata_text::Delta;
use strata_text::Reasoning::{Off, Open, Optional};
use strata_text::ToolFormat::{DeepSeek, Dsml, Gemma, Glm, Harmony, Kimi, Mistral, Python, Tagged, Xml};

use crate::reply::{check, parser};
use crate::written::{NEMO, dsml, gemma, python};

#[test]
fn python_literals_become_json() {
    let calls = r#"f(s="a\n\"\u00e9\ud83d\ude00\x41\d", o={'k': (1, -2.5e3, None,), "b": [True, {}]}, b=false), g.h()"#;
    let arguments = json!({ "s": "a\n\"é😀A\\d", "o": { "k": [1, -2500.0, null], "b": [true, {}] }, "b": false });
    let text = format!("<think>hm</think>Look:{}\nWait.", python(calls));
    check(Optional, Python, &text, json!(["hm", "Look:Wait.", ["f", arguments], ["g.h", {}]]));
    check(Off, Python, &python("f(s='''a\n'b''', n=1,)"), json!(["", "", ["f", { "s": "a\n'b", "n": 1 }]]));
    check(Off, Python, &python(r#"{"name": "f", "arguments": {"n": 1}}"#), json!(["", "", ["f", { "n": 1 }]]));
}

#[test]
fn a_single_quote_that_was_not_escaped_stays_in_its_string() {
    let code = "it's\nx = [g('a')]\nprint('a', 'b')";
    let calls = python(&format!("f(s='{code}', maybe=''), f(s='{code}')"));
    check(Off, Python, &calls, json!(["", "", ["f", { "s": code, "maybe": "" }], ["f", { "s": code }]]));
}

#[test]
fn the_schema_overrules_how_a_value_was_quoted() {
    let expected = json!(["", "", ["f", { "s": "42", "n": 42, "maybe": null, "other": "7" }]]);
    check(Off, Python, &python("f(s=42, n='42', maybe=None, other='7')"), expected.clone());
    check(Off, Gemma, &gemma("f{s:42,n:«42«,maybe:null,other:«7«}"), expected.clone());
    let values = [("s", false, "42"), ("n", true, "42"), ("maybe", false, "null"), ("other", false, "\"7\"")];
    let values =
        values.map(|(key, string, text)| format!("<§parameter name=\"{key}\" string=\"{string}\">{text}</§parameter>"));
    check(Off, Dsml, &dsml(&format!("<§invoke name=\"f\">{}</§invoke>", values.concat())), expected);
}

#[test]
fn gemma_thinks_in_a_channel_wherever_it_likes() {
    check(Optional, Gemma, "<|channel>thought\nhm\n<channel|>yes", json!(["hm", "yes"]));
    check(Open, Gemma, "hm<channel|>yes<channel|>", json!(["hm", "yes"]));
    check(Off, Gemma, "yes <think><|channel>thought\n<channel|>", json!(["", "yes <think>"]));
    let text = format!("<|channel>though{}{}", gemma("f{«s«:«\\n\"},«, o:{a b:[]}}"), gemma("f{}"));
    check(Optional, Gemma, &text, json!(["though", "", ["f", { "s": "\\n\"},", "o": { "a b": [] } }], ["f", {}]]));
}

#[test]
fn tags_may_be_spaced_or_left_out() {
    let call = "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>\n</arg_value>.\n</arg_value>\n</tool_call>";
    let expected = json!(["hm", "", ["f", { "s": "\n</arg_value>.\n" }], ["g", {}]]);
    check(Open, Glm, &format!("hm</think>{call}\n<tool_call>g</tool_call>"), expected);
    check(Open, Dsml, "hm<｜DSML｜invoke name=\"f\">\n\n</｜DSML｜invoke>", json!(["hm", "", ["f", {}]]));
}

#[test]
fn what_only_starts_like_a_call_stays_text() {
    for (format, text) in [
        (Glm, "Use <tool_call> tags like this".to_owned()),
        (Python, python("1, 2")),
        (Python, "[f(n=1)]".to_owned()),
        (Gemma, gemma("f")),
        (Dsml, dsml("<§invoke>")),
        (Dsml, "<｜DSML｜invoke name=\"g\">".to_owned()),
        (Mistral, "[TOOL_CALLS] starts a call".to_owned()),
    ] {
        check(Off, format, &text, json!(["", text]));
    }
}

#[test]
fn mistral_reasons_in_brackets_and_may_name_its_calls() {
    let text = r#"[THINK]hm[/THINK]Look.[TOOL_CALLS]f[ARGS]{"s": "[ARGS]"}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}"#;
    check(Optional, Mistral, text, json!(["hm", "Look.", ["f", { "s": "[ARGS]" }], ["g", {}]]));
    let text = r#"[TOOL_CALLS][{"name": "f", "arguments": {"n": 1}, "id": "a1b2c3d4e"}]"#;
    for format in [NEMO, Mistral] {
        check(Off, format, text, json!(["", "", ["f", { "n": 1 }]]));
    }
}

#[test]
fn slips_whose_meaning_is_plain_are_repaired() {
    let xml = |parameters: &str| format!("<tool_call>\n<function=note>\n{parameters}</function>\n</tool_call>");
    let glm = |pairs: &str| format!("<tool_call>note<arg_key>path</arg_key>{pairs}");
    let tagged = |arguments: &str| format!("<tool_call>{{\"name\": \"note\", \"arguments\": {arguments}");
    let parameter = |key: &str| format!("<§parameter name=\"{key}\" string=\"true\">");
    let (path, text) = (parameter("path"), parameter("text"));
    for (format, slip) in [
        (Xml, xml("<parameter=path>\na.txt\n<parameter=text>\nBuy milk.\n</parameter>\n")),
        (Xml, xml("<parameter=path>\na.txt\n</parameter>\n<parameter=text>\nBuy milk.\n")),
        (Xml, xml("<parameter=path>\na.txt\n<parameter=text>\nBuy milk.\n")),
        (Xml, xml("<parameter=path>a.txt<parameter=text>Buy milk.</parameter>")),
        (Xml, xml("<parameter=path>\na.txt\n</path>\n<parameter=text>\nBuy milk.\n</param>\n")),
        (Xml, xml("<parameter name=\"path\">a.txt</parameter><parameter=text\nBuy milk.\n</parameter>")),
        (Xml, "<function=note><parameter=path>a.txt</parameter><parameter=text>Buy milk.</parameter>\n".into()),
        (Glm, glm("<arg_value>a.txt<arg_key>text</arg_key><arg_value>Buy milk.</tool_call>")),
        (Glm, glm("a.txt</arg_value><arg_key>text<arg_value>Buy milk.</arg_value>")),
        (Dsml, dsml(&format!("<§invoke name=\"note\">\n{path}a.txt\n{text}Buy milk.\n</§invoke>\n"))),
        (Tagged, tagged(r#"{"path": "a.txt", "text": "Buy milk."}</tool_call>"#)),
        (Tagged, tagged(r#"{"path": "a.txt" "text": "Buy milk.",}}}</tool_call>"#)),
        (Tagged, tagged(r#"{"path": "a.txt"}, "text": "Buy milk."}</tool_call>"#)),
        (Tagged, tagged("{'path': 'a.txt', text: 'Buy milk.'}}")),
        (Tagged, xml("<parameter=path>\na.txt\n</parameter>\n<parameter=text>\nBuy milk.\n</parameter>\n")),
        (Mistral, r#"[TOOL_CALLS]note{"path": "a.txt", "text": "Buy milk.""#.into()),
        (Python, python(r#"note(path="a.txt" text="Buy milk.""#)),
        (Gemma, gemma("note{path:«a.txt«,text:\"Buy milk.\"")),
    ] {
        check(Off, format, &slip, json!(["", "", ["note", { "path": "a.txt", "text": "Buy milk." }]]));
    }
}

#[test]
fn a_call_beyond_repair_stays_text_and_the_next_is_read() {
    let tagged = |arguments: &str| format!("<tool_call>{{\"name\": \"f\", \"arguments\": {arguments}}}</tool_call>");
    for (format, bad, good) in [
        (Python, python("f(n=1, g(2))"), python("f()")),
        (Gemma, gemma("f{o:[1}"), gemma("f{}")),
        (Glm, "<tool_call>f<arg_value>1</arg_value></tool_call>".to_owned(), "<tool_call>f</tool_call>".to_owned()),
        (Tagged, tagged(r#"{"s": "say "hi" to her"}"#), tagged("{}")),
        (Tagged, tagged(r#"{"n": 1, "n": 2}"#), tagged("{}")),
        (Tagged, tagged("{...}"), tagged("{}")),
        (Mistral, r#"[TOOL_CALLS]f[ARGS]{"n": 1}, "s": "a"}"#.to_owned(), "[TOOL_CALLS]f[ARGS]{}".to_owned()),
    ] {
        check(Off, format, &format!("{bad}\n{good}"), json!(["", bad, ["f", {}]]));
    }
}

#[test]
fn harmonys_headers_say_what_each_message_is() {
    let spelled = |text: &str| {
        let marks =
            [("§", "<|end|><|start|>assistant"), ("#", "<|channel|>"), ("%", "<|constrain|>"), ("»", "<|message|>")];
        marks.into_iter().fold(text.to_owned(), |text, (mark, token)| text.replace(mark, token))
    };
    let call = json!(["g.h", { "n": 1 }]);
    for (text, expected) in [
        ("#analysis»hm§#final»Yes.", json!(["hm", "Yes."])),
        ("#final %json»{}", json!(["", "{}"])),
        ("#commentary to=assistant#analysis»hm§#commentary#final»Yes.<|end|>", json!(["hm", "Yes."])),
        (
            "#analysis»hm§#commentary»Looking.§#commentary to=functions.g.h %json»{\"n\":1}",
            json!(["hm", "Looking.", call]),
        ),
        ("#analysis»hm§ to=functions.g.h#commentary json»{\"n\":1}", json!(["hm", "", call])),
        (" to=functions.g.h#analysis code»{\"n\":1}", json!(["", "", call])),
        ("#final»It has `§#final»` in it.", json!(["", spelled("It has `§#final»` in it.")])),
        ("Yes.", json!(["", "Yes."])),
    ] {
        check(Optional, Harmony, &spelled(text), expected);
    }
    let mut cut = parser(Optional, Harmony);
    assert_eq!([cut.push(&spelled("#analysis»hm§#fin")), cut.cut_short()].concat(), [Delta::Reasoning("hm".into())]);
}

#[test]
fn kimi_and_deepseek_may_leave_out_the_marker_around_their_calls() {
    let expected = || json!(["", "", ["g.h", { "n": 1 }]]);
    for id in ["functions.g.h:12", "g.h:0", " functions.g.h "] {
        let call = format!("<|tool_call_begin|>{id}<|tool_call_argument_begin|>{{\"n\": 1}}<|tool_call_end|>");
        check(Off, Kimi, &call, expected());
    }
    for call in ["g.h<｜tool▁sep｜>{\"n\": 1}", "function<｜tool▁sep｜>g.h\n```json\n{\"n\": 1}\n```\n"] {
        check(Off, DeepSeek, &format!("<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"), expected());
    }
}
