//! Formats of the answer, and the budget for reasoning.

use serde_json::{Value, json};
use strata_text::Reasoning::{Off, Open, Optional};
use strata_text::ToolFormat::{Gemma, Mistral, Xml};

use super::{Constraints, Model, grammars, syntax, tool};
use crate::error::Result;
use crate::grammar::Format;

fn model(format: &Format) -> Result<Model> {
    Model::new(&grammars(Xml), &Constraints { format: Some(format), ..Constraints::default() }, syntax(Off, Xml))
}

fn refusal(format: &Format) -> String {
    model(format).err().map(|error| error.message).unwrap_or_default()
}

#[test]
fn an_answer_is_what_its_format_allows_and_no_more() {
    let list = "# Sums\nroot ::= item (\"+\" item)*\nitem ::= [0-9]{1,2} | \"(\" ws root \")\"\nws ::= | \" \"";
    let extremes = json!({ "type": "integer", "minimum": i64::MIN, "maximum": i64::MAX });
    for (format, good, bad) in [
        (
            Format::Choice(["yes", "yes, \"sir\"", "no"].map(String::from).into()),
            ["yes", "yes, \"sir\""],
            ["ye", "no!"],
        ),
        (Format::Regex(r"\d{2}/[a-c]+".into()), ["12/a", "00/cab"], ["12/", "1/a"]),
        (Format::Regex("^(a|b)$".into()), ["a", "b"], ["", "ab"]),
        (Format::Grammar(list.into()), ["1+22", "( 1+(2))+3"], ["123", "(1"]),
        (Format::Grammar("start: \"a\" start \"b\" | \"-\"".into()), ["-", "aa-bb"], ["a-", "b"]),
        (Format::Schema(extremes), ["-8999999999999999999", "0"], ["9223372036854775808", "1.5"]),
        (Format::Schema(json!({ "type": "integer", "multipleOf": 1024 })), ["2048", "0"], ["1000", "1"]),
    ] {
        for (text, fits) in good.map(|it| (it, true)).into_iter().chain(bad.map(|it| (it, false))) {
            assert_eq!(model(&format).unwrap().writes(&format!("{text}<eos>")), fits, "{format:?} {text}");
        }
    }
}

#[test]
fn one_of_is_refused_by_name_where_its_branches_may_overlap() {
    let tagged =
        |tag: &str| json!({ "type": "object", "properties": { "kind": { "const": tag } }, "required": ["kind"] });
    let keyed = |key: &str| json!({ "type": "object", "properties": { key: {} }, "required": [key] });
    for (branches, overlap) in [
        (json!([{ "type": "string" }, { "type": "integer" }, { "type": "null" }]), false),
        (json!([tagged("a"), { "$ref": "#/$defs/b" }]), false),
        (json!([{ "type": "integer", "maximum": 3 }, { "type": "integer", "exclusiveMinimum": 3 }]), false),
        (json!([{ "const": 1 }, { "enum": [2, "1"] }]), false),
        (json!([{ "type": "integer" }, { "type": "number" }]), true),
        (json!([{ "enum": [1, 2] }, { "enum": [2, 3] }]), true),
        (json!([keyed("a"), keyed("b")]), true),
        (json!([tagged("b"), { "$ref": "#/$defs/b" }]), true),
    ] {
        let schema = json!({ "type": "array", "items": { "oneOf": branches }, "$defs": { "b": tagged("b") } });
        let refusal = refusal(&Format::Schema(schema));
        assert!(if overlap { refusal.contains("`oneOf`") } else { refusal.is_empty() }, "{branches}: {refusal}");
    }
    for value in [json!({ "oneOf": [{ "type": "integer" }, { "type": "number" }] }), json!({ "multipleOf": 1 << 30 })] {
        let mut tools = [tool("f", json!({ "n": value }), &[])];
        tools[0].strict = true;
        let refused =
            Model::new(&grammars(Xml), &Constraints { tools: &tools, ..Constraints::default() }, syntax(Off, Xml));
        assert!(refused.is_err_and(|error| error.message.contains("strict tool \"f\"")), "{value}");
    }
}

#[test]
fn work_on_a_format_is_bounded() {
    let step = |step: Value| json!({ "type": "number", "multipleOf": step });
    let either =
        |at: usize| json!({ "anyOf": [{ "required": [format!("a{at}")] }, { "required": [format!("b{at}")] }] });
    let twice = |at: usize| {
        let next = json!({ "$ref": format!("#/$defs/{}", at + 1) });
        (at.to_string(), json!({ "allOf": [next, next] }))
    };
    let doubling: Value = (0..60).map(twice).chain([("60".into(), json!({ "type": "object" }))]).collect();
    let chain = |rule: fn(usize) -> String| String::from_iter((0..9000).map(rule));
    for (format, cause) in [
        (Format::Schema(step(json!(1 << 30))), "multipleOf"),
        (Format::Schema(step(json!(0.123_456_789))), "multipleOf"),
        (Format::Schema(json!({ "allOf": [step(json!(9973)), step(json!(9967))] })), "multipleOf"),
        (Format::Schema(json!({ "allOf": Vec::from_iter((0..40).map(either)) })), "too many ways"),
        (Format::Schema(json!({ "$ref": "#/$defs/0", "$defs": doubling })), "too many ways"),
        (Format::Schema(json!({ "type": "string", "pattern": "^(?!a)" })), "look-around"),
        (Format::Grammar("start: %json {}".into()), "%json"),
        (Format::Grammar("root ::= missing".into()), "`missing`"),
        (
            Format::Grammar(format!("root ::= r0\n{}r9000 ::= [a]", chain(|at| format!("r{at} ::= r{}\n", at + 1)))),
            "rules",
        ),
        (Format::Grammar(format!("start: R0\n{}R9000: \"a\"", chain(|at| format!("R{at}: R{}\n", at + 1)))), "rules"),
        (Format::Choice(Vec::new()), "no choice"),
    ] {
        let refusal = refusal(&format);
        assert!(refusal.contains(cause), "{cause}: {refusal}");
    }
}

#[test]
fn reasoning_is_closed_when_its_budget_is_spent() {
    let choice = Format::Choice(vec!["yes".into()]);
    for (form, reasoning, opening) in [(Xml, Open, ""), (Mistral, Optional, "[THINK]"), (Gemma, Optional, "<|channel>")]
    {
        for (budget, format) in [(0, None), (8, None), (8, Some(&choice))] {
            let constraints =
                Constraints { format, reasoning_budget: Some(budget), budget_message: "!", ..Constraints::default() };
            let mut model = Model::new(&grammars(form), &constraints, syntax(reasoning, form)).unwrap();
            if !model.writes(opening) {
                assert_eq!((form, budget), (Gemma, 0));
                continue;
            }
            assert!(!model.writes("0123456789"));
            while let [forced] = model.allowed()[..]
                && !model.text.ends_with(syntax(reasoning, form).thoughts.tags()[1])
            {
                model.take(forced);
            }
            assert!(form != Gemma || !model.writes(opening), "it may not start again");
            assert!(model.writes("yes"), "{}", model.text);
            let (reply, _) = model.rambles(&mut 1, 0);
            assert_eq!((reply.reasoning, &*reply.text), (format!("{}!", &"0123456789"[..budget]), "yes"));
        }
    }
}
