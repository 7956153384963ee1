use serde_json::{Value, json};

use crate::fixture::{CONTEXT, SHARED, joined, with};

#[test]
fn a_prompt_may_be_text_or_ids_and_streams_the_same() {
    let body = json!({
        "prompt": "hello there", "n_predict": 6, "n_probs": 3, "ignore_eos": true, "temperature": 0,
        "cache_prompt": false, "return_tokens": true,
    });
    let (whole, ids) = (SHARED.ask("/completion", &body), SHARED.tokens("hello there"));
    assert_eq!((&whole["stop_type"], &whole["tokens_predicted"]), (&json!("limit"), &json!(6)));
    assert_eq!((&whole["timings"]["prompt_n"], &whole["timings"]["cache_n"]), (&json!(ids.len()), &json!(0)));
    let last = &whole["completion_probabilities"][5];
    assert_eq!((&last["id"], last["top_logprobs"].as_array().unwrap().len()), (&whole["tokens"][5], 3));

    let events = SHARED.stream("/completion", &with(&body, json!({ "prompt": ids })));
    assert_eq!(events[..6].iter().map(|event| event["tokens"][0].clone()).collect::<Value>(), whole["tokens"]);
    assert_eq!(joined(&events, "/content"), whole["content"]);
    assert_eq!(events.last().unwrap()["stop"], true);
}

#[test]
fn ignore_eos_bans_the_end_token() {
    let body = with(&SHARED.alternating("<|im_end|>", "x"), json!({ "prompt": "a", "n_predict": 2 }));
    assert_eq!(SHARED.ask("/completion", &body)["stop_type"], "eos");
    assert_eq!(SHARED.ask("/completion", &with(&body, json!({ "ignore_eos": true })))["content"], "xx");
}

#[test]
fn text_is_tokenized_and_back() {
    let text = "né <|im_end|>";
    assert_eq!(SHARED.ask("/detokenize", &json!({ "tokens": SHARED.tokens(text) }))["content"], text);
    let pieces = SHARED.ask("/tokenize", &json!({ "content": "né", "with_pieces": true }));
    assert_eq!((&pieces["tokens"][0]["piece"], &pieces["tokens"][1]["piece"]), (&json!("n"), &json!([0xc3])));
}

#[test]
fn the_server_describes_itself() {
    let props = SHARED.get("/props").json(200);
    assert_eq!((&props["total_slots"], &props["default_generation_settings"]["n_ctx"]), (&json!(4), &json!(CONTEXT)));
    assert_eq!(SHARED.get("/v1/models").json(200)["data"][0]["id"], props["model_alias"]);
    assert_eq!(SHARED.get("/health").json(200), json!({ "status": "ok" }));

    let before = ["generated_tokens_total", "ttft_seconds_count"].map(|name| SHARED.metric(name));
    SHARED.ask("/completion", &json!({ "prompt": "a", "n_predict": 5, "ignore_eos": true }));
    assert!(
        SHARED.metric("generated_tokens_total") >= before[0] + 5.0 && SHARED.metric("ttft_seconds_count") > before[1]
    );
}

#[test]
fn greedy_tokens_do_not_depend_on_the_other_streams() {
    let ask = |stream: usize| {
        let prompt = format!("stream {stream} ").repeat(1 + 9 * stream);
        let body =
            json!({ "prompt": prompt, "n_predict": 24, "temperature": 0, "ignore_eos": true, "cache_prompt": false });
        SHARED.ask("/completion", &with(&body, json!({ "n_probs": 1 })))["completion_probabilities"].take()
    };
    let together = std::thread::scope(|scope| {
        [0, 1, 2, 3].map(|stream| scope.spawn(move || ask(stream))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, [0, 1, 2, 3].map(ask));
}
