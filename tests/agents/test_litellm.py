"""LiteLLM as a library. Its proxy is tested with the agents."""

import asyncio
import base64
import functools
import importlib
import io
import sys

import mcp
import pytest
import weather
from model import IMAGE, THOUGHT, call
from PIL import Image

TASK = "Proceed-as-scripted"
DONE = "Grüße, all is done."
QUESTION = [{"role": "system", "content": "Be brief. " * 100}, {"role": "user", "content": TASK}]
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def litellm():
    """It reads the environment when it is imported."""
    return importlib.import_module("litellm")


def ask(litellm, desk, messages, stream=False, **fields):
    reply = litellm.completion(
        "openai/strata",
        messages,
        api_base=f"{desk.url}/v1",
        api_key=desk.key,
        stream=stream,
        stream_options={"include_usage": True} if stream else None,
        **fields,
    )
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message


@streamed_or_not
def test_text(start, litellm, stream):
    answer = ask(litellm, start({TASK: DONE}), QUESTION, stream)
    assert (answer.reasoning_content.strip(), answer.content) == (THOUGHT, DONE)


@streamed_or_not
def test_a_call_of_an_mcp_tool_and_its_result(start, litellm, stream):
    desk = start({weather.DESCRIPTION: call("forecast", city="Oslo"), "Sleet in Oslo": DONE})
    bridge = importlib.import_module("litellm.experimental_mcp_client")

    async def converse():
        server = mcp.StdioServerParameters(command=sys.executable, args=[weather.__file__])
        async with mcp.stdio_client(server, sys.__stderr__) as pipes, mcp.ClientSession(*pipes) as session:
            await session.initialize()
            tools = await bridge.load_mcp_tools(session, format="openai")
            turn = functools.partial(ask, litellm, desk, stream=stream, tools=tools)
            first = turn(QUESTION)
            (called,) = first.tool_calls
            (output,) = (await bridge.call_openai_tool(session, called)).content
            return turn([*QUESTION, first, {"role": "tool", "tool_call_id": called.id, "content": output.text}])

    assert asyncio.run(converse()).content == DONE
    desk.assert_prefix_reused(turns=2)


def test_an_image_in_a_result_is_seen(start, litellm):
    desk = start({TASK: call("camera"), IMAGE: DONE}, "--mmproj", "synth:qwen35-small-mmproj")
    tools = [{"type": "function", "function": {"name": "camera"}}]
    first = ask(litellm, desk, QUESTION, tools=tools)
    Image.new("RGB", (64, 64), "red").save(png := io.BytesIO(), "png")
    image = {"url": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id}
    result["content"] = [{"type": "image_url", "image_url": image}]
    assert ask(litellm, desk, [*QUESTION, first, result], tools=tools).content == DONE
    desk.assert_prefix_reused(turns=2)


@streamed_or_not
def test_overflow_is_recognised(start, litellm, stream):
    with pytest.raises(litellm.ContextWindowExceededError):
        ask(litellm, start({TASK: DONE}, context=256), QUESTION, stream)
