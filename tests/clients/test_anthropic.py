import json

import anthropic
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": "any", "max_tokens": 80, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def client(server):
    # Strict validation holds every reply to the client's own types.
    return anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0, _strict_response_validation=True)


def test_message_whole_and_streamed(client):
    whole = client.messages.create(messages=QUESTION, **GREEDY)
    assert "Paris" in whole.content[0].text
    assert whole.stop_reason == "end_turn"

    with client.messages.stream(messages=QUESTION, **GREEDY) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    assert usage.output_tokens == whole.usage.output_tokens
    count = client.messages.count_tokens(model="any", messages=QUESTION)
    assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_a_begun_answer_is_continued(client):
    begun = {"role": "assistant", "content": "The capital of France is"}
    answer = client.messages.create(messages=[*QUESTION, begun], stop_sequences=["."], **GREEDY)
    assert (answer.content[0].text, answer.stop_sequence) == (" Paris", ".")


def test_forced_call_and_its_result(client, weather):
    name, description, schema = weather
    request = {"tools": [{"name": name, "description": description, "input_schema": schema}], **GREEDY}
    forced = {"messages": WEATHER, "tool_choice": {"type": "tool", "name": name}, **request}
    first = client.messages.create(**forced)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input["city"]) == ("tool_use", name, "Paris")
    with client.messages.stream(**forced) as stream:
        assert stream.get_final_message().content[0].input == call.input

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is 23 degrees and sunny in Paris."}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(messages=[*WEATHER, *turns], **request)
    assert "23" in second.content[0].text
    assert second.usage.cache_read_input_tokens >= 64


def test_json_schema(client, weather):
    schema = weather[2]
    output = {"format": {"type": "json_schema", "schema": schema}}
    answer = json.loads(client.messages.create(messages=WEATHER, output_config=output, **GREEDY).content[0].text)
    assert list(answer) == ["city", "unit"]
    assert answer["unit"] in schema["properties"]["unit"]["enum"]


def test_errors(client):
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(messages=QUESTION, **GREEDY)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2048"):
        client.messages.create(messages=[{"role": "user", "content": "1" * 3000}], **GREEDY)
