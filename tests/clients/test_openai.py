import json
from typing import Literal

import openai
import pydantic
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": "any", "temperature": 0}


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def client(server):
    # Strict validation holds every reply to the client's own types.
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=server.key, max_retries=0, _strict_response_validation=True
    )


def test_models(client):
    (model,) = client.models.list()
    assert "smollm2" in model.id.lower()
    assert client.models.retrieve(model.id).id == model.id


def test_chat_whole_and_streamed(client):
    request = {"messages": QUESTION, "max_tokens": 40, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = client.chat.completions.create(**request)
    choice = whole.choices[0]
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content

    with client.chat.completions.stream(stream_options={"include_usage": True}, **request) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_forced_call_and_its_result(client, weather):
    name, description, schema = weather
    tools = [{"type": "function", "function": {"name": name, "description": description, "parameters": schema}}]
    request = {"tools": tools, "max_tokens": 80, **GREEDY}
    forced = {"messages": WEATHER, "tool_choice": {"type": "function", "function": {"name": name}}, **request}
    first = client.chat.completions.create(**forced)
    (call,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert json.loads(call.function.arguments)["city"] == "Paris"

    with client.chat.completions.stream(**forced) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == (name, call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees and sunny in Paris."}
    second = client.chat.completions.create(messages=[*WEATHER, first.choices[0].message, result], **request)
    assert "23" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= 64


def test_json_schema(client):
    answer = client.chat.completions.parse(messages=QUESTION, response_format=Capital, max_tokens=60, **GREEDY)
    assert answer.choices[0].message.parsed.city == "Paris"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completion(client):
    request = {"prompt": "1, 2, 3, 4,", "max_tokens": 20, "stop": " 7", "logprobs": 1, **GREEDY}
    choice = client.completions.create(**request).choices[0]
    assert (choice.text, choice.finish_reason) == (" 5, 6,", "stop")
    # The client's type wrongly demands a finish reason in every chunk.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(stream=True, **request)) == choice.text


def test_response_whole_and_streamed(client):
    request = {"input": QUESTION, "max_output_tokens": 40, **GREEDY}
    whole = client.responses.create(**request)
    assert "Paris" in whole.output_text
    with client.responses.stream(**request) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert text == stream.get_final_response().output_text == whole.output_text


def test_response_with_a_call_and_a_schema(client, weather):
    name, description, schema = weather
    tools = [{"type": "function", "name": name, "description": description, "parameters": schema}]
    request = {"tools": tools, "max_output_tokens": 80, **GREEDY}
    with client.responses.stream(input=WEATHER, tool_choice={"type": "function", "name": name}, **request) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments)["city"] == "Paris"

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is 23 degrees and sunny in Paris."}
    assert "23" in client.responses.create(input=[*WEATHER, call, result], **request).output_text

    parsed = client.responses.parse(input=QUESTION, text_format=Capital, max_output_tokens=60, **GREEDY)
    assert parsed.output_parsed.city == "Paris"


def test_errors(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="2048") as refusal:
        client.chat.completions.create(messages=[{"role": "user", "content": "1" * 3000}], stream=True, **GREEDY)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.APIStatusError) as refusal:
        client.responses.create(input="1" * 20_000_000, **GREEDY)
    assert refusal.value.status_code == 413
