//! What the server's flags give a request, and what the request can say instead.

use clap::{Args as _, Command, FromArgMatches};
use serde_json::{Value, json};
use strata_serve::{Args, Defaults};

use crate::fixture::{CHAT, MESSAGES, RESPONSES, SHARED, hello, user, with};
use crate::puppet::{PIECE, reciting, reciting_with};

fn parsed(line: &str) -> Result<Defaults, clap::Error> {
    let command = Defaults::augment_args(Command::new("serve").no_binary_name(true));
    Defaults::from_arg_matches(&command.try_get_matches_from(line.split(' '))?)
}

fn flags(line: &str) -> impl FnOnce(&mut Args) {
    move |args| args.defaults = parsed(line).unwrap()
}

fn asking(fields: Value) -> Value {
    with(&json!({ "messages": user("go"), "input": "go" }), fields)
}

#[test]
fn a_flag_that_is_out_of_range_stops_the_start() {
    for line in [
        "--temp nan",
        "--top-p 2",
        "--repeat-penalty 0",
        "-n -2",
        "--reasoning-effort some",
        "--chat-template-kwargs {tone:dry}",
        r#"--chat-template-kwargs {"enable_thinking":"no"}"#,
    ] {
        assert_eq!(parsed(line).unwrap_err().kind(), clap::error::ErrorKind::ValueValidation, "{line}");
    }
}

#[test]
fn sampling_and_length_are_the_servers_until_a_request_says() {
    let line = "--temp 0.5 --top-k 7 --top-p 0.75 --min-p 0.25 --presence-penalty 1.5 --frequency-penalty -1 \
                --repeat-penalty 1.25 --seed 9 -n 3";
    let server = reciting_with(&"abcd".repeat(9), flags(line));
    let given = json!({
        "temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25, "presence_penalty": 1.5,
        "frequency_penalty": -1.0, "repeat_penalty": 1.25, "seed": 9, "n_predict": 3,
    });
    let used =
        |fields| server.ask("/completion", &with(&fields, json!({ "prompt": "a" })))["generation_settings"].take();
    for settings in [used(json!({})), server.get("/props").json(200)["default_generation_settings"]["params"].take()] {
        assert_eq!(with(&settings, given.clone()), settings);
    }
    let own = json!({ "temperature": 0.0, "top_k": 0, "presence_penalty": 0.0, "seed": 1, "n_predict": 5 });
    assert_eq!(used(own.clone()), with(&used(json!({})), own));
    for (route, key) in [(CHAT, "completion_tokens"), (RESPONSES, "output_tokens"), (MESSAGES, "output_tokens")] {
        assert_eq!(server.ask(route, &asking(json!({})))["usage"][key], 3);
        assert_eq!(server.ask(route, &asking(json!({ "max_tokens": 5 })))["usage"][key], 5);
    }
}

#[test]
fn the_template_gets_the_requests_effort_or_the_nearest() {
    let server = reciting("Yes.");
    for (asked, given) in [("low", "low"), ("high", "high"), ("xhigh", "high")] {
        for (route, fields) in [
            (CHAT, json!({ "reasoning_effort": asked })),
            (RESPONSES, json!({ "reasoning": { "effort": asked } })),
            (MESSAGES, json!({ "output_config": { "effort": asked }, "thinking": { "type": "adaptive" } })),
        ] {
            let prompt = server.prompt(route, &asking(fields));
            assert!(prompt.starts_with(&format!("Effort: {given}\n")) && prompt.ends_with("<think>"), "{prompt}");
        }
    }
    assert_eq!(
        server.post(CHAT, &asking(json!({ "reasoning_effort": "some" }))).json(400)["error"]["param"],
        "reasoning_effort"
    );
}

#[test]
fn effort_budget_and_template_arguments_are_the_servers_until_a_request_says() {
    let line = r#"--reasoning-effort low --reasoning-budget 2 --chat-template-kwargs {"tone":"dry"}"#;
    let server = reciting_with(&"abcd".repeat(9), flags(line));
    let own = json!({ "reasoning_effort": "high", "chat_template_kwargs": { "tone": "warm" } });
    for route in [CHAT, RESPONSES, MESSAGES] {
        let prompt = |fields| server.prompt(route, &asking(fields));
        assert!(prompt(json!({})).starts_with("Effort: low\nTone: dry\n") && prompt(json!({})).ends_with("<think>"));
        assert!(prompt(own.clone()).starts_with("Effort: high\nTone: warm\n"));
        assert!(prompt(json!({ "thinking": { "type": "disabled" } })).ends_with("</think>"));
    }
    let thought = |fields| server.ask(MESSAGES, &asking(fields))["content"][0]["thinking"].as_str().unwrap().len();
    assert_eq!(thought(json!({})), 2 * PIECE);
    assert_eq!(thought(json!({ "thinking": { "type": "enabled", "budget_tokens": 5 } })), 5 * PIECE);
}

#[test]
fn presence_and_frequency_count_the_whole_reply_and_nothing_else() {
    let [x, y] = ["x", "y"].map(|text| SHARED.tokens(text)[0]);
    let ask = |route, key: &str, penalty: i32, tokens| {
        let fields = json!({ "messages": user("x"), "prompt": "x", "logit_bias": [[x, 1000], [y, 900]], key: penalty });
        SHARED.ask(route, &with(&hello(tokens), fields))
    };
    // The prompt has an x, which only llama.cpp's route counts.
    for key in ["presence_penalty", "frequency_penalty"] {
        assert_eq!(ask(CHAT, key, 200, 2)["choices"][0]["message"]["content"], "xy");
        assert_eq!(ask(MESSAGES, key, 200, 2)["content"][0]["text"], "xy");
        assert_eq!(ask("/v1/completions", key, 200, 2)["choices"][0]["text"], "xy");
        assert_eq!(ask("/completion", key, 200, 1)["content"], "y");
    }
    // After 64 tokens, a window would have forgotten the x.
    let bias = json!([[x, 1000], [y, 1150]]);
    let body = with(&hello(80), json!({ "prompt": "a", "logit_bias": bias, "presence_penalty": 200 }));
    assert_eq!(SHARED.ask("/v1/completions", &body)["choices"][0]["text"], format!("yx{}", "y".repeat(78)));
}
