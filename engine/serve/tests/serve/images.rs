//! Pictures, in each protocol.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::fixture::*;

/// A PNG of one grey pixel.
fn picture(grey: u8) -> String {
    let mut file = std::io::Cursor::new(Vec::new());
    image::GrayImage::from_pixel(1, 1, [grey].into()).write_to(&mut file, image::ImageFormat::Png).unwrap();
    BASE64_STANDARD.encode(file.into_inner())
}

fn url(grey: u8) -> String {
    format!("data:image/png;base64,{}", picture(grey))
}

fn block(grey: u8) -> Value {
    json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": picture(grey) } })
}

fn showing(part: Value) -> Value {
    let content = json!([{ "type": "text", "text": "what is " }, part, { "type": "text", "text": " here" }]);
    with(&hello(6), json!({ "messages": [{ "role": "user", "content": content }], "logprobs": true }))
}

#[test]
fn every_protocol_shows_the_model_the_same_image() {
    let chat = |grey| SHARED.ask(CHAT, &showing(json!({ "type": "image_url", "image_url": { "url": url(grey) } })));
    let (dark, light) = (chat(0), chat(255));
    assert_ne!(dark["choices"][0]["logprobs"], light["choices"][0]["logprobs"]);
    let (text, tokens) = (&dark["choices"][0]["message"]["content"], &dark["usage"]["prompt_tokens"]);

    let message = SHARED.ask("/v1/messages", &showing(block(0)));
    assert_eq!(&message["content"][0]["text"], text);
    assert_eq!(&SHARED.ask("/v1/messages/count_tokens", &showing(block(0)))["input_tokens"], tokens);

    let body = showing(json!({ "type": "input_image", "image_url": url(0) }));
    let response =
        SHARED.ask("/v1/responses", &with(&body, json!({ "input": body["messages"], "max_output_tokens": 6 })));
    assert_eq!((&response["output"][0]["content"][0]["text"], &response["usage"]["input_tokens"]), (text, tokens));
    assert_eq!(SHARED.get("/props").json(200)["modalities"]["vision"], true);
}

#[test]
fn a_route_of_plain_text_refuses_an_image() {
    let chat = showing(json!({ "type": "image_url", "image_url": { "url": url(0) } }));
    let completion = json!({ "prompt": "[img-1]", "image_data": [{ "id": 1, "data": picture(0) }] });
    for (route, body, word) in [("/apply-template", chat, "an image"), ("/completion", completion, "image_data")] {
        assert!(SHARED.post(route, &body).json(400).to_string().contains(word), "{route}");
    }
}

#[test]
fn a_tool_may_answer_with_an_image() {
    let count = |result: Value| {
        let messages = json!([
            { "role": "user", "content": "look" },
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "a", "name": "shot", "input": {} }] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "content": result }] },
        ]);
        SHARED.ask("/v1/messages/count_tokens", &json!({ "messages": messages }))["input_tokens"].as_u64().unwrap()
    };
    let markers = SHARED.tokens("<|vision_start|>").len() + SHARED.tokens("<|vision_end|>").len();
    assert_eq!(count(json!([block(0), block(1)])) - count(json!([block(0)])), markers as u64 + 9);
}

#[test]
fn an_image_that_is_not_in_the_request_is_refused() {
    // The address is this test's own, so that it sees any attempt to fetch.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/cat.png", listener.local_addr().unwrap());
    let openai = |url: &str| json!({ "type": "image_url", "image_url": { "url": url } });
    for (part, words) in [
        (openai(&address), "fetches no URL"),
        (openai("file:cat.png"), "fetches no URL"),
        (json!({ "type": "input_image", "file_id": "file-1" }), "fetches no URL"),
        (json!({ "type": "image", "source": { "type": "url", "url": address } }), "fetches no URL"),
        (openai("data:image/png;base64,!!"), "is not base64"),
        (openai("data:image/png;base64,AAAA"), "neither PNG nor JPEG"),
    ] {
        let error = SHARED.post(CHAT, &showing(part)).json(400);
        assert!(error["error"]["message"].as_str().unwrap().contains(words), "{error}");
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
    let system = with(&hello(1), json!({ "messages": [{ "role": "system", "content": [block(0)] }] }));
    assert_eq!(SHARED.post(CHAT, &system).json(400)["error"]["param"], "messages[0].content[0].type");
}
