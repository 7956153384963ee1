//! Failures that are not the client's fault.

use std::io::Write;
use std::net::TcpStream;
use std::ops::ControlFlow;

use serde_json::json;
use strata_runtime::{Error, Request};
use strata_serve::{Args, Server};

use crate::fixture::{CHAT, FILES, Fixture, engine, hello, with};

#[test]
fn logits_that_are_not_finite_fail_each_route_with_the_reason_and_the_server_lives() {
    let file = strata_gguf::Gguf::open(&FILES[0]).unwrap();
    let norm = file.tensors().iter().find(|tensor| tensor.name == "output_norm.weight").unwrap().location().1;
    let (mut bytes, folder) = (std::fs::read(&FILES[0]).unwrap(), tempfile::tempdir().unwrap());
    bytes[norm as usize..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    let path = folder.path().join("damaged.gguf");
    std::fs::write(&path, bytes).unwrap();

    let server = Fixture::around(engine(&path, 1), |_| {});
    for route in [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/completion"] {
        let body =
            with(&hello(2), if route == "/v1/responses" { json!({ "input": "a" }) } else { json!({ "prompt": "a" }) });
        let (whole, last) = (server.post(route, &body).json(500), server.stream(route, &body).pop().unwrap());
        for error in [&whole["error"], last.get("error").unwrap_or(&last["response"]["error"])] {
            assert!(error["message"].as_str().is_some_and(|text| text.contains("not finite")), "{route}: {error}");
        }
    }
    server.get("/health").json(200);
}

#[test]
fn an_engine_that_has_stopped_is_reported_and_ends_the_server() {
    /// Takes the engine's thread with it.
    struct Fatal;
    impl Drop for Fatal {
        fn drop(&mut self) {
            panic!("this panic is part of the test");
        }
    }
    let (engine, fatal) = (engine(&FILES[0], 1), Fatal);
    let sink = move |_| {
        let _owned = &fatal;
        ControlFlow::Break(())
    };
    let _ticket = engine.submit(Request::new([1], 1), sink).unwrap();
    while engine.health().is_ok() {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }

    let mut args = Args::default();
    args.port = 0;
    let server = Server::bind(&args).unwrap();
    // The server will not stay for long, so the question is there before it starts.
    let mut client = TcpStream::connect(server.address()).unwrap();
    client.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
    assert!(matches!(server.serve(engine), Err(Error::Stopped(_))));
    let reply = std::io::read_to_string(client).unwrap();
    assert!(reply.starts_with("HTTP/1.0 503") && reply.contains("the engine has stopped"), "{reply}");
}
