use serde_json::{Value, json};
use strata_serve::{Args, Server};

use crate::fixture::{CHAT, CONTEXT, Fixture, SHARED, hello, user, with};

/// It would fill the context.
fn endless() -> Value {
    json!({ "prompt": "a", "ignore_eos": true, "stream": true })
}

#[test]
fn a_bad_field_is_named() {
    let sound = json!([{ "role": "user", "content": [{ "type": "input_audio" }] }]);
    for (fields, param) in [
        (json!({ "messages": [] }), "messages"),
        (json!({ "messages": [{ "role": "narrator" }] }), "messages[0].role"),
        (json!({ "messages": sound }), "messages[0].content[0].type"),
        (json!({ "temperature": "hot" }), "temperature"),
        (json!({ "max_tokens": -2 }), "max_tokens"),
        (json!({ "n": 129 }), "n"),
        (json!({ "mirostat": 2 }), "mirostat"),
        (json!({ "stop": ["x".repeat(999)] }), "stop"),
        (json!({ "top_logprobs": 1e9 }), "top_logprobs"),
        (json!({ "logit_bias": { "99999": 1 } }), "logit_bias.99999"),
        (json!({ "tools": [{ "type": "function", "function": { "name": "a>b" } }] }), "tools[0].function.name"),
        (json!({ "response_format": { "type": "json_schema" } }), "response_format.schema"),
    ] {
        assert_eq!(SHARED.post(CHAT, &with(&hello(1), fields)).json(400)["error"]["param"], param);
    }
    for fields in [json!({ "top_p": 7 }), json!({ "temperature": 1e300 }), json!({ "repeat_penalty": 0 })] {
        SHARED.post(CHAT, &with(&hello(1), fields)).json(400);
    }
    for prompt in [json!(""), json!([99999]), json!(["a", ""]), json!(null)] {
        SHARED.post("/completion", &json!({ "prompt": prompt })).json(400);
    }
}

#[test]
fn each_protocol_has_its_own_error_shape() {
    let error = |path: &str| SHARED.request(&format!("POST {path}"), "", "{").json(400);
    assert_eq!(error(CHAT)["error"]["type"], "invalid_request_error");
    assert_eq!(error("/v1/messages")["type"], "error");
    assert_eq!(error("/completion")["error"]["code"], 400);
    assert_eq!(SHARED.get("/v1/embeddings").json(404)["error"]["type"], "not_found_error");
    SHARED.get(CHAT).json(405);
}

#[test]
fn a_prompt_beyond_the_context_gets_both_numbers() {
    let body = json!({ "messages": user(&"1".repeat(9000)), "prompt": vec![1; 9000], "stream": true });
    let tokens = SHARED.ask("/v1/messages/count_tokens", &body)["input_tokens"].as_u64().unwrap();
    for (path, tokens) in [("/v1/messages", tokens), ("/v1/completions", 9000), ("/completion", 9000)] {
        let message = SHARED.post(path, &body).json(400)["error"]["message"].to_string();
        assert!(message.contains(&tokens.to_string()) && message.contains(&CONTEXT.to_string()), "{message}");
    }
    assert_eq!(SHARED.post(CHAT, &body).json(400)["error"]["code"], "context_length_exceeded");
}

#[test]
fn bodies_that_are_too_large_or_deep_are_refused() {
    let post = |body: String| SHARED.request("POST /tokenize", "", &body);
    post(" ".repeat((8 << 20) + 1)).json(413);
    post(format!("{{\"a\": [{}0]}}", "0,".repeat(1 << 20))).json(413);
    let nested = |depth| format!("{{\"a\": {}{}}}", "[".repeat(depth), "]".repeat(depth));
    post(nested(63)).json(200);
    assert!(post(nested(64)).json(400).to_string().contains("64 levels"));
}

#[test]
fn inline_files_have_room_of_their_own() {
    let server = Fixture::start(1, |args| args.max_body_mib = 1);
    let status = |key: &str, mib: usize| {
        let part = json!({ "type": "document", "source": { "type": "base64", key: "JVBERi0x".repeat(mib << 17) } });
        let messages = json!([{ "role": "user", "content": [part] }, { "role": "assistant", "content": "No." }]);
        server.post("/v1/messages/count_tokens", &json!({ "messages": messages })).status
    };
    assert_eq!([status("data", 7), status("data", 8), status("other", 1)], [200, 413, 413]);
}

#[test]
fn a_full_queue_is_refused_and_a_disconnect_cancels() {
    let server = Fixture::start(1, |args| args.max_queue = 1);
    let streaming = server.post("/completion", &endless());
    let waiting = server.send("POST /completion", "", &with(&endless(), json!({ "stream": false })).to_string());
    server.wait_for("requests_active", 1.0);
    server.wait_for("requests_queued", 1.0);
    let refused = server.post(CHAT, &hello(1));
    assert!(refused.head.contains("retry-after: 1"));
    assert_eq!(refused.json(429)["error"]["type"], "rate_limit_error");

    drop(streaming);
    server.wait_for("requests_queued", 0.0);
    drop(waiting);
    server.wait_for("requests_active", 0.0);
    assert!(server.metric("generated_tokens_total") < CONTEXT as f64 / 2.0);
    server.ask(CHAT, &hello(1));
}

#[test]
fn a_drain_finishes_what_has_begun() {
    let mut server = Fixture::start(1, |_| {});
    let stream = server.post("/completion", &with(&endless(), json!({ "n_predict": 200 })));
    server.drain();
    assert_eq!(stream.events().last().unwrap()["tokens_predicted"], 200);
}

#[test]
fn a_drain_has_an_end() {
    let mut server = Fixture::start(1, |args| args.drain_seconds = 0);
    let stream = server.post("/completion", &endless());
    let mut queued = server.send("POST /completion", "", &with(&endless(), json!({ "stream": false })).to_string());
    server.wait_for("requests_queued", 1.0);
    server.drain();
    let events = stream.events();
    assert!(events.iter().all(|event| event["stop"] != true));
    assert_eq!(events.last().unwrap()["error"]["code"], 503);
    let reply = std::io::read_to_string(&mut queued).unwrap();
    assert!(reply.starts_with("HTTP/1.0 503") && reply.contains("the server is stopping"), "{reply}");
}

#[test]
fn a_key_and_an_origin_are_checked() {
    let server = Fixture::start(1, |args| {
        args.api_key = Some("sesame".into());
        args.cors_origin = vec!["http://localhost:3000/".into()];
    });
    for (headers, status) in [
        ("", 401),
        ("Authorization: Bearer sesam\r\n", 401),
        ("x-api-key: sesame!\r\n", 401),
        ("Authorization: bearer sesame\r\n", 200),
        ("x-api-key: sesame\r\n", 200),
        ("x-api-key: sesame\r\nOrigin: http://localhost:3001\r\n", 403),
    ] {
        assert_eq!(server.request("GET /v1/models", headers, "").status, status, "{headers}");
    }
    assert_eq!((server.get("/health").status, server.get("/metrics").status), (200, 401));

    let page = "Origin: http://localhost:3000\r\nAccess-Control-Request-Headers: authorization\r\n";
    let preflight = server.request("OPTIONS /v1/messages", page, "");
    assert_eq!(preflight.status, 204);
    assert!(
        preflight.head.contains("allow-origin: http://localhost:3000") && preflight.head.contains(": authorization")
    );
    let by_default = SHARED.request(&format!("POST {CHAT}"), page, &hello(1).to_string());
    assert!(by_default.status == 403 && !by_default.head.contains("access-control"));
}

#[test]
fn a_name_that_a_page_could_have_rebound_is_refused() {
    let server = Fixture::start(1, |args| args.allow_host = vec!["LLM.example.org".into()]);
    let status = |line, host: &str, more| server.request(line, &format!("Host: {host}\r\n{more}"), "{}").status;
    let ours =
        "localhost:1 127.0.0.1 [::1]:8080 [::ffff:127.0.0.1] strata:8080 host.docker.internal:80 llm.example.org.";
    ours.split(' ').for_each(|host| assert_eq!(status("GET /props", host, ""), 200, "{host}"));
    for host in ["example.com", "example.com.:8080", "localhost.example.com", "127.0.0.1.example.com"] {
        assert_eq!([status("GET /props", host, ""), status("POST /tokenize", host, "")], [403; 2], "{host}");
    }
    let forwarded = "X-Forwarded-For: 192.0.2.1\r\n";
    assert_eq!(["GET /props", "POST /tokenize"].map(|line| status(line, "example.com", forwarded)), [403, 200]);
    assert_eq!(status("GET /props", "example.com", "Via: 1.1 proxy\r\n"), 200);

    let keyed = Fixture::start(1, |args| args.api_key = Some("sesame".into()));
    assert_eq!(keyed.request("GET /props", "Host: example.com\r\nx-api-key: sesame\r\n", "").status, 200);
}

#[test]
fn a_body_that_never_comes_holds_nobody_s_place() {
    let server = Fixture::start(1, |args| args.max_queue = 0);
    let stalled = [(); 3].map(|()| std::net::TcpStream::connect(server.address).unwrap());
    for mut stream in &stalled {
        std::io::Write::write_all(&mut stream, b"POST /completion HTTP/1.1\r\nContent-Length: 9\r\n\r\n{").unwrap();
    }
    server.ask(CHAT, &hello(1));
}

#[test]
fn bad_arguments_are_refused_before_a_model_loads() {
    let refusal = |change: &dyn Fn(&mut Args)| {
        let mut args = Args::default();
        args.port = 0;
        change(&mut args);
        Server::bind(&args).unwrap_err().to_string()
    };
    assert!(refusal(&|args| args.port = SHARED.address.port()).contains("--port"));
    assert!(refusal(&|args| args.api_key = Some(String::new())).contains("--api-key"));
    assert!(refusal(&|args| args.cors_origin = vec!["localhost".into()]).contains("--cors-origin"));
    assert!(refusal(&|args| args.chat_template_file = Some("absent.jinja".into())).contains("absent.jinja"));
}
