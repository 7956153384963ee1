"""lm-eval scores and generates on /v1/completions. It has no tools."""

import json

import pytest

PREAMBLE = "The following is a list of statements, each of which is true or false. " * 20
SCRIPT = {"Snow is cold": " true", "Snow is hot": " false", "Fire is cold": " false", "Fire is hot": " true"}
COMMON = {"dataset_path": "json", "test_split": "train", "description": PREAMBLE, "doc_to_text": "{{claim}}:"}
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_choice": ["false", "true"],
    "doc_to_target": "{{answer}}",
    "metric_list": [{"metric": "acc"}],
}
GENERATION = {
    "output_type": "generate_until",
    "doc_to_target": " {{answer}}",
    "generation_kwargs": {"until": ["\n"]},
    "metric_list": [{"metric": "exact_match"}],
}


def evaluate(desk, task, *model):
    """Returns lm-eval's record of each claim."""
    rows = [json.dumps({"claim": claim, "answer": answer.strip()}) for claim, answer in SCRIPT.items()]
    data = {"dataset_kwargs": {"data_files": str(desk.write("claims.jsonl", "\n".join(rows)))}}
    tasks = desk.write("tasks/claims.yaml", json.dumps({"task": "claims", **COMMON, **data, **task})).parent
    options = ["--tasks", "claims", "--include_path", tasks, "--log_samples", "--output_path", "out"]
    assert desk.run("python/bin/lm_eval", *model, *options, OPENAI_API_KEY=desk.key).returncode == 0
    (samples,) = desk.project.glob("out/**/samples_claims*.jsonl")
    return [json.loads(line) for line in samples.read_text().splitlines()]


def local_completions(desk):
    arguments = f"model=strata,base_url={desk.url}/v1/completions,max_length={desk.context},auth_token={desk.key}"
    return "--model", "local-completions", "--model_args", arguments, "--batch_size", "4"


def completions(desk):
    return [exchange for exchange in desk.exchanges if exchange.path == "/v1/completions"]


def test_multiple_choice_is_scored_in_batches_that_share_their_prefix(start):
    desk = start(SCRIPT)
    samples = evaluate(desk, CHOICE, *local_completions(desk))
    assert [sample["acc"] for sample in samples] == [1] * len(SCRIPT)
    for sample in samples:
        wrong, right = sorted((float(score), greedy) for score, greedy in sample["filtered_resps"])
        assert (wrong[0] < -10, wrong[1], right) == (True, "False", (pytest.approx(0, abs=1e-3), "True"))
    batches = completions(desk)
    assert [len(batch.request["prompt"]) for batch in batches] == [4, 4]
    assert all(batch.cached_tokens > batch.prompt_tokens / 2 for batch in batches)


def test_answers_are_generated_in_batches(start):
    desk = start(SCRIPT)
    samples = evaluate(desk, GENERATION, *local_completions(desk))
    assert [sample["exact_match"] for sample in samples] == [1] * len(SCRIPT)
    assert [len(batch.request["prompt"]) for batch in completions(desk)] == [4]
