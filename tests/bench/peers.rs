//! Other engines in the same tables.

use crate::support::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

/// Answers completions on the loopback address, and passes on the body of each request.
fn mock_server() -> (String, std::sync::mpsc::Receiver<Value>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let (sender, requests) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let head: Vec<_> =
                reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let length =
                head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
            sender.send(serde_json::from_reader(reader.take(length.unwrap())).unwrap()).unwrap();
            let usage =
                json!({ "prompt_tokens": 8, "completion_tokens": 4, "prompt_tokens_details": { "cached_tokens": 3 } });
            let pieces = ["a", "b", "cd"].map(|text| json!({ "choices": [{ "text": text }] }));
            let events: String =
                pieces.iter().chain([&json!({ "usage": usage })]).map(|event| format!("data: {event}\n\n")).collect();
            write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{events}data: [DONE]\n\n").unwrap();
        }
    });
    (url, requests)
}

#[test]
fn an_openai_server_runs_the_same_arms() {
    let (url, requests) = mock_server();
    let bench = Bench::with(&format!("repeats = 2{TINY}[[peer]]\nname = 'mock'\nmodel = 'theirs'\nurl = '{url}'"));
    bench.exits(0, "run m.toml");
    let samples = bench.rows("out/m/samples.csv");
    assert_eq!(column(&samples, "peer"), ["strata", "mock", "mock", "strata"]);
    assert_eq!(samples[0]["prompt_hash"], samples[1]["prompt_hash"]);
    assert_eq!(["tokens_read", "tokens_generated", "rss_peak_mib"].map(|name| &*samples[1][name]), ["5", "4", ""]);
    assert_eq!(column(&bench.rows("out/m/results.csv"), "baseline"), ["peer=mock", ""]);
    let request = requests.try_iter().last().unwrap();
    assert_eq!(
        [&request["model"], &request["max_tokens"], &request["temperature"]],
        [&json!("theirs"), &json!(4), &json!(0)]
    );
}

#[test]
fn a_peer_takes_the_same_load() {
    let (url, requests) = mock_server();
    let load = "request_rate = 100\nrequests = 3\ntemperature = 0.5\ntop_k = 7";
    let bench = Bench::with(&format!("repeats = 1{TINY}{load}\n[[peer]]\nname = 'mock'\nmodel = 'm'\nurl = '{url}'"));
    bench.exits(0, "run m.toml");
    let rows = bench.rows("out/m/requests.csv");
    assert_eq!(column(&rows[..3], "sent_s"), column(&rows[3..], "sent_s"));
    // It does not tell how long a request waited.
    assert_eq!(column(&rows[3..], "wait_ms"), [""; 3]);
    let request = requests.try_iter().last().unwrap();
    assert_eq!([&request["temperature"], &request["top_k"], &request["min_p"]], [&json!(0.5), &json!(7), &json!(0.0)]);
    bench.exits(0, "verify out/m");
}

#[test]
fn a_missing_llama_server_is_bad_input() {
    let bench = Bench::with(&format!("{TINY}[[peer]]\n[[oracle]]\nkind = 'reference'"));
    for command in ["run", "record"] {
        assert_has(&bench.exits(2, &format!("{command} m.toml --llama-server no/such/server")), &["no/such/server"]);
    }
}

#[test]
#[ignore = "needs llama.cpp: set LLAMA_SERVER to its llama-server"]
fn llama_server_records_a_reference_and_runs_as_a_peer() {
    let oracle = "[[oracle]]\nkind = 'reference'\nrequired = true\nprompts = 1\nprompt_tokens = 20";
    let bench = Bench::with(&format!("repeats = 1\nreferences = 'refs'{TINY}[[peer]]\n{oracle}"));
    bench.exits(0, "record m.toml");
    bench.exits(0, "run m.toml");
    let samples = bench.rows("out/m/samples.csv");
    assert_eq!((column(&samples, "tokens_read"), column(&samples, "tokens_generated")), (vec!["8"; 2], vec!["4"; 2]));
}
