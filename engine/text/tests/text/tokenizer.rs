use proptest::prelude::*;
use strata_gguf::{Gguf, Metadata, Value};
use strata_text::{Encode, Tokenizer};

use crate::{metadata, spelled, strings, tokenizer};

fn with(key: &str, value: impl Into<Value>) -> strata_gguf::Result<Tokenizer> {
    Tokenizer::from_gguf(metadata().set(format!("tokenizer.ggml.{key}"), value))
}

#[test]
fn merges_go_by_rank_then_from_the_left_and_stay_inside_words() {
    let qwen = tokenizer();
    assert_eq!(spelled(&qwen, &qwen.encode("hello hello aaa 12")), "hello¦ hello¦ ¦aa¦a¦ ¦1¦2");
    let gpt2 = with("pre", "gpt-2").unwrap();
    assert_eq!(spelled(&gpt2, &gpt2.encode("12")), "12");
}

#[test]
fn control_tokens_are_read_on_request_and_user_defined_ones_always() {
    let tokenizer = tokenizer();
    assert_eq!(spelled(&tokenizer, &tokenizer.encode("<s><think>")), "<s>¦<think>");
    assert_eq!(spelled(&tokenizer, &tokenizer.encode_with("<s><think>", Encode::TEXT)), "<¦s¦>¦<think>");
    assert_eq!(spelled(&tokenizer, tokenizer.end_tokens()), "<|im_end|>");
    assert_eq!(tokenizer.decode(&[tokenizer.len() as u32 - 1, u32::MAX]), "");
}

#[test]
fn bos_is_added_once_if_the_model_asks() {
    let tokenizer = with("add_bos_token", true).unwrap();
    assert_eq!(spelled(&tokenizer, &tokenizer.encode("a")), "<s>¦a");
    assert_eq!(spelled(&tokenizer, &tokenizer.encode("<s>a")), "<s>¦a");
    assert_eq!(tokenizer.encode_with("a", Encode::TEXT), [97]);
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let mut metadata = Metadata::new();
    metadata
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", strings("<unk> <s> <0xC3> <0xA9> ▁ a b c ab bc ▁a".split(' ')))
        .set("tokenizer.ggml.token_type", vec![2, 3, 6, 6, 1, 1, 1, 1, 1, 1, 1])
        .set("tokenizer.ggml.scores", vec![0f32, 0., 0., 0., 0., 0., 0., 0., -2., -1., -3.]);
    let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
    let tokens = tokenizer.encode("abc abéz");
    assert_eq!(tokens, [1, 10, 9, 4, 8, 2, 3, 0]);
    assert_eq!(tokenizer.decode(&tokens), "<s> abc abé<unk>");
}

#[test]
fn gemma_merges_characters_across_spaces_but_not_across_lines() {
    let mut metadata = Metadata::new();
    let tokens = "<bos> <turn|> <|tool_response> <0xC3> <0xA9> </s> ▁ a b \n ▁b a▁b \n\n\n b\n ab";
    metadata
        .set("tokenizer.ggml.model", "gemma4")
        .set("tokenizer.ggml.tokens", strings(tokens.split(' ')))
        .set("tokenizer.ggml.token_type", [&[3, 3, 4, 6, 6][..], &[1; 10]].concat())
        .set("tokenizer.ggml.merges", strings(["b \n", "▁ b", "a ▁b"]))
        .set("tokenizer.ggml.bos_token_id", 0u32)
        .set("tokenizer.ggml.add_bos_token", false);
    let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
    let tokens = tokenizer.encode("a b\n\n\nab\né");
    assert_eq!(tokens, [0, 11, 12, 7, 8, 9, 3, 4]);
    assert_eq!(tokenizer.decode(&tokens), "<bos>a b\n\n\nab\né");
    assert_eq!(spelled(&tokenizer, tokenizer.end_tokens()), "<turn|>¦<|tool_response>");
    assert!(!tokenizer.is_control(5));

    // Ollama's files name it wrongly.
    metadata.set("tokenizer.ggml.model", "llama").set("general.architecture", "gemma4");
    assert_eq!(Tokenizer::from_gguf(&metadata).unwrap().encode("a b\n\n\nab\né"), tokens);
}

#[test]
fn a_family_decides_on_bos_and_on_words_that_no_merge_makes() {
    for (pre, expected) in [("lfm2", "<s>¦hello"), ("glm5", "hello"), ("deepseek-v3", "he¦l¦l¦o")] {
        let mut metadata = metadata();
        metadata.set("tokenizer.ggml.pre", pre).set("tokenizer.ggml.merges", strings(["h e"]));
        let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
        assert_eq!(spelled(&tokenizer, &tokenizer.encode("hello")), expected);
    }
}

#[test]
fn an_unusable_vocabulary_is_refused_by_name() {
    for (refused, expected) in [
        (with("pre", "klingon"), "\"klingon\""),
        (with("model", "bert"), "\"bert\""),
        (with("metaspace.prepend_scheme", "first"), "prepend_scheme"),
        (with("eos_token_id", 9999u32), "9999"),
        (with("token_type", vec![1, 1]), "2 entries"),
        (with("token_type", vec![77; 270]), "value 77 for token 0"),
        (with("token_type", vec![0; 270]), "no token as ordinary text"),
        (with("tokens", 3u32), "tokenizer.ggml.tokens"),
        (with("tokens", vec![""; 270]), "only 1 that differ"),
        (with("merges", vec!["h e", "ll"]), "at place 1"),
    ] {
        let message = refused.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

/// At this length, a quadratic pass would not end and a recursive one would overflow the stack.
#[test]
fn long_runs_survive() {
    for pre in ["qwen35", "default", "tekken", "deepseek-v3"] {
        let tokenizer = with("pre", pre).unwrap();
        for unit in ["a", "A", " ", "1", "<", " \n"] {
            let text = unit.repeat(200_000);
            assert!(tokenizer.decode(&tokenizer.encode_with(&text, Encode::TEXT)) == text, "{pre} {unit:?}");
        }
    }
}

proptest! {
    #[test]
    fn decoding_undoes_encoding(
        pre in prop::sample::select(&["qwen35", "qwen2", "smollm", "default", "llama-bpe", "gpt-4o", "deepseek-v3"][..]),
        text in "(hello|<s>|<think>|'s|[aA12 \r\n\u{301}]|.)*",
    ) {
        let tokenizer = with("pre", pre).unwrap();
        prop_assert_eq!(tokenizer.decode(&tokenizer.encode_with(&text, Encode::TEXT)), text);
    }
}

#[test]
fn only_in_harmony_does_the_end_of_a_message_not_end_the_reply() {
    for (added, ends) in
        [(&["<|end|>"][..], "<|end|>"), (&["<|end|>", "<|return|>", "<|call|>"], "<|return|>¦<|call|>")]
    {
        let mut metadata = metadata();
        let tokens = crate::strings(metadata.strings("tokenizer.ggml.tokens").unwrap().iter().chain(added));
        metadata.set("tokenizer.ggml.token_type", vec![1; tokens.len()]).set("tokenizer.ggml.tokens", tokens);
        let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
        assert_eq!(spelled(&tokenizer, tokenizer.end_tokens()), format!("<|im_end|>¦{ends}"));
    }
}

#[test]
#[ignore = "needs STRATA_VOCABULARIES, a folder as llama.cpp's `models`, with NAME.gguf, NAME.gguf.inp and NAME.gguf.out"]
fn published_vocabularies_give_llama_cpps_ids() {
    let paths = std::fs::read_dir(std::env::var("STRATA_VOCABULARIES").unwrap()).unwrap().map(|it| it.unwrap().path());
    let mut compared = 0;
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "inp")) {
        let file = Gguf::open(path.with_extension("")).unwrap();
        let Ok(tokenizer) = Tokenizer::from_gguf(file.metadata()).inspect_err(|error| println!("{error}")) else {
            continue;
        };
        let [texts, ids] = ["inp", "out"].map(|end| std::fs::read_to_string(path.with_extension(end)).unwrap());
        for (text, ids) in texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()) {
            let expected = Vec::from_iter(ids.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
            assert_eq!(tokenizer.encode_with(text, Encode::TEXT), expected, "{}: {text:?}", path.display());
            compared += 1;
        }
    }
    assert!(compared > 0);
}
